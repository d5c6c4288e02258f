"""Views, and other operators that only move elements."""

from collections.abc import Sequence
from typing import Any

from refold.ir import views
from refold.ir.composites import Split
from refold.ir.dtypes import INT64
from refold.ir.factorizations import triangle
from refold.ir.graph import Value
from refold.ir.indexing import take
from refold.ir.types import span
from refold.ir.views import broadcast, full, move_axis, positions_along, reshape, slice_axis
from refold.ir.windows import Unfold, Window
from refold.ops import matrices
from refold.ops.shapes import drop_axis, expand_dims, padded, repeated, roll, stack, with_slice
from refold.torch.aten.table import Call, axes_of, lowers
from refold.torch.memories import axis_order

# The shape of the result says it all.
lowers("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach")(
    lambda call, x, *_: reshape(x, call.shape)
)
lowers("expand")(lambda call, x, _: broadcast(x, call.shape))
lowers("permute")(lambda call, x, dims: views.transpose(x, [dim % x.rank for dim in dims]))
lowers("t")(lambda call, x: views.transpose(x, range(x.rank)[::-1]))
lowers("slice.Tensor")(lambda call, x, *bounds: slice_axis(x, *bounds))
lowers("tril")(lambda call, x, offset: triangle(x, lower=True, offset=offset))
lowers("triu")(lambda call, x, offset: triangle(x, lower=False, offset=offset))
lowers("stack")(lambda call, pieces, dim: stack([call.typed(x) for x in pieces], dim))


@lowers("transpose.int")
def transpose(call: Call, x: Value, first: int, second: int) -> Value:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return views.transpose(x, order)


@lowers("select.int")
def select(call: Call, x: Value, dim: int, index: int) -> Value:
    return drop_axis(slice_axis(x, dim, index, index + 1 or None), dim)


@lowers("split.Tensor", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(call: Call, x: Value, _: Any, dim: int) -> Sequence[Value]:
    return Split(dim % x.rank, tuple(type.shape[dim] for type in call.results)).apply(x)


@lowers("unbind.int")
def unbind(call: Call, x: Value, dim: int) -> Sequence[Value]:
    return Split(dim % x.rank, (1,) * x.shape[dim]).apply(x)


@lowers("diagonal.default")
def diagonal(call: Call, x: Value, offset: int, first: int, second: int) -> Value:
    pair = [first % x.rank, second % x.rank]
    others = [axis for axis in range(x.rank) if axis not in pair]
    return matrices.diagonal(views.transpose(x, others + pair), offset=offset)


@lowers("unfold")
def unfold(call: Call, x: Value, dim: int, size: int, step: int) -> Value:
    x = reshape(x, x.shape or (1,))
    return move_axis(Unfold(Window((dim % x.rank,), (size,), (step,), (1,), (0,), (0,)))(x), 0, -1)


@lowers("as_strided")
def as_strided(call: Call, x: Value, size: Any, strides: Sequence[int], start: int | None) -> Any:
    """Only within `x` itself, and if its elements lie together."""
    given, order = call.operands[0], axis_order(call.operands[0])
    start = 0 if start is None else start - given.storage_offset()
    is_dense = given.permute(order).is_contiguous()
    if not is_dense or not 0 <= start <= x.size - span(call.shape, strides):
        return NotImplemented
    offsets = full(call.shape, start, INT64)
    for axis, stride in enumerate(strides):
        offsets += positions_along(axis, call.shape, INT64) * stride
    return take(reshape(views.transpose(x, order), (x.size,)), offsets, 0)


@lowers("cat")
def concatenate(call: Call, pieces: Sequence[Value], dim: int) -> Value:
    filled = [call.typed(x) for x in pieces if x.size]
    return views.concat(filled, dim) if filled else full(call.shape, 0, call.dtype)


@lowers("flip")
def flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    for axis in axes_of(dims, x) if dims else ():
        x = views.reverse(x, axis)
    return x


@lowers("roll")
def rolled(call: Call, x: Value, shifts: Sequence[int], dims: Sequence[int]) -> Value:
    x = x if dims else reshape(x, (x.size,))
    for shift, dim in zip(shifts, dims or [0], strict=True):
        x = roll(x, dim % x.rank, shift)
    return x


@lowers("repeat")
def repeat(call: Call, x: Value, counts: Sequence[int]) -> Value:
    x = reshape(x, (1,) * (len(counts) - x.rank) + x.shape)
    for axis, count in enumerate(counts):
        x = repeated(x, axis, count, tile=True) if count != 1 else x
    return x


def _padded(x: Value, widths: Sequence[int], mode: str, filler: float = 0) -> Value:
    """The widths start with the last axis, and a negative one crops."""
    for axis, before, after in zip(range(x.rank)[::-1], widths[::2], widths[1::2], strict=False):
        x = padded(x, axis, max(before, 0), max(after, 0), mode, filler)
        x = slice_axis(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
    return x


lowers("constant_pad_nd")(lambda call, x, widths, filler: _padded(x, widths, "constant", filler))
lowers(*[f"reflection_pad{n}d" for n in "123"])(lambda call, x, by: _padded(x, by, "reflect"))
lowers(*[f"replication_pad{n}d" for n in "123"])(lambda call, x, by: _padded(x, by, "edge"))


@lowers("slice_scatter")
def slice_scatter(call: Call, x: Value, new: Value, dim: int, *bounds: int | None) -> Value:
    return with_slice(x, [slice(None)] * (dim % x.rank) + [slice(*bounds)], call.typed(new))


@lowers("select_scatter")
def select_scatter(call: Call, x: Value, new: Value, dim: int, index: int) -> Value:
    return slice_scatter(call, x, expand_dims(new, dim), dim, index, index + 1 or None)
