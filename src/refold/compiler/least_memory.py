"""Finds the candidate with the lowest peak among those that take at most a given time."""

from dataclasses import dataclass

from refold import memory
from refold.compiler.lowerings import CACHE_GAIN, Lowerings, TilingEstimate
from refold.compiler.tasks import Candidate, TaskGraph
from refold.memory import Problem, Progress, Schedule

WORTH_SWEEPING = 16 * 2**20  # bytes in one sample of a feature map; with less, slices serve
SWEEPING_ATTEMPTS = 3  # at strips within the time, since theirs is at first a guess


def lowest_peak(tasks: TaskGraph, most_cost: float, advance: Progress) -> Candidate:
    """Spends the time that is left on repeats: in the loops if they set the peak, then outside."""
    if tasks.bodies and 2 * tasks.largest_body_bytes > memory.keep(tasks.problem).arena_bytes:
        share = max(most_cost - tasks.cost, 0) / tasks.cost

        def with_its_share(body: Problem, _times: int) -> Schedule:
            return memory.leanest(body, share * sum(task.cost for task in body.tasks))

        tasks = tasks.with_bodies(with_its_share)
    extra_cost = max(most_cost - tasks.cost, 0)
    return Candidate(tasks, memory.leanest(tasks.problem, extra_cost, advance))


@dataclass
class LeastMemory:
    """Compares the baseline, the unstreamed lowering, one tiling of each partition, and strips."""

    lowerings: Lowerings
    most_cost: float
    advance: Progress

    def choose(self, streams: bool) -> Candidate:
        lowerings, found = self.lowerings, []
        if lowerings.baseline.cost <= self.most_cost and not lowerings.outline.must_recompute:
            found.append(lowerings.baseline)
        unstreamed = lowerings.unstreamed(paged=False)
        if unstreamed.cost <= self.most_cost or not found:
            found.append(lowest_peak(unstreamed, self.most_cost, self.advance))
        if streams:
            for tilings in lowerings.partitions():
                if tasks := self._finest_affordable(tilings):
                    found.append(lowest_peak(tasks, self.most_cost, self.advance))
            if tasks := self._affordable_strips():
                found.append(lowest_peak(tasks, self.most_cost, self.advance))
        return min(found, key=lambda candidate: candidate.peak_bytes)

    def _affordable_strips(self) -> TaskGraph | None:
        lowerings = self.lowerings
        if not lowerings.allows_strips or lowerings.outline.map_bytes < WORTH_SWEEPING:
            return None
        spare = self.most_cost - lowerings.unstreamed(paged=False).cost
        for _ in range(SWEEPING_ATTEMPTS):
            tasks = lowerings.leanest_strips(spare, paged=False)
            if tasks is None or tasks.cost <= self.most_cost:
                return tasks
            spare -= 1.25 * (tasks.cost - self.most_cost)
        return None

    def _finest_affordable(self, tilings: list[TilingEstimate]) -> TaskGraph | None:
        """Tries the finest slices that would fit the time if the cache sped them up, and then the
        finest that fit without a cache speed-up."""
        speed_up = CACHE_GAIN * self.lowerings.unstreamed(paged=False).cost
        tried = None
        for limit in self.most_cost, self.most_cost - speed_up:
            hopeful = [x for x in tilings if self.lowerings.cost_bound(x, paged=False) <= limit]
            if hopeful and hopeful[-1] != tried:
                tried = hopeful[-1]
                tasks = self.lowerings.streamed(tried, paged=False)
                if tasks.cost <= self.most_cost:
                    return tasks
        return None
