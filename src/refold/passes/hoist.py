"""Moves work up to where its inputs are made."""

from collections.abc import Container

from refold.ir.graph import Graph, Node, origin_scope


def hoist(graph: Graph, urgent: Container[Node]) -> Graph:
    """Each urgent node comes straight after the last node that it reads."""
    place: dict[Node, int] = {}
    for position, node in enumerate(graph.nodes):
        sources = (place.get(x.node, -1) for x in node.inputs)
        place[node] = max(sources, default=-1) if node in urgent else position
    made = {value: value for value in graph.parameters}
    for node in sorted(graph.nodes, key=place.__getitem__):
        with origin_scope(node.origin):
            made.update(zip(node.outputs, node.again(made[x] for x in node.inputs), strict=True))
    return Graph(graph.parameters, tuple(made[value] for value in graph.results))
