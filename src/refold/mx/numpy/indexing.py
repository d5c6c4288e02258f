"""NumPy's indexing. On the tape it is spelled out as operators, with index arrays as their inputs,
so that a traced graph follows new indices."""

from typing import Any

import numpy as onp

from refold.ir.dtypes import INT64
from refold.mx.compat.exceptions import InvalidIndex
from refold.mx.imperative.links import without_gradient
from refold.mx.imperative.modes import modes
from refold.mx.ndarray.ndarray import NDArray, as_index
from refold.mx.ops.attributes import spell

_KEEP, _DROP, _REST = -2, -3, -4  # codes of `_npx_reshape`
_ALL = slice(None)


def select(x: NDArray, key: Any) -> Any:
    """Integers and slices give a view if its elements are adjacent and in order. Any other result
    is a copy."""
    parts = key if isinstance(key, tuple) else (key,)
    if modes.recording and any(isinstance(a, NDArray) and a._is_recorded for a in (x, *parts)):
        return _recorded(x, parts)
    try:
        return x._part(x._array[as_index(key)])
    except (IndexError, TypeError, ValueError) as error:
        raise InvalidIndex(str(error)) from None


def _recorded(x: Any, given: tuple[Any, ...]) -> Any:
    parts = [_converted(x, part) for part in given]
    # NumPy counts integers among the index arrays, and asks whether anything stands between those.
    places = [at for at, part in enumerate(parts) if isinstance(part, NDArray | int)]
    are_adjacent = not places or places[-1] - places[0] == len(places) - 1
    x, parts = _for_each_axis(x, parts)
    if not any(isinstance(part, NDArray) for part in parts):
        return _sliced(x, parts)
    x = _sliced(x, [_ALL if isinstance(part, NDArray) else part for part in parts])
    kept = [part for part in parts if not isinstance(part, int)]
    indices = {axis: part for axis, part in enumerate(kept) if isinstance(part, NDArray)}
    return _gathered(x, indices, min(indices) if are_adjacent else 0)


def _converted(x: NDArray, part: Any) -> Any:
    """Returns one part of an index as None, an ellipsis, a slice, an int or an array."""
    if part is None or part is ... or isinstance(part, slice | NDArray):
        return part
    if isinstance(part, int | onp.integer) and not isinstance(part, bool):
        return int(part)
    values = onp.asarray(part)
    if values.dtype.kind not in "biuf" or isinstance(part, float):
        raise InvalidIndex(f"an array cannot be indexed by {part!r}")
    return x._holding(values, x.context, None if values.dtype == bool else INT64)


def _is_mask(part: Any) -> bool:
    return isinstance(part, NDArray) and part._array.dtype == bool


def _for_each_axis(x: Any, parts: list[Any]) -> tuple[Any, list[Any]]:
    """Adds the new axes to `x`, and returns it with a slice, an int or an array for each axis."""
    used = sum(p.ndim if _is_mask(p) else p is not None and p is not ... for p in parts)
    ellipses = sum(part is ... for part in parts)
    if used > x.ndim or ellipses > 1:
        raise InvalidIndex(f"too many indices for an array of shape {x.shape}")
    rest, found = [_ALL] * (x.ndim - used), list[Any]()
    for part in parts:
        if part is ...:
            found += rest
        elif part is None:
            x = x._call("expand_dims", x, axis=len(found))
            found.append(_ALL)
        elif _is_mask(part):
            if not part.ndim:
                x, part = x._call("expand_dims", x, axis=len(found)), part.reshape(1)
            if part.shape != x.shape[len(found) : len(found) + part.ndim]:
                raise InvalidIndex(f"a mask of shape {part.shape} does not fit shape {x.shape}")
            found += [_positions(x, rows, part) for rows in part._values.nonzero()]
        else:
            found.append(part)
    return x, found if ellipses else found + rest


def _positions(x: NDArray, values: Any, mask: NDArray) -> NDArray:
    held = x._holding(values, x.context)._tracked
    return type(x)(*without_gradient("indexing by a mask", held, [mask._tracked]))


def _sliced(x: Any, parts: list[Any]) -> Any:
    """Applies the slices and the ints. The operators keep the bounds as they were given, so an
    exported graph suits other sizes too."""
    while parts and parts[-1] == _ALL:
        parts = parts[:-1]
    if not parts:
        return x._view(x._array)._noting("_npi_copy", x)
    try:
        found = x._part(x._array[(*parts, ...)])
        cuts = [slice(part, part + 1 or None) if isinstance(part, int) else part for part in parts]
        bounds = zip(*((cut.start, cut.stop, cut.step) for cut in cuts), strict=True)
        begin, end, step = (spell([n if n is None else int(n) for n in row]) for row in bounds)
    except (IndexError, TypeError, ValueError) as error:
        raise InvalidIndex(str(error)) from None
    dropped = [axis for axis, part in enumerate(parts) if isinstance(part, int)]
    shape = list(found.shape)
    for axis in dropped:
        shape.insert(axis, 1)
    cut = found._view(found._array.reshape(shape))
    cut._noting("slice", x, begin=begin, end=end, step=step)
    if not dropped:
        return cut
    codes = [_DROP if isinstance(part, int) else _KEEP for part in parts]
    rest = [_REST] if len(parts) < x.ndim else []
    return found._noting("_npx_reshape", cut, newshape=spell(codes + rest))


def _gathered(x: Any, indices: dict[int, Any], destination: int) -> Any:
    """Indexes some axes by arrays. The axes of those arrays come to lie at `destination`."""
    try:
        shape = onp.broadcast_shapes(*[index.shape for index in indices.values()])
    except ValueError:
        shapes = " and ".join(str(index.shape) for index in indices.values())
        raise InvalidIndex(f"indices of shapes {shapes} cannot be broadcast together") from None
    order = [*indices, *[axis for axis in range(x.ndim) if axis not in indices]]
    if order != sorted(order):
        x = x._call("_npi_transpose", x, axes=order)
    rows = list(indices.values())
    if len({row._array.dtype for row in rows}) > 1:
        rows = [row.astype(INT64, copy=False) for row in rows]
    full = shape or (1,)
    rows = [r if r.shape == full else x._call("_npi_broadcast_to", r, shape=full) for r in rows]
    y = x._call("gather_nd", x, x._call("stack", *rows))
    if not shape:
        return x._call("_npi_squeeze", y, axis=0)
    if not destination:
        return y
    source, target = range(len(shape)), range(destination, destination + len(shape))
    return x._call("_npi_moveaxis", y, source=source, destination=target)
