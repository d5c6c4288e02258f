"""A step as one graph, forward and backward together, and the array that each end of it is in."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from refold.errors import Error
from refold.ir.elementwise import Copy
from refold.ir.graph import Graph, Kind, Origin, Stage, Value, parameter, working_for
from refold.ir.verify import verify
from refold.ir.views import full_like
from refold.passes.differentiate import differentiate
from refold.passes.simplify import simplify
from refold.passes.store import underlying
from refold.settings import verifies_passes
from refold.step import Step


@dataclass(frozen=True)
class Joint:
    """Arrays are numbered as in `Step.arrays`; any beyond those belong to the program."""

    graph: Graph
    sizes: tuple[int, ...]  # of each array, in bytes
    parameter_homes: tuple[int, ...]
    result_homes: tuple[int, ...]
    updates: range  # the results that change state. They follow the outputs; gradients follow them.
    pauses: bool  # the caller has control between forward and backward

    def through(self, *passes: Callable[[Graph], Graph]) -> "Joint":
        graph = self.graph
        for transform in passes:
            graph = transform(graph)
            if verifies_passes():
                try:
                    verify(graph)
                except Error as error:
                    name = getattr(transform, "func", transform).__name__
                    raise Error(f"after {name}: {error}") from error
        return replace(self, graph=graph)

    def separate_results(self, graph: Graph) -> Graph:
        """Gives each result a value of its own, made in its own stage, to fill its array."""
        taken: set[Value] = set()
        inputs = set(self.parameter_homes)
        results = []
        for position, result in enumerate(graph.results):
            stage = Stage.FORWARD if position < self.updates.stop else Stage.BACKWARD
            value = underlying(result)
            replaces = self.result_homes[position] in inputs and stage is Stage.FORWARD
            shared = value in taken or (replaces and graph.readers[value])
            foreign = value.op.kind is Kind.PARAMETER or value.node.origin.stage is not stage
            if shared or foreign:
                with working_for(Origin(value.node.origin.name, stage=stage)):
                    result = Copy()(result)
            taken.add(value)
            results.append(result)
        return Graph(graph.parameters, tuple(results))


def join(step: Step) -> Joint:
    forward, snapshots = _snapshot_states(step, simplify(step.graph))
    parameters, outputs = forward.parameters, forward.results[: len(step.outputs)]
    sizes = [type.nbytes for type in step.arrays] + [value.type.nbytes for value in snapshots]
    numbers = iter(range(len(sizes)))
    parameter_homes, output_homes, gradient_homes, head_homes, snapshot_homes = (
        [next(numbers) for _ in group]
        for group in (parameters, outputs, step.gradients, step.heads, snapshots)
    )

    heads = {i: parameter(f"gradient of output {i}", outputs[i].type) for i in step.heads}
    earlier = {i: parameter(f"gradient {i}", parameters[i].type) for i in step.accumulated}
    with working_for(Origin(stage=Stage.BACKWARD)):
        seeds = [heads.get(i) or full_like(output, 1) for i, output in enumerate(outputs)]
        wanted = [parameters[i] for i in step.gradients]
        found = differentiate(Graph(parameters, outputs), seeds, wanted) if wanted else []
        pairs = zip(step.gradients, found, strict=True)
        gradients = [earlier[i] + gradient if i in earlier else gradient for i, gradient in pairs]

    home_of_gradient = dict(zip(step.gradients, gradient_homes, strict=True))
    return Joint(
        Graph((*parameters, *heads.values(), *earlier.values()), (*forward.results, *gradients)),
        tuple(sizes),
        (*parameter_homes, *head_homes, *[home_of_gradient[i] for i in earlier]),
        (*output_homes, *step.states, *snapshot_homes, *gradient_homes),
        updates=range(len(outputs), len(forward.results)),
        pauses=not step.joint,
    )


def _snapshot_states(step: Step, graph: Graph) -> tuple[Graph, list[Value]]:
    """If the outputs read a state that the step replaces, they read a copy of it instead, which
    is still there for backward. The copies become further results."""
    computing = Graph(graph.parameters, graph.results[: len(step.outputs)])
    states = [graph.parameters[position] for position in step.states]
    copies = {x: Copy()(x) for x in states if computing.readers[x] or x in computing.results}
    if copies:
        graph = graph.rewrite(
            lambda node, inputs: node.op.apply(*[copies.get(x, x) for x in inputs])
        )
    results = [copies.get(result, result) for result in graph.results]
    return Graph(graph.parameters, (*results, *copies.values())), list(copies.values())
