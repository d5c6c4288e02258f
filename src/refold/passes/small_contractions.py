"""Turns contractions too narrow to fill a register tile into sums of products.

Those vectorise along whichever axis is long, and fuse with their neighbours.
"""

import functools
from dataclasses import replace

from refold.ir.contractions import Conv, ConvDataGradient, Convolution, ConvWeightGradient, MatMul
from refold.ir.dtypes import widened
from refold.ir.elementwise import Copy, cast
from refold.ir.graph import Graph, Node, Value
from refold.ir.reductions import sum_products
from refold.ir.views import move_axis, pad, reshape, reverse, slice_axis
from refold.ir.windows import Col2Im, Unfold, Window
from refold.passes.simplify import simplify
from refold.target import Target

THIN_CHANNELS = 8  # with fewer than this both in and out, vectors run along the pixels


def lower_small_contractions(graph: Graph, target: Target) -> Graph:
    def is_narrow(node: Node) -> bool:
        return _is_narrow(node) or (target.library_products and _is_integral(node))

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        op, y = node.op, node.outputs[0]
        if not is_narrow(node):
            return None
        a, b = (cast(x, widened(x.dtype)) for x in inputs)
        if isinstance(op, Convolution):
            narrowed = _depthwise(op, a, b) if op.groups > 1 else _thin(op, a, b)
        else:
            narrowed = _product(a, b)
        return cast(reshape(narrowed, y.shape), y.dtype)

    return simplify(graph.rewrite(visit)) if any(map(is_narrow, graph.nodes)) else graph


def _is_narrow(node: Node) -> bool:
    """Whether a node is a depthwise or thin convolution, or a product with a size of 1."""
    op, shapes = node.op, [x.shape for x in node.inputs]
    if isinstance(op, Convolution) and not op.channels_last:
        images, filters = op.shapes(*shapes)
        is_thin = op.groups == 1 and max(filters[:2]) < THIN_CHANNELS
        return is_thin or op.groups == images[1] == filters[0]
    return isinstance(op, MatMul) and 1 in (*shapes[0][-2:], shapes[1][-1])


def _is_integral(node: Node) -> bool:
    """Whether a node is a product of integers, which a library cannot run."""
    return isinstance(node.op, MatMul) and node.outputs[0].dtype.kind != "f"


def _with_axis(x: Value, axis: int, count: int = 1) -> Value:
    return reshape(x, (*x.shape[:axis], *[1] * count, *x.shape[axis:]))


def _product(a: Value, b: Value) -> Value:
    if a.shape[-1] == 1:
        return a * b
    return sum_products(_with_axis(a, a.rank), _with_axis(b, -2), [-2])


def _taps_first(filters: Value, window: Window) -> Value:
    return move_axis(reshape(filters, (*filters.shape[:2], window.taps)), -1, 0)


def _depthwise(op: Convolution, a: Value, b: Value) -> Value:
    """A depthwise convolution, or one of its gradients, as a sum of products."""
    window = op.window
    if isinstance(op, ConvWeightGradient):  # [taps, n, c, *windows]
        sums = sum_products(Unfold(window)(a), b, [1, *range(3, a.rank + 1)])
        return move_axis(sums, 0, -1)
    mirrored = window.mirrored() if isinstance(op, ConvDataGradient) else None
    if mirrored is not None:
        window, b = mirrored, functools.reduce(reverse, window.axes, b)
    weights = Copy()(_taps_first(b, window))  # channels side by side
    weights = reshape(weights, (window.taps, 1, b.shape[0], *[1] * len(window.axes)))
    if isinstance(op, Conv) or mirrored is not None:
        return sum_products(Unfold(window)(a), weights, [0])
    return Col2Im(window, op.shape(a.shape, b.shape))(a * weights)


def _thin(op: Convolution, a: Value, b: Value) -> Value:
    """A convolution of few channels, or one of its gradients, as a sum of products."""
    window = op.window
    if isinstance(op, ConvDataGradient):
        window, a, b = _as_forward(op, a, b)
    # Channels go just outside the last axis: near enough to be summed, and made, together.
    patches = _with_axis(move_axis(Unfold(window)(a), 2, -2), -2)  # [taps, n, ..., o, c, last]
    if isinstance(op, ConvWeightGradient):
        features = _with_axis(move_axis(b, 1, -2), -1)
        return move_axis(sum_products(patches, features, [*range(1, a.rank - 1), -1]), 0, -1)
    weights = _with_axis(_with_axis(_taps_first(b, window), 3), 1, a.rank - 2)
    sums = sum_products(patches, weights, [0, -2])
    return move_axis(reshape(sums, (*sums.shape[1:-2], sums.shape[-1])), -2, 1)


def _as_forward(
    op: ConvDataGradient, features: Value, filters: Value
) -> tuple[Window, Value, Value]:
    """The forward convolution, of spread-out features with mirrored filters, that equals `op`."""
    window = op.window
    for i, axis in enumerate(window.axes):
        reach = (window.size[i] - 1) * window.dilation[i]
        spread = (features.shape[axis] - 1) * window.stride[i] + 1
        after = max(op.pixels[i] + window.before[i] - spread, 0)
        features = pad(features, axis, reach, after, gap=window.stride[i] - 1)
        start = window.before[i]
        features = slice_axis(features, axis, start, start + op.pixels[i] + reach)
        filters = reverse(filters, axis)
    none, ones = (0,) * len(window.axes), (1,) * len(window.axes)
    return replace(window, stride=ones, before=none, after=none), features, move_axis(filters, 0, 1)
