"""Arranging, cutting, joining and repeating."""

import math
from collections.abc import Sequence

from refold.errors import Error
from refold.ir.composites import Split
from refold.ir.dtypes import BOOL, DType
from refold.ir.elementwise import select
from refold.ir.graph import Value
from refold.ir.reductions import reduce_max, reduce_min
from refold.ir.types import Shape, replaced, require
from refold.ir.views import broadcast, concat, full, pad, reshape, reverse, slice_axis


def axis_of(axis: int, rank: int) -> int:
    """Counts a negative axis from the end."""
    if not -rank <= axis < rank:
        dimensions = "dimension" if rank == 1 else "dimensions"
        raise Error(f"axis {axis} is out of range for {rank} {dimensions}")
    return axis % rank


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector laid along one axis of `rank`, ready to broadcast."""
    return reshape(vector, replaced((1,) * rank, axis, vector.size))


def vector(values: Sequence[float], dtype: DType) -> Value:
    """A short vector of constants."""
    if not values:
        return full((0,), 0, dtype)
    return concat([full((1,), value, dtype) for value in values], 0)


def pixels_of(images: Value) -> Shape:
    """The height and width of images [n, c, h, w]."""
    require(images.rank == 4, f"needs images of 4 dimensions, not {images.rank}")
    return images.shape[2:]


def as_matrix(x: Value, at: int) -> Value:
    """Reshapes to a matrix, in which the axes before `at` are the rows."""
    return reshape(x, (math.prod(x.shape[:at]), math.prod(x.shape[at:])))


def expand_dims(x: Value, axis: int) -> Value:
    axis = axis_of(axis, x.rank + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def drop_axis(x: Value, axis: int = -1) -> Value:
    """Removes an axis of size 1."""
    axis = axis_of(axis, x.rank)
    return reshape(x, x.shape[:axis] + x.shape[axis + 1 :])


def stack(pieces: Sequence[Value], axis: int = 0) -> Value:
    return concat([expand_dims(piece, axis) for piece in pieces], axis_of(axis, pieces[0].rank + 1))


def equal_parts(x: Value, count: int, axis: int) -> Sequence[Value]:
    size, rest = divmod(x.shape[axis], count)
    require(not rest, f"axis {axis} cannot be split into {count} equal parts")
    return Split(axis, (size,) * count).apply(x)


def repeated(x: Value, axis: int, count: int, tile: bool = False) -> Value:
    """Repeats each element of an axis or, with `tile`, the axis as one piece."""
    at = axis if tile else axis + 1
    spread = expand_dims(x, at)
    copies = broadcast(spread, replaced(spread.shape, at, count))
    return reshape(copies, replaced(x.shape, axis, x.shape[axis] * count))


def roll(x: Value, axis: int, shift: int) -> Value:
    cut = -shift % max(x.shape[axis], 1)
    return concat([slice_axis(x, axis, cut, None), slice_axis(x, axis, 0, cut)], axis)


def padded(x: Value, axis: int, before: int, after: int, mode: str, value: float = 0) -> Value:
    """Extends one axis, in one of the modes of NumPy's `pad`."""
    if mode == "constant" or not (before or after):
        return pad(x, axis, before, after, value)
    size = x.shape[axis]
    if mode in ("edge", "maximum", "minimum"):
        first, last = slice_axis(x, axis, 0, 1), slice_axis(x, axis, -1, None)
        if mode != "edge":
            first = last = (reduce_max if mode == "maximum" else reduce_min)(x, [axis])
        head = broadcast(first, replaced(x.shape, axis, before))
        tail = broadcast(last, replaced(x.shape, axis, after))
    else:
        skip = int(mode == "reflect")  # the mirror does not repeat the edge
        fits = min(before, after) >= 0 and max(before, after) <= size - skip
        require(fits, f"axis {axis}, of size {size}, cannot be mirrored by {before} and {after}")
        head = reverse(slice_axis(x, axis, skip, skip + before), axis)
        tail = reverse(slice_axis(x, axis, size - skip - after, size - skip), axis)
    return concat([piece for piece in (head, x, tail) if piece.shape[axis]], axis)


def with_slice(x: Value, slices: Sequence[slice], new: Value) -> Value:
    """`x`, with `new` in place of some elements of its first axes."""
    if not new.size:
        return x
    placed = [full(new.shape, True, BOOL), new]
    for axis, part in enumerate(slices):
        size, at = x.shape[axis], range(x.shape[axis])[part]
        placed = [reverse(y, axis) if at.step < 0 else y for y in placed]
        first, last = sorted((at[0], at[-1]))
        placed = [pad(y, axis, first, size - 1 - last, gap=abs(at.step) - 1) for y in placed]
    return select(*placed, x)
