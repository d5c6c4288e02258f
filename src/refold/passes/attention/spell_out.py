"""Attention for a device whose products are a library's: a loop over blocks of queries."""

from collections.abc import Sequence

from refold.ir.attention import TiledAttention, pair_count
from refold.ir.graph import Graph, Node, Value
from refold.ir.loop import over_slices
from refold.target import Target

MOST_SCORES = 2**24  # at a time: enough to fill a GPU


def spell_out_attention(graph: Graph, target: Target) -> Graph:
    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | Sequence[Value] | None:
        if not isinstance(op := node.op, TiledAttention):
            return None
        if pair_count(node) <= MOST_SCORES:
            return op.expand(*inputs)
        queries = inputs[0].shape[1]
        _, along_queries = op.axis_maps(node)
        size = max(queries * MOST_SCORES // pair_count(node), 1)
        return over_slices(op.expand, inputs, along_queries.axes, size).apply(*inputs)

    has_any = any(isinstance(node.op, TiledAttention) for node in graph.nodes)
    return graph.rewrite(visit) if has_any and target.library_products else graph
