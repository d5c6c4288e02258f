"""Operators whose positions are data. MXNet usually keeps such indices as floats."""

import math
from typing import Literal, NoReturn

from refold.errors import Error
from refold.ir import indexing as primitives
from refold.ir.dtypes import FLOAT32, INT32, INT64, DType, saturated
from refold.ir.elementwise import cast, select
from refold.ir.graph import Value
from refold.ir.types import Count, Shape, replaced, require
from refold.ir.views import (
    broadcast,
    full,
    positions_along,
    reshape,
    slice_axis,
)
from refold.mx.ops.attributes import Settings
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import Slots, chosen_dtype, dtype_of_first, fixed_dtype, tie_dtypes
from refold.mx.ops.shaping import squeeze
from refold.ops import indexing
from refold.ops.indexing import flat_offsets, positions, put, sorting
from refold.ops.shapes import axis_of, equal_parts, expand_dims, stack


def _inside(name: str, indices: Value, axis: int, size: int, least: int) -> Value:
    message = f"{name}: index {{}} is out of range for axis {axis}, of size {size}"
    return indexing.checked_indices(indices, least, size - 1, message)


def _coordinates(indices: Value, shape: Shape) -> list[Value]:
    """Splits `indices` along its first axis, which has a row for each leading axis of `shape`."""
    fits = indices.rank > 0 and 0 < indices.shape[0] <= len(shape)
    require(fits, f"the first axis of the indices must hold 1 to {len(shape)} coordinates")
    rows = equal_parts(indices, indices.shape[0], 0)
    return [reshape(row, indices.shape[1:] or (1,)) for row in rows]


def _checked_offsets(name: str, indices: Value, shape: Shape) -> Value:
    """Turns coordinates into flat offsets. A negative coordinate counts from the end, and one that
    is out of range raises an error."""
    coordinates = [
        positions(_inside(name, row, axis, shape[axis], -shape[axis]), shape[axis], "wrap")
        for axis, row in enumerate(_coordinates(indices, shape))
    ]
    return flat_offsets(coordinates, shape)


@operator("take", dtypes=dtype_of_first)
def take(
    a: Value, indices: Value, *, axis: int = 0, mode: Literal["clip", "wrap", "raise"] = "clip"
) -> Value:
    axis = axis_of(axis, a.rank)
    if mode == "raise":
        indices, mode = _inside("take", indices, axis, a.shape[axis], 0), "clip"
    return primitives.take(a, positions(indices, a.shape[axis], mode), axis)


def _pick_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    data, index = inputs
    if data.shape and not index.complete:
        axis = axis_of(settings.axis, len(data.shape))
        if index.shape is None or len(index.shape) < len(data.shape):
            index.learn_shape(data.shape[:axis] + data.shape[axis + 1 :] or (1,))


@operator("pick", "choose_element_0index", shapes=_pick_shapes, probed=True, dtypes=dtype_of_first)
def pick(
    data: Value,
    index: Value,
    *,
    axis: int = -1,
    keepdims: bool = False,
    mode: Literal["clip", "wrap"] = "clip",
) -> Value:
    axis = axis_of(axis, data.rank)
    shape = replaced(data.shape, axis, 1)
    fits = index.shape in (shape, shape[:axis] + shape[axis + 1 :])
    require(fits, f"index must have the shape of data without axis {axis}")
    picked = indexing.pick(data, index, axis, mode)
    return picked if keepdims else squeeze(picked, axis=(axis,))


def _embedding_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    if inputs[0].shape is not None:
        inputs[1].learn_shape((settings.input_dim, settings.output_dim))


def _embedding_dtypes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    tie_dtypes(inputs[1], outputs[0])
    if inputs[1].dtype is None:
        inputs[1].learn_dtype(settings.dtype)


@operator("Embedding", shapes=_embedding_shapes, probed=True, dtypes=_embedding_dtypes)
def embedding(
    data: Value,
    weight: Value,
    *,
    input_dim: Count,
    output_dim: Count,
    dtype: DType = FLOAT32,
    sparse_grad: bool = False,
) -> Value:
    return indexing.embedding(weight, data)


@operator("one_hot", dtypes=chosen_dtype())
def one_hot(
    indices: Value,
    *,
    depth: int,
    on_value: float = 1,
    off_value: float = 0,
    dtype: DType = FLOAT32,
) -> Value:
    hit = indexing.one_hot(indices, depth)
    return select(hit, on_value, full(hit.shape, off_value, dtype))


def numbered(order: Value, size: int, dtype: DType) -> Value:
    """Casts positions below `size` to `dtype`, which must hold them all."""
    exact = 2**dtype.precision if dtype.kind == "f" else saturated(size, dtype)
    require(size - 1 <= exact, f"{dtype} cannot hold every position below {size}; widen dtype")
    return cast(order, dtype)


@operator("argsort", dtypes=chosen_dtype())
def argsort(
    data: Value, *, axis: int | None = -1, is_ascend: bool = True, dtype: DType = FLOAT32
) -> Value:
    x, order, axis = sorting(data, axis, is_ascend)
    return numbered(order, x.shape[axis], dtype)


@operator("sort", outputs=lambda _: ["output0"])
def sort(data: Value, *, axis: int | None = -1, is_ascend: bool = True) -> Value:
    return primitives.gather(*sorting(data, axis, is_ascend))


