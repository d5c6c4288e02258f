"""What the compiler asks of a code generator."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from refold import cache
from refold.ir.fused import Fused
from refold.target import Resources, Target

_T = TypeVar("_T", bound=Target)


class KernelCache(ABC, Generic[_T]):
    """The kernels of one compilation. Equal nodes are described and compiled once."""

    def __init__(self, target: _T, version: str = "") -> None:
        self.target, self.version = target, version  # of whatever else decides the code
        self._keys: WeakKeyDictionary[Fused, str] = WeakKeyDictionary()
        self._resources: dict[str, Resources] = {}

    def key(self, fused: Fused) -> str:
        """Its key in the cache."""
        if fused not in self._keys:
            self._keys[fused] = cache.key_for(fused, self.target, self.version)
        return self._keys[fused]

    def resources(self, fused: Fused) -> Resources:
        if (key := self.key(fused)) not in self._resources:
            self._resources[key] = self._measure(fused)
        return self._resources[key]

    def compile(self, fused: Fused) -> bytes:
        """What `Device.load` takes."""
        key = self.key(fused)
        if (stored := cache.fetch(key)) is None:
            cache.keep(key, stored := self._emit(fused, key))
        return stored

    @abstractmethod
    def _measure(self, fused: Fused) -> Resources: ...

    @abstractmethod
    def _emit(self, fused: Fused, key: str) -> bytes: ...
