"""From a forward step to one that trains."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from refold.ir.elementwise import Copy, cast, not_equal, select
from refold.ir.graph import Graph, Kind, Node, Origin, Stage, Value, origin_scope, parameter
from refold.ir.step import Role, Step
from refold.ir.views import broadcast, full_like
from refold.passes.attention.recognise import recognise_attention
from refold.passes.hoist import hoist
from refold.passes.manager import inspect, on_graph, run_passes
from refold.passes.simplify import simplify
from refold.train.clipping import scaled
from refold.train.differentiate import differentiate


def with_gradients(
    forward: Step,
    wanted: Sequence[int],
    *,
    seeded: Sequence[int] = (),
    accumulated: Collection[int] = (),
    joint: bool = False,
) -> Step:
    """Adds a result for the gradient of each `wanted` parameter.

    The gradient of an output is 1, but for the `seeded` outputs, which get a further parameter
    each. After those comes one for each `accumulated` parameter, to which its gradient is added.
    """
    forward = run_passes(forward, on_graph(simplify), on_graph(recognise_attention))
    parameters, outputs = forward.graph.parameters, forward.outputs
    given = {i: parameter(f"gradient of output {i}", outputs[i].type) for i in seeded}
    further, replaces = dict.fromkeys(given.values(), Role.OUTPUT_GRADIENT), list(forward.replaces)
    with origin_scope(Origin(stage=Stage.BACKWARD)):
        ones = [full_like(y, 1) if y.dtype.kind == "f" else None for y in outputs]
        seeds = [given.get(i, one) for i, one in enumerate(ones)]
        weights = [parameters[position] for position in wanted]
        gradients = differentiate(Graph(parameters, outputs), seeds, weights)
        for number, (position, weight) in enumerate(zip(wanted, weights, strict=True)):
            replaces.append(len(parameters) + len(further) if position in accumulated else None)
            if position in accumulated:
                total = parameter(f"gradient of {weight.node.origin.name}", weight.type)
                further[total], gradients[number] = Role.ACCUMULATOR, total + gradients[number]
    step = replace(
        forward,
        graph=Graph((*parameters, *further), (*forward.graph.results, *gradients)),
        roles=(*forward.roles, *further.values()),
        replaces=tuple(replaces),
        joint=joint,
    )
    inspect(step, "differentiate")
    return step


def with_update(
    forward: Step,
    wanted: Sequence[int],
    optimizer: Graph,
    *,
    survey: Callable[[Sequence[Value]], Value] | None = None,
    unless: int | None = None,
) -> Step:
    """Forward, backward and update as one joint step, in which no gradient outlives its use.

    The optimizer's parameters are the `wanted` weights, their gradients, and then its own, which
    become further parameters of the step: states first, then settings such as the learning rate.
    Its results replace the weights and those states.

    A `survey` makes one factor of all the gradients. A second backward pass then makes them again,
    to be multiplied by it, so they need never exist together. Nothing is replaced if the output at
    the position `unless` is nonzero.
    """
    step = with_gradients(forward, wanted, joint=True)
    parameters, results, stop = step.graph.parameters, step.graph.results, step.updates.stop
    own = optimizer.parameters[2 * len(wanted) :]
    weights, gradients = [parameters[position] for position in wanted], results[stop:]
    urgent: set[Node] = set()
    if survey:
        with origin_scope(Origin("clipping", stage=Stage.BACKWARD)):
            factor = survey(gradients)
            urgent.update(Graph(gradients, (factor,)).nodes)
            gradients = tuple(scaled(_again(step, weights, after=factor), factor))
    arguments = (*weights, *gradients, *own)
    made = dict(zip(optimizer.parameters, arguments, strict=True))
    for node in optimizer.nodes:
        with origin_scope(node.origin._replace(stage=Stage.BACKWARD)):
            made.update(zip(node.outputs, node.again(made[x] for x in node.inputs), strict=True))
    # Every new value is complete before any is copied over an old one. The copies mostly fuse.
    with origin_scope(Origin(stage=Stage.BACKWARD)):
        news = [made[result] for result in optimizer.results]
        if unless is not None:
            halts = not_equal(step.outputs[unless], 0)
            news = [select(halts, old, x) for old, x in zip((*weights, *own), news, strict=False)]
        staged = [Copy()(value) for value in news]
        new = [Copy()(value) for value in staged]
    replaced = (*wanted, *range(len(parameters), len(parameters) + len(new) - len(wanted)))
    roles = dict(enumerate((*step.roles, *[Role.INPUT] * len(own))))
    step = replace(
        step,
        graph=Graph((*parameters, *own), (*results[:stop], *new)),
        roles=tuple((roles | dict.fromkeys(replaced, Role.STATE)).values()),
        replaces=(*step.replaces[:stop], *replaced),
    )
    inspect(step, "update")
    # Its host steps, such as sums over workers, free no memory themselves. The planner would leave
    # them at the end, and every gradient waiting for them.
    hosts = tuple(node.outputs[0] for node in optimizer.nodes if node.op.kind is Kind.HOST)
    urgent |= {made[node.outputs[0]].node for node in Graph(optimizer.parameters, hosts).nodes}
    return run_passes(step, on_graph(hoist, urgent)) if urgent else step


def _again(step: Step, weights: Sequence[Value], after: Value) -> list[Value]:
    """The same gradients, from a pass that waits for a value that is never negative."""
    one = select(after < 0, after, 1)
    seeds = [
        broadcast(cast(one, y.dtype), y.shape) if y.dtype.kind == "f" else None
        for y in step.outputs
    ]
    return differentiate(Graph(step.graph.parameters, step.outputs), seeds, weights)
