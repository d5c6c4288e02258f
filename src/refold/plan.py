"""What a step will do and how much memory it takes, known before it runs."""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class PlannedKernel:
    """One run of a kernel."""

    nodes: tuple[str, ...]  # the user's nodes that it works for
    provider: str | None = None  # the ONNX Runtime provider that runs it, if it is offloaded


@dataclass(frozen=True, repr=False)
class Plan:
    """The memory and the kernels of one step. Print it for a summary."""

    peak_bytes: int  # all tensor memory: the caller's arrays, packed weights and the arena
    arena_bytes: int  # the one block that holds intermediates and scratch
    live_bytes: int  # the most alive in the arena at once
    extra_time: float  # predicted time over memory="keep", as a fraction
    steps: tuple[PlannedKernel, ...]
    recomputed: tuple[str, ...]  # the user's nodes whose forward work runs more than once

    def __repr__(self) -> str:
        return f"<Plan: peak {format_bytes(self.peak_bytes)}, {len(self.steps)} kernels>"

    def __str__(self) -> str:
        outside = format_bytes(self.peak_bytes - self.arena_bytes)
        recomputed = "nothing"
        if self.recomputed:
            shown = ", ".join(self.recomputed[:4]) + ", ..." * (len(self.recomputed) > 4)
            count = f"{len(self.recomputed)} node{'s' * (len(self.recomputed) > 1)}"
            recomputed = f"{count} ({shown}), for a predicted {self.extra_time:+.1%} in time"
        engines = Counter(step.provider for step in self.steps if step.provider)
        offloaded = "".join(f", {count} on {provider}" for provider, count in engines.items())
        return (
            f"peak        {format_bytes(self.peak_bytes)}\n"
            f"  arrays    {outside} (arguments, states, gradients, outputs)\n"
            f"  arena     {format_bytes(self.arena_bytes)} "
            f"(at most {format_bytes(self.live_bytes)} alive)\n"
            f"kernels     {len(self.steps)}{offloaded}\n"
            f"recomputed  {recomputed}"
        )


def format_bytes(count: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.{2 if power > 20 else 1}f} {unit}"
    return f"{count} B"
