"""For inference, rearranges weights ahead of time into the panels that products read."""

from refold.ir.contractions import Conv, MatMul, swap_last
from refold.ir.elementwise import Copy
from refold.ir.graph import Graph, Kind, Node, Value
from refold.ir.views import Reshape, Transpose, move_axis, reshape
from refold.target import CpuTarget

MOST_ROWS = 1024  # with more, packing on every run costs too little to be worth the memory
FEWEST_WEIGHTS = 16384


def pack_weights(graph: Graph, target: CpuTarget) -> Graph:
    """The packed weights become further results, which need computing only when they change."""
    packed: dict[Value, Value] = {}

    def in_panels(weights: Value, original: Value) -> Value:
        """A view, of the shape of `weights` [columns, ...], of a copy [panels, ..., panel]."""
        panel = target.panel(weights.dtype)
        if original not in packed:
            cut = reshape(weights, (weights.shape[0] // panel, panel, *weights.shape[1:]))
            packed[original] = Copy()(move_axis(cut, 1, -1))
        return reshape(move_axis(packed[original], -1, 1), weights.shape)

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        op = node.op
        is_product = isinstance(op, MatMul) and inputs[1].rank == 2
        if not is_product and not (isinstance(op, Conv) and op.groups == 1):
            return None
        x, weights = inputs
        columns = weights.shape[1 if is_product else 0]
        worthwhile = node.outputs[0].size <= MOST_ROWS * columns and weights.size >= FEWEST_WEIGHTS
        if not worthwhile or columns % target.panel(x.dtype) or not _is_given(weights):
            return None
        if is_product:
            return op(x, swap_last(in_panels(swap_last(weights), weights)))
        return op(x, move_axis(in_panels(move_axis(weights, 1, -1), weights), -1, 1))

    rewritten = graph.rewrite(visit)
    return Graph(graph.parameters, (*rewritten.results, *packed.values()))


def _is_given(value: Value) -> bool:
    while isinstance(value.op, Reshape | Transpose):
        value = value.node.inputs[0]
    return value.op.kind is Kind.PARAMETER
