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
_users = 0


@contextmanager
def collecting_by_hand() -> Iterator[None]:
    """Suspends automatic collection, so that only `collect_young` collects inside the block.

    What became garbage inside is freed at the end. Blocks may nest, and threads may come and go in
    any order.
    """
    global _users
    with _lock:
        if not _users:
            _shift_threshold(NEVER)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if is_last := not _users:
                _shift_threshold(-NEVER)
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
