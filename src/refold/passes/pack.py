"""For inference, rearranges weights ahead of time into the panels that products read."""

from dataclasses import replace

from refold.ir.contractions import Conv, MatMul, swap_last
from refold.ir.elementwise import Copy
from refold.ir.graph import Node, Value
from refold.ir.loop import Loop
from refold.ir.masked import unmasked
from refold.ir.step import Role, Step
from refold.ir.views import Pad, Reshape, Transpose, move_axis, reshape
from refold.target import CpuTarget, Target

MOST_ROWS = 1024  # with more, packing on every run costs too little to be worth the memory
FEWEST_WEIGHTS = 16384


def pack_weights(step: Step, target: Target) -> Step:
    """The packed weights become derived buffers, which need computing only when they change."""
    if not (step.only_infers and isinstance(target, CpuTarget)):
        return step
    graph = step.graph
    constant = {*step.inputs_with(Role.CONSTANT), *step.constant_parameters}
    packed: dict[Value, Value] = {}

    def in_panels(weights: Value, original: Value) -> Value:
        if original not in packed:
            packed[original] = to_panels(weights, target.panel(weights.dtype, weights.shape[0]))
        return from_panels(packed[original])

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        op, inner = node.op, unmasked(node.op)
        is_for_a_loop = any(isinstance(x.op, Loop) for x in graph.readers[node.outputs[0]])
        if isinstance(op, Copy) and is_for_a_loop and _source(inputs[0]) in constant:
            return packed.setdefault(node.outputs[0], op(*inputs))  # a scan has packed it already
        is_product = type(inner) is MatMul and inputs[1].rank == 2
        if not is_product and not (isinstance(inner, Conv) and inner.groups == 1):
            return None
        x, weights, *mask = inputs
        columns = weights.shape[1 if is_product else 0]
        worthwhile = node.outputs[0].size <= MOST_ROWS * columns and weights.size >= FEWEST_WEIGHTS
        fits = columns % target.panel(x.dtype, columns) == 0
        if not (worthwhile and fits and _source(weights) in constant):
            return None
        if is_product:
            return op(x, swap_last(in_panels(swap_last(weights), weights)), *mask)
        return op(x, move_axis(in_panels(move_axis(weights, 1, -1), weights), -1, 1), *mask)

    step = replace(step, graph=graph.rewrite(visit), packs=True)
    return step.with_derived(list(packed.values()))


def to_panels(weights: Value, panel: int) -> Value:
    """Copies weights [columns, ...] to [panels, ..., panel]."""
    cut = reshape(weights, (weights.shape[0] // panel, panel, *weights.shape[1:]))
    return Copy()(move_axis(cut, 1, -1))


def from_panels(packed: Value) -> Value:
    """Views such a copy in the weights' own shape."""
    panels, *rest, panel = packed.shape
    return reshape(move_axis(packed, -1, 1), (panels * panel, *rest))


def _source(value: Value) -> Value:
    while isinstance(value.op, Reshape | Transpose | Pad):
        value = value.node.inputs[0]
    return value
