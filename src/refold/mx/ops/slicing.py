"""Operators that cut arrays apart or join them."""

import itertools
from collections.abc import Mapping
from typing import Literal

from refold.ir import views
from refold.ir.composites import Split
from refold.ir.graph import Value
from refold.ir.types import Count, Shape, require
from refold.mx.ops.attributes import Bounds, Settings
from refold.mx.ops.registry import numbered_outputs, operator
from refold.mx.ops.relations import Slot, Slots, dtype_of_first, tie_shapes
from refold.mx.ops.shaping import squeeze
from refold.ops.shapes import axis_of, equal_parts, padded, stack, with_slice


def _concat_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    if settings.dim is None:
        return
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


def _packing_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    """The unknown pieces are the first weights of an RNN's directions, which have one size."""
    _concat_shapes(settings, inputs, outputs)
    unknown = [slot for slot in inputs if slot.shape == (None,)]
    total, *sizes = (slot.shape[0] or 0 if slot.shape else 0 for slot in (*outputs, *inputs))
    for slot in unknown if total else ():
        slot.learn_shape(((total - sum(sizes)) // len(unknown),))


@operator("_rnn_param_concat", shapes=_packing_shapes)
@operator("Concat", "concat", shapes=_concat_shapes)
def concat(*data: Value, dim: int | None = 1) -> Value:
    if dim is None:
        return views.concat([views.reshape(x, (x.size,)) for x in data], 0)
    return views.concat(data, axis_of(dim, data[0].rank))


@operator("stack", shapes=lambda settings, inputs, outputs: tie_shapes(*inputs))
def stack_inputs(*data: Value, axis: int = 0) -> Value:
    return stack(data, axis)


def _split_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    tie_shapes(*outputs)
    data, piece, count = inputs[0], outputs[0], settings.num_outputs
    if data.complete:
        return
    if data.shape:
        axis = axis_of(settings.axis, len(data.shape))
        before, size, after = data.shape[:axis], data.shape[axis], data.shape[axis + 1 :]
        piece_size = None if size is None else size // count
        kept = () if settings.squeeze_axis else (piece_size,)
        piece.learn_shape(before + kept + after or (1,))
    if not (shape := piece.shape):
        return
    if not settings.squeeze_axis:
        axis = axis_of(settings.axis, len(shape))
        size = shape[axis]
        total = None if size is None else size * count
        data.learn_shape((*shape[:axis], total, *shape[axis + 1 :]))
    elif data.shape:  # without its rank, pieces of shape (1,) could come from a vector or not
        others = shape if len(data.shape) > 1 else ()
        data.learn_shape((*others[:axis], count, *others[axis:]))


@operator(
    "SliceChannel",
    "split",
    shapes=_split_shapes,
    outputs=lambda settings: numbered_outputs(settings.num_outputs),
)
def split(
    data: Value, *, num_outputs: Count, axis: int = 1, squeeze_axis: bool = False
) -> list[Value]:
    axis = axis_of(axis, data.rank)
    pieces = equal_parts(data, num_outputs, axis)
    return [squeeze(piece, axis=(axis,)) if squeeze_axis else piece for piece in pieces]


@operator(
    "_split_v2",
    outputs=lambda settings: numbered_outputs(settings.sections or len(settings.indices)),
)
def split_at(
    data: Value, *, indices: Shape, axis: int = 1, squeeze_axis: bool = False, sections: int = 0
) -> list[Value]:
    """`indices` are where the pieces start. Of unequal `sections`, the first are the longer."""
    axis = axis_of(axis, data.rank)
    length = data.shape[axis]
    if sections:
        short, extra = divmod(length, sections)
        sizes = tuple(short + 1 if at < extra else short for at in range(sections))
    else:
        edges = [slice(at).indices(length)[1] for at in (*indices, length)]
        sizes = tuple(stop - start for start, stop in itertools.pairwise(edges))
    require(min(sizes, default=-1) >= 0, "needs sections, or indices that ascend")
    pieces = Split(axis, sizes).apply(data)
    return [squeeze(piece, axis=(axis,)) if squeeze_axis else piece for piece in pieces]


def _cut(data: Slot, result: Slot, cuts: Mapping[int, slice]) -> None:
    """An axis of unknown size stays unknown, since a slice is clipped to it."""
    if data.shape and not data.complete:
        sizes = [
            None if size is None else len(range(size)[cuts.get(axis, slice(size))])
            for axis, size in enumerate(data.shape)
        ]
        result.learn_shape(tuple(sizes))


def _slice_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    require(0 not in settings.step, "a step cannot be 0")
    bounds = itertools.zip_longest(settings.begin, settings.end, settings.step)
    _cut(inputs[0], outputs[0], dict(enumerate(itertools.starmap(slice, bounds))))


@operator("slice", "crop", shapes=_slice_shapes)
def slice_axes(data: Value, *, begin: Bounds, end: Bounds, step: Bounds = ()) -> Value:
    fits = len(begin) == len(end) <= data.rank and len(step) in (0, len(begin))
    require(fits, "begin, end and step need one length, which is at most the rank")
    require(0 not in step, "a step cannot be 0")
    for axis, (start, stop, stride) in enumerate(itertools.zip_longest(begin, end, step)):
        data = views.slice_axis(data, axis, start, stop, stride or 1)
    return data


@operator("_slice_assign", "_crop_assign")
def assign_slice(lhs: Value, rhs: Value, *, begin: Bounds, end: Bounds, step: Bounds = ()) -> Value:
    shape = slice_axes(lhs, begin=begin, end=end, step=step).shape
    require(rhs.shape == shape, f"rhs must have the shape of the slice, {shape}")
    bounds = itertools.zip_longest(begin, end, step)
    return with_slice(lhs, list(itertools.starmap(slice, bounds)), rhs)


@operator("_slice_assign_scalar", "_crop_assign_scalar")
def fill_slice(
    data: Value, *, scalar: float = 0, begin: Bounds, end: Bounds, step: Bounds = ()
) -> Value:
    filling = views.full_like(slice_axes(data, begin=begin, end=end, step=step), scalar)
    return assign_slice(data, filling, begin=begin, end=end, step=step)


def _slice_axis_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    if shape := inputs[0].shape:
        cuts = {axis_of(settings.axis, len(shape)): slice(settings.begin, settings.end)}
        _cut(inputs[0], outputs[0], cuts)


@operator("slice_axis", shapes=_slice_axis_shapes)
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


@operator("Pad", "pad", probed=True)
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
