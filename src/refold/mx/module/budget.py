"""One budget, and one plan, for the executors of several contexts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from refold.errors import BudgetError
from refold.mx.executor import Executor
from refold.plan import Plan
from refold.support.text import format_bytes


class DeviceBudget(NamedTuple):
    """The executors on one device. A budget is for a device, so they share equally what is left
    of it after the weights, the gradients and the optimizer's state."""

    counted: dict[Executor, int]  # the bytes of those arrays in each one's plan
    held: int  # and on the device, where some are the same arrays

    def allowance(self, executor: Executor, budget: int) -> int:
        return max(self.counted[executor] + (budget - self.held) // len(self.counted), 1)

    def budget_for(self, executor: Executor, allowance: int) -> int:
        return self.held + (allowance - self.counted[executor]) * len(self.counted)

    def plan(self) -> Plan:
        """Returns one plan for all the executors. Its kernels are those of the first."""
        plans = [executor.plan for executor in self.counted]
        return replace(
            plans[0],
            peak_bytes=sum(p.peak_bytes for p in plans) - sum(self.counted.values()) + self.held,
            arena_bytes=sum(plan.arena_bytes for plan in plans),
            live_bytes=sum(plan.live_bytes for plan in plans),
            extra_time=sum(plan.extra_time for plan in plans) / len(plans),
            recomputed=tuple(dict.fromkeys(chain(*[plan.recomputed for plan in plans]))),
        )


def within(
    memory: str | int, devices: Sequence[DeviceBudget], action: Callable[[Executor], object]
) -> None:
    """Calls `action` on each executor, whose new steps are planned for its share of `memory`."""
    refusals: list[tuple[int, BudgetError]] = []
    for device_budget in devices:
        for executor in device_budget.counted:
            if isinstance(memory, int):
                share = device_budget.allowance(executor, memory)
                executor._options = replace(executor._options, memory=share)
            try:
                action(executor)
            except BudgetError as error:
                refusals.append((device_budget.budget_for(executor, error.smallest_bytes), error))
    if refusals:
        smallest, cause = max(refusals, key=lambda refusal: refusal[0])
        raise BudgetError(
            f"the steps of {sum(len(each.counted) for each in devices)} contexts do not fit "
            f"in {format_bytes(int(memory))} on each device; the smallest budget found is "
            f"{smallest} bytes ({format_bytes(smallest)})",
            smallest,
        ) from cause
