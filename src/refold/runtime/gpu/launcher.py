"""Runs a step on a device: each kernel is launched from Python, on views into the arena."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from refold.codegen.triton.stages import Place
from refold.ir.dtypes import UINT8
from refold.ir.types import span
from refold.runtime.device import HostStep, Launcher
from refold.runtime.device_array import DeviceArray, made_current
from refold.runtime.program import Program


class LoadedStage(NamedTuple):
    run: Callable[[Sequence[torch.Tensor]], None]
    places: Sequence[Place]


class GpuLauncher(Launcher):
    """Making a view takes as long as a launch, so each is kept until its memory is another."""

    def __init__(
        self,
        program: Program,
        kernels: Mapping[str, list[LoadedStage]],
        steps: Mapping[str, HostStep],
    ) -> None:
        self._instructions, self._kernels, self._steps = program.instructions, kernels, steps
        self._users: dict[int, list[int]] = {}  # the instructions that work on each home
        for number, instruction in enumerate(program.instructions):
            for home, _ in instruction.arguments:
                self._users.setdefault(home, []).append(number)
        self.let_go()

    def let_go(self) -> None:
        super().let_go()
        self._bytes: dict[int, DeviceArray] = {}
        self._ready: dict[int, list[Callable[[], None]]] = {}

    def point_at(self, memories: Sequence[Any]) -> None:
        super().point_at(memories)
        for home, users in self._users.items():
            if home not in self._bytes or self._bytes[home].address != memories[home].address:
                self._bytes[home] = memories[home].reshape(-1).view(UINT8)
                for number in users:
                    self._ready.pop(number, None)

    def sequence(self, numbers: tuple[int, ...]) -> Callable[[], None]:
        return partial(self._run, numbers)

    def _run(self, numbers: Sequence[int]) -> None:
        try:
            with made_current(self.memories[-1].tensor.device):
                for number in numbers:
                    for stage in self._ready.get(number) or self._make_ready(number):
                        stage()
        except torch.OutOfMemoryError as error:
            raise MemoryError(error) from None

    def _make_ready(self, number: int) -> list[Callable[[], None]]:
        key, _, _, arguments = self._instructions[number]
        blocks = [self._bytes[home][offset:] for home, offset in arguments]
        if key in self._steps:
            self._ready[number] = [partial(self._steps[key], blocks)]
        else:
            self._ready[number] = [
                partial(run, [_view(blocks[place.argument].tensor, place) for place in places])
                for run, places in self._kernels[key]
            ]
        return self._ready[number]


def _view(block: torch.Tensor, place: Place) -> torch.Tensor:
    dtype = getattr(torch, place.dtype)
    size = span(place.shape, place.strides) * dtype.itemsize
    elements = block[place.offset : place.offset + size].view(dtype)
    return elements.as_strided(list(place.shape), list(place.strides))
