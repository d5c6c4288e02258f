"""Operators that cut arrays apart or join them."""

import itertools
from typing import Literal

from refold.ir import views
from refold.ir.composites import Split
from refold.ir.graph import Value
from refold.ir.types import Shape, replaced, require
from refold.mx.ops.attributes import Bounds, Count, Settings
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import Slots, axis_of, dtype_of_first, tie_shapes
from refold.mx.ops.shaping import expand_dims, squeeze

_MOST_PIECES = 1_000_000  # so that a damaged file cannot ask for endless outputs


def _concat_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    tie_shapes(*inputs, *outputs, but=settings.dim)
    if not (joined := outputs[0].shape):
        return
    axis = axis_of(settings.dim, len(joined))
    sizes = [slot.shape[axis] for slot in inputs if slot.shape]
    known, total = sum(filter(None, sizes)), joined[axis]
    if None not in sizes:
        outputs[0].learn_shape((*joined[:axis], known, *joined[axis + 1 :]))
    elif sizes.count(None) == 1 and total is not None:
        require(total >= known, f"the pieces exceed the result's size {total} on axis {axis}")
        inputs[sizes.index(None)].learn_shape((*joined[:axis], total - known, *joined[axis + 1 :]))


@operator("Concat", "concat", shapes=_concat_shapes)
def concat(*data: Value, dim: int = 1) -> Value:
    return views.concat(data, axis_of(dim, data[0].rank))


@operator("stack", shapes=lambda settings, inputs, outputs: tie_shapes(*inputs))
def stack(*data: Value, axis: int = 0) -> Value:
    return concat(*[expand_dims(piece, axis=axis) for piece in data], dim=axis)


def _split_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    tie_shapes(*outputs)
    if not settings.squeeze_axis:
        tie_shapes(inputs[0], outputs[0], but=settings.axis)


def _pieces(settings: Settings) -> list[str]:
    count = settings.num_outputs
    require(count <= _MOST_PIECES, f"num_outputs is {count}, and at most {_MOST_PIECES} is allowed")
    return [f"output{number}" for number in range(count)]


@operator("SliceChannel", "split", shapes=_split_shapes, outputs=_pieces)
def split(
    data: Value, *, num_outputs: Count, axis: int = 1, squeeze_axis: bool = False
) -> list[Value]:
    axis = axis_of(axis, data.rank)
    size, rest = divmod(data.shape[axis], num_outputs)
    require(not rest, f"axis {axis} cannot be split into {num_outputs} equal parts")
    pieces = Split(axis, (size,) * num_outputs).apply(data)
    return [squeeze(piece, axis=(axis,)) if squeeze_axis else piece for piece in pieces]


@operator("slice", "crop")
def slice_axes(data: Value, *, begin: Bounds, end: Bounds, step: Bounds = ()) -> Value:
    fits = len(begin) == len(end) <= data.rank and len(step) in (0, len(begin))
    require(fits, "begin, end and step need one length, which is at most the rank")
    require(0 not in step, "a step cannot be 0")
    for axis, (start, stop, stride) in enumerate(itertools.zip_longest(begin, end, step)):
        data = views.slice_axis(data, axis, start, stop, stride or 1)
    return data


@operator("slice_axis")
def slice_axis(data: Value, *, axis: int, begin: int, end: int | None) -> Value:
    axis = axis_of(axis, data.rank)
    size = data.shape[axis]
    start, stop = (at + size if at < 0 else at for at in (begin, size if end is None else end))
    require(0 <= start < stop <= size, f"axis {axis} has no elements from {begin} to {end}")
    return views.slice_axis(data, axis, start, stop)


@operator("slice_like", dtypes=dtype_of_first)
def slice_like(data: Value, shape_like: Value, *, axes: Shape = ()) -> Value:
    require(bool(axes) or data.rank == shape_like.rank, "needs axes, or inputs of one rank")
    for axis in [axis_of(axis, data.rank) for axis in axes] or range(data.rank):
        end = shape_like.shape[axis_of(axis, shape_like.rank)]
        data = slice_axis(data, axis=axis, begin=0, end=end)
    return data


def padded(x: Value, axis: int, before: int, after: int, mode: str, value: float = 0) -> Value:
    """Extends one axis, in one of the modes of NumPy's `pad`."""
    if mode == "constant" or not (before or after):
        return views.pad(x, axis, before, after, value)
    size = x.shape[axis]
    if mode == "edge":
        first, last = views.slice_axis(x, axis, 0, 1), views.slice_axis(x, axis, -1, None)
        head = views.broadcast(first, replaced(x.shape, axis, before))
        tail = views.broadcast(last, replaced(x.shape, axis, after))
    else:
        skip = int(mode == "reflect")  # the mirror does not repeat the edge
        fits = min(before, after) >= 0 and max(before, after) <= size - skip
        require(fits, f"axis {axis}, of size {size}, cannot be mirrored by {before} and {after}")
        head = views.reverse(views.slice_axis(x, axis, skip, skip + before), axis)
        tail = views.reverse(views.slice_axis(x, axis, size - skip - after, size - skip), axis)
    return views.concat([piece for piece in (head, x, tail) if piece.shape[axis]], axis)


@operator("Pad", "pad")
def pad(
    data: Value,
    *,
    mode: Literal["constant", "edge", "reflect"],
    pad_width: Shape,
    constant_value: float = 0,
) -> Value:
    fits = len(pad_width) == 2 * data.rank and min(pad_width, default=0) >= 0
    require(fits, f"pad_width must hold {2 * data.rank} sizes of 0 or more, not {pad_width}")
    for axis in range(data.rank):
        before, after = pad_width[2 * axis : 2 * axis + 2]
        data = padded(data, axis, before, after, mode, constant_value)
    return data
