"""The type of a value: a fixed shape and an element type."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from refold.errors import Error

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype("bool")
UINT8: DType = np.dtype("uint8")
INT32: DType = np.dtype("int32")
UINT32: DType = np.dtype("uint32")
INT64: DType = np.dtype("int64")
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
