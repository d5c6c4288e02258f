"""Reading and writing at positions that are data."""

import math
from collections.abc import Sequence
from typing import Any

from refold.errors import Error
from refold.ir.dtypes import BOOL, INT64, UINT8
from refold.ir.elementwise import cast, equal, maximum, select
from refold.ir.graph import Value
from refold.ir.indexing import gather, take
from refold.ir.reductions import reduce_max, reduce_sum
from refold.ir.types import Shape, inverse, replaced
from refold.ir.views import broadcast, full, full_like, pad, reshape, slice_axis, transpose
from refold.ops import indexing
from refold.ops.reductions import running_sum
from refold.ops.shapes import expand_dims
from refold.torch.aten.table import Call, Scalar, lowers

Indices = Sequence[Value | None]


def _checked(call: Call, indices: Value, size: int, what: str = "an index") -> Value:
    call.capture.require_inside(indices, 0, size, what)
    return indexing.clipped(indices, 0, size - 1)


@lowers("index_select")
def index_select(call: Call, x: Value, dim: int, indices: Value) -> Value:
    x = reshape(x, x.shape or (1,))
    return take(x, _checked(call, indices, x.shape[dim]), dim)


def _within(x: Value, shape: Shape, but: int | None = None) -> Value:
    x = reshape(x, x.shape or (1,))
    for axis, size in enumerate(shape):
        x = x if axis == but else slice_axis(x, axis, 0, size)
    return x


@lowers("gather")
def gathered(call: Call, x: Value, dim: int, indices: Value) -> Value:
    indices = reshape(indices, indices.shape or (1,))
    x = _within(x, indices.shape, axis := dim % indices.rank)
    return gather(x, _checked(call, indices, x.shape[axis]), axis)


def _scattered(call: Call, adds: bool, x: Value, dim: int, indices: Value, new: Scalar) -> Value:
    x, indices = reshape(x, x.shape or (1,)), reshape(indices, indices.shape or (1,))
    axis, places = dim % x.rank, _checked(call, indices, x.shape[dim])
    updates = _within(new, indices.shape) if isinstance(new, Value) else call.typed(new)
    updates = broadcast(updates, indices.shape)
    for other, (size, whole) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other != axis:  # what the indices do not reach gets a place that does not exist
            places = pad(places, other, 0, whole - size, -1)
            updates = pad(updates, other, 0, whole - size)
    return (indexing.add_along if adds else indexing.put_along)(x, places, updates, axis)


lowers("scatter.src", "scatter.value")(lambda call, *given: _scattered(call, False, *given))
lowers("scatter_add")(lambda call, *given: _scattered(call, True, *given))


def _as_rows(call: Call, x: Value, indices: Indices) -> tuple[Value, Value, list[int], int]:
    """x with the indexed axes as one, in front; the rows that are meant; the order that the axes
    were put in; and where among the other axes the result has those of the indices."""
    given = {axis: index for axis, index in enumerate(indices) if index}
    order = [*given, *[axis for axis in range(x.rank) if axis not in given]]
    rows = full((), 0, INT64)
    for axis, index in given.items():
        call.capture.require_inside(index, -x.shape[axis], x.shape[axis], "an index")
        index = cast(index, INT64)
        rows = rows * x.shape[axis] + select(index < 0, index + x.shape[axis], index)
    moved = transpose(x, order)
    flat = reshape(moved, (math.prod(moved.shape[: len(given)]), *moved.shape[len(given) :]))
    adjacent = max(given) - min(given) == len(given) - 1
    return flat, rows, order, min(given) * adjacent


def _indices_at(place: int, count: int, rank: int) -> tuple[int, ...]:
    """The order that moves the first `count` axes to a place among the others."""
    return (*range(count, count + place), *range(count), *range(count + place, rank))


@lowers("index.Tensor", "_unsafe_index")
def index(call: Call, x: Value, indices: Indices) -> Value:
    flat, rows, order, place = _as_rows(call, x, indices)
    if sum(map(bool, indices)) == 1:
        return take(x, rows, order[0])
    taken = take(flat, rows, 0)
    return transpose(taken, _indices_at(place, rows.rank, taken.rank))


