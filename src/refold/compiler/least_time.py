"""Finds the fastest candidate whose peak fits in a budget.

Lowering a tiling and scheduling it are both slow. So likely candidates go first, and the time of
the best so far then rules out most of the others.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from refold import memory
from refold.compiler.lowerings import Lowerings, TilingEstimate
from refold.compiler.refusal import refusal
from refold.compiler.tasks import Candidate, TaskGraph
from refold.memory import DoesNotFit, Problem, Progress, Schedule, TooDear

EASY_SHRINKING = 2  # how many times smaller a little recomputation makes an arena
MOST_SHRINKING = 4  # how many times smaller much recomputation is hoped to make a loop's arena
UNLIMITED_SECONDS = 1e9
SLOW_TO_SEARCH = 1000  # tasks, for which the planner takes several seconds
LEAST_GAIN = 0.01  # the share of a step's time that is worth such a search
AMPLE_MAPS = 16  # an arena that holds so many of one sample's largest map has little use for strips
FITTINGS = 4  # attempts to bring strips within the arena, since their size is at first a guess


def fastest_within(budget: int, lowerings: Lowerings, advance: Progress, paged: bool) -> Candidate:
    """Raises BudgetError if nothing fits."""
    baseline = None if lowerings.outline.must_recompute else lowerings.baseline
    search = BudgetSearch(budget, advance, baseline)
    unstreamed = lowerings.unstreamed(paged)
    # What needs few repeats is quick to plan, and then cuts short the search for the others.
    arena_limit = budget - unstreamed.outside_bytes
    is_easy = lowerings.baseline.schedule.arena_bytes <= EASY_SHRINKING * arena_limit
    if is_easy:
        search.attempt(unstreamed)
    is_cramped = arena_limit < AMPLE_MAPS * lowerings.outline.map_bytes
    if lowerings.allows_strips and is_cramped and (baseline is None or search.best is not baseline):
        _attempt_strips(search, lowerings, arena_limit, paged)
    for tilings in sorted(lowerings.partitions(), key=lambda each: each[0].overhead_seconds):
        _SliceSearch(search, lowerings, tilings, paged).run()
    if not is_easy:
        search.attempt(unstreamed)
    if search.best is None:
        last_resort = lowerings.fused_for_memory(paged)
        if _peak_bound(last_resort) < _peak_bound(unstreamed):
            search.attempt(last_resort)
    if search.best is None and lowerings.allows_strips:
        if not is_cramped:
            _attempt_strips(search, lowerings, arena_limit, paged)
        # These do not depend on the budget, so the floor that a refusal names is accepted.
        if search.best is None and (tasks := lowerings.leanest_strips(math.inf, paged)):
            search.attempt(tasks)
    return search.result()


def _attempt_strips(search: "BudgetSearch", lowerings: Lowerings, arena: int, paged: bool) -> None:
    """Strips choose their own repeats, so those that need too much are chosen again for less."""
    # What a library allocates for a whole picture may exceed any budget, but shrinks with a strip.
    arena = max(arena, (arena + lowerings.unstreamed(paged).working_bytes) // 2)
    room = arena
    for fitting in range(1, FITTINGS + 1):
        tasks = lowerings.fastest_strips(arena, room, paged) if room > 0 else None
        if tasks is None or tasks.cost >= search.best_cost:
            return
        excess = tasks.keeping_all().peak_bytes - search.budget
        if excess <= 0 or fitting == FITTINGS:
            search.attempt(tasks)
            return
        room -= excess * room // (room + tasks.working_bytes) + fitting * room // 100


class _Misfit(NamedTuple):
    """A lowering that the planner could not fit in the budget."""

    tasks: TaskGraph
    floor: DoesNotFit

    @property
    def peak_bytes(self) -> int:
        return self.tasks.outside_bytes + self.floor.smallest_bytes


class BudgetSearch:
    """Remembers the fastest candidate that fits a budget, and the lowerings that do not fit."""

    def __init__(self, budget: int, advance: Progress, baseline: Candidate | None = None) -> None:
        self.budget, self._advance, self._baseline = budget, advance, baseline
        self.best = baseline if baseline and baseline.peak_bytes <= budget else None
        self._misfits: list[_Misfit] = []
        self._hopeless: list[TaskGraph] = []  # not searched, since one task alone is too large

    @property
    def best_cost(self) -> float:
        return self.best.cost if self.best else math.inf

    def attempt(self, tasks: TaskGraph) -> bool:
        """Looks for a schedule that beats the best. Returns False if none can fit at all."""
        if _peak_bound(tasks) > self.budget:
            self._hopeless.append(tasks)
            return False
        return self._is_unpromising(tasks) or self._schedule(tasks)

    def _is_unpromising(self, tasks: TaskGraph) -> bool:
        """Spares a slow search, unless what these tasks free may save enough of the best's repeats.

        The last bytes that repeats free are taken to cost twice as much as the average byte.
        """
        if self.best is None or len(tasks.problem.tasks) < SLOW_TO_SEARCH:
            return False
        known = self.best.tasks
        old, new = (x.keeping_all().peak_bytes - self.budget for x in (known, tasks))
        if min(old, new) <= 0:
            return False
        saved = 2 * (self.best_cost - known.cost) * (1 - new / old)
        return saved - (tasks.cost - known.cost) < LEAST_GAIN * self.best_cost

    def result(self) -> Candidate:
        """Returns the best candidate, or raises a BudgetError with the lowest peak found."""
        if self.best:
            return self.best
        for tasks in sorted(self._hopeless, key=_peak_bound):  # one may still have the lowest floor
            if all(_peak_bound(tasks) < misfit.peak_bytes for misfit in self._misfits):
                self._schedule(tasks)
        lowest = min(self._misfits, key=lambda misfit: misfit.peak_bytes)
        smallest = lowest.peak_bytes
        if self._baseline:
            smallest = min(smallest, self._baseline.peak_bytes)
        raise refusal(self.budget, smallest, lowest.tasks, lowest.floor)

    def _schedule(self, tasks: TaskGraph) -> bool:
        arena_limit = self.budget - tasks.outside_bytes
        extra_cost = max(self.best_cost - tasks.cost, 0)
        try:
            schedule = memory.fastest(tasks.problem, arena_limit, self._advance, extra_cost)
        except TooDear:
            return True
        except DoesNotFit as floor:
            self._misfits.append(_Misfit(tasks, floor))
            return False
        if (found := Candidate(tasks, schedule)).cost < self.best_cost:
            self.best = found
        return True


class _SliceSearch:
    """Looks for the best size of slices for one partition into loops.

    Coarse slices need more repeats to fit, and fine ones have more overhead. It begins with slices
    that should need few repeats, and walks to finer and then to coarser ones while that may pay.
    A *level* is a position in `tilings`, which go from coarse to fine.
    """

    def __init__(
        self, search: BudgetSearch, lowerings: Lowerings, tilings: list[TilingEstimate], paged: bool
    ) -> None:
        self._search, self._lowerings, self._tilings = search, lowerings, tilings
        self._paged, self._finest = paged, len(tilings) - 1
        self._arena_limit = search.budget - lowerings.unstreamed(paged).outside_bytes
        self._lowered: dict[int, TaskGraph] = {}
        self._attempted: dict[int, bool] = {}

    def run(self) -> None:
        limit = self._arena_limit
        levels = [n for n in range(self._finest) if self._body_guess(n, MOST_SHRINKING) <= limit]
        start = len([n for n in levels if self._body_guess(n, shrinking=1) > limit // 2])
        levels.append(self._finest)
        while start and self._cost_bound(levels[start]) >= self._search.best_cost:
            start -= 1
        finer_was_better = self._walk_finer(levels[start:])
        if self._search.best and not finer_was_better:
            self._walk_coarser(levels[:start])

    def _walk_finer(self, levels: list[int]) -> bool:
        """Returns whether any level but the first beat the best so far."""
        search = self._search
        one_has_fitted = finer_was_better = last_was_too_slow = False
        for level in levels:
            best_before, fits_cache = search.best_cost, self._tilings[level].fits_cache
            if self._cost_bound(level) >= best_before:
                break
            if last_was_too_slow and not fits_cache:
                continue  # only the cache can make finer slices faster
            last_was_too_slow = self._tasks(level).cost >= best_before
            if last_was_too_slow:
                if fits_cache:
                    break
            elif self._attempt(level):
                is_better = search.best_cost < best_before
                if is_better and level != levels[0]:
                    finer_was_better = True
                if search.best_cost <= 1.001 * self._tasks(level).cost:
                    break  # it needs no repeats, so finer slices have none to save
                if one_has_fitted and not is_better:
                    break  # finer slices have begun to cost more than they save
                one_has_fitted = True
            elif search.best is None and not self._attempt(self._finest):
                break  # if the finest do not fit, none will
        return finer_was_better

    def _walk_coarser(self, levels: list[int]) -> None:
        for level in reversed(levels):
            best_before = self._search.best_cost
            if self._cost_bound(level) < best_before and self._tasks(level).cost < best_before:
                self._attempt(level)
                if self._search.best_cost >= best_before:
                    break  # their repeats cost more than they save

    def _cost_bound(self, level: int) -> float:
        return self._lowerings.cost_bound(self._tilings[level], self._paged)

    def _body_guess(self, level: int, shrinking: int) -> float:
        """Guesses the bytes that the largest body needs, if recomputation shrinks it so many times.

        About half of a loop's values are alive at once, and never less than the largest.
        """
        arena = self._lowerings.baseline.schedule.arena_bytes
        return max(
            loop.slice_share * max(loop.largest_bytes, min(loop.total_bytes / 2, arena) / shrinking)
            for loop in self._tilings[level].loops
        )

    def _tasks(self, level: int) -> TaskGraph:
        if level not in self._lowered:
            self._lowered[level] = self._lowerings.streamed(self._tilings[level], self._paged)
        return self._lowered[level]

    def _attempt(self, level: int) -> bool:
        """Offers a level to the search, once. Returns False if it cannot fit at all."""
        if level not in self._attempted:
            self._attempted[level] = any(map(self._search.attempt, self._body_schedules(level)))
        return self._attempted[level]

    def _body_schedules(self, level: int) -> Iterator[TaskGraph]:
        """Yields the level's tasks with up to three schedules for the bodies of their loops."""
        tasks, limit = self._tasks(level), self._arena_limit
        arena = memory.keep(tasks.problem).arena_bytes
        body_limit = limit - (arena - tasks.largest_body_bytes)

        def fitted(body: Problem, times: int) -> Schedule:
            extra_cost = (self._search.best_cost - tasks.cost) / times
            return memory.fastest(body, body_limit, extra_cost=extra_cost)

        # 1. The bodies repeat just enough for the rest of the step to repeat nothing.
        repeats_are_too_slow = False
        if arena > limit and body_limit > 0:
            try:
                yield tasks.with_bodies(fitted)
            except DoesNotFit:
                pass
            except TooDear:
                repeats_are_too_slow = True
        # 2. The bodies repeat nothing.
        if 2 * tasks.largest_body_bytes <= limit or arena <= limit:
            yield tasks
        # 3. The bodies are as small as can be, which gives the floor.
        if level == self._finest and not repeats_are_too_slow:
            yield tasks.with_bodies(lambda body, _: memory.leanest(body, UNLIMITED_SECONDS))


def _peak_bound(tasks: TaskGraph) -> int:
    """Returns the peak of the task that needs the most by itself. No schedule needs less."""
    problem = tasks.problem
    sizes = [buffer.size if buffer.home is None else 0 for buffer in problem.buffers]
    needs = []
    for task in reversed(problem.tasks):
        for written, read in task.overwrites:  # it may lie in a caller's array, as its result does
            sizes[read] = min(sizes[read], sizes[written])
        distinct = {*task.reads, *task.writes} - {read for _, read in task.overwrites}
        needs.append(task.scratch + sum(sizes[buffer] for buffer in distinct))
    return tasks.outside_bytes + max(needs, default=0)
