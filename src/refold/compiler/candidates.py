"""What each value of the `memory` option asks of the planner.

The candidates are the step as it is, recomputing nothing; the step with backward recomputing what
is nearly free; and each way to stream that. One cost model decides among them all.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property

from refold import memory
from refold.compiler.lowerings import Lowerings, Tiling
from refold.compiler.tasks import Candidate, TaskGraph
from refold.errors import BudgetError
from refold.memory.terms import blame, budget_error, spare_seconds
from refold.progress import progress

WORTH_STREAMING = 32 * 2**20  # `auto` does not look for loops in a smaller arena
MOST_AUTO_NODES = 50_000  # beyond which `auto`, being the default, spends no minutes searching
CACHE_GAIN = 0.04  # the share of the time that slices may win back by staying in the cache
PAGING_GAIN = 0.05  # the least share of the time that paging must stand to win
ROOMY = 2  # how much smaller a little recomputation makes an arena
MOST_SHRINKING = 4  # how much smaller recomputation is hoped to make the arena of a loop


def choose(setting: str | int, lowerings: Lowerings) -> Candidate:
    if setting == "keep":
        return lowerings.baseline
    with progress("Planning") as advance:
        resident = _Chooser(lowerings, advance, paged=False)
        if isinstance(setting, int) and lowerings.outline.mapped_bytes:
            return _paged_if_it_pays(setting, resident, _Chooser(lowerings, advance, paged=True))
        return resident.choose(setting)


def _paged_if_it_pays(budget: int, resident: "_Chooser", paged: "_Chooser") -> Candidate:
    """Paging costs a few percent, which the room that it leaves must win back."""
    outline = resident.lowerings.outline
    found, room = None, budget - outline.tensor_bytes
    if room >= outline.mapped_bytes or resident.baseline.peak_bytes <= budget:
        with suppress(BudgetError):
            found = resident.choose(budget)
    if found and found.cost <= resident.whole.cost * (1 + PAGING_GAIN):
        return found
    try:
        return min(filter(None, [found, paged.choose(budget)]), key=lambda x: x.cost)
    except BudgetError:
        if found is None:
            raise
        return found


@dataclass
class _Chooser:
    lowerings: Lowerings
    advance: Callable[[float], None]
    paged: bool

    def choose(self, setting: str | int) -> Candidate:
        if isinstance(setting, int):
            return self._within_budget(setting)
        is_huge = self.lowerings.outline.nodes > MOST_AUTO_NODES
        if setting == "auto" and is_huge and not self._must_recompute:
            return self.baseline
        fastest, streams = self.baseline.cost, True
        if setting == "auto":
            fastest = min(fastest, self.whole.cost)
            streams = self.baseline.schedule.arena_bytes >= WORTH_STREAMING
        spare = spare_seconds(setting, self.baseline.tasks.problem, fastest)
        return self._leanest(fastest + spare, streams)

    @property
    def baseline(self) -> Candidate:
        return self.lowerings.baseline

    @cached_property
    def whole(self) -> TaskGraph:
        return self.lowerings.whole(self.paged)

    @property
    def _must_recompute(self) -> bool:
        return self.lowerings.outline.must_recompute

    def _least_cost(self, tiling: Tiling) -> float:
        """A guess from below, which saves lowering most ways to stream."""
        return self.whole.cost * (1 - CACHE_GAIN) + tiling.overhead_seconds

    # The lowest peak for a time

    def _leanest(self, most_cost: float, streams: bool) -> Candidate:
        found = [self.baseline] * (self.baseline.cost <= most_cost and not self._must_recompute)
        if self.whole.cost <= most_cost or not found:
            found.append(self._spend(self.whole, most_cost))
        for tilings in self.lowerings.ways() if streams else ():
            # The finest slices that the cache might pay for, else the finest that need no gift.
            limits = most_cost, most_cost - CACHE_GAIN * self.whole.cost
            finest = [[s for s in tilings if self._least_cost(s) <= limit][-1:] for limit in limits]
            for tiling in dict.fromkeys(finest[0] + finest[1]):
                tasks = self.lowerings.streamed(tiling, self.paged)
                if tasks.cost <= most_cost:
                    found.append(self._spend(tasks, most_cost))
                    break
        return min(found, key=lambda candidate: candidate.peak_bytes)

    def _spend(self, tasks: TaskGraph, most_cost: float) -> Candidate:
        """Spends the spare time on repeats: in the loops if they set the peak, then outside."""
        if tasks.bodies and 2 * _largest_body(tasks) > memory.keep(tasks.problem).arena_bytes:
            share = max(most_cost - tasks.cost, 0) / tasks.cost

            def lean(body: memory.Problem, _: int) -> memory.Schedule:
                return memory.leanest(body, share * sum(task.cost for task in body.tasks))

            tasks = tasks.with_bodies(lean)
        spare = max(most_cost - tasks.cost, 0)
        return Candidate(tasks, memory.leanest(tasks.problem, spare, self.advance))

    # The least time for a peak

    def _within_budget(self, budget: int) -> Candidate:
        search = _BudgetSearch(budget, self.advance)
        if self.baseline.peak_bytes <= budget and not self._must_recompute:
            search.fitting.append(self.baseline)
        # What needs few repeats is quick to plan, and then cuts short the search for the others.
        room = budget - self.whole.outside_bytes
        if is_roomy := self.baseline.schedule.arena_bytes <= ROOMY * room:
            search.attempt(self.whole)
        for tilings in self.lowerings.ways():
            self._refine(tilings, search)
        if not is_roomy:
            search.attempt(self.whole)
        if not search.fitting:
            tasks = self.lowerings.frugal(self.paged)
            if _least_peak(tasks) < _least_peak(self.whole):
                search.attempt(tasks)
        if search.fitting:
            return min(search.fitting, key=lambda candidate: candidate.cost)
        smallest, floor, tasks = search.lowest_floor()
        smallest = smallest if self._must_recompute else min(smallest, self.baseline.peak_bytes)
        raise _refusal(budget, smallest, floor, tasks)

    def _refine(self, tilings: list[Tiling], search: "_BudgetSearch") -> None:
        """Begins with slices that need few repeats. Tries finer ones and then coarser ones, for as
        long as they might be faster than what fits."""
        room = search.budget - self.whole.outside_bytes

        @cache
        def lowered(level: int) -> TaskGraph:
            return self.lowerings.streamed(tilings[level], self.paged)

        @cache
        def fits(level: int) -> bool:
            ways = self._with_smaller_bodies(lowered(level), search, room, level == finest)
            return any(map(search.attempt, ways))

        def try_finer(levels: list[int]) -> bool:
            """Whether any but the first was the best so far."""
            has_fitted = has_gained = is_too_slow = False
            for level in levels:
                best_so_far, is_later = search.best_cost, level > levels[0]
                if self._least_cost(tilings[level]) >= best_so_far:
                    break
                if is_too_slow and not tilings[level].is_cached:
                    continue  # only the cache can make finer slices faster
                if is_too_slow := lowered(level).cost >= best_so_far:
                    if tilings[level].is_cached:
                        break
                elif fits(level):
                    has_gained |= is_later and search.best_cost < best_so_far
                    if search.best_cost <= 1.001 * lowered(level).cost:
                        break  # with no repeats, so finer slices have none to save
                    if has_fitted and search.best_cost >= best_so_far:
                        break  # they have begun to cost more than they save
                    has_fitted = True
                elif not search.fitting and not fits(finest):
                    break
            return has_gained

        def try_coarser(levels: list[int]) -> None:
            for level in reversed(levels):
                best_so_far = search.best_cost
                if self._least_cost(tilings[level]) < best_so_far > lowered(level).cost:
                    fits(level)
                    if search.best_cost >= best_so_far:
                        break  # their repeats cost more than they save

        finest = len(tilings) - 1
        levels = [n for n in range(finest) if self._fits_in(tilings[n], room, MOST_SHRINKING)]
        start = sum(not self._fits_in(tilings[level], room // 2, 1) for level in levels)
        levels.append(finest)
        while start and self._least_cost(tilings[levels[start]]) >= search.best_cost:
            start -= 1
        if not try_finer(levels[start:]) and search.fitting:
            try_coarser(levels[:start])

    def _fits_in(self, tiling: Tiling, room: int, shrinking: int) -> bool:
        """A guess at whether each body does, if recomputation can shrink it so much."""
        arena = self.baseline.schedule.arena_bytes
        return all(
            share * max(largest, min(hidden / 2, arena) / shrinking) <= room
            for share, largest, hidden in tiling.regions
        )

    def _with_smaller_bodies(
        self, quick: TaskGraph, search: "_BudgetSearch", room: int, to_the_floor: bool
    ) -> Iterator[TaskGraph]:
        """The same loops with their bodies planned in ways that might fit, the fastest first."""

        def fitted(body: memory.Problem, times: int) -> memory.Schedule:
            extra_cost = (search.best_cost - quick.cost) / times
            return memory.fastest(body, for_bodies, extra_cost=extra_cost)

        arena, too_dear = memory.keep(quick.problem).arena_bytes, False
        for_bodies = room - (arena - _largest_body(quick))
        if arena > room and for_bodies > 0:
            try:
                yield quick.with_bodies(fitted)
            except (memory.DoesNotFit, memory.TooDear) as refusal:
                too_dear = isinstance(refusal, memory.TooDear)
        if 2 * _largest_body(quick) <= room or arena <= room:
            yield quick
        if to_the_floor and not too_dear:
            yield quick.with_bodies(lambda body, _: memory.leanest(body, extra_cost=1e9))


@dataclass
class _BudgetSearch:
    """What has been tried against a budget."""

    budget: int
    advance: Callable[[float], None]
    fitting: list[Candidate] = field(default_factory=list)
    _floors: list[tuple[int, memory.DoesNotFit, TaskGraph]] = field(default_factory=list)
    _hopeless: list[TaskGraph] = field(default_factory=list)

    @property
    def best_cost(self) -> float:
        return min([candidate.cost for candidate in self.fitting], default=math.inf)

    def attempt(self, tasks: TaskGraph) -> bool:
        """False if it is known not to fit."""
        if _least_peak(tasks) > self.budget:
            self._hopeless.append(tasks)
            return False
        return self._search(tasks)

    def _search(self, tasks: TaskGraph) -> bool:
        arena, extra_cost = self.budget - tasks.outside_bytes, self.best_cost - tasks.cost
        try:
            schedule = memory.fastest(tasks.problem, arena, self.advance, max(extra_cost, 0))
            found = Candidate(tasks, schedule)
            self.fitting = [min([*self.fitting, found], key=lambda candidate: candidate.cost)]
        except memory.TooDear:
            pass
        except memory.DoesNotFit as floor:
            self._floors.append((tasks.outside_bytes + floor.smallest_bytes, floor, tasks))
            return False
        return True

    def lowest_floor(self) -> tuple[int, memory.DoesNotFit, TaskGraph]:
        for tasks in sorted(self._hopeless, key=_least_peak):
            if all(_least_peak(tasks) < smallest for smallest, _, _ in self._floors):
                self._search(tasks)
        return min(self._floors, key=lambda found: found[0])


def _least_peak(tasks: TaskGraph) -> int:
    """No schedule needs less than its hungriest task does."""
    problem = tasks.problem
    sizes = [buffer.size * (buffer.home is None) for buffer in problem.buffers]
    needs = []
    for task in reversed(problem.tasks):
        for written, read in task.overwrites:  # it may lie in a caller's array, as its result does
            sizes[read] = min(sizes[read], sizes[written])
        apart = {*task.reads, *task.writes} - {read for _, read in task.overwrites}
        needs.append(task.scratch + sum(sizes[buffer] for buffer in apart))
    return tasks.outside_bytes + max(needs, default=0)


def _largest_body(tasks: TaskGraph) -> int:
    return max(body.schedule.arena_bytes for body in tasks.bodies)


def _refusal(budget: int, smallest: int, floor: memory.DoesNotFit, tasks: TaskGraph) -> BudgetError:
    rest = ""
    if smallest > tasks.outside_bytes:
        origin, task = tasks.work[floor.task].origin, tasks.problem.tasks[floor.task]
        values = [tasks.values[buffer] for buffer in floor.buffers[:3]]
        alive = [(type.nbytes, str(type), made.name) for made, type in values]
        rest = blame(origin.stage.name.lower(), origin.name, task.scratch, alive)
    fixed = "Arguments, states, gradients and outputs"
    return budget_error(budget, smallest, fixed, tasks.outside_bytes, rest)
