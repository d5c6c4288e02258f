"""Shares equal work, folds constants, and applies the shortcuts that primitives know."""

from collections.abc import Sequence

from refold.ir.graph import Graph, Kind, Node, Value
from refold.ir.host import HostPrimitive
from refold.ir.views import full_like


def simplify(graph: Graph) -> Graph:
    """Simplifies the graph.

    It never merges across stages, which would store a value that the backward pass chose to
    recompute.
    """
    first: dict[tuple[object, ...], list[Value]] = {}
    settled = set(graph.parameters)

    def settle(value: Value) -> Value:
        """Simplifies the few nodes that a shortcut has just made."""
        if value in settled:
            return value
        node = value.node
        return visit(node, tuple(map(settle, node.inputs)))[node.outputs.index(value)]

    def visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        op = node.op
        origin = node.origin
        rounds = origin.rounds and op.kind is Kind.CONTRACTION
        outputs = first.setdefault((op, inputs, origin.stage, origin.remat_hint, rounds), [])
        if not outputs or (isinstance(op, HostPrimitive) and not op.repeatable):
            if (shorter := _shortcut(node, inputs)) is None:
                outputs[:] = node.again(inputs)
                settled.update(outputs)
            else:
                outputs[:] = [settle(shorter)]
        return outputs

    return graph.rewrite(visit)


def _shortcut(node: Node, inputs: tuple[Value, ...]) -> Value | None:
    if inputs and len(node.outputs) == 1 and not node.outputs[0].size:
        return full_like(node.outputs[0], 0)
    return node.op.simplified(*inputs)
