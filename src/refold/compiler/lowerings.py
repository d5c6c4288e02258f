"""The ways to turn one step into tasks. None depends on the budget, so each is made when it is
first wanted, and then remembered. With all that it needs in the cache, a new budget runs no pass.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

from refold.collector import collect_young
from refold.compiler.memo import Memo
from refold.compiler.task_maker import TaskMaker
from refold.compiler.tasks import Candidate, TaskGraph
from refold.ir.constants import Constant
from refold.ir.loop import Loop
from refold.ir.step import Role, Signature, Step
from refold.passes.manager import Pass, on_graph, run_passes
from refold.passes.paging import with_paged_weights
from refold.passes.streaming.loops import Streaming, ways_to_stream

_T = TypeVar("_T")


class Prepared(NamedTuple):
    """A step whose forward values are settled, and the ways on from there."""

    step: Step
    packing: Pass  # for the baseline alone
    plain: TaskMaker
    lean: TaskMaker
    frugal: TaskMaker  # the last resort, which fuses for memory and not for speed


class Outline(NamedTuple):
    """What is needed of the step itself."""

    signature: Signature
    constants: tuple[Constant, ...]
    nodes: int
    must_recompute: bool  # a node has the hint to be recomputed, which rules out the baseline
    tensor_bytes: int
    mapped_bytes: int


class Tiling(NamedTuple):
    """A way to stream, at one size of slices."""

    way: int
    level: int
    overhead_seconds: float
    is_cached: bool  # every slice stays in the cache
    regions: tuple[tuple[float, int, int], ...]  # a slice's share; the most and all bytes hidden


@dataclass
class Lowerings:
    prepare: Callable[[], Prepared]
    memo: Memo
    streams: bool
    _streamings: list[list[Streaming]] = field(default_factory=list)  # of the ways found so far

    @cached_property
    def outline(self) -> Outline:
        def work() -> Outline:
            step = self._prepared.step
            nodes = step.graph.nodes
            hinted = any(node.origin.remat_hint for node in nodes)
            sizes = step.tensor_bytes, step.bytes_with(Role.MAPPED)
            return Outline(step.signature, step.constants, len(nodes), hinted, *sizes)

        return self.memo.recall("outline", work, always=True)

    @cached_property
    def baseline(self) -> Candidate:
        """It recomputes nothing."""

        def work() -> Candidate:
            step = run_passes(self._summed, self._prepared.packing)
            return self._prepared.plain.fused(step).keeping_all()

        return self.memo.recall("baseline", work)

    def whole(self, paged: bool) -> TaskGraph:
        """Backward recomputes what is nearly free, and nothing is streamed."""

        def work() -> TaskGraph | None:
            lean = self._prepared.lean
            step = run_passes(_paging(self._summed, paged), *lean.savings)
            is_plain = step is self._summed and not any(
                node.origin.remat_hint is not None or isinstance(node.op, Loop)
                for node in step.graph.nodes
            )
            return None if is_plain and not self.baseline.tasks.ends.packs else lean.fused(step)

        return self._recall(("whole", paged), work) or self.baseline.tasks

    def frugal(self, paged: bool) -> TaskGraph:
        def work() -> TaskGraph:
            return self._prepared.frugal.tasks(_paging(self._prepared.step, paged))

        return self._recall(("frugal", paged), work)

    def streamed(self, tiling: Tiling, paged: bool) -> TaskGraph:
        def work() -> TaskGraph:
            stream = on_graph(self._way(tiling.way)[tiling.level].stream)
            return self._prepared.lean.tasks(
                run_passes(_paging(self._prepared.step, paged), stream)
            )

        return self._recall(("streamed", tiling.way, tiling.level, paged), work)

    def ways(self) -> Iterator[list[Tiling]]:
        """For each way to stream, its sizes of slices from coarse to fine."""
        for way in itertools.count() if self.streams else ():
            if not (tilings := self.memo.recall(("way", way), partial(self._tilings, way), True)):
                return
            yield tilings

    def _recall(self, name: object, work: Callable[[], _T]) -> _T:
        tasks = self.memo.recall(name, work)
        collect_young()  # the graphs that it went through
        return tasks

    @cached_property
    def _prepared(self) -> Prepared:
        prepared = self.prepare()
        collect_young()
        return prepared

    @cached_property
    def _summed(self) -> Step:
        return run_passes(self._prepared.step, *self._prepared.plain.sums)

    @cached_property
    def _more_ways(self) -> Iterator[list[Streaming]]:
        return ways_to_stream(self._prepared.step)

    def _way(self, way: int) -> list[Streaming]:
        while len(self._streamings) <= way:
            self._streamings.append(next(self._more_ways, []))
        return self._streamings[way]

    def _tilings(self, way: int) -> list[Tiling]:
        tilings, target = [], self._prepared.lean.kernels.target
        for level, streaming in enumerate(self._way(way)):
            multiply_adds, moved = streaming.overheads
            regions = tuple(
                (streaming.slice_size(x) / x.extent, max(x.hidden), sum(x.hidden))
                for x in streaming.partition.regions
            )
            overhead = target.seconds(multiply_adds, 0, moved)
            is_cached = all(share * most <= target.cached_bytes for share, most, _ in regions)
            tilings.append(Tiling(way, level, overhead, is_cached, regions))
        return tilings


def _paging(step: Step, paged: bool) -> Step:
    return with_paged_weights(step) if paged else step
