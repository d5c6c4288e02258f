"""MXNet's hint on how many operators to queue as one. Refold runs operators at once, so it stores
the hint and ignores it."""

from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["bulk", "set_bulk_size"]

_size = 0


def set_bulk_size(size: int) -> int:
    """Stores the hint, and returns the previous one."""
    global _size
    previous, _size = _size, size
    return previous


@contextmanager
def bulk(size: int) -> Iterator[None]:
    previous = set_bulk_size(size)
    try:
        yield
    finally:
        set_bulk_size(previous)
