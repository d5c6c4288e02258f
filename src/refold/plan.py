"""What a step will do and how much memory it takes, known before it runs."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any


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


@dataclass(frozen=True, repr=False)
class Plan:
    """The memory and the kernels of one step. Print it for a summary."""

    peak_bytes: int  # all tensor memory: the caller's arrays, packed weights and the arena
    arena_bytes: int  # the one block that holds intermediates and scratch
    live_bytes: int  # the most alive in the arena at once
    extra_time: float  # predicted time over memory="keep", as a fraction
    steps: tuple[PlannedKernel, ...]
    recomputed: tuple[str, ...]  # the user's nodes whose forward work runs more than once
    streamed: tuple[PlannedLoop, ...] = ()

    def __repr__(self) -> str:
        return f"<Plan: peak {format_bytes(self.peak_bytes)}, {len(self.steps)} kernels>"

    def __str__(self) -> str:
        outside = format_bytes(self.peak_bytes - self.arena_bytes)
        streamed = "\n            ".join(
            f"{_some(loop.nodes)} in {loop.slices} slices" for loop in self.streamed[:4]
        ) + f"\n            and {len(self.streamed) - 4} more loops" * (len(self.streamed) > 4)
        engines = Counter(step.provider for step in self.steps if step.provider)
        offloaded = "".join(f", {count} on {provider}" for provider, count in engines.items())
        return (
            f"peak        {format_bytes(self.peak_bytes)}\n"
            f"  arrays    {outside} (arguments, states, gradients, outputs)\n"
            f"  arena     {format_bytes(self.arena_bytes)} "
            f"(at most {format_bytes(self.live_bytes)} alive)\n"
            f"kernels     {len(self.steps)}{offloaded}\n"
            f"recomputed  {_some(self.recomputed)}\n"
            f"streamed    {streamed or 'nothing'}\n"
            f"time        {self.extra_time:+.1%} over keeping everything, as predicted"
        )


def _some(names: tuple[str, ...]) -> str:
    if len(names) <= 3:
        return ", ".join(names) or "nothing"
    return f"{len(names)} nodes ({', '.join(names[:3])}, ...)"


def dump_plan(plan: Plan) -> dict[str, Any]:
    """As data for `json`."""
    return asdict(plan)


def parse_plan(fields: dict[str, Any]) -> Plan:
    def records(kind: Any, name: str) -> tuple[Any, ...]:
        return tuple(kind(**item | {"nodes": tuple(item["nodes"])}) for item in fields[name])

    fields["steps"] = records(PlannedKernel, "steps")
    fields["streamed"] = records(PlannedLoop, "streamed")
    fields["recomputed"] = tuple(fields["recomputed"])
    return Plan(**fields)


def format_bytes(count: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.{2 if power > 20 else 1}f} {unit}"
    return f"{count} B"


def printable(text: str) -> str:
    """With control codes spelt out, so that a name from a file cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
