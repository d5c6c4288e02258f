"""The type of a value: a fixed shape and an element type."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from refold.errors import Error

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Count: TypeAlias = Annotated[int, "positive"]

BOOL: DType = np.dtype("bool")
UINT8: DType = np.dtype("uint8")
INT32: DType = np.dtype("int32")
UINT32: DType = np.dtype("uint32")
INT64: DType = np.dtype("int64")
UINT64: DType = np.dtype("uint64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

DTYPES = frozenset(np.dtype(code) for code in "?bhiqBHIQefd")


class TypeMismatch(Error):
    """A primitive was given inputs that it cannot take."""


def require(holds: bool, message: str) -> None:
    if not holds:
        raise TypeMismatch(message)


@dataclass(frozen=True, slots=True, repr=False)
class TensorType:
    shape: Shape
    dtype: DType
    size: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", math.prod(self.shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        element = (
            "bool" if self.dtype.kind == "b" else f"{self.dtype.kind}{self.dtype.itemsize * 8}"
        )
        return f"{element}[{','.join(map(str, self.shape))}]"


def widened(dtype: DType) -> DType:
    """The type in which sums of `dtype` accumulate."""
    return FLOAT32 if dtype == FLOAT16 else dtype


def index_type(largest: int) -> DType:
    """The narrower of int32 and int64 that can count to `largest`."""
    return INT32 if largest < 2**31 else INT64


def truncation_type(to: DType) -> DType:
    """The type that a float passes through on its way to an integer type."""
    return index_type(np.iinfo(to).max)


def converted(x: Array, to: DType) -> Array:
    """`astype`, with one answer on every processor for a float that an integer cannot hold."""
    with np.errstate(all="ignore"):
        if x.dtype.kind == "f" and to.kind in "iu":
            x, whole = x.astype(widened(x.dtype), copy=False), truncation_type(to)
            limit = -float(np.iinfo(whole).min)
            if to == UINT64:
                x = np.where(x < limit, x, x - 2 * limit)
            x = np.where(np.abs(x) < limit, x, -limit).astype(whole)
        return x.astype(to)


def saturated(number: float, dtype: DType) -> float:
    """The number, or the end of an integer type's range that it lies beyond."""
    if dtype.kind not in "iu":
        return number
    return min(max(number, np.iinfo(dtype).min), np.iinfo(dtype).max)


def replaced(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def inverse(order: Axes) -> Axes:
    """The permutation that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first of a strided array to its last."""
    steps = zip(shape, strides, strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if all(shape) else 0


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def divisors(number: int) -> list[int]:
    """In ascending order."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