def _top_dtypes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    if settings.ret_typ != "indices":
        dtype_of_first(settings, inputs, outputs)
    if settings.ret_typ in ("indices", "both"):
        outputs[-1].learn_dtype(settings.dtype)


@operator(
    "topk",
    dtypes=_top_dtypes,
    outputs=lambda s: {"both": ["output0", "output1"], "value": ["output0"]}.get(
        s.ret_typ, ["output"]
    ),
)
def topk(
    data: Value,
    *,
    axis: int | None = -1,
    k: int = 1,
    ret_typ: Literal["both", "indices", "mask", "value"] = "indices",
    is_ascend: bool = False,
    dtype: DType = FLOAT32,
) -> list[Value]:
    x, order, axis = sorting(data, axis, is_ascend)
    require(k <= x.shape[axis], f"k is {k}, but there are only {x.shape[axis]} elements")
    best = slice_axis(order, axis, 0, k if k > 0 else None)
    if ret_typ == "mask":
        marks = primitives.Scatter(axis, x.shape[axis])(full(best.shape, 1, INT32), best)
        return [reshape(cast(marks, data.dtype), data.shape)]
    values = [] if ret_typ == "indices" else [primitives.gather(x, best, axis)]
    return values if ret_typ == "value" else [*values, numbered(best, x.shape[axis], dtype)]


@operator("batch_take", dtypes=dtype_of_first)
def batch_take(a: Value, indices: Value) -> Value:
    require(a.rank > 1, "a must have 2 or more dimensions")
    return pick(a, indices)


@operator("fill_element_0index")
def fill_element(lhs: Value, mhs: Value, rhs: Value) -> Value:
    require(lhs.rank == 2 and mhs.shape == rhs.shape == lhs.shape[:1], "needs one of each per row")
    hit = indexing.one_hot(rhs, lhs.shape[1])
    return select(hit, expand_dims(mhs, 1), lhs)


@operator("gather_nd", dtypes=dtype_of_first)
def gather_nd(data: Value, indices: Value) -> Value:
    offsets, used = _checked_offsets("gather_nd", indices, data.shape), indices.shape[0]
    rows = reshape(data, (math.prod(data.shape[:used]), *data.shape[used:]))
    return primitives.take(rows, offsets, 0)


@operator("scatter_nd", dtypes=dtype_of_first)
def scatter_nd(data: Value, indices: Value, *, shape: tuple[Count, ...]) -> Value:
    offsets = _checked_offsets("scatter_nd", indices, shape)
    return put(full(shape, 0, data.dtype), offsets, data, indices.shape[0])


def _updates_at(name: str, a: Value, ind: Value, val: Value) -> tuple[Value, Value]:
    """Returns the offsets of the slices that `ind` names, and an update for each."""
    offsets = _checked_offsets(name, ind, a.shape)
    return offsets, broadcast(val, offsets.shape + a.shape[ind.shape[0] :])


@operator("_npx_index_update", dtypes=lambda _, ins, outs: tie_dtypes(*ins[::2], *outs))
def index_update(a: Value, ind: Value, val: Value) -> Value:
    return put(a, *_updates_at("index_update", a, ind, val), ind.shape[0])


@operator("_npx_index_add", dtypes=lambda _, ins, outs: tie_dtypes(*ins[::2], *outs))
def index_add(a: Value, ind: Value, val: Value) -> Value:
    offsets, updates = _updates_at("index_add", a, ind, val)
    rest = math.prod(a.shape[ind.shape[0] :])
    rows, places = reshape(a, (a.size // rest, rest)), reshape(offsets, (offsets.size, 1))
    return reshape(
        indexing.add_along(rows, places, reshape(updates, (offsets.size, rest)), 0), a.shape
    )


@operator("_contrib_boolean_mask", dtypes=dtype_of_first)
def boolean_mask(data: Value, index: Value, *, axis: int = 0) -> NoReturn:
    raise Error(
        "its shape depends on values, and a bound graph needs every shape beforehand. Call "
        "mx.nd.contrib.boolean_mask on the graph's outputs, or keep the shape with `where`"
    )


@operator("_contrib_index_copy", dtypes=lambda _, ins, outs: tie_dtypes(*ins[::2], *outs))
def index_copy(old_tensor: Value, index_vector: Value, new_tensor: Value) -> Value:
    offsets = _checked_offsets("index_copy", expand_dims(index_vector, 0), old_tensor.shape)
    return put(old_tensor, offsets, new_tensor, 1)


@operator("_ravel_multi_index", "ravel_multi_index")
def ravel(data: Value, *, shape: Shape) -> Value:
    require(data.shape[:1] == (len(shape),), f"data must have {len(shape)} rows")
    return cast(flat_offsets(_coordinates(data, shape), shape), data.dtype)


@operator("_unravel_index", "unravel_index")
def unravel(data: Value, *, shape: Shape) -> Value:
    return indexing.unravel(data, shape)


@operator("_contrib_index_array", dtypes=fixed_dtype(INT64))
def index_array(data: Value, *, axes: Shape | None = None) -> Value:
    chosen = [axis_of(axis, data.rank) for axis in axes or range(data.rank)]
    return stack([positions_along(axis, data.shape, INT64) for axis in chosen], -1)
