"""Passes on the boundary of a step: the parameters that it reads, and the results it writes."""

from collections.abc import Sequence
from dataclasses import replace

from refold.ir.constants import Constant
from refold.ir.elementwise import Copy
from refold.ir.graph import Graph, Kind, Node, Origin, Stage, Value, origin_scope, parameter
from refold.ir.loop import Iterations, Loop
from refold.ir.step import Step
from refold.passes.fusion.materialise import underlying


def snapshot_states(step: Step) -> Step:
    """If the outputs read a state that the forward pass replaces, the graph reads a copy instead,
    which is still there for the backward pass, and for a replay of the forward one."""
    if not step.states:
        return step
    graph = step.graph
    readers = Graph(graph.parameters, step.outputs).readers
    states = [step.arguments.inputs[at] for at in step.states]
    outputs = set(step.outputs)
    copies = {x: Copy()(x) for x in states if readers[x] or x in outputs}
    if not copies:
        return step
    graph = graph.rewrite(lambda node, inputs: node.again(copies.get(x, x) for x in inputs))
    results = tuple(copies.get(result, result) for result in graph.results)
    return replace(step, graph=Graph(graph.parameters, results)).with_derived(list(copies.values()))


def lift_constants(step: Step) -> Step:
    """Makes each constant a parameter, which fuses and streams as any other does."""
    graph, lifted = _lift(step.graph)
    return replace(
        step,
        graph=Graph((*graph.parameters, *lifted.values()), graph.results),
        constants=(*step.constants, *lifted),
    )


def _lift(graph: Graph) -> tuple[Graph, dict[Constant, Value]]:
    """Returns a graph that reads parameters for constants but does not list them yet, and those."""
    lifted: dict[Constant, Value] = {}

    def given(constant: Constant) -> Value:
        return lifted.setdefault(constant, parameter("constant", constant.type))

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | Sequence[Value] | None:
        if isinstance(op := node.op, Constant):
            return given(op)
        if not isinstance(op, Loop):
            return None
        bodies = [_lift(body) for body, _ in op.iterations]
        constants = list(dict.fromkeys(x for _, found in bodies for x in found))
        iterations = []
        for (body, found), (_, times) in zip(bodies, op.iterations, strict=True):
            further = [found.get(x) or parameter("constant", x.type) for x in constants]
            iterations.append(Iterations(Graph((*body.parameters, *further), body.results), times))
        sliced = *op.sliced, *[None] * len(constants)
        loop = replace(op, iterations=tuple(iterations), sliced=sliced)
        return loop.apply(*inputs, *map(given, constants))

    has_any = any(isinstance(node.op, Constant | Loop) for node in graph.nodes)
    return graph.rewrite(visit) if has_any else graph, lifted


def separate_results(step: Step) -> Step:
    """Gives each result a value of its own, made in its own stage, to fill its tensor."""
    graph, positions = step.graph, step.result_positions
    forward, states = set(positions.forward), set(positions.states.values())
    taken: set[Value] = set()
    results = []
    for position, result in enumerate(graph.results):
        stage = Stage.FORWARD if position in forward else Stage.BACKWARD
        stage = result.node.origin.stage if step.joint else stage
        value = underlying(result)
        shared = value in taken or (position in states and graph.readers[value])
        misplaced = not step.joint and value.node.origin.stage is not stage
        if shared or misplaced or value.op.kind is Kind.PARAMETER:
            with origin_scope(Origin(value.node.origin.name, stage=stage)):
                result = Copy()(result)
        taken.add(value)
        results.append(result)
    return replace(step, graph=Graph(graph.parameters, tuple(results)))
