"""A step as one graph, forward and backward together, and the array that each end of it is in."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from refold.errors import Error
from refold.ir.elementwise import Copy, add
from refold.ir.graph import Graph, Kind, Node, Origin, Stage, Value, origin_scope, parameter
from refold.ir.loop import Loop
from refold.ir.step import Step
from refold.ir.verify import verify
from refold.ir.views import Reshape, full_like, reshape
from refold.passes.fusion.materialise import underlying
from refold.passes.hoist import hoist
from refold.passes.pack import pack_weights
from refold.passes.simplify import simplify
from refold.runtime.program import DerivedBuffer
from refold.settings import verifies_passes
from refold.target import CpuTarget
from refold.train.differentiate import differentiate


@dataclass(frozen=True)
class Joint:
    """Arrays are numbered as in `Step.arrays`; those in `derived` follow."""

    graph: Graph
    sizes: tuple[int, ...]  # of each array, in bytes
    parameter_homes: tuple[int, ...]
    result_homes: tuple[int, ...]
    updates: range  # the results that change state. They follow the outputs; gradients follow them.
    pauses: bool  # the caller has control between forward and backward
    gradient_homes: frozenset[int] = frozenset()
    derived: tuple[DerivedBuffer, ...] = ()
    prepares: bool = False  # the updates are packed weights, which change only when those do

    @property
    def replaced(self) -> dict[int, int]:
        """For each result that is written over a parameter, that parameter; both by position."""
        at_home = {home: position for position, home in enumerate(self.parameter_homes)}
        return {i: at_home[home] for i, home in enumerate(self.result_homes) if home in at_home}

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

    def with_packed_weights(self, target: CpuTarget) -> "Joint":
        """For a step that has only outputs."""
        joint = self.through(partial(pack_weights, target=target))
        packed = joint.graph.results[len(self.result_homes) :]
        return replace(
            joint,
            sizes=(*self.sizes, *[value.type.nbytes for value in packed]),
            result_homes=(
                *self.result_homes,
                *range(len(self.sizes), len(self.sizes) + len(packed)),
            ),
            updates=range(len(self.result_homes), len(joint.graph.results)),
            derived=_derivations(self.graph.parameters, packed),
            prepares=True,
        )

    def separate_results(self, graph: Graph) -> Graph:
        """Gives each result a value of its own, made in its own stage, to fill its array."""
        taken: set[Value] = set()
        replaced = self.replaced
        results = []
        for position, result in enumerate(graph.results):
            stage = Stage.FORWARD if position < self.updates.stop else Stage.BACKWARD
            stage = stage if self.pauses else result.node.origin.stage
            value = underlying(result)
            replaces = position in replaced and position in self.updates
            shared = value in taken or (replaces and graph.readers[value])
            foreign = value.op.kind is Kind.PARAMETER or (
                self.pauses and value.node.origin.stage is not stage
            )
            if shared or foreign:
                with origin_scope(Origin(value.node.origin.name, stage=stage)):
                    result = Copy()(result)
            taken.add(value)
            results.append(result)
        return Graph(graph.parameters, tuple(results))


def join(step: Step) -> Joint:
    forward, snapshots = _snapshot_states(step, simplify(step.graph))
    parameters, outputs = forward.parameters, forward.results[: len(step.outputs)]
    sizes = [type.nbytes for type in step.arrays] + [value.type.nbytes for value in snapshots]
    own = step.optimizer.parameters[2 * len(step.gradients) :] if step.optimizer else ()
    numbers = iter(range(len(sizes)))
    parameter_homes, output_homes, learning_homes, head_homes, snapshot_homes = (
        [next(numbers) for _ in group]
        for group in (
            parameters,
            outputs,
            own if step.optimizer else step.gradients,
            step.heads,
            snapshots,
        )
    )

    heads = {i: parameter(f"gradient of output {i}", outputs[i].type) for i in step.heads}
    given = dict(zip((*parameters, *heads.values()), parameter_homes + head_homes, strict=True))
    urgent: set[Node] = set()
    with origin_scope(Origin(stage=Stage.BACKWARD)):
        ones = [full_like(y, 1) if y.dtype.kind == "f" else None for y in outputs]
        seeds = [heads.get(i, one) for i, one in enumerate(ones)]
        wanted = [parameters[i] for i in step.gradients]
        results = differentiate(Graph(parameters, outputs), seeds, wanted) if wanted else []
        if step.optimizer:
            given.update(zip(own, learning_homes, strict=True))
            results, urgent = _optimize(step.optimizer, (*wanted, *results, *own))
            learning_homes = [*step.gradients, *learning_homes][: len(results)]
        for number, position in enumerate(step.gradients):
            if position in step.accumulated:
                earlier = parameter(f"gradient {position}", parameters[position].type)
                given[earlier], results[number] = learning_homes[number], earlier + results[number]

    graph = Graph(tuple(given), (*forward.results, *results))
    return Joint(
        hoist(graph, urgent) if urgent else graph,
        tuple(sizes),
        tuple(given.values()),
        (*output_homes, *step.states, *snapshot_homes, *learning_homes),
        updates=range(len(outputs), len(forward.results)),
        pauses=not step.joint,
        gradient_homes=frozenset(head_homes + ([] if step.optimizer else learning_homes)),
        derived=_derivations(parameters, snapshots),
    )


def _derivations(
    parameters: tuple[Value, ...], values: Sequence[Value]
) -> tuple[DerivedBuffer, ...]:
    """For values that are each a rearranged copy of one parameter."""
    position = {value: number for number, value in enumerate(parameters)}
    found = []
    for value in values:
        source = value
        while source not in position:
            (source,) = source.node.inputs
        found.append(
            DerivedBuffer(value.type.nbytes, position[source], repr(Graph((source,), (value,))))
        )
    return tuple(found)


def join_body(body: Graph, loop: Loop) -> Joint:
    """One turn of a loop, on the loop's inputs and outputs. It adds to those that are sums."""
    inputs = len(body.parameters)
    sums = {
        i: parameter("sum", body.results[i].type) for i, a in enumerate(loop.joined) if a is None
    }
    return Joint(
        _add_to(body, sums),
        tuple(value.type.nbytes for value in (*body.parameters, *body.results)),
        (*range(inputs), *[inputs + position for position in sums]),
        tuple(range(inputs, inputs + len(body.results))),
        updates=range(0),
        pauses=False,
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


def _optimize(optimizer: Graph, arguments: tuple[Value, ...]) -> tuple[list[Value], set[Node]]:
    """Every new value is complete before any is copied over an old one. The copies mostly fuse.

    Also gives the host steps and what leads to them. These free no memory themselves, so the
    planner would leave them at the end, and every gradient waiting for them.
    """
    made = dict(zip(optimizer.parameters, arguments, strict=True))
    for node in optimizer.nodes:
        with origin_scope(node.origin._replace(stage=Stage.BACKWARD)):
            made.update(
                zip(node.outputs, node.op.apply(*map(made.__getitem__, node.inputs)), strict=True)
            )
    staged = [Copy()(made[result]) for result in optimizer.results]
    hosts = [node.outputs[0] for node in optimizer.nodes if node.op.kind is Kind.HOST]
    urgent = {made[n.outputs[0]].node for n in Graph(optimizer.parameters, tuple(hosts)).nodes}
    return [Copy()(value) for value in staged], urgent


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
