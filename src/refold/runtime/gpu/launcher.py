"""Runs a step on a device: each call is launched from Python, on views into the arena."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from refold.codegen.triton.stages import Place
from refold.errors import Error
from refold.ir.types import UINT8, span
from refold.plan import Plan, format_bytes
from refold.runtime.device import HostStep
from refold.runtime.device_array import DeviceArray, made_current
from refold.runtime.frame import Arena, Frame
from refold.runtime.program import Program


class LoadedStage(NamedTuple):
    run: Callable[[Sequence[torch.Tensor]], None]
    places: Sequence[Place]


class GpuLauncher(Frame):
    """Making a view takes as long as a launch, so each is kept until its array is another."""

    def __init__(
        self,
        plan: Plan,
        listing: Program,
        code: Mapping[str, list[LoadedStage] | HostStep],
        arena: Arena,
    ) -> None:
        super().__init__(plan, listing, code, arena)
        self._users: dict[int, list[int]] = {}  # the calls that work on each array
        for number, call in enumerate(listing.calls):
            for home, _ in call.arguments:
                self._users.setdefault(home, []).append(number)
        self._bytes: dict[int, DeviceArray] = {}
        self._ready: dict[int, list[Callable[[], None]]] = {}

    def let_go(self) -> None:
        super().let_go()
        self._bytes, self._ready = {}, {}

    def _point_at(self, arrays: Sequence[DeviceArray]) -> None:
        for home, users in self._users.items():
            if home not in self._bytes or self._bytes[home].address != arrays[home].address:
                self._bytes[home] = arrays[home].reshape(-1).view(UINT8)
                for number in users:
                    self._ready.pop(number, None)

    def gather(self, numbers: Sequence[int]) -> Sequence[int]:
        return numbers

    def run_gathered(self, pieces: Sequence[int]) -> None:
        block = self.arena.block
        assert isinstance(block, DeviceArray)
        try:
            with made_current(block.tensor.device):
                for number in pieces:
                    for stage in self._ready.get(number) or self._make_ready(number):
                        stage()
        except torch.OutOfMemoryError as error:
            raise Error(
                f"{self.arena.runtime.name} ran out of memory in a step that was planned to need "
                f"{format_bytes(self.plan.peak_bytes)}; set a lower budget. {error}"
            ) from None

    def _make_ready(self, number: int) -> list[Callable[[], None]]:
        call = self.listing.calls[number]
        memory = [self._bytes[home][offset:] for home, offset in call.arguments]
        if callable(code := self.code[call.key]):
            self._ready[number] = [partial(code, memory)]
        else:
            self._ready[number] = [
                partial(run, [_view(memory[place.argument].tensor, place) for place in places])
                for run, places in code
            ]
        return self._ready[number]


def _view(block: torch.Tensor, place: Place) -> torch.Tensor:
    dtype = getattr(torch, place.dtype)
    size = span(place.shape, place.strides) * dtype.itemsize
    elements = block[place.offset : place.offset + size].view(dtype)
    return elements.as_strided(list(place.shape), list(place.strides))
