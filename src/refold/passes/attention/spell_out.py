"""Attention for a device whose products are a library's: a loop over blocks of queries."""

from collections.abc import Sequence

from refold.ir.attention import TiledAttention, pair_count
from refold.ir.graph import Graph, Node, Origin, Value, origin_scope, parameter
from refold.ir.loop import Iterations, Loop
from refold.ir.types import TensorType, replaced
from refold.target import Target

MOST_SCORES = 2**24  # at a time: enough to fill a GPU


def spell_out_attention(graph: Graph, target: Target) -> Graph:
    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | Sequence[Value] | None:
        if not isinstance(op := node.op, TiledAttention):
            return None
        if pair_count(node) <= MOST_SCORES:
            return op.expand(*inputs)
        queries, axes = inputs[0].shape[1], [*op.axis_maps(node)][1].axes
        size = max(queries * MOST_SCORES // pair_count(node), 1)
        blocks = (size, queries // size), (queries % size, 1)
        iterations = tuple(Iterations(_body(node, axes, n), times) for n, times in blocks if n)
        return Loop(iterations, axes[: len(inputs)], axes[len(inputs) :]).apply(*inputs)

    has_any = any(isinstance(node.op, TiledAttention) for node in graph.nodes)
    return graph.rewrite(visit) if has_any and target.library_products else graph


def _body(node: Node, axes: Sequence[int | None], size: int) -> Graph:
    assert isinstance(node.op, TiledAttention)
    parameters = [
        parameter("", x.type if at is None else TensorType(replaced(x.shape, at, size), x.dtype))
        for x, at in zip(node.inputs, axes, strict=False)
    ]
    with origin_scope(Origin(node.origin.name)):
        results = node.op.expand(*parameters)
    assert not isinstance(results, Value)
    return Graph(tuple(parameters), tuple(results))
