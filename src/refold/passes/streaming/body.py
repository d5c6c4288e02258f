"""The body of a loop as a step, which is fused and planned as any other is."""

from collections import Counter
from dataclasses import replace

from refold.ir.elementwise import add
from refold.ir.graph import Graph, Node, Value, origin_scope, parameter
from refold.ir.loop import Loop
from refold.ir.step import Arguments, Results, Role, Step
from refold.ir.views import Reshape, reshape


def body_step(body: Graph, loop: Loop) -> Step:
    """Returns one iteration as a step.

    A loop's output that is a sum over the slices is accumulated just as a gradient is. So the
    body's results form the step's group of gradients, keyed by their own positions. A history is
    written over its parameter in the same way.
    """
    summed = [at for at, axis in enumerate(loop.joined) if axis is None and at >= loop.carried]
    if loop.fills:
        summed = []
    totals = {position: parameter("sum", body.results[position].type) for position in summed}
    results = dict(enumerate(_add_to(body, totals).results))
    inputs, histories = body.parameters[: len(loop.sliced)], body.parameters[len(loop.sliced) :]
    replaced = totals | dict(enumerate(histories, len(loop.joined)))
    step = Step.of(Arguments(inputs, accumulators=replaced), Results((), gradients=results))
    return replace(step, joint=True).with_role(Role.PAGED, loop.paged)


def _add_to(graph: Graph, totals: dict[int, Value]) -> Graph:
    """Adds a new parameter to some of the results. Where a result is a chain of sums, it joins
    the first of them, so that all of the chain can work in its memory."""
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
