"""The memory planner, which decides what to recompute, in which order, and at which offset.

It knows only sizes, costs and edges.
"""

from refold.memory.checker import check
from refold.memory.cut import cheapest_cut
from refold.memory.live_ranges import Stay, stays
from refold.memory.problem import ALIGNMENT, Address, Buffer, Problem, Repeat, Run, Schedule, Task
from refold.memory.scheduling import DoesNotFit, TooDear, fastest, keep, leanest
from refold.memory.search import Progress

__all__ = [
    "ALIGNMENT",
    "Address",
    "Buffer",
    "DoesNotFit",
    "Problem",
    "Progress",
    "Repeat",
    "Run",
    "Schedule",
    "Stay",
    "Task",
    "TooDear",
    "cheapest_cut",
    "check",
    "fastest",
    "keep",
    "leanest",
    "stays",
]
