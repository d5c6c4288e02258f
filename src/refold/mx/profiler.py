"""`mx.profiler`. Scripts that switch it on still run, but it records nothing."""

import warnings
from functools import cache
from typing import Any

__all__ = [
    "dump",
    "dump_profile",
    "dumps",
    "pause",
    "profiler_set_config",
    "profiler_set_state",
    "resume",
    "set_config",
    "set_state",
]


@cache
def _say_once() -> None:
    warnings.warn(
        "mx.profiler records nothing in Refold; print an executor's or a module's `plan` to see "
        "its memory",
        stacklevel=3,
    )


def _ignore(*args: Any, **kwargs: Any) -> None:
    _say_once()


set_config = set_state = pause = resume = dump = _ignore
profiler_set_config = profiler_set_state = dump_profile = _ignore  # their names before 1.2


def dumps(*args: Any, **kwargs: Any) -> str:
    """Returns an empty table."""
    _say_once()
    return ""
