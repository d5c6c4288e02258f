"""The patterns that are ONNX's Resize."""

from typing import NamedTuple

import numpy as np

from refold.ir import elementwise as ew
from refold.ir.dtypes import FLOAT32
from refold.ir.graph import Node, Value
from refold.ir.indexing import Gather
from refold.ir.views import Broadcast, Reshape, reshape
from refold.onnx.exporter.matching import behind, computed, operands, vector
from refold.onnx.exporter.primitives import Results
from refold.onnx.exporter.writer import Writer


def _repeats(w: Writer, value: Value) -> tuple[Value, list[int]] | None:
    """Matches a value that repeats the elements of some x.

    Returns x, and the count on each axis.
    """
    if not isinstance(w.maker(value), Reshape):
        return None
    copies = behind(w, value, Reshape)
    if not isinstance(w.maker(copies), Broadcast):
        return None
    spread = copies.node.inputs[0]
    axes = list(zip(spread.shape, copies.shape, strict=True))
    shape, factors = [], []
    for size in value.shape:  # each is one axis that is kept, times any that repeat it
        kept = axes.pop(0)[1] if axes and axes[0][0] == axes[0][1] else 1
        factor = 1
        while kept * factor < size and axes and axes[0][0] == 1:
            factor *= axes.pop(0)[1]
        if kept * factor != size:
            return None
        shape.append(kept)
        factors.append(factor)
    source = spread.node.inputs[0] if isinstance(w.maker(spread), Reshape) else spread
    return reshape(source, shape), factors


def nearest_resize(w: Writer, node: Node) -> Results:
    x, scales = node.outputs[0], np.ones(node.outputs[0].rank, FLOAT32)
    while x.rank > 2 and x.size and (found := _repeats(w, x)) and found[1][:2] == [1, 1]:
        x, scales = found[0], scales * np.array(found[1], FLOAT32)
    if not any(scale > 1 and size > 1 for scale, size in zip(scales, x.shape, strict=True)):
        return None
    placement = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return w.emit("Resize", x, "", scales, mode="nearest", **placement)


class _Stretch(NamedTuple):
    """A linear interpolation of `x` along one axis."""

    x: Value
    axis: int
    mode: str  # ONNX's name for where the new pixels lie


def _stretch(w: Writer, value: Value) -> _Stretch | None:
    """Recognises x[below] * a + x[above] * b by what its constants hold, however they were made."""
    terms = [operands(w, term, ew.multiply) for term in operands(w, value, ew.add)]
    if value.rank != 4 or not terms or not all(terms):
        return None
    picks = [behind(w, picked, Reshape) for picked, _ in terms]
    op = w.maker(picks[0])
    if not isinstance(op, Gather) or op.axis < 2 or w.maker(picks[1]) != op:
        return None
    (x, below), (other, above) = (pick.node.inputs for pick in picks)
    tables = [vector(w, table, op.axis) for table in (below, above, terms[0][1], terms[1][1])]
    arrays = [computed(w, table) for table in tables if table is not None]
    known = [array for array in arrays if array is not None]
    if x is not other or len(known) < len(tables) or any(p.shape != value.shape for p in picks):
        return None
    low, high, first, second = known
    old, new = x.shape[op.axis], value.shape[op.axis]
    blends = np.allclose(first + second, 1) and ((second >= 0) & (second <= 1)).all()
    if not blends or (high != np.minimum(low + 1, old - 1)).any():
        return None
    for mode, places in (
        ("align_corners", np.linspace(0, old - 1, new)),
        ("half_pixel", ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)),
    ):
        if np.allclose(low * first + high * second, places, rtol=1e-6, atol=1e-5):
            return _Stretch(x, op.axis, mode)
    return None


def linear_resize(w: Writer, node: Node) -> Results:
    y = node.outputs[0]
    if not y.size or not (outer := _stretch(w, y)):
        return None
    inner = _stretch(w, outer.x)
    x = inner.x if inner and inner.mode == outer.mode and inner.axis != outer.axis else outer.x
    placement = {"coordinate_transformation_mode": outer.mode}
    return w.emit("Resize", x, "", "", list(y.shape), mode="linear", **placement)
