"""From a forward step to one that trains."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from refold.ir.elementwise import Copy, not_equal, select
from refold.ir.graph import Graph, Kind, Node, Origin, Stage, Value, origin_scope, parameter
from refold.ir.step import Step
from refold.ir.views import full_like
from refold.passes.manager import inspect
from refold.passes.pipeline import after_adding_the_optimizer, before_differentiation
from refold.train.clipping import scaled
from refold.train.differentiate import differentiate


class TwoPassClipping(NamedTuple):
    """Scales the gradients by a factor that depends on them all, though they never exist together:
    one backward pass finds the factor, and a second computes the gradients again."""

    factor_of: Callable[[Sequence[Value]], Value]
    again: Callable[[Value], Sequence[Value]]  # the gradients, from seeds multiplied by a value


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
    step: Step,
    wanted: Sequence[int],
    optimizer: Graph,
    *,
    clipping: TwoPassClipping | None = None,
    unless: Value | None = None,
) -> Step:
    """Replaces a joint step's gradients by an update, so that no gradient outlives its use.

    The optimizer's parameters are the `wanted` weights, their gradients, and then its own, which
    become the step's `optimizer` arguments: states first, then settings such as the learning rate.
    Its results replace the weights and those states, but for a call in which `unless` is nonzero.
    """
    own = optimizer.parameters[2 * len(wanted) :]
    weights = [step.arguments.inputs[at] for at in wanted]
    gradients = [step.results.gradients[at] for at in wanted]
    urgent: set[Node] = set()
    if clipping:
        with origin_scope(Origin("clipping", stage=Stage.BACKWARD)):
            factor = clipping.factor_of(gradients)
            urgent.update(Graph(tuple(gradients), (factor,)).nodes)
            # The factor is never negative, so this is 1, but only once the factor is known.
            gradients = scaled(clipping.again(select(factor < 0, factor, 1)), factor)
    made = dict(zip(optimizer.parameters, (*weights, *gradients, *own), strict=True))
    for node in optimizer.nodes:
        with origin_scope(node.origin._replace(stage=Stage.BACKWARD)):
            made.update(zip(node.outputs, node.again(made[x] for x in node.inputs), strict=True))
    # Every new value is complete before any is copied over an old one. The copies mostly fuse.
    with origin_scope(Origin(stage=Stage.BACKWARD)):
        new = [made[result] for result in optimizer.results]
        if unless is not None:
            halts = not_equal(unless, 0)
            new = [select(halts, old, x) for old, x in zip((*weights, *own), new, strict=False)]
        staged = [Copy()(value) for value in new]
        new = [Copy()(value) for value in staged]
    new_weights, new_states = dict(zip(wanted, new, strict=False)), new[len(wanted) :]
    others = {at: x for at, x in step.results.gradients.items() if at not in new_weights}
    step = step.with_groups(
        replace(step.arguments, optimizer=own),
        replace(step.results, gradients=others, weights=new_weights, optimizer=new_states),
    )
    inspect(step, "update")
    # The optimizer's host steps, such as sums over workers, free no memory themselves. The planner
    # would leave them at the end, and every gradient waiting for them.
    hosts = tuple(node.outputs[0] for node in optimizer.nodes if node.op.kind is Kind.HOST)
    urgent |= {made[node.outputs[0]].node for node in Graph(optimizer.parameters, hosts).nodes}
    return after_adding_the_optimizer(step, urgent) if urgent else step
