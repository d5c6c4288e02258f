"""What the compiler asks of a device's runtime."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from refold import cache
from refold.errors import Error
from refold.ir.fused import Fused
from refold.ir.graph import Node
from refold.ir.host import HostPrimitive
from refold.ir.types import Array, TensorType
from refold.plan import format_bytes
from refold.settings import Options
from refold.target import Resources, Target

if TYPE_CHECKING:
    from refold.runtime.device_array import DeviceArray
    from refold.runtime.frame import Frame

Memory: TypeAlias = "Array | DeviceArray"

# Given the bytes from each of its arguments' addresses on, a host step does its work.
HostStep: TypeAlias = Callable[[Sequence[Any]], None]

_M = TypeVar("_M", bound=Target)


class KernelCache(ABC, Generic[_M]):
    """The kernels of one compilation. Equal nodes are described and compiled once."""

    def __init__(self, target: _M, version: str = "") -> None:
        self.target, self.version = target, version  # of whatever else decides the code
        self._keys: WeakKeyDictionary[Fused, str] = WeakKeyDictionary()
        self._needs: dict[str, Resources] = {}

    def key(self, fused: Fused) -> str:
        """Its key in the cache."""
        if fused not in self._keys:
            self._keys[fused] = cache.key_for(fused, self.target, self.version)
        return self._keys[fused]

    def needs(self, fused: Fused) -> Resources:
        if (key := self.key(fused)) not in self._needs:
            self._needs[key] = self._measure(fused)
        return self._needs[key]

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


class Device(ABC):
    """There is one for each device."""

    name: str  # for messages
    program: type[Frame]

    @abstractmethod
    def catalogue(self, options: Options) -> KernelCache[Any]: ...

    @abstractmethod
    def load(self, compiled: Mapping[str, bytes]) -> Mapping[str, object]:
        """Kernels that its programs can run."""

    def host_step(self, node: Node) -> HostStep:
        op, types = node.op, [value.type for value in (*node.inputs, *node.outputs)]
        assert isinstance(op, HostPrimitive)
        inputs = len(node.inputs)

        def run(memory: Sequence[Memory]) -> None:
            arrays = list(map(typed, memory, types))
            with np.errstate(all="ignore"):
                self._run_host(op, arrays[:inputs], arrays[inputs:])

        return run

    @abstractmethod
    def _run_host(self, op: HostPrimitive, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """On arrays in its own memory."""

    @abstractmethod
    def usable_bytes(self) -> float: ...

    @abstractmethod
    def release_memory(self) -> None:
        """Hands back to the system what has been freed, before a large step allocates."""

    def allocate(self, size: int) -> Memory:
        """Bytes, aligned as offsets in an arena are."""
        try:
            return self._allocate(size)
        except (MemoryError, ValueError):
            raise Error(
                f"cannot allocate {format_bytes(size)} on {self.name}; set a budget with "
                "refold.options(memory=...)"
            ) from None

    @abstractmethod
    def _allocate(self, size: int) -> Memory: ...


def address(array: Memory) -> int:
    return int(array.ctypes.data) if isinstance(array, np.ndarray) else array.address


def typed(block: Memory, type: TensorType) -> Any:
    """The first bytes of a block, as an array."""
    return block[: type.nbytes].view(type.dtype).reshape(type.shape)


def may_share_memory(a: Memory, b: Memory) -> bool:
    if isinstance(a, np.ndarray):
        return isinstance(b, np.ndarray) and np.may_share_memory(a, b)
    return a.shares_memory(b)
