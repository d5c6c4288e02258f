"""The records that a plan holds."""

import base64
import json
import zlib
from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from refold.support.text import format_bytes, some_names

LOOPS_SHOWN = 4


@dataclass(frozen=True, slots=True)
class PlannedKernel:
    """One run of a kernel."""

    nodes: tuple[str, ...]  # the user's nodes that it works for
    provider: str | None = None  # the ONNX Runtime provider that runs it, if it is offloaded
    slices: int = 1  # how often it runs, if it is in a loop over slices


@dataclass(frozen=True, slots=True)
class PlannedLoop:
    """A part of the step that is streamed."""

    nodes: tuple[str, ...]
    slices: int
    tiled: bool = False  # each slice is a tile: some rows of a picture, or planes of a volume

    @property
    def pieces(self) -> str:
        """The word for its slices."""
        return "tiles" if self.tiled else "slices"


class Use(IntEnum):
    """What some bytes are for."""

    ARGUMENT = 0  # a weight, a state or an input, which a plan cannot tell apart
    GRADIENT = 1  # whatever the backward pass makes for itself
    ACTIVATION = 2
    RECOMPUTED = 3
    SCRATCH = 4


class PlannedTensor(NamedTuple):
    """It is alive from kernel `start` until just before kernel `stop`, counted in `Plan.steps`."""

    name: str
    type: str
    use: int
    size: int
    offset: int | None  # in the arena; None if it is an array of its own
    start: int
    stop: int


class Trace(NamedTuple):
    """A step from kernel to kernel. One iteration of a loop stands for all of them."""

    nanoseconds: list[int]  # predicted for each kernel, over all its iterations
    backward: int  # the first kernel of the backward pass; without one, the number of kernels
    tensors: list[PlannedTensor]
    peak_bytes: int


class Detail(NamedTuple):
    """What reports show. Few plans are ever shown, so a plan holds this packed into a string."""

    setting: str | int | None  # of `memory`
    chosen: Trace
    kept: Trace | None  # the same step under memory="keep", unless that is what was chosen
    kept_loops: int = 0  # how many it then has, as a recurrent layer does

    def pack(self) -> str:
        return base64.b64encode(zlib.compress(json.dumps(self).encode(), 1)).decode()

    @classmethod
    def unpack(cls, packed: str) -> "Detail":
        def trace(nanoseconds: list[int], backward: int, tensors: list[Any], peak: int) -> Trace:
            return Trace(nanoseconds, backward, list(map(PlannedTensor._make, tensors)), peak)

        setting, chosen, kept, *loops = json.loads(zlib.decompress(base64.b64decode(packed)))
        return cls(setting, trace(*chosen), trace(*kept) if kept else None, *loops)


@dataclass(frozen=True, repr=False)
class PlanContents:
    """The fields and the text of a `refold.Plan`, which adds the HTML page to them."""

    peak_bytes: int  # all tensor memory: the caller's arrays, packed weights and the arena
    arena_bytes: int  # the one block that holds intermediates and scratch
    live_bytes: int  # the most alive in the arena at once
    extra_time: float  # predicted time over memory="keep", as a fraction
    steps: tuple[PlannedKernel, ...]
    recomputed: tuple[str, ...]  # the user's nodes whose forward work runs more than once
    streamed: tuple[PlannedLoop, ...]
    _detail: str = field(compare=False)  # a packed Detail
    fallbacks: tuple[str, ...] = ()  # the operators that run in PyTorch, for want of a kernel
    paged_bytes: int = 0  # of the weights that stay in their files, and are read as needed
    _allocated: bool = False  # PyTorch's allocator holds each tensor: `arena_bytes` is `live_bytes`

    def __repr__(self) -> str:
        return f"<Plan: peak {format_bytes(self.peak_bytes)}, {len(self.steps)} kernels>"

    def __str__(self) -> str:
        outside, live = map(format_bytes, (self.peak_bytes - self.arena_bytes, self.live_bytes))
        parts = (
            f"  given     {outside} (parameters, buffers, inputs, earlier gradients)\n"
            f"  made      {live} at once (activations, outputs, gradients, scratch)\n"
            if self._allocated
            else f"  arrays    {outside} (arguments, states, gradients, outputs)\n"
            f"  arena     {format_bytes(self.arena_bytes)} (at most {live} alive)\n"
        )
        streamed = "\n            ".join(
            f"{some_names(loop.nodes)} in {loop.slices} {loop.pieces}"
            for loop in self.streamed[:LOOPS_SHOWN]
        )
        if len(self.streamed) > LOOPS_SHOWN:
            streamed += f"\n            and {len(self.streamed) - LOOPS_SHOWN} more loops"
        engines = Counter(step.provider for step in self.steps if step.provider)
        offloaded = "".join(f", {count} on {provider}" for provider, count in engines.items())
        text = (
            f"peak        {format_bytes(self.peak_bytes)}\n{parts}"
            f"kernels     {len(self.steps)}{offloaded}\n"
            f"recomputed  {some_names(self.recomputed)}\n"
            f"streamed    {streamed or 'nothing'}\n"
        )
        if self.paged_bytes:
            text += f"paged       {format_bytes(self.paged_bytes)} of weights\n"
        if self.fallbacks:
            text += f"fallbacks   {some_names(self.fallbacks)}\n"
        return text + f"time        {self.extra_time:+.1%} over keeping everything, as predicted"
