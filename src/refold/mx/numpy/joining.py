"""Joining arrays and cutting them apart."""

from collections.abc import Iterable
from typing import Any

import numpy as onp

from refold.ir.dtypes import INT64
from refold.mx.compat.exceptions import InvalidValue
from refold.mx.numpy import shaping
from refold.mx.numpy.creation import asarray
from refold.mx.numpy.multiarray import alike, apply, operand, plain
from refold.ops.shapes import axis_of

__all__ = [
    "append",
    "array_split",
    "column_stack",
    "concat",
    "concatenate",
    "diff",
    "dsplit",
    "dstack",
    "ediff1d",
    "hsplit",
    "hstack",
    "insert",
    "row_stack",
    "split",
    "stack",
    "vsplit",
    "vstack",
]


def _pieces(arrays: Iterable[Any]) -> list[Any]:
    if not (pieces := alike(*arrays)):
        raise InvalidValue("there must be at least one array to join")
    return pieces


def concatenate(seq: Iterable[Any], axis: Any = 0, out: Any = None) -> Any:
    return apply("Concat", *_pieces(seq), dim=axis, out=out)


concat = concatenate


def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate([arr, values], axis)


def stack(arrays: Iterable[Any], axis: int = 0, out: Any = None) -> Any:
    return apply("stack", *_pieces(arrays), axis=axis, out=out)


def vstack(arrays: Iterable[Any], out: Any = None) -> Any:
    return apply("_npi_vstack", *_pieces(arrays), out=out)


row_stack = vstack


def hstack(arrays: Iterable[Any]) -> Any:
    return apply("_npi_hstack", *_pieces(arrays))


def dstack(arrays: Iterable[Any]) -> Any:
    return concatenate(map(shaping.atleast_3d, arrays), 2)


def column_stack(tup: Iterable[Any]) -> Any:
    return concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in _pieces(tup)], 1)


def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    """Appends the values, and then takes each slice from where NumPy would have put it."""
    arr = shaping.ravel(arr) if axis is None else operand(arr)
    axis, values = axis_of(axis or 0, arr.ndim), asarray(values, arr.dtype, arr.context)
    length, shape = arr.shape[axis], list(arr.shape)
    places = onp.arange(length)[obj] if isinstance(obj, slice) else onp.asarray(obj).astype(INT64)
    values = values.reshape((1,) * (arr.ndim - values.ndim) + values.shape)
    values = values if places.ndim else shaping.moveaxis(values, 0, axis)
    shape[axis] = values.shape[axis] if places.size == 1 else places.size
    order = onp.insert(onp.arange(length), places, length + onp.arange(shape[axis]))
    return shaping.take(append(arr, shaping.broadcast_to(values, shape), axis), order, axis)


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    if isinstance(given := plain(indices_or_sections), Iterable):
        pieces = apply("_split_v2", operand(ary), indices=(0, *map(int, given)), axis=axis)
    elif given < 1:
        raise InvalidValue(f"an array cannot be split into {given} sections")
    else:
        pieces = apply("_split_v2", operand(ary), indices=(), sections=given, axis=axis)
    return (
        pieces if isinstance(pieces, list) else [pieces] if hasattr(pieces, "ndim") else [*pieces]
    )


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    pieces = array_split(ary, indices_or_sections, axis)
    is_count = not isinstance(plain(indices_or_sections), Iterable)
    if is_count and hasattr(ary, "ndim") and pieces[0].shape != pieces[-1].shape:
        raise InvalidValue(f"axis {axis} of shape {ary.shape} has no {len(pieces)} equal sections")
    return pieces


def vsplit(ary: Any, indices_or_sections: Any) -> list[Any]:
    return split(ary, indices_or_sections, 0)


def hsplit(ary: Any, indices_or_sections: Any) -> list[Any]:
    return split(ary, indices_or_sections, min(operand(ary).ndim - 1, 1))


def dsplit(ary: Any, indices_or_sections: Any) -> list[Any]:
    return split(ary, indices_or_sections, 2)


def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = operand(a)
    if prepend is not None or append is not None:
        edge = list(a.shape)
        edge[axis] = 1
        pieces = [asarray(x, a.dtype, a.context) for x in (prepend, a, append) if x is not None]
        a = concatenate([x if x.ndim else shaping.broadcast_to(x, edge) for x in pieces], axis)
    return apply("_npi_diff", a, n=n, axis=axis)


def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    steps = diff(shaping.ravel(ary))
    pieces = [x for x in (to_begin, steps, to_end) if x is not None]
    return concatenate([asarray(x, steps.dtype, steps.context) for x in pieces], None)
