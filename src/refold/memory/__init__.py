"""What to recompute, in which order, and at which offset. Knows only sizes, costs and edges."""

from refold.memory.checker import check
from refold.memory.cut import cheapest_cut
from refold.memory.planner import DoesNotFit, fastest, keep, leanest
from refold.memory.problem import ALIGNMENT, Address, Buffer, Problem, Repeat, Run, Schedule, Task
from refold.memory.stays import Stay, stays

__all__ = [
    "ALIGNMENT",
    "Address",
    "Buffer",
    "DoesNotFit",
    "Problem",
    "Repeat",
    "Run",
    "Schedule",
    "Stay",
    "Task",
    "cheapest_cut",
    "check",
    "fastest",
    "keep",
    "leanest",
    "stays",
]
