"""Replaces each composite by its primitives, in the bodies of loops too."""

from collections.abc import Sequence
from dataclasses import replace

from refold.ir.composites import Composite
from refold.ir.graph import Graph, Kind, Node, Value
from refold.ir.loop import Iterations, Loop
from refold.passes.simplify import simplify


def decompose(graph: Graph) -> Graph:
    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | Sequence[Value] | None:
        op = node.op
        if isinstance(op, Loop):
            iterations = tuple(
                Iterations(simplify(decompose(body)), times) for body, times in op.iterations
            )
            return replace(op, iterations=iterations).apply(*inputs)
        if isinstance(op, Composite) and op.kind is Kind.COMPOSITE:
            return op.expand(*inputs)
        return None

    if any(isinstance(node.op, Loop) for node in graph.nodes):
        graph = graph.rewrite(visit)
    while any(node.op.kind is Kind.COMPOSITE for node in graph.nodes):  # they may nest
        graph = graph.rewrite(visit)
    return graph
