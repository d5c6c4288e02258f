"""A bounded cache, for what is compiled anew for each set of input shapes."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_T = TypeVar("_T")

MOST_KEPT = 16


class Recent(Generic[_T]):
    """A cache that drops its least recently used item when it is full."""

    def __init__(self, most: int = MOST_KEPT) -> None:
        self._most = most
        self._items: dict[Hashable, _T] = {}  # the most recently used is last

    def __len__(self) -> int:
        return len(self._items)

    def find(self, key: Hashable) -> _T | None:
        """Returns the item if it is there, without counting that as a use."""
        return self._items.get(key)

    def get(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """Returns the item, and calls `make` for it if it is not there."""
        item = self._items.pop(key) if key in self._items else make()
        self._items[key] = item
        if len(self._items) > self._most:
            del self._items[next(iter(self._items))]
        return item
