"""How a slicing of one axis passes through a node."""

import math
from typing import NamedTuple

from refold.ir.graph import Kind, Node, Stage, Value
from refold.ir.types import Shape, replaced
from refold.ir.views import Reshape


class Slicing(NamedTuple):
    """How a value is cut into slices.

    The axis is read as [outer, extent, inner], and cut along the middle. That is because a batch
    may have been merged with the heads after it, or with the time steps before it.
    """

    axis: int
    extent: int
    inner: int = 1

    def slice_shape(self, shape: Shape, size: int) -> Shape:
        """Returns the shape of a slice that takes `size` of the extent."""
        return replaced(shape, self.axis, shape[self.axis] // self.extent * size)

    def flat_shape(self, shape: Shape) -> tuple[int, int, int]:
        """Returns the shape of the unsliced value as [outer, extent, inner]."""
        inner = self.inner * math.prod(shape[self.axis + 1 :])
        return math.prod(shape) // (self.extent * inner), self.extent, inner


# The slicing of each input of a node, and then of each output. None marks an input that every slice
# reads in full, or an output that is a sum over the slices.
OperandSlicings = tuple[Slicing | None, ...]


def output_slicings(node: Node, slicings: OperandSlicings) -> dict[Value, Slicing | None]:
    return dict(zip(node.outputs, slicings[len(node.inputs) :], strict=True))


def propagate(node: Node, operand: int, slicing: Slicing) -> OperandSlicings | None:
    """Given the slicing of one operand, finds that of all. Returns None if the node cannot work on
    such slices. `operand` counts the inputs and then the outputs."""
    operands = (*node.inputs, *node.outputs)
    if not all(value.size for value in operands):
        return None
    if isinstance(node.op, Reshape):
        _, _, stride = slicing.flat_shape(operands[operand].shape)
        found = tuple(_at_stride(value.shape, slicing.extent, stride) for value in operands)
        return found if all(found) else None
    for axes, unit in node.op.axis_maps(node):
        if axes[operand] == slicing.axis and unit % (slicing.extent * slicing.inner) == 0:
            # Only the sums of gradients may change their order.
            if None in axes[len(node.inputs) :] and node.origin.stage is Stage.FORWARD:
                return None
            return tuple(None if a is None else slicing._replace(axis=a) for a in axes)
    return None


def _at_stride(shape: Shape, extent: int, stride: int) -> Slicing | None:
    """Finds the slicing whose `extent` positions lie `stride` elements apart in memory."""
    for axis, size in enumerate(shape):
        inner, rest = divmod(stride, math.prod(shape[axis + 1 :]))
        if not rest and size % (extent * inner) == 0:
            return Slicing(axis, extent, inner)
    return None


def is_always_stored(node: Node) -> bool:
    """Whether its output takes memory whatever fusion decides, so that slicing it saves some."""
    return node.op.kind in (Kind.CONTRACTION, Kind.LOOP_NEST, Kind.ATTENTION)
