"""Comparing arrays, be they NumPy's or MXNet's."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refold.mx.ndarray.ndarray import NDArray
from refold.runtime.tensors import may_share_memory

__all__ = [
    "almost_equal",
    "assert_allclose",
    "assert_almost_equal",
    "assert_almost_equal_ignore_nan",
    "assert_almost_equal_with_err",
    "assert_exception",
    "same",
    "same_array",
]

# (relative, absolute), by the size in bytes of the coarser float.
_TOLERANCES = {2: (1e-2, 1e-1), 4: (1e-4, 1e-3), 8: (1e-5, 1e-20)}


def _tolerances(a: Any, b: Any, rtol: float | None, atol: float | None) -> tuple[float, float]:
    widths = [x.itemsize for x in map(np.asarray, (a, b)) if x.dtype.kind == "f"]
    relative, absolute = _TOLERANCES[min(widths)] if widths else (0, 0)
    return relative if rtol is None else rtol, absolute if atol is None else atol


def same(a: Any, b: Any) -> bool:
    return np.array_equal(np.asarray(a), np.asarray(b))


def same_array(array1: NDArray, array2: NDArray) -> bool:
    """Returns whether two arrays are the same memory."""
    return array1.shape == array2.shape and may_share_memory(array1._array, array2._array)


def almost_equal(
    a: Any,
    b: Any,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    use_broadcast: bool = True,
) -> bool:
    """Returns whether two arrays are close. A tolerance left out follows from the element types."""
    if not use_broadcast and np.shape(a) != np.shape(b):
        raise AssertionError(f"the shapes {np.shape(a)} and {np.shape(b)} differ")
    return np.allclose(np.asarray(a), np.asarray(b), *_tolerances(a, b, rtol, atol), equal_nan)


def assert_almost_equal(
    a: Any,
    b: Any,
    rtol: float | None = None,
    atol: float | None = None,
    names: tuple[str, str] = ("a", "b"),
    equal_nan: bool = False,
    use_broadcast: bool = True,
    mismatches: object = None,
) -> None:
    if not almost_equal(a, b, rtol, atol, equal_nan, use_broadcast):
        rtol, atol = _tolerances(a, b, rtol, atol)
        a, b = np.broadcast_arrays(np.asarray(a), np.asarray(b))
        np.testing.assert_allclose(a, b, rtol, atol, equal_nan, " differs from ".join(names))


def assert_allclose(
    a: Any, b: Any, rtol: float = 1e-7, atol: float = 0, equal_nan: bool = True
) -> None:
    assert_almost_equal(a, b, rtol, atol, equal_nan=equal_nan)


def assert_almost_equal_with_err(
    a: Any,
    b: Any,
    rtol: float | None = None,
    atol: float | None = None,
    etol: float | None = None,
    names: tuple[str, str] = ("a", "b"),
    equal_nan: bool = False,
    mismatches: object = None,
) -> None:
    """Asserts that two arrays are close, except for the share `etol` of their elements."""
    close = np.isclose(np.asarray(a), np.asarray(b), *_tolerances(a, b, rtol, atol), equal_nan)
    if np.count_nonzero(~close) > (etol or 0) * close.size:
        assert_almost_equal(a, b, rtol, atol, names, equal_nan)


def assert_almost_equal_ignore_nan(
    a: Any,
    b: Any,
    rtol: float | None = None,
    atol: float | None = None,
    names: tuple[str, str] = ("a", "b"),
) -> None:
    """Asserts that two arrays are close wherever neither is NaN."""
    a, b = np.broadcast_arrays(np.asarray(a), np.asarray(b))
    counts = ~(np.isnan(a) | np.isnan(b))
    assert_almost_equal(a[counts], b[counts], rtol, atol, names)


def assert_exception(
    f: Callable[..., object], exception_type: type[BaseException], *args: Any, **kwargs: Any
) -> None:
    try:
        f(*args, **kwargs)
    except exception_type:
        return
    raise AssertionError(f"{f!r} raised no {exception_type.__name__}")
