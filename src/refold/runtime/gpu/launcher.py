"""Runs a step on a device: its kernels are launched on views into the arena."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from refold.codegen.triton.stages import Place
from refold.ir.dtypes import UINT8
from refold.ir.host import HostPrimitive
from refold.ir.scans import RunningSum
from refold.ir.types import span
from refold.runtime.device import HostStep, Launcher
from refold.runtime.device_array import made_current
from refold.runtime.gpu.graphs import Recorder, Replays
from refold.runtime.program import ARENA, Program

FEWEST_RECORDED = 4  # instructions
MOST_ADDRESSES = 2  # that a home may have had, before it is taken to wander


class LoadedStage(NamedTuple):
    """One launch or library call of a kernel, with the views that it takes."""

    run: Callable[[Sequence[torch.Tensor]], None]
    places: Sequence[Place]
    allocates: bool = False  # memory of its own


class _Segment(NamedTuple):
    """Consecutive instructions that can be one CUDA graph, or of which none can be in one."""

    numbers: tuple[int, ...]
    homes: tuple[int, ...]  # that it works on
    replays: Replays | None  # if it is recorded


class GpuProgram:
    """What all launchers of a program share. Calling it makes one.

    A CUDA graph holds addresses, and those of a batch or a loss may differ at every step. The few
    instructions that work on such a wandering home are launched, between graphs of all the others.
    """

    def __init__(
        self, program: Program, kernels: Mapping[str, list[LoadedStage]], recorder: Recorder | None
    ) -> None:
        self.program, self.kernels, self._recorder = program, kernels, recorder
        self._segments: dict[tuple[int, ...], list[_Segment]] = {}
        self.users: dict[int, list[int]] = {}  # the instructions that work on each home
        for number, instruction in enumerate(program.instructions):
            for home, _ in instruction.arguments:
                self.users.setdefault(home, []).append(number)
        self._unrecorded = {
            number
            for number, instruction in enumerate(program.instructions)
            if _needs_host(program, instruction.key)
        }
        # A library that allocates must stay in the graphs, or its memory would be held both in
        # their pool and outside it.
        self._addresses_seen = {
            home: set[int]()
            for home, users in self.users.items()
            if home != ARENA and not any(map(self._allocates, users))
        }

    def __call__(self, steps: Mapping[str, HostStep]) -> "GpuLauncher":
        return GpuLauncher(self, steps)

    def _allocates(self, number: int) -> bool:
        stages = self.kernels.get(self.program.instructions[number].key, ())
        return any(stage.allocates for stage in stages)

    def note_address(self, home: int, address: int) -> None:
        if (seen := self._addresses_seen.get(home)) is not None:
            seen.add(address)
            if len(seen) > MOST_ADDRESSES:
                self._addresses_seen.pop(home, None)
                self._unrecorded.update(self.users[home])
                self._segments = {}

    def segments(self, numbers: tuple[int, ...]) -> list[_Segment]:
        """Cuts the instructions round those that no CUDA graph can hold."""
        known = self._segments  # which another thread may replace
        if numbers not in known:
            instructions, found = self.program.instructions, []
            for is_unrecorded, group in itertools.groupby(numbers, self._unrecorded.__contains__):
                own = tuple(group)
                replays = None
                loops = any(instructions[number].key in self.program.loops for number in own)
                if self._recorder and not is_unrecorded and (loops or len(own) >= FEWEST_RECORDED):
                    replays = Replays(self._recorder, self.program.working_bytes)
                homes = {home for number in own for home, _ in instructions[number].arguments}
                found.append(_Segment(own, tuple(homes), replays))
            known[numbers] = found
        return known[numbers]


def is_recordable(op: HostPrimitive, outputs: Sequence[Any]) -> bool:
    """Whether a host primitive only launches ATen's kernels, which a CUDA graph can hold."""
    return isinstance(op, RunningSum) and outputs[0].dtype.kind in "if"


def _needs_host(program: Program, key: str) -> bool:
    """Whether an instruction is a host primitive, or a loop that has one inside or must read its
    number of trips."""
    if (loop := program.loops.get(key)) is None:
        call = program.host_calls.get(key)
        return call is not None and not is_recordable(call.op, call.outputs)
    return loop.counter is not None or any(
        _needs_host(body, inner)
        for body, _ in loop.iterations
        for inner in (*body.host_calls, *body.loops)
    )


class GpuLauncher(Launcher):
    """Launches kernels on views of the memory.

    Making a view takes as long as a launch, so each is kept until its memory moves.
    """

    def __init__(self, shared: GpuProgram, steps: Mapping[str, HostStep]) -> None:
        self._shared, self._steps = shared, steps
        self.unbind()

    def unbind(self) -> None:
        super().unbind()
        self._addresses: dict[int, int] = {}
        self._ready: dict[int, list[Callable[[], None]]] = {}

    def point_at(self, memories: Sequence[Any]) -> None:
        super().point_at(memories)
        for home, users in self._shared.users.items():
            if self._addresses.get(home) != (address := memories[home].address):
                self._addresses[home] = address
                self._shared.note_address(home, address)
                if self._ready:
                    for number in users:
                        self._ready.pop(number, None)

    def sequence(self, numbers: tuple[int, ...]) -> Callable[[], None]:
        return partial(self._run, numbers)

    def _run(self, sequence: tuple[int, ...]) -> None:
        try:
            with made_current(self.memories[-1].tensor.device):
                for numbers, homes, replays in self._shared.segments(sequence):
                    if replays:
                        addresses = tuple([self._addresses[home] for home in homes])
                        replays.run(partial(self._launch, numbers), addresses)
                    else:
                        self._launch(numbers)
        except torch.OutOfMemoryError as error:
            raise MemoryError(error) from None

    def _launch(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            for stage in self._ready.get(number) or self._make_ready(number):
                stage()

    def _make_ready(self, number: int) -> list[Callable[[], None]]:
        """Binds each stage of an instruction to its views, and keeps the result."""
        key, _, _, arguments = self._shared.program.instructions[number]
        blocks = [self.memories[home].reshape(-1).view(UINT8)[at:] for home, at in arguments]
        if key in self._steps:
            self._ready[number] = [partial(self._steps[key], blocks)]
        else:
            self._ready[number] = [
                partial(run, [_view(blocks[place.argument].tensor, place) for place in places])
                for run, places, _ in self._shared.kernels[key]
            ]
        return self._ready[number]


def _view(block: torch.Tensor, place: Place) -> torch.Tensor:
    dtype = getattr(torch, place.dtype)
    size = span(place.shape, place.strides) * dtype.itemsize
    elements = block[place.offset : place.offset + size].view(dtype)
    return elements.as_strided(list(place.shape), list(place.strides))
