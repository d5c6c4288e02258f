"""Chooses the candidate that a value of the `memory` option asks for.

A candidate is a lowering with a schedule. The lowerings are the baseline, which recomputes nothing;
the step with backward recomputing what is nearly free; and each tiling of that. One cost model
decides among them all:

- "keep" takes the baseline.
- "auto" and "sublinear" allow some extra time, and `least_memory.py` finds the lowest peak in it.
- A budget allows a peak, and `least_time.py` finds the fastest candidate within it.

A step that goes back through a scan has all those lowerings for each choice of what scans keep.
"""

from contextlib import suppress
from typing import NamedTuple

from refold.compiler.least_memory import LeastMemory, lowest_peak
from refold.compiler.least_time import BudgetSearch, fastest_within
from refold.compiler.lowerings import Lowerings
from refold.compiler.tasks import Candidate, TaskGraph
from refold.errors import BudgetError
from refold.memory import Progress
from refold.passes.recurrence.segments import KEEP_HALF
from refold.support.progress import progress

AUTO_EXTRA_TIME = 0.03
WORTH_STREAMING = 32 * 2**20  # `auto` does not look for loops in a smaller arena
MOST_AUTO_NODES = 50_000  # beyond which `auto`, being the default, spends no minutes searching
WORTH_REPLAYING = 0.2  # the least share of the peak for which `auto` replays half of a scan
PAGING_GAIN = 0.05  # the least share of the time that paging must stand to win


class Choice(NamedTuple):
    candidate: Candidate
    lowerings: Lowerings  # that it is one of


def choose(setting: str | int, lowerings: Lowerings) -> Choice:
    """Raises BudgetError if the setting is a size that no candidate fits in."""
    if setting == "keep":
        return Choice(lowerings.baseline, lowerings)
    with progress("Planning") as advance:
        if setting == "auto":
            return _automatically(lowerings, advance)
        if isinstance(setting, str):
            return _for_another_forward_pass(lowerings, advance)
        return _for_budget(setting, lowerings, advance)


def choose_schedule(setting: str | int, tasks: TaskGraph, least_extra: float = 0) -> Candidate:
    """Makes the same choice for a step that has only one lowering, as the PyTorch backend's has.

    "auto" and "sublinear" may spend at least `least_extra` seconds.
    """
    if setting == "keep":
        return tasks.keeping_all()
    with progress("Planning") as advance:
        if isinstance(setting, str):
            extra = max(_extra_seconds(setting, tasks, tasks.cost), least_extra)
            return lowest_peak(tasks, tasks.cost + extra, advance)
        search = BudgetSearch(setting, advance)
        search.attempt(tasks)
        return search.result()


def _extra_seconds(setting: str, tasks: TaskGraph, fastest: float) -> float:
    """Returns what "auto" or "sublinear" may spend on top of a step that takes `fastest`."""
    if setting == "auto":
        return AUTO_EXTRA_TIME * fastest
    return sum(task.cost for task in tasks.problem.tasks if task.stage == 0)


def _automatically(lowerings: Lowerings, advance: Progress) -> Choice:
    """A long scan is the exception to the allowance of time. What it keeps grows with its length,
    and it has nothing cheap to recompute, so it pays to replay half of it."""
    found = Choice(_within_the_allowance(lowerings, advance), lowerings)
    is_large = found.candidate.schedule.arena_bytes >= WORTH_STREAMING
    if is_large and lowerings.outline.goes_back_through_scans:
        halving = lowerings.under(KEEP_HALF)
        leaner = _within_the_allowance(halving, advance)
        if leaner.peak_bytes <= (1 - WORTH_REPLAYING) * found.candidate.peak_bytes:
            return Choice(leaner, halving)
    return found


def _within_the_allowance(lowerings: Lowerings, advance: Progress) -> Candidate:
    outline, baseline = lowerings.outline, lowerings.baseline
    if outline.nodes > MOST_AUTO_NODES and not outline.must_recompute:
        return baseline
    fastest = min(baseline.cost, lowerings.unstreamed(paged=False).cost)
    most_cost = fastest + _extra_seconds("auto", baseline.tasks, fastest)
    streams = baseline.schedule.arena_bytes >= WORTH_STREAMING
    return LeastMemory(lowerings, most_cost, advance).choose(streams)


def _for_another_forward_pass(lowerings: Lowerings, advance: Progress) -> Choice:
    baseline = lowerings.baseline
    most_cost = baseline.cost + _extra_seconds("sublinear", baseline.tasks, baseline.cost)
    found = [
        Choice(LeastMemory(each, most_cost, advance).choose(streams=True), each)
        for each in lowerings.with_each_checkpointing()
        if each is lowerings or each.unstreamed(paged=False).cost <= most_cost
    ]
    return min(found, key=lambda choice: choice.candidate.peak_bytes)


def _for_budget(budget: int, lowerings: Lowerings, advance: Progress) -> Choice:
    """Has scans keep less for as long as that may give a faster step that fits."""
    best, refusals = None, []
    for each in lowerings.with_each_checkpointing():
        if best and best.candidate.cost <= each.unstreamed(paged=False).cost:
            break
        try:
            if each.outline.mapped_bytes:
                found = _paged_if_it_pays(budget, each, advance)
            else:
                found = fastest_within(budget, each, advance, paged=False)
        except BudgetError as refusal:
            refusals.append(refusal)
            continue
        if best is None or found.cost < best.candidate.cost:
            best = Choice(found, each)
        if found is each.baseline:
            break
    if best is None:
        raise min(refusals, key=lambda refusal: refusal.smallest_bytes)
    return best


def _paged_if_it_pays(budget: int, lowerings: Lowerings, advance: Progress) -> Candidate:
    """Paging costs a few percent, which the memory that it frees must win back."""
    outline, resident = lowerings.outline, None
    # With less to spare than paging would free, a search that keeps the weights is not worthwhile.
    spare_bytes = budget - outline.tensor_bytes
    if spare_bytes >= outline.mapped_bytes or lowerings.baseline.peak_bytes <= budget:
        with suppress(BudgetError):
            resident = fastest_within(budget, lowerings, advance, paged=False)
    if resident is None:
        return fastest_within(budget, lowerings, advance, paged=True)
    if resident.cost > lowerings.unstreamed(paged=False).cost * (1 + PAGING_GAIN):
        with suppress(BudgetError):
            paged = fastest_within(budget, lowerings, advance, paged=True)
            if paged.cost < resident.cost:
                return paged
    return resident
