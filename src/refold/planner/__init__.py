"""What to recompute, in which order, and at which offset. Knows only sizes, costs and edges."""

from refold.planner.checker import check
from refold.planner.cut import cheapest_cut
from refold.planner.live_ranges import LiveRange, find_live_ranges
from refold.planner.problem import ALIGNMENT, Address, Buffer, Problem, Repeat, Run, Schedule, Task
from refold.planner.scheduling import DoesNotFit, TooDear, fastest, keep, leanest

__all__ = [
    "ALIGNMENT",
    "Address",
    "Buffer",
    "DoesNotFit",
    "LiveRange",
    "Problem",
    "Repeat",
    "Run",
    "Schedule",
    "Task",
    "TooDear",
    "cheapest_cut",
    "check",
    "fastest",
    "find_live_ranges",
    "keep",
    "leanest",
]
