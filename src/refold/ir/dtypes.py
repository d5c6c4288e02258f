"""Element types. NumPy's own will not do: it has no bfloat16, and takes another's for no float."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

_finfo: Any = ml_dtypes.finfo


class DType:
    """An element type, of which there is one instance each.

    NumPy accepts it wherever it takes a dtype, and finds it equal to its own, but only `DType.of`
    goes the other way.
    """

    def __init__(self, code: str, kind: str, scalar: Any) -> None:
        self.code = code  # as graphs are printed
        self.kind = kind  # "b", "i", "u" or "f"
        self.type = scalar
        self.dtype: np.dtype[Any] = np.dtype(scalar)  # of an array that holds it
        self.name: str = self.dtype.name
        self.itemsize: int = self.dtype.itemsize
        self._floats: Any = _finfo(scalar) if kind == "f" else None

    @staticmethod
    def of(like: Any) -> DType:
        """Converts whatever NumPy takes for a dtype. Raises TypeError."""
        if isinstance(like, DType):
            return like
        if (found := _BY_NUMPY.get(np.dtype(like))) is None:
            raise TypeError(f"{np.dtype(like)} is not a supported dtype")
        return found

    @property
    def lowest(self) -> float:
        """The lowest finite number."""
        if self.kind == "f":
            return -self.highest
        return -self.highest - 1 if self.kind == "i" else 0

    @property
    def highest(self) -> float:
        """The highest finite number."""
        return float(self._floats.max) if self._floats else (1 << self.precision) - 1

    @property
    def precision(self) -> int:
        """How many bits of a whole number it holds exactly, apart from the sign."""
        if self._floats:
            return int(self._floats.nmant) + 1
        if self.kind == "b":
            return 1
        bits = 8 * self.itemsize
        return bits - 1 if self.kind == "i" else bits

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return DType.of, (self.name,)


BOOL = DType("bool", "b", np.bool_)
INT8 = DType("i8", "i", np.int8)
INT16 = DType("i16", "i", np.int16)
INT32 = DType("i32", "i", np.int32)
INT64 = DType("i64", "i", np.int64)
UINT8 = DType("u8", "u", np.uint8)
UINT16 = DType("u16", "u", np.uint16)
UINT32 = DType("u32", "u", np.uint32)
UINT64 = DType("u64", "u", np.uint64)
BFLOAT16 = DType("bf16", "f", ml_dtypes.bfloat16)
FLOAT16 = DType("f16", "f", np.float16)
FLOAT32 = DType("f32", "f", np.float32)
FLOAT64 = DType("f64", "f", np.float64)

DTYPES: tuple[DType, ...] = (BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)
DTYPES += (BFLOAT16, FLOAT16, FLOAT32, FLOAT64)
_BY_NUMPY = {dtype.dtype: dtype for dtype in DTYPES}


def dtype_of(array: Any) -> DType:
    return DType.of(array.dtype)


def wider(a: DType, b: DType) -> DType:
    """`b` if it holds every value of `a`, and otherwise `a`."""
    return b if np.can_cast(a, b) else a


def widened(dtype: DType) -> DType:
    """The type in which `dtype` is computed with, and its sums accumulate."""
    return FLOAT32 if dtype.kind == "f" and dtype.itemsize == 2 else dtype


def index_type(largest: float) -> DType:
    """The narrower of int32 and int64 that can count to `largest`."""
    return INT32 if largest < 2**31 else INT64


def truncation_type(to: DType) -> DType:
    """The type that a float passes through on its way to an integer type."""
    return index_type(to.highest)


def converted(x: Array, to: DType) -> Array:
    """`astype`, with one answer on every processor for a float that an integer cannot hold."""
    with np.errstate(all="ignore"):
        if BFLOAT16 in (x.dtype, to):  # it is the upper half of a float32, and passes through one
            x = x.astype(FLOAT32)
        if x.dtype.kind == "f" and to.kind in "iu":
            x = x.astype(widened(dtype_of(x)), copy=False)
            integer = truncation_type(to)
            limit = -float(integer.lowest)
            if to == UINT64:
                x = np.where(x < limit, x, x - 2 * limit)
            x = np.where(np.abs(x) < limit, x, -limit).astype(integer)
        return x.astype(to)


def saturated(number: float, dtype: DType) -> float:
    """The number, or the end of an integer type's range that it lies beyond."""
    if dtype.kind not in "iu":
        return number
    return min(max(number, dtype.lowest), dtype.highest)
