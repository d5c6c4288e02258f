"""Element types and shapes, as users give them and as files number them."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import FLOAT32, DType
from refold.ir.types import Shape
from refold.mx.compat.exceptions import InvalidType

# In the order of MXNet's codes.
CODED: tuple[DType, ...] = tuple(
    map(DType.of, ["f4", "f8", "f2", "u1", "i4", "i1", "i8", "?", "i2", "u2", "u4", "u8"])
)


def as_dtype(given: Any) -> DType:
    """Converts a user's element type to a `DType`. None means float32. An array gives its own."""
    if hasattr(given, "_storage"):
        given = given.dtype
    try:
        dtype = np.dtype(FLOAT32 if given is None else given)
    except (TypeError, ValueError, SyntaxError):
        raise InvalidType(f"{given!r} is not a supported dtype") from None
    if dtype not in CODED:
        raise Error(f"{dtype} is not a supported dtype")
    return DType.of(dtype)


def from_code(code: int) -> DType:
    if not 0 <= code < len(CODED):
        raise Error("bfloat16 is not supported" if code == 12 else f"{code} is no dtype code")
    return CODED[code]


def as_shape(given: Any, what: str = "a shape") -> Shape:
    try:
        return tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError:
        raise InvalidType(f"{what} must be a tuple of whole numbers, not {given!r}") from None
