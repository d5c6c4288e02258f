"""Finds 8-bit weights that a model decodes by ordinary arithmetic, so that none is stored."""

from refold.ir.dtypes import FLOAT32, INT8
from refold.ir.elementwise import Cast, Copy, multiply
from refold.ir.graph import Graph, Kind, Node, Value
from refold.ir.quantised import Int8
from refold.ir.types import inverse
from refold.ir.views import Broadcast, Fill, Reshape, Transpose, broadcast, full, transpose

FEWEST_WEIGHTS = 2**14


def recognise_integer_weights(graph: Graph) -> Graph:
    """Turns the cast of an int8 matrix to float32, and a scale for each row, into `Int8`."""

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if _casts_a_weight(node):
            (codes,) = inputs
            order = codes.op.order if isinstance(codes.op, Transpose) else (0, 1)
            stored = transpose(codes, inverse(order))
            return transpose(Int8()(stored, full((stored.shape[0], 1), 1, FLOAT32)), order)
        if isinstance(node.op, Copy) and isinstance(inputs[0].op, Int8):
            return inputs[0].op(*inputs[0].node.inputs)  # anew, since it may be in a later stage
        if node.op == multiply and _is_unscaled(inputs[0]) and isinstance(inputs[1].op, Broadcast):
            codes, ones = inputs[0].node.inputs
            if (scales := inputs[1].node.inputs[0]).shape[1] == 1:
                return Int8()(codes, broadcast(scales, ones.shape))
        return None

    return graph.rewrite(visit) if any(map(_casts_a_weight, graph.nodes)) else graph


def _casts_a_weight(node: Node) -> bool:
    if node.op != Cast(FLOAT32) or (x := node.inputs[0]).dtype != INT8 or x.rank != 2:
        return False
    while isinstance(x.op, Reshape | Transpose):
        x = x.node.inputs[0]
    return x.op.kind is Kind.PARAMETER and x.size >= FEWEST_WEIGHTS


def _is_unscaled(x: Value) -> bool:
    scales = x.node.inputs[1].op if isinstance(x.op, Int8) else None
    return isinstance(scales, Fill) and scales.value == 1
