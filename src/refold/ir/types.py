"""The type of a value: a fixed shape and an element type."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Any, TypeAlias

from refold.errors import Error
from refold.ir.dtypes import DType

Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Count: TypeAlias = Annotated[int, "positive"]


class TypeMismatch(Error):
    """A primitive was given inputs that it cannot take."""


def require(holds: bool, message: str) -> None:
    """Raises TypeMismatch with the message unless the condition holds."""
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
        return _text(self.dtype.code, self.shape)


@lru_cache(maxsize=4096)
def _text(code: str, shape: Shape) -> str:
    return f"{code}[{','.join(map(str, shape))}]"


def type_of(array: Any) -> TensorType:
    return tensor_type(array.shape, array.dtype)


@lru_cache(maxsize=4096)
def tensor_type(shape: Shape, dtype: Any) -> TensorType:
    """The type for a shape and one of NumPy's dtypes. Finding one is quicker than making it."""
    return TensorType(shape, DType.of(dtype))


def replaced(shape: Shape, axis: int, size: int) -> Shape:
    """The shape with another size on one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def inverse(order: Axes) -> Axes:
    """The permutation that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first of a strided array to its last."""
    steps = zip(shape, strides, strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if all(shape) else 0


def power_of_two(least: int) -> int:
    """The smallest power of two that is at least `least`."""
    return 1 << (least - 1).bit_length()


def divisors(number: int) -> list[int]:
    """The divisors of a number, in ascending order."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
