"""The lowerings of one step: the task graphs that the passes can make of it.

None depends on the budget, so each is made when it is first wanted, and then remembered. With all
that it needs in the cache, a new budget runs no pass.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from refold import cache
from refold.codegen.kernel_cache import KernelCache
from refold.compiler.memo import Memo
from refold.compiler.task_maker import KernelMeter, TaskMaker
from refold.compiler.tasks import Candidate, TaskGraph
from refold.ir.constants import Constant
from refold.ir.loop import Loop
from refold.ir.recurrence import LoopGradient
from refold.ir.step import Role, Signature, Step
from refold.passes.pipeline import CandidatePasses, Strategy, settle_forward_values
from refold.passes.recurrence.segments import CHECKPOINTINGS, KEEP_ALL, Checkpointing
from refold.passes.streaming.strips.tilings import StripPlanner, StripTiling, largest_map_bytes
from refold.passes.streaming.tilings import LoopTiling, find_tilings
from refold.settings import Options
from refold.support.collector import collect_young

CACHE_GAIN = 0.04  # the share of the time that slices may win back by staying in the CPU's cache
WORTH_STRIPS = 4 * 2**20  # bytes in one sample of a feature map, below which none are tried

_T = TypeVar("_T")


class Outline(NamedTuple):
    """The facts about a step that the compiler needs even when it runs no pass."""

    signature: Signature
    constants: tuple[Constant, ...]
    nodes: int
    must_recompute: bool  # a node has the hint to be recomputed, which rules out the baseline
    tensor_bytes: int
    mapped_bytes: int
    goes_back_through_scans: bool
    map_bytes: int  # the most that one sample of a large picture takes, beside a window


class LoopEstimate(NamedTuple):
    """The sizes of the values that one loop keeps in slices."""

    slice_share: float  # the fraction of each that one slice holds
    largest_bytes: int  # of the largest, unsliced
    total_bytes: int  # of them all, unsliced


class TilingEstimate(NamedTuple):
    """What is known of a tiling before it is lowered, which takes far longer."""

    partition: int  # which of the step's partitions into loops it uses
    level: int  # 0 has the coarsest slices
    overhead_seconds: float
    fits_cache: bool  # every slice stays in the processor's cache
    loops: tuple[LoopEstimate, ...]


class Lowerings:
    """With `paged`, a method gives the lowering in which frozen weights stay in their files."""

    def __init__(
        self,
        build: Callable[[], Step],
        options: Options,
        kernels: KernelCache[Any],
        memo: Memo,
        checkpointing: Checkpointing = KEEP_ALL,
    ) -> None:
        self._checkpointing = checkpointing
        self._build, self._options, self._memo = build, options, memo
        self._target, self._meter = kernels.target, KernelMeter(kernels)
        self._unstreamed: dict[bool, TaskGraph] = {}
        self._tilings_found: list[list[LoopTiling]] = []  # for each partition

    @cached_property
    def outline(self) -> Outline:
        def work() -> Outline:
            step = self._passes.step
            return Outline(
                step.signature,
                step.constants,
                len(step.graph.nodes),
                any(node.origin.remat_hint for node in step.graph.nodes),
                step.tensor_bytes,
                step.bytes_with(Role.MAPPED),
                any(isinstance(node.op, LoopGradient) for node in self._build().graph.nodes),
                largest_map_bytes(step.graph),
            )

        return self._memo.recall("outline", work, always=True)

    @cached_property
    def baseline(self) -> Candidate:
        """The candidate that recomputes nothing."""
        return self._memo.recall("baseline", lambda: self._lower(Strategy()).keeping_all())

    def under(self, checkpointing: Checkpointing) -> "Lowerings":
        """Returns the lowerings of the same step in which scans keep that much."""
        if checkpointing == self._checkpointing:
            return self
        memo = self._memo._replace(key=cache.key_for(self._memo.key, checkpointing))
        return Lowerings(self._build, self._options, self._meter.cache, memo, checkpointing)

    def with_each_checkpointing(self) -> Iterator["Lowerings"]:
        """Yields these, and then the lowerings in which scans keep less and less."""
        return map(
            self.under, CHECKPOINTINGS if self.outline.goes_back_through_scans else [KEEP_ALL]
        )

    def unstreamed(self, paged: bool) -> TaskGraph:
        """Returns the lowering in which backward recomputes what is nearly free."""

        def work() -> TaskGraph | None:
            strategy = Strategy(recomputes=True, pages=paged)
            step = self._passes.before_fusion(strategy)
            if self._would_equal_the_baseline(step):
                return None
            return TaskMaker(self._meter, self._passes, strategy).tasks(step)

        if paged not in self._unstreamed:
            found = self._recall(("unstreamed", paged), work)
            self._unstreamed[paged] = found or self.baseline.tasks
        return self._unstreamed[paged]

    def fused_for_memory(self, paged: bool) -> TaskGraph:
        """Returns the last resort, whose readers each recompute the largest gradients."""
        strategy = Strategy(recomputes=True, pages=paged, fuses_for_memory=True)
        return self._recall(("fused for memory", paged), lambda: self._lower(strategy))

    def streamed(self, estimate: TilingEstimate, paged: bool) -> TaskGraph:
        def work() -> TaskGraph:
            tiling = self._tilings(estimate.partition)[estimate.level]
            return self._lower(Strategy(recomputes=True, pages=paged), tiling)

        return self._recall(("streamed", estimate.partition, estimate.level, paged), work)

    def partitions(self) -> Iterator[list[TilingEstimate]]:
        """Yields, for each partition of the step into loops, its tilings from coarse to fine."""
        if not self._options.stream:
            return
        for partition in itertools.count():
            work = partial(self._estimates, partition)
            if not (estimates := self._memo.recall(("partition", partition), work, always=True)):
                return
            yield estimates

    @property
    def allows_strips(self) -> bool:
        return self._options.stream and self.outline.map_bytes >= WORTH_STRIPS

    def fastest_strips(self, arena_bytes: int, room: int, paged: bool) -> TaskGraph | None:
        """Returns the fastest lowering in strips for that arena, of those guessed to fit `room`."""
        return self._recall(
            ("fastest strips", arena_bytes, room, paged),
            lambda: self._lower_strips(self._strips.fastest(arena_bytes, room), paged),
        )

    def leanest_strips(self, extra_seconds: float, paged: bool) -> TaskGraph | None:
        """Returns the smallest lowering in strips that is guessed to add at most that time."""
        return self._recall(
            ("leanest strips", extra_seconds, paged),
            lambda: self._lower_strips(self._strips.leanest(extra_seconds), paged),
        )

    def cost_bound(self, estimate: TilingEstimate, paged: bool) -> float:
        """Guesses a tiling's time from below, so that most tilings need never be lowered."""
        return self.unstreamed(paged).cost * (1 - CACHE_GAIN) + estimate.overhead_seconds

    def _lower(self, strategy: Strategy, tiling: LoopTiling | None = None) -> TaskGraph:
        step = self._passes.before_fusion(strategy, tiling)
        return TaskMaker(self._meter, self._passes, strategy).tasks(step)

    def _lower_strips(self, tiling: StripTiling | None, paged: bool) -> TaskGraph | None:
        if tiling is None:
            return None
        passes, strategy = self._passes_for_strips, Strategy(recomputes=True, pages=paged)
        step = passes.before_fusion(strategy, tiling)
        return TaskMaker(self._meter, passes, strategy).tasks(step)

    def _would_equal_the_baseline(self, step: Step) -> bool:
        """Whether the passes that save memory found nothing to do, so fusing again is no use."""
        if step is not self._passes.unstreamed:
            return False
        nodes = step.graph.nodes
        if any(node.origin.remat_hint is not None or isinstance(node.op, Loop) for node in nodes):
            return False  # the strategy also bears on hints and on the bodies of loops
        return not self.baseline.tasks.outside.packs

    def _recall(self, name: object, work: Callable[[], _T]) -> _T:
        tasks = self._memo.recall(name, work)
        collect_young()  # the graphs that it went through
        return tasks

    @cached_property
    def _passes(self) -> CandidatePasses:
        step = settle_forward_values(self._build(), self._target, self._checkpointing)
        collect_young()
        return CandidatePasses(step, self._target, self._options.fuse)

    @cached_property
    def _passes_for_strips(self) -> CandidatePasses:
        """A mask of dead rows would be one more whole map, so strips compute every row."""
        build, checkpointing = self._build, self._checkpointing
        step = settle_forward_values(build(), self._target, checkpointing, skips_rows=False)
        return replace(self._passes, step=step)

    @cached_property
    def _strips(self) -> StripPlanner:
        return StripPlanner(self._passes_for_strips.step, self._target)

    @cached_property
    def _further_tilings(self) -> Iterator[list[LoopTiling]]:
        return find_tilings(self._passes.step)

    def _tilings(self, partition: int) -> list[LoopTiling]:
        """Returns none once the partitions have run out."""
        while len(self._tilings_found) <= partition:
            self._tilings_found.append(next(self._further_tilings, []))
        return self._tilings_found[partition]

    def _estimates(self, partition: int) -> list[TilingEstimate]:
        estimates, target = [], self._target
        for level, tiling in enumerate(self._tilings(partition)):
            loops = tuple(
                LoopEstimate(
                    tiling.slice_size(x) / x.extent, max(x.saved_sizes), sum(x.saved_sizes)
                )
                for x in tiling.partition.loops
            )
            overhead = tiling.overhead
            seconds = target.seconds(overhead.multiply_adds, 0, overhead.moved_bytes)
            fits_cache = all(x.slice_share * x.largest_bytes <= target.cached_bytes for x in loops)
            estimates.append(TilingEstimate(partition, level, seconds, fits_cache, loops))
        return estimates
