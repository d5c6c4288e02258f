"""Rules for a primitive whose own ONNX operator has no kernel for its type."""

import math

from refold.ir.contractions import Conv, ConvDataGradient, MatMul, matmul, swap_last
from refold.ir.dtypes import FLOAT64, INT64, UINT64
from refold.ir.elementwise import Elementwise, cast, select, shift_right
from refold.ir.graph import Node, Value
from refold.ir.host import ArgSort
from refold.ir.reductions import Reduce
from refold.ir.scans import RunningSum
from refold.ir.views import Pad, move_axis, reshape
from refold.ir.windows import Col2Im, Unfold
from refold.onnx.exporter.doubles import IN_FLOAT64
from refold.onnx.exporter.writer import Rule, Writer


def _by_formula(w: Writer, node: Node) -> Value | None:
    """A float64 function, from the functions that ONNX Runtime has in float64."""
    if isinstance(node.op, Elementwise) and node.outputs[0].dtype == FLOAT64:
        formula = IN_FLOAT64.get(node.op.function)
        return formula(*node.inputs) if formula else None
    return None


def _by_products(w: Writer, node: Node) -> Value | None:
    """A convolution as a product of its filters with a matrix of patches, for each group."""
    if not isinstance(op := node.op, Conv | ConvDataGradient):
        return None
    x, filters = node.inputs
    shape = node.outputs[0].shape
    batch, depth = x.shape[0], math.prod(filters.shape[1:])
    rows = reshape(filters, (op.groups, filters.shape[0] // op.groups, depth))
    if isinstance(op, Conv):
        patches = move_axis(Unfold(op.window)(x), 0, 2)  # [n, c, taps, *windows]
        return reshape(
            matmul(rows, reshape(patches, (batch, op.groups, depth, math.prod(shape[2:])))), shape
        )
    features = reshape(x, (batch, *rows.shape[:2], math.prod(x.shape[2:])))
    patches = reshape(matmul(swap_last(rows), features), (*shape[:2], op.window.taps, *x.shape[2:]))
    return Col2Im(op.window, shape)(move_axis(patches, 2, 0))


def _by_int64(w: Writer, node: Node) -> Value | None:
    """Computes on bools or other integers in int64.

    Casting back wraps as their arithmetic would.
    """
    op, y = node.op, node.outputs[0]
    if not isinstance(op, Elementwise | Pad | Reduce | MatMul | ArgSort | RunningSum):
        return None
    own = node.inputs[-1].dtype
    conditions = 1 if op is select else 0  # leading inputs that stay bool
    if own.kind == "f" or own == INT64 or op is shift_right:
        return None
    inputs = [cast(x, INT64) for x in node.inputs[conditions:]]
    if own == UINT64 and not (op is select or isinstance(op, Pad | RunningSum)):
        return None  # int64 holds its bits, but not its order
    return cast(op(*node.inputs[:conditions], *inputs), y.dtype)


FALLBACKS: tuple[Rule, ...] = (_by_formula, _by_products, _by_int64)
