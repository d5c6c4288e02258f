"""Keeps Python's garbage collector out of the way of work on graphs.

Left alone, it goes through every object of the process again and again, of which PyTorch has a
million. Graphs are cyclic, so something must collect them. Here that looks only at the young.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

NEVER = 10**8  # new objects before a collection
WORTH_COLLECTING = 20_000

_lock = threading.Lock()
_suspenders = 0
_collectors = 0


@contextmanager
def suspending_collection() -> Iterator[None]:
    """A block without automatic collection. Blocks may nest, and threads may come and go in any
    order.

    Each collection that an object survives makes it older, and many old ones bring on a collection
    of everything. So this serves wherever many objects are made that will soon be freed.
    """
    global _suspenders
    with _lock:
        if not _suspenders:
            _shift_threshold(NEVER)
        _suspenders += 1
    try:
        yield
    finally:
        with _lock:
            _suspenders -= 1
            if not _suspenders:
                _shift_threshold(-NEVER)


@contextmanager
def collecting_by_hand() -> Iterator[None]:
    """A block in which only `collect_young` collects. What became garbage is freed at its end."""
    global _collectors
    with _lock:
        _collectors += 1
    try:
        with suspending_collection():
            yield
    finally:
        with _lock:
            _collectors -= 1
            is_last = not _collectors
        if is_last and gc.isenabled():
            gc.collect(1)


def collect_young() -> None:
    """Collects the youngest generation, if many objects were made since the last collection."""
    if gc.get_count()[0] > WORTH_COLLECTING:
        gc.collect(0)


def _shift_threshold(change: int) -> None:
    young, *older = gc.get_threshold()
    if young and young + change > 0:  # else the user has turned it off, or set another
        gc.set_threshold(young + change, *older)
