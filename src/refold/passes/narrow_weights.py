"""Makes a stored weight that is used in 16 bits one view of its bytes, so that no pass keeps it."""

from refold.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from refold.ir.elementwise import Cast
from refold.ir.graph import Graph, Node, Value
from refold.ir.quantised import Rounded
from refold.ir.views import Decode, View, Widen
from refold.target import Target


def narrow_weights(graph: Graph, target: Target) -> Graph:
    """It also drops a cast that only undoes a widening. A CPU's steps compute in 32 bits."""

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if not isinstance(node.op, Cast) or inputs[0].dtype != FLOAT32:
            return None
        dtype = node.outputs[0].dtype
        return _as_a_view(inputs[0], dtype) if dtype in (BFLOAT16, FLOAT16) else None

    return graph.rewrite(visit) if target.library_products else graph


def _as_a_view(x: Value, dtype: DType) -> Value | None:
    op, inputs = x.op, x.node.inputs
    if isinstance(op, Cast | Widen) and inputs[0].dtype == dtype:
        return inputs[0]
    if isinstance(op, Decode):
        return Rounded(op, dtype)(*inputs)
    source = _as_a_view(inputs[0], dtype) if isinstance(op, View) else None
    return source and op(source)
