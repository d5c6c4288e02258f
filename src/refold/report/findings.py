"""What the terminal and the page both say about a plan."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from refold.report.contents import Detail, PlanContents, PlannedTensor, Trace, Use
from refold.support.text import format_bytes

LARGEST_SHOWN = 10

USES = ("weight", "gradient", "activation", "recomputed", "scratch")  # by Use
PARTS = ("weights", "gradients", "activations", "activations", "scratch")  # by Use

_UNITS = {
    prefix + suffix: base**power
    for power, prefix in zip((4, 3, 2, 1), "TGMK", strict=True)
    for suffix, base in (("iB", 1024), ("B", 1000))
}


class Alternative(NamedTuple):
    """The same step under one value of `memory`."""

    setting: str | int | None
    peak_bytes: int
    extra_time: float
    recomputed: int  # how many nodes
    loops: int

    @classmethod
    def of(cls, setting: str | int | None, plan: PlanContents) -> "Alternative":
        counts = len(plan.recomputed), len(plan.streamed)
        return cls(setting, plan.peak_bytes, plan.extra_time, *counts)

    @property
    def label(self) -> str:
        return format_setting(self.setting or "this plan")


@dataclass(frozen=True)
class Findings:
    """The figures that a report derives from a plan.

    `inputs` names the arguments that are data, and so count as activations, not as weights.
    """

    plan: PlanContents
    setting: str | int | None = None
    inputs: Collection[str] = ()
    others: Sequence[Alternative] = ()

    @cached_property
    def _detail(self) -> Detail:
        return Detail.unpack(self.plan._detail)

    @cached_property
    def chosen(self) -> Alternative:
        return Alternative.of(self.setting or self._detail.setting, self.plan)

    @cached_property
    def trace(self) -> Trace:
        tensors = [
            x._replace(use=Use.ACTIVATION) if x.use == Use.ARGUMENT and x.name in self.inputs else x
            for x in self._detail.chosen.tensors
        ]
        return self._detail.chosen._replace(tensors=tensors)

    @property
    def kept(self) -> Trace:
        return self._detail.kept or self.trace

    @cached_property
    def peak_kernel(self) -> int:
        """The first kernel during which the most is alive."""
        alive = levels(self.trace)
        return alive.index(max(alive)) if alive else 0

    @property
    def peak_nodes(self) -> tuple[str, ...]:
        return self.plan.steps[self.peak_kernel].nodes if self.plan.steps else ()

    @cached_property
    def _alive_at_peak(self) -> list[PlannedTensor]:
        at = self.peak_kernel
        return [x for x in self.trace.tensors if x.offset is None or x.start <= at < x.stop]

    @property
    def largest(self) -> list[PlannedTensor]:
        return sorted(self._alive_at_peak, key=lambda x: -x.size)[:LARGEST_SHOWN]

    @cached_property
    def split(self) -> dict[str, int]:
        """The peak, part by part. Padding is what alignment and placement leave unused."""
        parts = dict.fromkeys(PARTS, 0)
        for tensor in self._alive_at_peak:
            parts[PARTS[tensor.use]] += tensor.size
        return parts | {"padding": self.plan.peak_bytes - sum(parts.values())}

    @cached_property
    def alternatives(self) -> list[Alternative]:
        """The settings to compare, `keep` and this plan among them, from the highest peak down."""
        kept = Alternative("keep", self.kept.peak_bytes, 0.0, 0, self._detail.kept_loops)
        by_setting = {x.setting: x for x in (kept, *self.others, self.chosen)}
        return sorted(by_setting.values(), key=lambda x: -x.peak_bytes)


def levels(trace: Trace) -> list[int]:
    """The bytes alive during each kernel."""
    changes = [0] * (len(trace.nanoseconds) + 1)
    for tensor in trace.tensors:
        changes[tensor.start] += tensor.size
        changes[tensor.stop] -= tensor.size
    return list(accumulate(changes[:-1]))


def format_setting(memory: str | int) -> str:
    """Writes a value of `memory` as a user would type it."""
    if isinstance(memory, str):
        return memory
    for unit, size in _UNITS.items():
        number = f"{memory / size:.4g}"
        if 1 <= float(number) < 10_000 and int(float(number) * size) == memory:
            return number + unit
    return format_bytes(memory).replace(" ", "")


def share(part: int, total: int) -> str:
    fraction = part / total if total else 0
    return "<1%" if 0 < fraction < 0.005 else f"{fraction:.0%}"
