"""Reductions, scans and sorting. A reduced axis that is not kept goes with the final reshape."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from refold.ir import elementwise as ew
from refold.ir.composites import Softmax, stop_gradient
from refold.ir.dtypes import BOOL, FLOAT64, INT64
from refold.ir.elementwise import cast
from refold.ir.graph import Value
from refold.ir.indexing import Scatter, gather
from refold.ir.reductions import reduce, reduce_max, reduce_mean, reduce_min, reduce_sum
from refold.ir.views import reshape, slice_axis
from refold.ops import activations, reductions
from refold.ops.indexing import clipped, sorting
from refold.ops.reductions import first_largest, first_smallest
from refold.ops.shapes import expand_dims
from refold.torch.aten.table import Call, axes_of, lowers

Dims = Sequence[int] | int | None


def _reduction(
    reducer: Callable[[Value, list[int]], Value], *names: str, only_forwards: bool = False
) -> None:
    @lowers(*names, only_forwards=only_forwards)
    def lower(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        return reducer(call.typed(x), axes_of(dims, x))


_reduction(reduce_sum, "sum")
_reduction(reduce_mean, "mean")
_reduction(lambda x, axes: reduce(ew.multiply, x, axes), "prod")
_reduction(reduce_max, "amax", "max.default", only_forwards=True)
_reduction(reduce_min, "amin", "min.default", only_forwards=True)
_reduction(lambda x, axes: reduce_max(cast(x, BOOL), axes), "any")
_reduction(lambda x, axes: reduce_min(cast(x, BOOL), axes), "all")


def _with_an_axis(x: Value, dim: int | None) -> tuple[Value, int]:
    return (reshape(x, (x.size,)), 0) if dim is None or not x.rank else (x, dim % x.rank)


def _search(find: Callable[[Value, int], Value], name: str) -> None:
    @lowers(f"arg{name}")
    def position(call: Call, x: Value, dim: int | None, keepdim: bool) -> Value:
        return find(*_with_an_axis(stop_gradient(x), dim))

    @lowers(f"{name}.dim")
    def both(call: Call, x: Value, dim: int, keepdim: bool) -> list[Value]:
        x, axis = _with_an_axis(x, dim)
        found = position(call, x, axis, keepdim)
        return [gather(x, found, axis), found]


_search(first_largest, "max")
_search(first_smallest, "min")


@lowers("var.correction", "var_mean.correction")
def variance(
    call: Call, x: Value, dims: Dims, *, correction: float | None = None, keepdim: bool = False
) -> list[Value]:
    axes, correction = axes_of(dims, x), 1 if correction is None else correction
    count = math.prod(x.shape[axis] for axis in axes)
    factor = count / (count - correction) if count > correction else math.nan
    return [reductions.variance(x, axes) * factor, reduce_mean(x, axes)][: len(call.results)]


@lowers("linalg_vector_norm", only_forwards=True)
def vector_norm(call: Call, x: Value, order: float, dims: Dims, keepdim: bool) -> Any:
    if order != 2:
        return NotImplemented
    return reductions.length(call.typed(x), axes_of(dims, x))


@lowers("cumsum")
def running_sum(call: Call, x: Value, dim: int) -> Value:
    """PyTorch carries floats in 64 bits, without which a long sum would drift."""
    terms = cast(call.typed(x), FLOAT64) if call.dtype.kind == "f" else call.typed(x)
    return reductions.running_sum(*_with_an_axis(terms, dim))


@lowers("histc")
def histogram(call: Call, x: Value, bins: int, low: float, high: float) -> Any:
    """PyTorch finds a bin by arithmetic in the input's type, and not by comparing with edges.
    Only CUDA takes integers, and works on them in 64 bits."""
    is_wide = call.result_type in (torch.float32, torch.float64)
    is_integral = x.dtype.kind == "i" and type(low) is type(high) is int
    if not ((is_wide or is_integral) and bins > 0 and -math.inf < low < high < math.inf):
        return NotImplemented
    x = stop_gradient(reshape(x, (x.size,)))
    x = cast(x, INT64) if is_integral else x
    low_end, high_end = (low, high) if is_integral else (call.typed(low), call.typed(high))
    places = clipped((x - low_end) * bins / (high_end - low_end), 0, bins - 1)
    return Scatter(0, bins)(cast((x >= low_end) & (x <= high_end), INT64), places)


@lowers("sort.default")
def sort(call: Call, x: Value, dim: int, descending: bool) -> list[Value]:
    x, order, axis = sorting(*_with_an_axis(x, dim), not descending)
    return [gather(x, order, axis), cast(order, INT64)]


@lowers("sort.stable")
def stable_sort(call: Call, x: Value, *, dim: int = -1, descending: bool = False) -> list[Value]:
    return sort(call, x, dim, descending)


@lowers("topk")
def top(call: Call, x: Value, count: int, dim: int, largest: bool, ordered: bool) -> list[Value]:
    x, order, axis = sorting(*_with_an_axis(x, dim), not largest)
    best = slice_axis(order, axis, 0, count)
    return [gather(x, best, axis), best]


@lowers("_softmax", takes_16_bits=True)
def softmax(call: Call, x: Value, dim: int, half_to_float: bool) -> Value:
    return activations.softmax(*_with_an_axis(call.typed(x), dim))


@lowers("_log_softmax", takes_16_bits=True)
def log_softmax(call: Call, x: Value, dim: int, half_to_float: bool) -> Value:
    return activations.log_softmax(*_with_an_axis(call.typed(x), dim))


@lowers("_safe_softmax", takes_16_bits=True)
def safe_softmax(call: Call, x: Value, dim: int, dtype: Any) -> Value:
    x, axis = _with_an_axis(call.typed(x), dim)
    return Softmax(axis, empty_is_zero=True)(x)


@lowers("_cdist_forward")
def distances(call: Call, a: Value, b: Value, order: float, _: Any) -> Any:
    gaps = expand_dims(a, -2) - expand_dims(b, -3)
    if order == 1:
        return reductions.norm(gaps, [-1], 1)
    return reductions.length(gaps, [-1]) if order == 2 else NotImplemented
