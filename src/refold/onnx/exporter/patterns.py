"""Arrangements of primitives that are one standard operator, which engines run far better."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from refold.ir import elementwise as ew
from refold.ir.composites import MaxPool, Normalize, sum_pool
from refold.ir.contractions import Conv, ConvDataGradient, MatMul
from refold.ir.dtypes import INT64
from refold.ir.graph import Node, Value
from refold.ir.indexing import Gather
from refold.ir.reductions import Reduce
from refold.ir.types import inverse
from refold.ir.views import Broadcast, Iota, Reshape, full, transpose
from refold.ir.windows import Unfold, Window
from refold.onnx.exporter.matching import (
    behind,
    computed,
    is_stored,
    number,
    operands,
    unrepeated,
    vector,
)
from refold.onnx.exporter.primitives import Results, contract, padded, sliding
from refold.onnx.exporter.resizing import linear_resize, nearest_resize
from refold.onnx.exporter.writer import Rule, Writer


def _biased_product(w: Writer, node: Node) -> Results:
    """Matches a product or a convolution plus a bias."""
    if node.op is not ew.add:
        return None
    product, bias = node.inputs
    op = w.maker(product)
    convolves = isinstance(op, Conv | ConvDataGradient) and not op.channels_last
    if convolves or (isinstance(op, MatMul) and product.rank == 2):
        flat = vector(w, bias, 1)
        if flat is not None and is_stored(w, bias) and w.is_private(product):
            return contract(w, op, *product.node.inputs, flat)
    return None


def _batch_normalization(w: Writer, node: Node) -> Results:
    """Matches (x - mean) * (gamma / sqrt(variance + epsilon)) + beta, along axis 1."""
    if node.op is not ew.add or not (scaled := operands(w, node.inputs[0], ew.multiply)):
        return None
    if not (centred := operands(w, scaled[0], ew.subtract)):
        return None
    mean, scale, beta = (vector(w, x, 1) for x in (centred[1], scaled[1], node.inputs[1]))
    if mean is None or scale is None or beta is None:
        return None
    if not (ratio := operands(w, scale, ew.divide)):
        return None
    if not (root := operands(w, ratio[1], ew.sqrt)) or not (terms := operands(w, root[0], ew.add)):
        return None
    if (epsilon := number(w, terms[1])) is None:
        return None
    statistics = ratio[0], beta, mean, terms[0]
    return w.emit("BatchNormalization", centred[0], *statistics, epsilon=float(epsilon))


def _normalization(w: Writer, node: Node) -> Results:
    op = node.op
    if not isinstance(op, Normalize) or any(map(w.is_wanted, node.outputs[1:])):
        return None
    x, *affine = node.inputs
    if any(value.dtype != x.dtype for value in affine):
        return None
    for type, axis, axes in (
        ("LayerNormalization", x.rank - 1, (x.rank - 1,)),
        ("InstanceNormalization", 1, tuple(range(2, x.rank))),
    ):
        gamma, beta = (vector(w, value, axis) for value in affine)
        if op.axes != axes or gamma is None or beta is None:
            continue
        if gamma.size == beta.size == x.shape[axis]:
            return w.emit(type, x, gamma, beta, epsilon=float(op.epsilon))
    return None


def _clip(w: Writer, node: Node) -> Results:
    if node.op is not ew.minimum or not (inner := operands(w, node.inputs[0], ew.maximum)):
        return None
    low, high = number(w, inner[1]), number(w, node.inputs[1])
    if low is None or high is None or not low <= high:
        return None
    return w.emit("Clip", inner[0], np.array(low), np.array(high))


def _leaky_relu(w: Writer, node: Node) -> Results:
    if node.op is not ew.select:
        return None
    positive, x, leak = node.inputs
    test, product = operands(w, positive, ew.less), operands(w, leak, ew.multiply)
    if not test or not product or number(w, test[0]) != 0:
        return None
    if test[1] is not x or product[0] is not x:
        return None
    if (slope := number(w, product[1])) is not None:
        return w.emit("LeakyRelu", x, alpha=float(slope))
    return w.emit("PRelu", x, unrepeated(w, product[1]))


def _reshaped_weight(w: Writer, node: Node) -> Results:
    if isinstance(node.op, Reshape) and (weight := w.known(node.inputs[0])) is not None:
        return weight.reshape(node.op.to)
    return None


# Pooling


def _pools_images(window: Window, x: Value) -> bool:
    return len(window.axes) == x.rank - 2 and 1 <= len(window.axes) <= 3


def _is_channels_first(window: Window) -> bool:
    return window.axes == tuple(range(2, len(window.axes) + 2))


def _channels_first(window: Window, x: Value, pool: Callable[..., Value]) -> Value:
    """`pool(window, x)` done with the window on the last axes, where ONNX has it."""
    order = (*[axis for axis in range(x.rank) if axis not in window.axes], *window.axes)
    return transpose(pool(window.permuted(order), transpose(x, order)), inverse(order))


def _pads_little(window: Window) -> bool:
    """Whether the padding is smaller than the window on every side, as engines demand."""
    sides = zip(window.before, window.after, window.size, strict=True)
    return all(max(before, after) < size for before, after, size in sides)


def _pool(w: Writer, type: str, window: Window, x: Value, outside: float, **more: Any) -> str:
    if not _pads_little(window):
        none = (0,) * len(window.axes)
        x, window = padded(x, window, outside), replace(window, before=none, after=none)
    return w.emit(type, x, **sliding(window), **more)


def _max_pool(w: Writer, node: Node) -> Results:
    if not isinstance(node.op, MaxPool) or w.is_wanted(node.outputs[1]):
        return None
    window, x = node.op.window, node.inputs[0]
    if not _pools_images(window, x):
        return None
    if not _is_channels_first(window):
        return _channels_first(window, x, lambda moved, x: MaxPool(moved)(x))
    return _pool(w, "MaxPool", window, x, -math.inf)


def _summed_windows(w: Writer, total: Value) -> tuple[Window, Value] | None:
    """The window and the input, if `total` is what `sum_pool` makes of them."""
    folded = behind(w, total, Reshape)
    if w.maker(folded) != Reduce(ew.add, (0,)) or len(folded.node.inputs) > 1:
        return None
    taps = folded.node.inputs[0]
    if not isinstance(op := w.maker(taps), Unfold) or op.value or total.shape != taps.shape[1:]:
        return None
    x = taps.node.inputs[0]
    return (op.window, x) if _pools_images(op.window, x) else None


def _sum_pool(w: Writer, node: Node) -> Results:
    if not (found := _summed_windows(w, node.outputs[0])):
        return None
    window, x = found
    if not _is_channels_first(window):
        return _channels_first(window, x, lambda moved, x: sum_pool(x, moved))
    mean = _pool(w, "AveragePool", window, x, 0, count_include_pad=1)
    return w.emit("Mul", mean, full((), window.taps, x.dtype))


def _average_pool(w: Writer, node: Node) -> Results:
    if node.op is not ew.divide or not (found := _summed_windows(w, node.inputs[0])):
        return None
    window, x = found
    areas = unrepeated(w, node.inputs[1])
    if not _is_channels_first(window):
        return None
    if number(w, areas) == window.taps:
        return _pool(w, "AveragePool", window, x, 0, count_include_pad=1)
    given = computed(w, areas)
    unpadded = computed(w, sum_pool(full((1, 1, *x.shape[2:]), 1, x.dtype), window))
    if _pads_little(window) and given is not None and (given == unpadded).all():
        return _pool(w, "AveragePool", window, x, 0, count_include_pad=0)
    return None


def _mean(w: Writer, node: Node) -> Results:
    if node.op is not ew.divide:
        return None
    total, count = node.inputs
    op = w.maker(total)
    if not (isinstance(op, Reduce) and op.combine is ew.add and len(total.node.inputs) == 1):
        return None
    x = total.node.inputs[0]
    if not (x.size and op.axes) or number(w, count) != x.size // total.size:
        return None
    if op.axes == tuple(range(2, x.rank)):
        return w.emit("GlobalAveragePool", x)
    return w.emit("ReduceMean", x, list(op.axes))


# Searches


def _searched(w: Writer, index: Value) -> tuple[Value, int] | None:
    """The x and the axis, if this is the least position at which x is not below its maximum."""
    op = w.maker(index)
    if not (isinstance(op, Reduce) and op.combine is ew.minimum and len(op.axes) == 1):
        return None
    if not (choice := operands(w, index.node.inputs[0], ew.select)):
        return None
    tests = operands(w, choice[0], ew.bit_and)  # the second is for NaN
    if not (tests and (beaten := operands(w, tests[0], ew.not_equal))):
        return None
    if operands(w, tests[1], ew.equal) != (beaten[0], beaten[0]):
        return None
    (axis,) = op.axes
    x = beaten[0]
    largest = behind(w, beaten[1], Broadcast)
    positions = vector(w, choice[2], axis)
    counts = positions is not None and isinstance(w.maker(behind(w, positions, Reshape)), Iota)
    if not counts or number(w, choice[1]) != x.shape[axis] or x.dtype.kind != "f":
        return None
    is_maximum = w.maker(largest) == Reduce(ew.maximum, op.axes) and largest.node.inputs == (x,)
    return (x, axis) if is_maximum else None


def _arg_max(w: Writer, node: Node) -> Results:
    if not (found := _searched(w, node.outputs[0])):
        return None
    x, axis = found
    index = w.emit("ArgMax", x, axis=axis)
    dtype = node.outputs[0].dtype
    return index if dtype == INT64 else w.emit("Cast", index, to=dtype)


def _picked_maximum(w: Writer, node: Node) -> Results:
    if not isinstance(node.op, Gather):
        return None
    x, index = node.inputs
    if _searched(w, index) != (x, node.op.axis):
        return None
    return w.emit("ReduceMax", x, [node.op.axis])


def _on_floats(rule: Rule) -> Rule:
    """Limits a rule to nodes that give floats."""
    return lambda w, node: rule(w, node) if node.outputs[0].dtype.kind == "f" else None


PATTERNS: tuple[Rule, ...] = (
    _reshaped_weight,
    _arg_max,
    *map(
        _on_floats,
        (
            _biased_product,
            _batch_normalization,
            _normalization,
            _clip,
            _leaky_relu,
            _max_pool,
            _average_pool,
            _sum_pool,
            _mean,
            _picked_maximum,
            nearest_resize,
            linear_resize,
        ),
    ),
)
