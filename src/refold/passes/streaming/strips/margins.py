"""Which rows of its inputs a node reads, for some rows of its output."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from refold.ir.contractions import (
    TALL,
    Conv,
    ConvDataGradient,
    Convolution,
    ConvWeightGradient,
    MatMul,
)
from refold.ir.dtypes import INT64, Array
from refold.ir.elementwise import Pointwise
from refold.ir.graph import Graph, Kind, Node, Value
from refold.ir.indexing import Gather, Scatter
from refold.ir.reductions import Reduce
from refold.ir.types import Shape
from refold.ir.views import Broadcast, Concat, Pad, Reshape, Slice
from refold.ir.windows import Col2Im, Unfold, Window
from refold.passes.streaming.axes import Slicing, propagate

WINOGRAD_ROWS = 4  # that Winograd's method makes together, so that their bits depend on each other
NARROWEST = 12  # columns; with fewer, a strip might not take the method that the whole does
FINEST_RATIO = 16  # the largest denominator in the ratio that a resizing is taken to have


class Rows(NamedTuple):
    """The rows from `start` up to `stop`.

    In a sweep, `start` counts from the beginning of the trip's own strip and `stop` from its end.
    """

    start: int
    stop: int


class Reach(NamedTuple):
    """Row `i` reads the rows from `(i * up + low) // down` to `(i * up + high) // down`."""

    up: int = 1
    down: int = 1
    low: int = 0
    high: int = 0

    @property
    def ratio(self) -> Fraction:
        return Fraction(self.up, self.down)

    @property
    def margin(self) -> int:
        """About how many rows are read by two neighbouring strips."""
        return max(-(-(self.high - self.low + 1 - self.up) // self.down), 0)

    def read_by(self, rows: Rows) -> Rows:
        last = ((rows.stop - 1) * self.up + self.high) // self.down
        return Rows((rows.start * self.up + self.low) // self.down, last + 1)

    def furthest(self, stop: int) -> int:
        """How far the output can go, given the input up to `stop`."""
        return (stop * self.down - 1 - self.high) // self.up + 1


IN_STEP = Reach()


class Read(NamedTuple):
    slicing: Slicing
    reach: Reach = IN_STEP


class Passage(NamedTuple):
    """How strips pass through a node."""

    reads: tuple[Read | None, ...]  # None for an input that every strip reads in full
    rows: Slicing  # of the output or, if that is a sum, of the input whose rows are its terms
    sums: bool = False
    crosses: bool = False  # it moves elements from one row to another
    alignment: int = 1  # a strip must begin at a multiple of this


def passage(node: Node, operand: int, slicing: Slicing) -> Passage | None:
    """Given the slicing of one operand, finds how all are read. Returns None if the node cannot
    work on strips. `operand` counts the inputs and then the output."""
    op, operands = node.op, (*node.inputs, *node.outputs)
    if len(node.outputs) > 1 or not all(x.size for x in operands):
        return None
    if isinstance(op, Reshape):
        return _reshaped(node, operand, slicing)
    axis, is_output = slicing.axis, operand == len(node.inputs)
    is_whole_axis = slicing.extent == operands[operand].shape[axis]
    match op:
        case Convolution():
            found = _convolved(node, op)
            own = found and (*[x and x.slicing for x in found.reads], found.rows)[operand]
            return found if own == slicing and not (found and found.sums and is_output) else None
        case Unfold() if (at := axis - is_output) in op.window.axes:
            return _across(node, [at, at + 1], [_sliding(op.window, at)]) if is_whole_axis else None
        case Col2Im() if (at := axis - (not is_output)) in op.window.axes:
            reach = _sliding_back(op.window, at)
            return _across(node, [at + 1, at], [reach]) if is_whole_axis else None
        case Slice() | Pad() | Concat() | Gather() | Scatter() if axis == op.axis:
            if is_whole_axis and (reaches := _along_its_axis(node)):
                return _across(node, [axis] * len(operands), reaches)
            if not isinstance(op, Gather | Scatter):
                return None
    # Strips pass the ends of the picture, where a host primitive, such as a check, would see junk.
    is_known = isinstance(op, Pointwise | Reduce | MatMul | Concat | Gather | Scatter | Col2Im)
    if not (is_known or op.kind is Kind.VIEW) or not (
        slicings := propagate(node, operand, slicing)
    ):
        return None
    *inputs, output = slicings
    return Passage(tuple(x and Read(x) for x in inputs), output or slicing, sums=output is None)


def whole_axis(value: Value, axis: int) -> Slicing:
    return Slicing(axis, value.shape[axis])


def _across(node: Node, axes: Sequence[int], reaches: Sequence[Reach | None]) -> Passage:
    *inputs, output = map(whole_axis, (*node.inputs, *node.outputs), axes)
    reads = [reach and Read(x, reach) for x, reach in zip(inputs, reaches, strict=True)]
    return Passage(tuple(reads), output, crosses=True)


def _reshaped(node: Node, operand: int, slicing: Slicing) -> Passage | None:
    """The rows of the other side are the positions of the axis in which these begin."""
    operands = (*node.inputs, *node.outputs)
    outer, extent, _ = slicing.flat_shape(operands[operand].shape)
    if extent == 1 or not (other := _rows_after(outer, operands[1 - operand].shape)):
        return None
    x, y = (other, slicing) if operand else (slicing, other)
    up, down = Fraction(x.extent, y.extent).as_integer_ratio()
    return Passage((Read(x, Reach(up, down, 0, up - 1)),), y, crosses=True)


def _rows_after(outer: int, shape: Shape) -> Slicing | None:
    """Finds the slicing that has `outer` pictures before it."""
    for axis in range(len(shape)):
        before, through = math.prod(shape[:axis]), math.prod(shape[: axis + 1])
        if through > outer:
            return None if outer % before or through % outer else Slicing(axis, through // outer)
    return None


def span_of(window: Window, axis: int) -> int:
    at = window.axes.index(axis)
    return (window.size[at] - 1) * window.dilation[at] + 1


def _sliding(window: Window, axis: int) -> Reach:
    at = window.axes.index(axis)
    before = window.before[at]
    return Reach(window.stride[at], 1, -before, span_of(window, axis) - 1 - before)


def _sliding_back(window: Window, axis: int) -> Reach:
    """From pixels to the windows that cover them. A pixel in a gap takes the one before it."""
    at = window.axes.index(axis)
    stride, before = window.stride[at], window.before[at]
    return Reach(1, stride, before + min(stride - span_of(window, axis), 0), before)


def _convolved(node: Node, op: Convolution) -> Passage | None:
    """Strips of a convolution lie along its first axis of pixels."""
    (a, b), (y,) = node.inputs, node.outputs
    window = op.window
    is_tiled = op.mixes_pixels and len(window.axes) == 2 and not op.direct
    alignment = WINOGRAD_ROWS if is_tiled else 1
    if isinstance(op, ConvWeightGradient):
        reads = Read(whole_axis(a, 2), _sliding(window, 2)), Read(whole_axis(b, 2))
        return Passage(reads, whole_axis(b, 2), True, True, alignment)
    assert isinstance(op, Conv | ConvDataGradient)
    axis = 1 if op.channels_last else 2
    if alignment > 1:
        height, width = y.shape[axis : axis + 2]
        if min(height, width) < NARROWEST or (height < TALL and height % alignment):
            return None
    reach = _sliding(window, 2) if isinstance(op, Conv) else _sliding_back(window, 2)
    return _across(node, [2, 0, axis], [reach, None])._replace(alignment=alignment)


def _along_its_axis(node: Node) -> list[Reach] | None:
    """The reach into each input, for a node that cuts, joins or picks rows."""
    match op := node.op:
        case Slice() if op.step > 0 or op.count == 1:
            return [Reach(op.step if op.count > 1 else 1, 1, op.start, op.start)]
        case Pad():
            return [Reach(1, op.gap + 1, -op.before, -op.before)]
        case Concat():
            starts = itertools.accumulate([x.shape[op.axis] for x in node.inputs[:-1]], initial=0)
            return [Reach(1, 1, -start, -start) for start in starts]
        case Gather() | Scatter() if len(node.inputs) == 2:
            size = op.size if isinstance(op, Scatter) else node.inputs[0].shape[op.axis]
            if (picked := _known_rows(node.inputs[1], op.axis)) is None:
                return None
            reach = _resizing(picked.clip(0, size - 1), size)
            if isinstance(op, Gather):
                return [reach, IN_STEP]
            back = Reach(reach.down, reach.up, -reach.high, reach.down - 1 - reach.low)
            return [back, back]
    return None


def _resizing(picked: Array, size: int) -> Reach:
    """The reach that covers the row that each row picks. It has a row to spare each way, since
    a kernel may round a position otherwise than NumPy does."""
    ratio = Fraction(size, len(picked))
    simple = min(ratio, 1 / ratio).limit_denominator(FINEST_RATIO) or min(ratio, 1 / ratio)
    up, down = (simple if ratio <= 1 else 1 / simple).as_integer_ratio()
    offsets = picked * down - np.arange(len(picked)) * up
    return Reach(up, down, int(offsets.min()) - down, int(offsets.max()) + down)


def _known_rows(indices: Value, axis: int) -> Array | None:
    """Computes indices that follow from the position on one axis alone, as a resizing's do."""
    while isinstance(indices.op, Broadcast):
        indices = indices.node.inputs[0]
    if not indices.size == indices.shape[axis] > 1:
        return None
    arrays: dict[Value, Array] = {}
    nodes = Graph((), (indices,)).nodes
    if any(node.op.kind not in (Kind.VIEW, Kind.ELEMENTWISE) for node in nodes):
        return None
    with np.errstate(all="ignore"):
        for node in nodes:
            arrays[node.outputs[0]] = node.op.reference(*[arrays[x] for x in node.inputs])
    return arrays[indices].reshape(-1).astype(INT64)
