"""A bounded cache, for what is compiled anew for each set of input shapes."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_T = TypeVar("_T")

MOST_KEPT = 16


class Recent(Generic[_T]):
    def __init__(self, most: int = MOST_KEPT) -> None:
        self._most = most
        self._items: dict[Hashable, _T] = {}  # the most recently used is last

    def __len__(self) -> int:
        return len(self._items)

    def find(self, key: Hashable) -> _T | None:
        return self._items.get(key)

    def get(self, key: Hashable, make: Callable[[], _T]) -> _T:
        item = self._items[key] = self._items.pop(key) if key in self._items else make()
        if len(self._items) > self._most:
            del self._items[next(iter(self._items))]
        return item
