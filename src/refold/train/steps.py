"""From a forward step to one that trains."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from refold.ir.elementwise import Copy, cast, not_equal, select
from refold.ir.graph import Graph, Kind, Node, Origin, Stage, Value, origin_scope, parameter
from refold.ir.step import Step
from refold.ir.views import broadcast, full_like
from refold.passes.manager import inspect
from refold.passes.pipeline import after_adding_the_optimizer, before_differentiation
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
    """Adds a backward pass, which gives the gradient of each `wanted` input.

    The gradient of an output is 1, unless it is `seeded`: the caller then passes it. The gradient
    of an `accumulated` input is added to an accumulator, which the caller passes too.
    """
    forward = before_differentiation(forward)
    inputs, outputs = forward.arguments.inputs, forward.outputs
    seeds = {at: parameter(f"gradient of output {at}", outputs[at].type) for at in seeded}
    accumulators = {
        at: parameter(f"gradient of {inputs[at].node.origin.name}", inputs[at].type)
        for at in wanted
        if at in accumulated
    }
    with origin_scope(Origin(stage=Stage.BACKWARD)):
        ones = [full_like(y, 1) if y.dtype.kind == "f" else None for y in outputs]
        found = differentiate(
            Graph(forward.graph.parameters, outputs),
            [seeds.get(at, one) for at, one in enumerate(ones)],
            [inputs[at] for at in wanted],
        )
        gradients = dict(zip(wanted, found, strict=True))
        for at, accumulator in accumulators.items():
            gradients[at] = accumulator + gradients[at]
    step = replace(forward, joint=joint).with_groups(
        replace(forward.arguments, seeds=seeds, accumulators=accumulators),
        replace(forward.results, gradients=gradients),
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
    """Joins forward, backward and update in one step, in which no gradient outlives its use.

    The optimizer's parameters are the `wanted` weights, their gradients, and then its own, which
    become the step's `optimizer` arguments: states first, then settings such as the learning rate.
    Its results replace the weights and those states.

    A `survey` computes one factor from all the gradients, as clipping does. A second backward pass
    then computes them again, to be multiplied by it, so they need never exist together. Nothing is
    replaced if the output at the position `unless` is nonzero.
    """
    step = with_gradients(forward, wanted, joint=True)
    own = optimizer.parameters[2 * len(wanted) :]
    weights = [step.arguments.inputs[at] for at in wanted]
    gradients = [step.results.gradients[at] for at in wanted]
    urgent: set[Node] = set()
    if survey:
        with origin_scope(Origin("clipping", stage=Stage.BACKWARD)):
            factor = survey(gradients)
            urgent.update(Graph(tuple(gradients), (factor,)).nodes)
            gradients = scaled(_again(step, weights, after=factor), factor)
    made = dict(zip(optimizer.parameters, (*weights, *gradients, *own), strict=True))
    for node in optimizer.nodes:
        with origin_scope(node.origin._replace(stage=Stage.BACKWARD)):
            made.update(zip(node.outputs, node.again(made[x] for x in node.inputs), strict=True))
    # Every new value is complete before any is copied over an old one. The copies mostly fuse.
    with origin_scope(Origin(stage=Stage.BACKWARD)):
        new = [made[result] for result in optimizer.results]
        if unless is not None:
            halts = not_equal(step.outputs[unless], 0)
            new = [select(halts, old, x) for old, x in zip((*weights, *own), new, strict=False)]
        staged = [Copy()(value) for value in new]
        new = [Copy()(value) for value in staged]
    new_weights, new_states = dict(zip(wanted, new, strict=False)), new[len(wanted) :]
    step = step.with_groups(
        replace(step.arguments, optimizer=own),
        replace(step.results, gradients={}, weights=new_weights, optimizer=new_states),
    )
    inspect(step, "update")
    # The optimizer's host steps, such as sums over workers, free no memory themselves. The planner
    # would leave them at the end, and every gradient waiting for them.
    hosts = tuple(node.outputs[0] for node in optimizer.nodes if node.op.kind is Kind.HOST)
    urgent |= {made[node.outputs[0]].node for node in Graph(optimizer.parameters, hosts).nodes}
    return after_adding_the_optimizer(step, urgent) if urgent else step


def _again(step: Step, weights: Sequence[Value], after: Value) -> list[Value]:
    """Computes the gradients again, in a pass that has to wait for `after`, which is never
    negative."""
    one = select(after < 0, after, 1)
    seeds = [
        broadcast(cast(one, y.dtype), y.shape) if y.dtype.kind == "f" else None
        for y in step.outputs
    ]
    return differentiate(Graph(step.graph.parameters, step.outputs), seeds, weights)
