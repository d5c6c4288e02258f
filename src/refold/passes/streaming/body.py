"""The body of a loop as a step, which is fused and planned as any other is."""

from collections import Counter

from refold.ir.elementwise import add
from refold.ir.graph import Graph, Node, Value, origin_scope, parameter
from refold.ir.loop import Loop
from refold.ir.step import Role, Step
from refold.ir.views import Reshape, reshape


def body_step(body: Graph, loop: Loop) -> Step:
    """One iteration. It adds to those of the loop's outputs that are sums."""
    summed = [position for position, axis in enumerate(loop.joined) if axis is None]
    totals = {position: parameter("sum", body.results[position].type) for position in summed}
    replaced = {result: number for number, result in enumerate(summed, len(body.parameters))}
    given = [Role.PAGED if at in loop.paged else Role.INPUT for at in range(len(body.parameters))]
    return Step(
        _add_to(body, totals),
        roles=(*given, *[Role.ACCUMULATOR] * len(totals)),
        replaces=tuple(map(replaced.get, range(len(body.results)))),
        output_count=0,
        joint=True,
    )


def _add_to(graph: Graph, totals: dict[int, Value]) -> Graph:
    """Adds a new parameter to some of the results. Where a result is a chain of sums, it joins
    the first of them, so that the whole chain can work in its memory."""
    results, starts = list(graph.results), {}
    uses = Counter([*graph.results, *[x for node in graph.nodes for x in node.inputs]])
    for position, total in totals.items():
        value, first = graph.results[position], None
        while uses[value] == 1 and (value.op == add or isinstance(value.op, Reshape)):
            first = value.node if value.op == add else first
            value = value.node.inputs[0]
        if first:
            starts[first] = total
        else:
            with origin_scope(results[position].node.origin):
                results[position] = total + results[position]

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if node not in starts:
            return None
        return reshape(starts[node], inputs[0].shape) + inputs[0] + inputs[1]

    extended = (*graph.parameters, *totals.values())
    return Graph(extended, tuple(results)).rewrite(visit)
