"""Chooses the products whose factors are rounded to 16 bits, where that is permitted.

The choice is made on whole shapes, before any slicing, so every memory setting gives the same bits.
"""

from collections.abc import Sequence
from dataclasses import replace

from refold.ir.attention import TiledAttention
from refold.ir.contractions import Contraction, Convolution
from refold.ir.dtypes import FLOAT32, widened
from refold.ir.graph import Graph, Kind, Node, Value
from refold.ir.grouped import Grouped
from refold.target import Target

# With fewer rows, columns or terms than these, rounding costs more than the faster tile saves.
FEWEST_LINES = 32
FEWEST_TERMS = 32


def round_factors(graph: Graph, target: Target) -> Graph:
    def visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        op = node.op
        if isinstance(op, Contraction | Grouped | TiledAttention) and _may_round(node, target):
            return replace(op, rounds=True).apply(*inputs)
        return None

    is_permitted = target.is_half or any(node.origin.rounds for node in graph.nodes)
    return graph.rewrite(visit) if is_permitted and target.half_tile else graph


def _may_round(node: Node, target: Target) -> bool:
    if not (target.is_half or node.origin.rounds) or widened(node.inputs[0].dtype) != FLOAT32:
        return False
    if node.op.kind is Kind.ATTENTION:
        return True
    if node.op.kind is not Kind.CONTRACTION:
        return False
    size, multiply_adds = node.outputs[0].size, node.op.multiply_adds(node)
    lines = min(node.outputs[0].shape[-2:])
    if isinstance(node.op, Convolution):
        _, filters = node.op.shapes(*[x.shape for x in node.inputs])
        lines = min(filters[0] // node.op.groups, filters[1] * node.op.window.taps)
    return lines >= FEWEST_LINES and multiply_adds >= FEWEST_TERMS * size
