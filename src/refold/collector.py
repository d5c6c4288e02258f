"""Keeps Python's garbage collector out of the way of work on a huge graph, where it would
otherwise take a third of the time."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()


@contextmanager
def collecting_rarely(objects: int) -> Iterator[None]:
    """The threshold is the whole process's. Each caller takes back just what it added, so threads
    may come and go in any order."""
    added = _shift_threshold(objects)
    try:
        yield
    finally:
        _shift_threshold(-added)


def _shift_threshold(change: int) -> int:
    with _lock:
        young, *older = gc.get_threshold()
        if not young or young + change <= 0:  # the user has turned it off, or set another
            return 0
        gc.set_threshold(young + change, *older)
        return change
