"""Makes the most of thin products, such as those of an adapter beside a frozen weight."""

from refold.ir.contractions import LowRankMatMul, MatMul
from refold.ir.dtypes import widened
from refold.ir.elementwise import Copy, Pointwise, add, multiply
from refold.ir.graph import Graph, Kind, Node, Stage, Value
from refold.ir.views import Broadcast, Fill, Reshape, Transpose
from refold.passes.hoist import hoist
from refold.passes.simplify import simplify
from refold.target import Target

MOST_RANK = 16
THIN = 8  # times smaller than the other sizes


def lower_low_rank(graph: Graph, target: Target) -> Graph:
    """Rewrites thin products so that they cost less memory traffic.

    A product of low rank joins the sum that it is a term of. In a gradient, a constant factor of a
    large input moves to a small result, so that the input can be read as it lies.
    """

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if not _is_thin(node):
            return None
        a, b = inputs
        y = node.outputs[0]
        if a.shape[-1] < min(y.shape[-2:]):
            rows = Copy()(b) if isinstance(b.op, Transpose) else b
            return LowRankMatMul()(a, rows) if _is_a_term(y, graph) else None
        if node.origin.stage is Stage.FORWARD:
            return None
        (a, first), (b, second) = _unscaled(a), _unscaled(b)
        return MatMul()(a, b) * (first * second)

    if target.library_products or not any(map(_is_thin, graph.nodes)):
        return graph
    graph = simplify(graph.rewrite(visit))
    return hoist(graph, _first_factors(graph))


def _first_factors(graph: Graph) -> set[Node]:
    """The nodes that a low-rank product needs, and that come after the latest large product.

    Once they are hoisted, the low-rank product can be the large one's epilogue.
    """
    found: set[Node] = set()
    since: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node.op, LowRankMatMul) and node.origin.stage is Stage.FORWARD:
            pending = list(node.inputs)
            while pending:
                if (source := pending.pop().node) in since and source not in found:
                    found.add(source)
                    pending += source.inputs
        is_large = node.op.kind is Kind.CONTRACTION and not _is_thin(node)
        if is_large:
            since.clear()
        else:
            since.add(node)
    return found


def _is_thin(node: Node) -> bool:
    """Whether a node is a product of floats with one size far smaller than the other two."""
    if type(node.op) is not MatMul or (dtype := node.outputs[0].dtype).kind != "f":
        return False
    least, middle, _ = sorted((*node.outputs[0].shape[-2:], node.inputs[0].shape[-1]))
    return dtype == widened(dtype) and 1 < least <= min(MOST_RANK, middle // THIN)


def _is_a_term(y: Value, graph: Graph) -> bool:
    """Whether it is only scaled or masked, and then added to something as large."""
    while len(readers := graph.readers[y]) == 1 and isinstance(readers[0].op, Reshape | Pointwise):
        y = readers[0].outputs[0]
        if y.op == add:
            return not any(isinstance(x.op, Broadcast | Fill) for x in y.node.inputs)
    return False


def _unscaled(x: Value) -> tuple[Value, float]:
    """Splits a gradient's constant factor off, and returns the value without it, and the factor."""
    if isinstance(x.op, Reshape | Transpose):
        source, factor = _unscaled(x.node.inputs[0])
        return x.op(source), factor
    is_scaled = x.op == multiply and x.node.origin.stage is Stage.BACKWARD
    if is_scaled and isinstance(constant := x.node.inputs[1].op, Fill):
        return x.node.inputs[0], float(constant.value)
    return x, 1
