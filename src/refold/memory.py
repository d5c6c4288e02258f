"""The public name of the planner."""

from refold.planner import (
    ALIGNMENT,
    Address,
    Buffer,
    DoesNotFit,
    LiveRange,
    Problem,
    Repeat,
    Run,
    Schedule,
    Task,
    TooDear,
    cheapest_cut,
    check,
    fastest,
    find_live_ranges,
    keep,
    leanest,
)

Stay, stays = LiveRange, find_live_ranges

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
    "TooDear",
    "cheapest_cut",
    "check",
    "fastest",
    "keep",
    "leanest",
    "stays",
]
