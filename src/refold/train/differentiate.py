"""Reverse-mode differentiation."""

from collections.abc import Collection, Container, Sequence

from refold.ir.attention import Attention, AttentionGradient, elementwise, products, swap_heads
from refold.ir.composites import StopGradient, gradients_or_zeros, summed_to, widen
from refold.ir.dtypes import BOOL
from refold.ir.elementwise import cast
from refold.ir.graph import Gradients, Graph, Node, Origin, Stage, Value, origin_scope, parameter
from refold.ir.loop import Loop
from refold.ir.recurrence import LoopGradient
from refold.ir.reductions import sum_products
from refold.ir.views import full_like, is_zero
from refold.passes.simplify import simplify


def differentiate(graph: Graph, seeds: Gradients, wanted: Sequence[Value]) -> list[Value]:
    """The gradient of each wanted parameter, given that of each result (None for zero).

    The new nodes belong to the backward stage, and read the graph's own values.
    """
    differentiation = Differentiation(graph, wanted)
    differentiation.add(graph.results, seeds)
    return [differentiation.take(value) for value in wanted]


class Differentiation:
    """A backward pass that can pause at a value, so that its gradient can be seen or replaced.

    A `wanted` value that is no parameter must be the only output of its node. No gradient passes
    it, unless `take` has been followed by `add` on that node's inputs.
    """

    def __init__(self, graph: Graph, wanted: Sequence[Value]) -> None:
        self._varying, self._wanted = _varying(graph, wanted), set(wanted)
        self._parameters = set(graph.parameters)
        self._remaining = dict.fromkeys(graph.nodes)  # those that it has yet to go back through
        self._sums: dict[Value, Value] = {}

    def add(self, values: Sequence[Value], gradients: Gradients) -> None:
        """Adds to the gradients of values that the pass has not gone back through."""
        with origin_scope(Origin(stage=Stage.BACKWARD)):
            self._contribute(values, gradients)

    def take(self, value: Value) -> Value:
        """Goes back through every later node, and returns the gradient of a wanted value."""
        goes_to_the_start = value in self._parameters
        while value.node in self._remaining or (goes_to_the_start and self._remaining):
            node, _ = self._remaining.popitem()
            if node.outputs[0] not in self._wanted:
                self._go_back_through(node)
        with origin_scope(Origin(stage=Stage.BACKWARD)):
            return self._sums.get(value) or full_like(value, 0)

    def _go_back_through(self, node: Node) -> None:
        arriving = [self._sums.pop(value, None) for value in node.outputs]
        if any(arriving) or (node.op.is_loss and node.outputs[0] in self._varying):
            with origin_scope(
                Origin(node.origin.name, stage=Stage.BACKWARD, rounds=node.origin.rounds)
            ):
                self._contribute(node.inputs, _pullback(node, arriving, self._varying))

    def _contribute(self, values: Sequence[Value], gradients: Gradients) -> None:
        # Adding at once lets each term die before the next is made.
        for value, gradient in zip(values, gradients, strict=True):
            if gradient is not None and value in self._varying:
                earlier = self._sums.get(value)
                self._sums[value] = gradient if earlier is None else earlier + gradient


def _varying(graph: Graph, wanted: Sequence[Value]) -> set[Value]:
    """Finds the values, other than booleans, that depend on a wanted parameter."""
    varying = {value for value in wanted if value.dtype != BOOL}
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(value for value in node.outputs if value.dtype != BOOL)
    return varying


def _pullback(node: Node, arriving: Gradients, varying: Container[Value]) -> Gradients:
    """Returns the gradients of a node's inputs. A graph inside the node is differentiated too."""
    if isinstance(node.op, Loop):
        return _through_loop(node.op, node, arriving, varying)
    if isinstance(node.op, Attention):
        return _through_attention(node.op, node, arriving[0])
    return node.op.pullback(node, arriving)


