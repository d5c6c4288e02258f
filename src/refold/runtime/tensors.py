"""The memory of arrays."""

import math
from typing import cast

import numpy as np

from refold.errors import Error
from refold.ir.types import Array, DType, Shape, TensorType
from refold.mx.context import Context, device_of
from refold.plan import format_bytes
from refold.planner import ALIGNMENT
from refold.runtime.device import Memory, address, typed


class Storage:
    """What an array shares with its views: a count of the writes to any of them."""

    __slots__ = ("exposed", "version")

    def __init__(self, exposed: bool = False) -> None:
        self.version = 0
        self.exposed = exposed  # another library has its memory, and may write to it unseen


def allocate(shape: Shape, dtype: DType) -> Array:
    """Aligned zeros. The system supplies their pages only when they are first written."""
    if min(shape, default=0) < 0:
        raise Error(f"shape {shape} has a negative size")
    size = math.prod(shape) * dtype.itemsize
    try:
        block = np.zeros(size + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, block, offset=-address(block) % ALIGNMENT)
    except (MemoryError, ValueError, OverflowError):
        raise Error(f"cannot allocate {dtype} of shape {shape} ({format_bytes(size)})") from None


def allocate_on(context: Context, type: TensorType) -> Memory:
    """Zeros, in a usable context."""
    if context._gpu is None or min(type.shape, default=0) < 0:
        return allocate(type.shape, type.dtype)
    block = device_of(context).allocate(type.nbytes)
    block.fill(0)
    return cast(Memory, typed(block, type))
