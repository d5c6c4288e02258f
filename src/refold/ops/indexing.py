"""Reading and writing at positions that are data. Those may be floats."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from refold.errors import OutOfRange
from refold.ir import indexing
from refold.ir.checks import checked
from refold.ir.composites import widen
from refold.ir.dtypes import FLOAT64, INT32, INT64, index_type
from refold.ir.elementwise import cast, clip, equal, not_equal, select
from refold.ir.graph import Value
from refold.ir.host import ArgSort
from refold.ir.types import Shape, replaced, require
from refold.ir.views import (
    broadcast,
    full,
    full_like,
    iota,
    pad,
    reshape,
    reverse,
    slice_axis,
)
from refold.ops.arithmetic import modulo
from refold.ops.shapes import axis_of, expand_dims, stack


def clipped(indices: Value, low: int, high: int) -> Value:
    """Converts indices to integers from `low` to `high`.

    It clips first, since a float beyond the range of int32 has no defined conversion.
    """
    if indices.dtype not in (INT32, INT64):
        indices = widen(indices) if indices.dtype.kind == "f" else cast(indices, INT64)
    return cast(clip(indices, low, high), index_type(high))


def positions(indices: Value, size: int, mode: str) -> Value:
    """Brings indices into `range(size)`, by clipping if `mode` is "clip" and otherwise by
    wrapping."""
    if mode == "clip":
        return clipped(indices, 0, size - 1)
    integers = clipped(indices, -(2**62), 2**62)
    return modulo(integers, full_like(integers, size))


def checked_indices(indices: Value, low: int, high: int, message: str) -> Value:
    """Returns `indices`, but raises `OutOfRange` as the graph runs if one lies below `low` or above
    `high`. That index takes the place of `{}` in the message."""
    wide = cast(indices, FLOAT64 if indices.dtype.kind == "f" else INT64)
    return checked(indices, (wide >= low) & (wide <= high), message, OutOfRange)


def embedding(table: Value, numbers: Value) -> Value:
    """Looks up rows of a table. A number out of range reads the nearest row."""
    return indexing.take(table, clipped(numbers, 0, table.shape[0] - 1), 0)


def pick(x: Value, numbers: Value, axis: int, mode: str = "clip") -> Value:
    """One element of each row along the axis, which stays with size 1."""
    numbers = reshape(numbers, replaced(x.shape, axis, 1))
    return indexing.gather(x, positions(numbers, x.shape[axis], mode), axis)


def one_hot(numbers: Value, depth: int) -> Value:
    """One-hot rows of bools. A number out of range gives a row that is all false."""
    require(depth >= 0, f"depth cannot be negative, but is {depth}")
    chosen = expand_dims(clipped(numbers, -1, depth), -1)
    return equal(chosen, iota((depth,), chosen.dtype))


class Sorting(NamedTuple):
    """The order of a value along one axis."""

    x: Value  # flattened, if no axis was given
    indices: Value
    axis: int


def sorting(x: Value, axis: int | None, ascending: bool) -> Sorting:
    """Finds the indices that sort an axis, or all elements for None. Ties keep their order."""
    if axis is None:
        x, axis = reshape(x, (x.size,)), 0
    axis = axis_of(axis, x.rank)
    if ascending:
        return Sorting(x, ArgSort(axis)(x), axis)
    return Sorting(x, x.shape[axis] - 1 - reverse(ArgSort(axis)(reverse(x, axis)), axis), axis)


def flat_offsets(coordinates: Sequence[Value], shape: Shape) -> Value:
    """Returns the row-major offsets of some coordinates, given as a value for each leading axis."""
    offsets = full((), 0, INT64)
    for coordinate, size in zip(coordinates, shape, strict=False):
        offsets = offsets * size + cast(coordinate, INT64)
    return offsets


def put(base: Value, offsets: Value, updates: Value, used: int) -> Value:
    """Replaces some slices of `base`, whose first `used` axes count as one. The last write wins."""
    count, rest = math.prod(base.shape[:used]), base.shape[used:]
    require(updates.shape == offsets.shape + rest, f"needs updates of shape {offsets.shape + rest}")
    flat, updates = reshape(base, (count, *rest)), reshape(updates, (offsets.size, *rest))
    places = reshape(offsets, (offsets.size, *[1] * len(rest)))
    return reshape(put_along(flat, places, updates, 0), base.shape)


def unravel(offsets: Value, shape: Shape) -> Value:
    """Undoes `flat_offsets`. The first size never matters, and so bounds no coordinate."""
    require(bool(shape) and min(shape[1:], default=1) > 0, f"cannot unravel into {shape}")
    rest = cast(offsets, INT64)
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(rest - rest / size * size)
        rest = rest / size
    return cast(stack([rest, *reversed(coordinates)]), offsets.dtype)


def add_along(x: Value, places: Value, updates: Value, axis: int) -> Value:
    """Adds each update at its place on the axis. An update at a negative place is dropped."""
    wide = select(places < 0, 0, widen(updates))
    sums = indexing.Scatter(axis, x.shape[axis])(wide, broadcast(places, wide.shape))
    return x + cast(sums, x.dtype)


def put_along(x: Value, places: Value, updates: Value, axis: int) -> Value:
    """Like `add_along`, but it replaces, and other axes of `places` may have size 1. Of several
    updates for one place, the last wins."""
    if not updates.size:
        return x
    order = ArgSort(axis)(places)
    ordered = indexing.gather(places, order, axis)
    last = not_equal(ordered, pad(slice_axis(ordered, axis, 1, None), axis, 0, 1, -1))
    marks = select(last & (ordered >= 0), order + 1, 0)
    writers = indexing.Scatter(axis, x.shape[axis])(marks, ordered) - 1
    return select(writers >= 0, indexing.gather(updates, writers, axis), x)
