"""Operators whose positions are data. MXNet usually keeps such indices as floats."""

from typing import Literal

from refold.ir import indexing
from refold.ir.composites import widen
from refold.ir.elementwise import cast, equal, maximum, minimum, select
from refold.ir.graph import Value
from refold.ir.host import ArgSort
from refold.ir.types import FLOAT32, INT32, INT64, DType, replaced, require
from refold.ir.views import full, full_like, iota, reshape, reverse
from refold.mx.ops.arithmetic import modulo
from refold.mx.ops.attributes import Count, Settings
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import Slots, axis_of, chosen_dtype, dtype_of_first, tie_dtypes
from refold.mx.ops.shaping import expand_dims, squeeze


def _clipped(indices: Value, low: int, high: int) -> Value:
    """Clips first, as a float beyond the range of int32 has no defined conversion."""
    if indices.dtype not in (INT32, INT64):
        indices = widen(indices) if indices.dtype.kind == "f" else cast(indices, INT64)
    return cast(minimum(maximum(indices, low), high), INT32 if high < 2**31 else INT64)


def _positions(indices: Value, size: int, mode: str) -> Value:
    if mode == "clip":
        return _clipped(indices, 0, size - 1)
    whole = _clipped(indices, -(2**62), 2**62)
    return modulo(whole, full_like(whole, size))


@operator("take", dtypes=dtype_of_first)
def take(
    a: Value, indices: Value, *, axis: int = 0, mode: Literal["clip", "wrap"] = "clip"
) -> Value:
    axis = axis_of(axis, a.rank)
    return indexing.take(a, _positions(indices, a.shape[axis], mode), axis)


def _pick_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    data, index = inputs
    if data.shape and not index.complete:
        axis = axis_of(settings.axis, len(data.shape))
        if index.shape is None or len(index.shape) < len(data.shape):
            index.learn_shape(data.shape[:axis] + data.shape[axis + 1 :] or (1,))


@operator("pick", "choose_element_0index", shapes=_pick_shapes, dtypes=dtype_of_first)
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
    picked = indexing.gather(data, _positions(reshape(index, shape), data.shape[axis], mode), axis)
    return picked if keepdims else squeeze(picked, axis=(axis,))


def _embedding_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    inputs[1].learn_shape((settings.input_dim, settings.output_dim))


def _embedding_dtypes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    tie_dtypes(inputs[1], outputs[0])
    if inputs[1].dtype is None:
        inputs[1].learn_dtype(settings.dtype)


@operator("Embedding", shapes=_embedding_shapes, dtypes=_embedding_dtypes)
def embedding(
    data: Value,
    weight: Value,
    *,
    input_dim: Count,
    output_dim: Count,
    dtype: DType = FLOAT32,
    sparse_grad: bool = False,
) -> Value:
    return take(weight, data)


@operator("one_hot", dtypes=chosen_dtype())
def one_hot(
    indices: Value,
    *,
    depth: Count,
    on_value: float = 1,
    off_value: float = 0,
    dtype: DType = FLOAT32,
) -> Value:
    chosen = expand_dims(_clipped(indices, -1, depth), axis=-1)
    hit = equal(chosen, iota((depth,), chosen.dtype))
    return select(hit, on_value, full(hit.shape, off_value, dtype))


def _sorting(x: Value, axis: int | None, ascending: bool) -> tuple[Value, Value, int]:
    """What is sorted, the indices that sort it, and their axis. Ties keep their order."""
    x = reshape(x, (x.size,)) if axis is None else x
    axis = axis_of(axis or 0, x.rank)
    if ascending:
        return x, ArgSort(axis)(x), axis
    return x, x.shape[axis] - 1 - reverse(ArgSort(axis)(reverse(x, axis)), axis), axis


@operator("argsort", dtypes=chosen_dtype())
def argsort(
    data: Value, *, axis: int | None = -1, is_ascend: bool = True, dtype: DType = FLOAT32
) -> Value:
    return cast(_sorting(data, axis, is_ascend)[1], dtype)


@operator("sort", outputs=lambda _: ["output0"])
def sort(data: Value, *, axis: int | None = -1, is_ascend: bool = True) -> Value:
    return indexing.gather(*_sorting(data, axis, is_ascend))
