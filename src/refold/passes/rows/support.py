"""Finds the *support* of each gradient: a mask outside which it is zero.

Zeros enter a backward pass where the forward pass chose or picked rows. They stay zeros through all
that is linear, whatever they are multiplied by.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce

from refold.ir import elementwise as ew
from refold.ir.attention import AttentionGradient
from refold.ir.contractions import ConvDataGradient, MatMul
from refold.ir.graph import Graph, Node, Stage, Value
from refold.ir.indexing import Gather, Scatter
from refold.ir.reductions import Reduce
from refold.ir.views import Concat, Pad, Reshape, Slice, View, is_zero
from refold.ir.windows import Col2Im
from refold.passes.rows.arrays import MaskArrays
from refold.passes.rows.layouts import (
    channels_first,
    from_tokens,
    keys_of_samples,
    pixel_axes,
    to_tokens,
)
from refold.passes.rows.masks import ALL, NONE, Mask, both, either, moved, to_output


def find_supports(graph: Graph, arrays: MaskArrays) -> Mapping[Value, Mask]:
    """The mapping gives `ALL` for any value of which nothing is known."""
    supports: dict[Value, Mask] = defaultdict(lambda: ALL)
    for node in graph.nodes:
        if node.origin.stage is Stage.BACKWARD and node.inputs and node.outputs[0].size:
            given = [supports[x] for x in node.inputs]
            if isinstance(node.op, AttentionGradient):
                found = _of_attention(node, given[3], arrays)
                supports.update(zip(node.outputs, found, strict=True))
            else:
                supports[node.outputs[0]] = _support(node, given, arrays)
    return supports


def _support(node: Node, given: Sequence[Mask], arrays: MaskArrays) -> Mask:
    op, x, y = node.op, node.inputs[0], node.outputs[0]

    def carried() -> list[Mask]:
        return [to_output(mask, node, position) for position, mask in enumerate(given)]

    match op:
        case Reshape() | ew.Cast() | ew.Copy():
            return given[0]
        case ew.Elementwise():
            return _of_arithmetic(node, given, arrays)
        case Slice():
            return arrays.sliced(given[0], x.shape, y.shape, op)
        case Pad(value=0):
            return arrays.padded(given[0], x.shape, y.shape, op)
        case View(outside=0) | Gather() | Col2Im():
            return to_output(given[0], node, 0)
        case Scatter():
            return both(carried()[0], arrays.picked(node.inputs[1], op.axis, y.shape))
        case Concat():
            pairs = zip(node.inputs, carried(), strict=True)
            return reduce(either, [NONE if is_zero(x) else mask for x, mask in pairs]) or ALL
        case MatMul() | Reduce(combine=ew.add):
            return reduce(both, carried())
        case ConvDataGradient():
            shape = channels_first(node)
            pixels = arrays.under_windows(given[0], x.shape, shape, op.window)
            return moved(pixels, shape, y.shape, pixel_axes(node))
    return ALL


def _of_arithmetic(node: Node, given: Sequence[Mask], arrays: MaskArrays) -> Mask:
    match node.op:
        case ew.negative | ew.divide:
            return given[0]
        case ew.add | ew.subtract:
            return either(*given)
        case ew.multiply:
            return reduce(both, [*given, *map(arrays.nonzero, node.inputs)])
        case ew.select:
            condition = arrays.condition(node.inputs[0])
            branches = zip(
                (condition, condition.otherwise), node.inputs[1:], given[1:], strict=True
            )
            masks = [both(own, chosen.mask) for chosen, x, own in branches if not is_zero(x)]
            return reduce(either, masks, NONE) or ALL
    return ALL


def _of_attention(node: Node, seeds: Mask, arrays: MaskArrays) -> list[Mask]:
    queries = to_tokens(seeds, node.inputs[3])
    keys = both(arrays.seen_keys(node), keys_of_samples(queries, node))
    return list(map(from_tokens, (queries, keys, keys), node.outputs))
