"""Helpers for tests written against MXNet."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from refold.mx.context import current_context as default_context
from refold.mx.context import num_gpus

__all__ = [
    "almost_equal",
    "assert_almost_equal",
    "default_context",
    "environment",
    "list_gpus",
    "same",
]

# (relative, absolute), by the size in bytes of the coarser float.
_TOLERANCES = {2: (1e-2, 1e-1), 4: (1e-4, 1e-3), 8: (1e-5, 1e-20)}


def _tolerances(a: Any, b: Any, rtol: float | None, atol: float | None) -> tuple[float, float]:
    widths = [x.itemsize for x in map(np.asarray, (a, b)) if x.dtype.kind == "f"]
    relative, absolute = _TOLERANCES[min(widths)] if widths else (0, 0)
    return relative if rtol is None else rtol, absolute if atol is None else atol


def list_gpus() -> range:
    return range(num_gpus())


def same(a: Any, b: Any) -> bool:
    return np.array_equal(np.asarray(a), np.asarray(b))


def almost_equal(
    a: Any, b: Any, rtol: float | None = None, atol: float | None = None, equal_nan: bool = False
) -> bool:
    """A tolerance left out follows from the element types."""
    return np.allclose(np.asarray(a), np.asarray(b), *_tolerances(a, b, rtol, atol), equal_nan)


def assert_almost_equal(
    a: Any,
    b: Any,
    rtol: float | None = None,
    atol: float | None = None,
    names: tuple[str, str] = ("a", "b"),
    equal_nan: bool = False,
) -> None:
    if not almost_equal(a, b, rtol, atol, equal_nan):
        rtol, atol = _tolerances(a, b, rtol, atol)
        a, b = np.broadcast_arrays(np.asarray(a), np.asarray(b))
        np.testing.assert_allclose(a, b, rtol, atol, equal_nan, " differs from ".join(names))


@contextmanager
def environment(name: str | Mapping[str, str | None], value: str | None = None) -> Iterator[None]:
    """Sets an environment variable, or a dict of them, for a block or a decorated function.
    None unsets one."""
    chosen = {name: value} if isinstance(name, str) else name
    before = {key: os.environ.get(key) for key in chosen}
    try:
        _set_variables(chosen)
        yield
    finally:
        _set_variables(before)


def _set_variables(values: Mapping[str, str | None]) -> None:
    for key, value in values.items():
        if value is None:
            os.environ.pop(key, None)
        else:
            os.environ[key] = value
