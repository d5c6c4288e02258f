"""Operators whose positions are data. MXNet usually keeps such indices as floats."""

import math
from collections.abc import Sequence
from typing import Literal, NoReturn

import numpy as np

from refold.errors import Error, OutOfRange
from refold.ir import indexing as primitives
from refold.ir.dtypes import FLOAT32, INT32, INT64, Array, DType, saturated
from refold.ir.elementwise import cast, select
from refold.ir.graph import Value
from refold.ir.types import Count, Shape, replaced, require
from refold.ir.views import (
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
from refold.ops.shapes import axis_of, expand_dims, stack


def _require_inside(name: str, indices: Array, axis: int, size: int, least: int) -> None:
    whole = np.trunc(indices.astype("float64"))
    outside = indices[~((whole >= least) & (whole < size))]
    if outside.size:
        raise OutOfRange(
            f"{name}: index {outside[0]} is out of range for axis {axis}, of size {size}"
        )


def _check_coordinates(name: str, indices: Array, shape: Shape) -> None:
    for axis, size in enumerate(shape[: len(indices)]):
        _require_inside(name, indices[axis : axis + 1], axis, size, -size)


def _check_take(settings: Settings, arrays: Sequence[Array]) -> None:
    if settings.mode == "raise":
        _require_inside("take", arrays[1], settings.axis, arrays[0].shape[settings.axis], 0)


@operator("take", dtypes=dtype_of_first, check_values=_check_take)
def take(
    a: Value, indices: Value, *, axis: int = 0, mode: Literal["clip", "wrap", "raise"] = "clip"
) -> Value:
    """A compiled kernel cannot raise, so there "raise", the default of NumPy mode, wraps."""
    axis = axis_of(axis, a.rank)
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


def _numbered(order: Value, size: int, dtype: DType) -> Value:
    exact = 2**dtype.precision if dtype.kind == "f" else saturated(size, dtype)
    require(size - 1 <= exact, f"{dtype} cannot hold every position below {size}; widen dtype")
    return cast(order, dtype)


@operator("argsort", dtypes=chosen_dtype())
def argsort(
    data: Value, *, axis: int | None = -1, is_ascend: bool = True, dtype: DType = FLOAT32
) -> Value:
    x, order, axis = sorting(data, axis, is_ascend)
    return _numbered(order, x.shape[axis], dtype)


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
    return values if ret_typ == "value" else [*values, _numbered(best, x.shape[axis], dtype)]


@operator("batch_take", dtypes=dtype_of_first)
def batch_take(a: Value, indices: Value) -> Value:
    require(a.rank > 1, "a must have 2 or more dimensions")
    return pick(a, indices)


@operator("fill_element_0index")
def fill_element(lhs: Value, mhs: Value, rhs: Value) -> Value:
    require(lhs.rank == 2 and mhs.shape == rhs.shape == lhs.shape[:1], "needs one of each per row")
    hit = indexing.one_hot(rhs, lhs.shape[1])
    return select(hit, expand_dims(mhs, 1), lhs)


@operator(
    "gather_nd",
    dtypes=dtype_of_first,
    check_values=lambda _, xs: _check_coordinates("gather_nd", xs[1], xs[0].shape),
)
def gather_nd(data: Value, indices: Value) -> Value:
    offsets, used = flat_offsets(indices, data.shape), indices.shape[0]
    rows = reshape(data, (math.prod(data.shape[:used]), *data.shape[used:]))
    return primitives.take(rows, offsets, 0)


@operator(
    "scatter_nd",
    dtypes=dtype_of_first,
    check_values=lambda s, xs: _check_coordinates("scatter_nd", xs[1], s.shape),
)
def scatter_nd(data: Value, indices: Value, *, shape: tuple[Count, ...]) -> Value:
    return put(full(shape, 0, data.dtype), flat_offsets(indices, shape), data, indices.shape[0])


@operator("_contrib_boolean_mask", dtypes=dtype_of_first)
def boolean_mask(data: Value, index: Value, *, axis: int = 0) -> NoReturn:
    raise Error(
        "its shape depends on values, and a bound graph needs every shape beforehand. Call "
        "mx.nd.contrib.boolean_mask on the graph's outputs, or keep the shape with `where`"
    )


@operator(
    "_contrib_index_copy",
    dtypes=lambda _, ins, outs: tie_dtypes(*ins[::2], *outs),
    check_values=lambda _, xs: _check_coordinates("index_copy", xs[1][None], xs[0].shape),
)
def index_copy(old_tensor: Value, index_vector: Value, new_tensor: Value) -> Value:
    return put(
        old_tensor, flat_offsets(expand_dims(index_vector, 0), old_tensor.shape), new_tensor, 1
    )


@operator("_ravel_multi_index", "ravel_multi_index")
def ravel(data: Value, *, shape: Shape) -> Value:
    require(data.shape[:1] == (len(shape),), f"data must have {len(shape)} rows")
    shape = replaced(shape, 0, 2**62)  # the first size never matters, and may be -1
    return cast(flat_offsets(data, shape), data.dtype)


@operator("_unravel_index", "unravel_index")
def unravel(data: Value, *, shape: Shape) -> Value:
    return indexing.unravel(data, shape)


@operator("_contrib_index_array", dtypes=fixed_dtype(INT64))
def index_array(data: Value, *, axes: Shape | None = None) -> Value:
    chosen = [axis_of(axis, data.rank) for axis in axes or range(data.rank)]
    return stack([positions_along(axis, data.shape, INT64) for axis in chosen], -1)