@lowers("index_put", "_unsafe_index_put")
def index_put(call: Call, x: Value, indices: Indices, new: Value, adds: bool) -> Any:
    given, new = [index for index in indices if index], call.typed(new)
    if any(index.dtype in (BOOL, UINT8) for index in given):
        return _masked_put(x, indices, new, adds) if len(given) == 1 else NotImplemented
    flat, rows, order, place = _as_rows(call, x, indices)
    shape = rows.shape + flat.shape[1:]
    arrangement = _indices_at(place, rows.rank, len(shape))
    new = reshape(new, new.shape[max(new.rank - len(shape), 0) :])
    updates = transpose(broadcast(new, [shape[axis] for axis in arrangement]), inverse(arrangement))
    updates = reshape(updates, replaced(flat.shape, 0, rows.size))
    places = reshape(rows, (rows.size, *[1] * (flat.rank - 1)))
    result = (indexing.add_along if adds else indexing.put_along)(flat, places, updates, 0)
    return transpose(reshape(result, [x.shape[axis] for axis in order]), inverse(tuple(order)))


def _masked_put(x: Value, indices: Indices, new: Value, adds: bool) -> Any:
    """Only if all that the mask chooses gets the same, so that their number does not matter."""
    before, mask = next((axis, index) for axis, index in enumerate(indices) if index)
    after = x.rank - before - mask.rank
    if math.prod(new.shape[: max(new.rank - after, 0)]) != 1:
        return NotImplemented
    new = reshape(new, new.shape[max(new.rank - after, 0) :])
    chosen = reshape(cast(mask, BOOL), mask.shape + (1,) * after)
    return select(chosen, x + new if adds else new, x)


@lowers("index_fill")
def index_fill(call: Call, x: Value, dim: int, indices: Value, new: Scalar) -> Value:
    """It goes through a mask, so that a place named twice passes its gradient on only once."""
    x = reshape(x, x.shape or (1,))
    axis = dim % x.rank
    nowhere, places, _, _ = _as_rows(call, full((x.shape[axis],), 0, INT64), [indices])
    places = reshape(places, (places.size,))
    chosen = indexing.put_along(nowhere, places, full_like(places, 1), 0) > 0
    return select(reshape(chosen, chosen.shape + (1,) * (x.rank - 1 - axis)), call.typed(new), x)


@lowers("masked_scatter")
def masked_scatter(call: Call, x: Value, mask: Value, source: Value) -> Value:
    chosen = reshape(broadcast(mask, call.shape), (math.prod(call.shape),))
    places = running_sum(cast(chosen, INT64), 0) - 1
    call.capture.require_inside(places, -1, source.size, "a place in masked_scatter's source")
    return select(mask, reshape(take(reshape(source, (source.size,)), places, 0), call.shape), x)


@lowers("one_hot")
def one_hot(call: Call, numbers: Value, classes: int) -> Value:
    call.capture.require_inside(numbers, 0, classes, "a class")
    return indexing.one_hot(numbers, classes)


@lowers("scatter_reduce")
def scatter_reduce(
    call: Call,
    x: Value,
    dim: int,
    indices: Value,
    new: Value,
    how: str,
    *,
    include_self: bool = True,
) -> Any:
    if how not in ("sum", "mean") or call.dtype.kind != "f":
        return NotImplemented
    counts = _scattered(call, True, full_like(x, include_self), dim, indices, 1)
    sums = _scattered(call, True, x if include_self else full_like(x, 0), dim, indices, new)
    return select(counts > 0, sums / maximum(counts, 1) if how == "mean" else sums, x)


@lowers("take")
def take_flat(call: Call, x: Value, indices: Value) -> Value:
    return index(call, reshape(x, (x.size,)), [indices])


@lowers("isin.Tensor_Tensor")
def is_in(call: Call, x: Value, members: Value, *, invert: bool = False) -> Value:
    x, members = call.promoted(x, members)
    return reduce_max(equal(expand_dims(x, -1), reshape(members, (members.size,))), [-1]) ^ invert


@lowers("bucketize.Tensor")
def bucketize(call: Call, x: Value, bounds: Value, *, right: bool = False) -> Value:
    if bounds.rank != 1:
        raise Error(f"the boundaries of bucketize must have 1 dimension, not {bounds.rank}")
    x, bounds = call.promoted(expand_dims(x, -1), bounds)
    return reduce_sum(call.typed((x < bounds if right else x <= bounds) ^ True), [-1])