def _through_attention(op: Attention, node: Node, dy: Value | None) -> Gradients:
    if dy is None:
        return [None] * len(node.inputs)
    (q, k, v, *terms), (y, largest, share) = node.inputs, node.outputs
    total = swap_heads(sum_products(widen(dy), widen(y), [3]))
    inputs = q, k, v, dy, largest, share, total, *terms
    backward = AttentionGradient(op.score, op.weight, op.empty_is_zero, _slope(op.score, 0))
    gradients: list[Value | None] = [cast(dx, q.dtype) for dx in backward.apply(*inputs)]

    # A term that learns has its gradient spelled out. Nothing reads that of any other.
    found, chances, arriving = backward.spelled_out(*inputs)
    ends = (op.score, found, arriving), (op.weight, chances, products(dy, v))
    for number, term in enumerate(terms, 1):
        parts = [
            summed_to(elementwise(_slope(function, number), x, dx, *terms), term)
            for function, x, dx in ends
            if term.dtype.kind == "f" and function.readers[function.parameters[number]]
        ]
        gradients.append(sum(parts[1:], parts[0]) if parts else None)
    return gradients


def _slope(function: Graph, position: int) -> Graph:
    """Differentiates a function of scalars by one parameter. The new function takes the gradient of
    the old one's result as its second parameter."""
    (first, *terms), seed = function.parameters, parameter("seed", function.results[0].type)
    gradients = differentiate(function, [seed], [function.parameters[position]])
    return simplify(Graph((first, seed, *terms), tuple(gradients)))


def _through_loop(
    loop: Loop, node: Node, arriving: Gradients, varying: Container[Value]
) -> Gradients:
    """Differentiates one trip of a scan. A carried value's gradient is carried back, if any reaches
    it: from outside, or through another value on a later trip."""
    assert loop.is_scan, "the other loops are made after differentiation"
    body = loop.body
    carried = [at for at in range(loop.carried) if body.parameters[at].dtype != BOOL]
    inputs = [at for at, x in enumerate(node.inputs) if at >= loop.carried and x in varying]
    sources = [body.parameters[at] for at in (*carried, *inputs)]
    seeded = {at for at, dy in enumerate(arriving) if dy}
    while True:
        seeds = {at: parameter("seed", body.results[at].type) for at in sorted(seeded)}
        gradients = differentiate(body, list(map(seeds.get, range(len(arriving)))), sources)
        found = dict(zip((*carried, *inputs), gradients, strict=True))
        reached = {at for at, dx in found.items() if not is_zero(dx)}
        if seeded >= reached.intersection(carried):
            break
        seeded |= reached.intersection(carried)
    wanted = sorted(reached | seeded.intersection(carried))
    if not wanted:
        return [None] * len(node.inputs)
    trip = Graph((*body.parameters, *seeds.values()), tuple(found[at] for at in wanted))
    given = gradients_or_zeros(node, arriving)
    made = LoopGradient(loop, trip, tuple(wanted), tuple(seeds)).apply(
        *node.inputs, *[given[at] for at in seeds]
    )
    by_input = dict(zip(wanted, made, strict=True))
    return [by_input.get(at) for at in range(len(node.inputs))]


def reached_by_gradients(graph: Graph, wanted: Collection[Value]) -> tuple[set[Value], set[Value]]:
    """Returns the wanted parameters that get a gradient, and the results that give them one."""

    def passes(node: Node) -> list[Value]:
        inputs = () if isinstance(node.op, StopGradient) else node.inputs
        return [x for x in inputs if x.dtype.kind == "f"]

    varying, reached = set(wanted), {y for y in graph.results if y.dtype.kind == "f"}
    for node in graph.nodes:
        if not varying.isdisjoint(passes(node)):
            varying.update(y for y in node.outputs if y.dtype.kind == "f")
    for node in reversed(graph.nodes):
        if not reached.isdisjoint(node.outputs):
            reached.update(passes(node))
    return reached.intersection(wanted), varying.intersection(graph.results)
