"""Adds an embedding's gradient straight onto the rest of its sum, such as that of a tied head."""

from refold.ir.elementwise import add
from refold.ir.graph import Graph, Node, Stage, Value
from refold.ir.indexing import Scatter


def scatter_in_place(graph: Graph) -> Graph:
    """This changes the order of a sum, so it rewrites only the backward pass."""

    def is_lone_scatter(x: Value) -> bool:
        return isinstance(x.op, Scatter) and graph.has_one_use(x)

    def applies(node: Node) -> bool:
        is_sum = node.origin.stage is Stage.BACKWARD and node.op == add
        return (
            is_sum
            and node.inputs[0] is not node.inputs[1]
            and any(map(is_lone_scatter, node.inputs))
        )

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if not applies(node):
            return None
        start, scattered = inputs if is_lone_scatter(node.inputs[1]) else inputs[::-1]
        return scattered.op(*scattered.node.inputs, start)

    return graph.rewrite(visit) if any(map(applies, graph.nodes)) else graph
