"""The memory that steps work on, on any device."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias
from weakref import ref

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array, DType
from refold.ir.types import Shape, TensorType
from refold.memory import ALIGNMENT
from refold.support.text import format_bytes

if TYPE_CHECKING:
    from refold.runtime.device_array import DeviceArray

Memory: TypeAlias = "Array | DeviceArray"


class Storage:
    """What an array shares with its views: a count of the writes to any of them."""

    __slots__ = ("exposed", "savers", "version")

    def __init__(self, exposed: bool = False) -> None:
        self.version = 0
        self.exposed = exposed  # another library has its memory, and may write to it unseen
        self.savers: set[ref[Any]] | None = None  # what needs its present values for a gradient


class Tensor(NamedTuple):
    """A caller's array. Whoever writes to the memory counts that in the storage."""

    memory: Memory  # C-contiguous, and aligned to its element type
    storage: Storage

    @classmethod
    def of(cls, memory: Memory) -> Tensor:
        """Wraps memory whose owner does not count its writes, so that it may change at any time."""
        return cls(memory, Storage(exposed=True))


def allocate(shape: Shape, dtype: DType) -> Array:
    """Allocates aligned zeros on the host.

    The system supplies their pages only when they are written.
    """
    if min(shape, default=0) < 0:
        raise Error(f"shape {shape} has a negative size")
    size = math.prod(shape) * dtype.itemsize
    try:
        block = np.zeros(size + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, block, offset=-address(block) % ALIGNMENT)
    except (MemoryError, ValueError, OverflowError):
        raise Error(f"cannot allocate {dtype} of shape {shape} ({format_bytes(size)})") from None


def address(array: Memory) -> int:
    return int(array.ctypes.data) if isinstance(array, np.ndarray) else array.address


def typed(block: Memory, type: TensorType) -> Any:
    """The first bytes of a block, as an array."""
    return block[: type.nbytes].view(type.dtype).reshape(type.shape)


def may_share_memory(a: Memory, b: Memory) -> bool:
    if isinstance(a, np.ndarray):
        return isinstance(b, np.ndarray) and np.may_share_memory(a, b)
    return a.shares_memory(b)
