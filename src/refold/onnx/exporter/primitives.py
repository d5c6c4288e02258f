"""A rule for each primitive that ONNX can express."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce, singledispatch
from typing import Any

import numpy as np

from refold.ir import composites, contractions, indexing, views, windows
from refold.ir import elementwise as ew
from refold.ir.checks import Check
from refold.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT32, INT64, widened
from refold.ir.graph import Node, Primitive, Value
from refold.ir.host import ArgSort
from refold.ir.loop import Loop
from refold.ir.recurrence import without_the_loop
from refold.ir.reductions import Reduce, reduce_max, sum_products
from refold.ir.scans import RunningSum
from refold.ir.types import replaced
from refold.ir.views import concat, full, move_axis, pad, reshape, slice_axis
from refold.onnx.exporter.matching import behind, number, unrepeated, vector
from refold.onnx.exporter.writer import Operand, Result, Writer

Results = Result | Sequence[Result] | None

_SPELT_ALIKE = """
    acos acosh add asin asinh atan atanh ceil cos cosh equal erf exp floor less log sin sinh sqrt
    tan tanh
"""
_FUNCTIONS = {name: name.title() for name in _SPELT_ALIKE.split()} | {
    "absolute": "Abs", "bit_and": "BitwiseAnd", "bit_or": "BitwiseOr", "bit_xor": "BitwiseXor",
    "divide": "Div", "less_equal": "LessOrEqual", "maximum": "Max", "minimum": "Min",
    "multiply": "Mul", "negative": "Neg", "power": "Pow", "rint": "Round", "select": "Where",
    "subtract": "Sub",
}  # fmt: skip
_LOGICAL = {"bit_and": "And", "bit_or": "Or", "bit_xor": "Xor", "equal": "Equal"}
_REDUCTIONS = {"add": "Sum", "multiply": "Prod", "maximum": "Max", "minimum": "Min"}


def _log1p(x: Value) -> Value:
    """Computes log(1 + x), with a quotient that undoes the rounding of 1 + x."""
    rounded = x + 1
    small = ew.select(ew.equal(rounded, 1), x, ew.log(rounded) * (x / (rounded - 1)))
    return ew.select(x > 1, ew.log(rounded), small)


def _logarithm(x: Value, base: int) -> Value:
    """The logarithm to a base, which is exact for a power of that base."""
    estimate = ew.log(x) / math.log(base)
    integer = ew.rint(estimate)
    return ew.select(ew.equal(ew.power(base, integer), x), integer, estimate)


def _hypot(a: Value, b: Value) -> Value:
    a, b = ew.absolute(a), ew.absolute(b)
    long, short = ew.maximum(a, b), ew.minimum(a, b)
    ratio = ew.select(ew.equal(a, b), 1, short / long)
    return long * ew.sqrt(ratio * ratio + 1)


_DERIVED: dict[str, Callable[..., Value]] = {
    "cbrt": lambda x: ew.power(ew.absolute(x), 1 / 3) * ew.sign(x),
    "expm1": lambda x: ew.tanh(x * 0.5) * (ew.exp(x) + 1),  # which does not cancel near 0
    "hypot": _hypot,
    "log10": lambda x: _logarithm(x, 10),
    "log1p": _log1p,
    "log2": lambda x: _logarithm(x, 2),
    "trunc": lambda x: ew.select(x < 0, ew.ceil(x), ew.floor(x)),
}


def by_primitive(w: Writer, node: Node) -> Results:
    """The rule that translates a primitive by its own entry below."""
    return _rule(node.op, w, *node.inputs)


def by_expansion(w: Writer, node: Node) -> Results:
    """The rule that replaces a composite by its definition, and a scan by its trips."""
    if isinstance(node.op, Loop) and node.op.is_scan:
        return without_the_loop(node.op, node.inputs)
    return node.op.expand(*node.inputs) if isinstance(node.op, composites.Composite) else None


@singledispatch
def _rule(op: Primitive, w: Writer, *inputs: Value) -> Results:
    return None


# Elementwise


@_rule.register
def _(op: ew.Elementwise, w: Writer, *inputs: Value) -> Results:
    name, last = op.function, inputs[-1]
    if name in _DERIVED:
        return _DERIVED[name](*inputs)
    if name == "negative" and last.dtype.kind == "u":
        return 0 - last
    small = [unrepeated(w, x) for x in inputs]
    if np.broadcast_shapes(*[x.shape for x in small]) != last.shape:
        return views.broadcast(op(*small), last.shape)
    if name == "fmod":
        return w.emit("Mod", *small, fmod=1)
    if name == "not_equal":
        return w.emit("Not", w.emit("Equal", *small))
    if name == "shift_right" and last.dtype.kind == "u":
        count = small[1] & (8 * last.dtype.itemsize - 1)
        return w.emit("BitShift", small[0], count, direction="RIGHT")
    if name == "divide" and last.dtype.kind != "f" and number(w, last) in (None, 0, -1):
        # A processor traps on these divisors, and multiplying by them gives what is wanted.
        x, y = small
        traps = ew.equal(y, 0) | ew.equal(y, -1) if y.dtype.kind == "i" else ew.equal(y, 0)
        return w.emit("Mul", w.emit("Div", x, ew.select(traps, 1, y)), ew.select(traps, y, 1))
    table = _FUNCTIONS | _LOGICAL if last.dtype == BOOL else _FUNCTIONS
    return w.emit(table[name], *small) if name in table else None


@_rule.register
def _(op: ew.Cast, w: Writer, x: Value) -> Results:
    wraps = x.dtype.kind == "f" and op.to.kind in "iu" and op.to.itemsize < 8 and op.to != INT32
    return w.emit("Cast", ew.cast(x, INT64) if wraps else x, to=op.to)


@_rule.register
def _(op: views.Widen, w: Writer, x: Value) -> Results:
    return ew.cast(x, widened(x.dtype))


@_rule.register
def _(op: ew.Copy, w: Writer, x: Value) -> Results:
    return x


# Views


@_rule.register
def _(op: views.Fill, w: Writer) -> Results:
    if not op.type.rank:
        return np.array(op.value)
    return w.emit("Expand", np.array(op.value), list(op.type.shape))


@_rule.register
def _(op: views.Iota, w: Writer) -> Results:
    if op.type.rank != 1 or op.type.dtype != INT64:
        return reshape(ew.cast(views.iota((op.type.size,), INT64), op.type.dtype), op.type.shape)
    return w.emit("Range", *[np.array(bound, INT64) for bound in (0, op.type.size, 1)])


@_rule.register
def _(op: views.Reshape, w: Writer, x: Value) -> Results:
    x = behind(w, x, views.Reshape)
    if x.shape == op.to:
        return x
    if len(op.to) == 2 and x.rank >= 2 and op.to[0] == x.shape[0]:
        return w.emit("Flatten", x)
    return w.emit("Reshape", x, list(op.to), allowzero=int(not x.size))


@_rule.register
def _(op: views.Transpose, w: Writer, x: Value) -> Results:
    return w.emit("Transpose", x, perm=op.order)


@_rule.register
def _(op: views.Broadcast, w: Writer, x: Value) -> Results:
    return w.emit("Expand", x, list(op.to))


@_rule.register
def _(op: views.Slice, w: Writer, x: Value) -> Results:
    if not op.count:
        return full(op.shape(x.shape), 0, x.dtype)
    stop = op.last + (1 if op.step > 0 else -1 - x.shape[op.axis])  # -1 would be the last element
    return w.emit("Slice", x, [op.start], [stop], [op.axis], [op.step])


@_rule.register
def _(op: views.Pad, w: Writer, x: Value) -> Results:
    size = x.shape[op.axis]
    if op.gap:
        single = reshape(x, (*x.shape[: op.axis + 1], 1, *x.shape[op.axis + 1 :]))
        spaced = pad(single, op.axis + 1, 0, op.gap, op.value)
        spaced = reshape(spaced, replaced(x.shape, op.axis, size * (op.gap + 1)))
        return pad(
            slice_axis(spaced, op.axis, 0, op.span(size)), op.axis, op.before, op.after, op.value
        )
    widths = [0] * 2 * x.rank
    widths[op.axis], widths[x.rank + op.axis] = op.before, op.after
    return w.emit("Pad", x, widths, full((), op.value, x.dtype))


@_rule.register
def _(op: views.Concat, w: Writer, *pieces: Value) -> Results:
    return w.emit("Concat", *pieces, axis=op.axis)


# Windows. Pooling is matched as a pattern before it comes to these.


def padded(x: Value, window: windows.Window, value: float) -> Value:
    for axis, before, after in zip(window.axes, window.before, window.after, strict=True):
        x = pad(x, axis, before, after, value)
    return x


@_rule.register
def _(op: windows.Unfold, w: Writer, x: Value) -> Results:
    window = op.window
    extended = padded(x, window, op.value)
    counts = window.slide(x.shape)
    taps = []
    for tap in np.ndindex(window.size):
        seen = extended
        for i, axis in enumerate(window.axes):
            start, step = tap[i] * window.dilation[i], window.stride[i]
            seen = slice_axis(seen, axis, start, start + counts[axis] * step, step)
        taps.append(reshape(seen, (1, *counts)))
    return concat(taps, 0)


@_rule.register
def _(op: windows.Col2Im, w: Writer, taps: Value) -> Results:
    window = op.window
    parts = []
    for position, tap in enumerate(np.ndindex(window.size)):
        part = reshape(slice_axis(taps, 0, position, position + 1), taps.shape[1:])
        for i, axis in enumerate(window.axes):
            start, stop = window.before[i], window.before[i] + op.shape[axis]
            part = pad(part, axis, tap[i] * window.dilation[i], 0, gap=window.stride[i] - 1)
            part = slice_axis(
                pad(part, axis, 0, max(stop - part.shape[axis], 0)), axis, start, stop
            )
        parts.append(part)
    return reduce(ew.add, parts)


def sliding(window: windows.Window) -> dict[str, Any]:
    """A window as the attributes of a convolution or a pooling."""
    return {
        "kernel_shape": window.size,
        "strides": window.stride,
        "pads": window.before + window.after,
    } | ({"dilations": window.dilation} if max(window.dilation) > 1 else {})


# Reductions and contractions


@_rule.register
def _(op: Reduce, w: Writer, x: Value, *factor: Value) -> Results:
    if factor:
        x = x * factor[0]
    if not op.axes or not x.size:
        return op.simplified(x)
    if op.combine is ew.add and x.dtype.kind != "f":  # ReduceSum would add them as floats
        for axis in op.axes:
            x = slice_axis(RunningSum(axis)(x), axis, -1, None)
        return x
    return w.emit("Reduce" + _REDUCTIONS[op.combine.function], x, list(op.axes))


def contract(w: Writer, op: Primitive, a: Value, b: Value, *bias: Value) -> Results:
    """A product of matrices or a convolution of floats, plus any bias along axis 1."""
    if isinstance(op, contractions.MatMul):
        flipped = [isinstance(w.maker(x), views.Transpose) for x in (a, b)]
        a, b = (x.node.inputs[0] if flip else x for x, flip in zip((a, b), flipped, strict=True))
        return w.emit("Gemm", a, b, *bias, transA=int(flipped[0]), transB=int(flipped[1]))
    assert isinstance(op, contractions.Convolution)
    window = op.window
    if not isinstance(op, contractions.ConvDataGradient):
        return w.emit("Conv", a, b, *bias, group=op.groups, **sliding(window))
    spare = [
        (count - 1) * stride + (taps - 1) * dilation + 1 - before - pixels
        for count, stride, taps, dilation, before, pixels in zip(
            a.shape[2:],
            window.stride,
            window.size,
            window.dilation,
            window.before,
            op.pixels,
            strict=True,
        )
    ]
    cut = sliding(replace(window, after=tuple(max(n, 0) for n in spare)))
    extra = tuple(max(-n, 0) for n in spare)
    return w.emit("ConvTranspose", a, b, *bias, group=op.groups, output_padding=extra, **cut)


@_rule.register
def _(op: contractions.MatMul, w: Writer, a: Value, b: Value) -> Results:
    return contract(w, op, a, b) if a.rank == 2 and a.dtype.kind == "f" else w.emit("MatMul", a, b)


@_rule.register
def _(op: contractions.Convolution, w: Writer, a: Value, b: Value) -> Results:
    if op.channels_last:
        return move_axis(replace(op, channels_last=False)(a, b), 1, -1)
    return contract(w, op, a, b)


@_rule.register
def _(op: contractions.ConvWeightGradient, w: Writer, images: Value, features: Value) -> Results:
    batch, positions = images.shape[0], math.prod(features.shape[2:])
    inner, outer = images.shape[1] // op.groups, features.shape[1] // op.groups
    patches = windows.Unfold(op.window)(images)
    patches = reshape(patches, (op.window.taps, batch, op.groups, 1, inner, positions))
    total = sum_products(
        patches, reshape(features, (1, batch, op.groups, outer, 1, positions)), [1, 5]
    )
    return reshape(move_axis(total, 0, -1), op.shape(images.shape, features.shape))


# Positions that are data


def _inside(w: Writer, indices: Value, size: int) -> Operand:
    return w.emit("Clip", indices, *[np.array(end, indices.dtype) for end in (0, size - 1)])


@_rule.register
def _(op: indexing.Gather, w: Writer, x: Value, indices: Value) -> Results:
    if (shared := vector(w, indices, op.axis)) is not None:
        return w.emit("Gather", x, _inside(w, shared, x.shape[op.axis]), axis=op.axis)
    return w.emit("GatherElements", x, _inside(w, indices, x.shape[op.axis]), axis=op.axis)


@_rule.register
def _(op: indexing.Scatter, w: Writer, updates: Value, indices: Value) -> Results:
    if updates.dtype == FLOAT16:  # ONNX Runtime lists that kernel, but it cannot add
        return ew.cast(op(ew.cast(updates, FLOAT32), indices), FLOAT16)
    zeros = full(replaced(updates.shape, op.axis, op.size), 0, updates.dtype)
    inside = _inside(w, indices, op.size)
    return w.emit("ScatterElements", zeros, inside, updates, axis=op.axis, reduction="add")


@_rule.register
def _(op: ArgSort, w: Writer, x: Value) -> Results:
    return w.emit_several(2, "TopK", x, [x.shape[op.axis]], axis=op.axis, largest=0)[1]


@_rule.register
def _(op: Check, w: Writer, x: Value, valid: Value) -> Results:
    """ONNX has no assertion, but its Gather must fail on an index out of range. So `x` is read
    from a stack of one, at index 1 if the check fails."""
    if not x.size:
        return x
    failed = reduce_max(1 - ew.cast(valid, INT32), range(x.rank))
    return w.emit("Gather", reshape(x, (1, *x.shape)), reshape(failed, ()), axis=0)


@_rule.register
def _(op: RunningSum, w: Writer, x: Value) -> Results:
    return w.emit("CumSum", x, np.array(op.axis, INT64))


# Composites that are one operator in ONNX


@_rule.register
def _(op: composites.Relu | composites.Sigmoid, w: Writer, x: Value) -> Results:
    return w.emit(op.name, x)


@_rule.register
def _(op: composites.Softmax | composites.LogSoftmax, w: Writer, x: Value) -> Results:
    return w.emit(op.name, x, axis=op.axis)


@_rule.register
def _(op: composites.Split, w: Writer, x: Value) -> Results:
    return w.emit_several(len(op.sizes), "Split", x, list(op.sizes), axis=op.axis)
