"""Rounds work in float32 to 16 bits, and takes out the conversions that change no bit."""

import numpy as np

from refold.ir.composites import Relu, StopGradient
from refold.ir.dtypes import DType, converted
from refold.ir.elementwise import Cast, Elementwise, cast, select
from refold.ir.graph import Value
from refold.ir.indexing import Gather
from refold.ir.views import Concat, Fill, View, Widen, full


def narrowed(x: Value, dtype: DType) -> Value:
    """Returns `cast(x, dtype)`.

    If x only moves widened values, or is one function of such, the same is built in `dtype` itself.
    A primitive computes in float32 anyway, and so nothing wide need be stored.
    """
    found: dict[Value, Value | None] = {}

    def rebuilt(y: Value) -> Value | None:
        inputs = [exact(source) for source in y.node.inputs]
        return y.op(*filter(None, inputs)) if all(inputs) else None

    def exact(y: Value) -> Value | None:
        if y not in found:
            found[y] = y if y.dtype.kind != "f" else without_rounding(y)
        return found[y]

    def without_rounding(y: Value) -> Value | None:
        op = y.op
        if isinstance(op, Cast | Widen):
            return y.node.inputs[0] if y.node.inputs[0].dtype == dtype else None
        if isinstance(op, Fill):
            is_exact = converted(np.asarray(op.value), dtype).astype(y.dtype) == op.value
            return full(y.shape, op.value, dtype) if is_exact else None
        only_moves = op == select or isinstance(op, View | Gather | Concat | StopGradient | Relu)
        return rebuilt(y) if only_moves else None

    if x.dtype == dtype or x.dtype.kind != "f" or dtype.kind != "f" or dtype.itemsize != 2:
        return cast(x, dtype)
    return (rebuilt(x) if isinstance(x.op, Elementwise) else exact(x)) or cast(x, dtype)
