"""Where the rows lie in the operands of convolutions and attention."""

from collections.abc import Mapping

from refold.ir.contractions import Convolution
from refold.ir.graph import Node, Value
from refold.ir.types import Shape
from refold.passes.rows.masks import Mask, moved

# The axes of the batch and the length, in the operands of attention.
ROWS = {0: 0, 1: 1}  # queries, keys, values, results and their gradients
STATISTICS = {0: 0, 1: 2}


def from_tokens(mask: Mask, x: Value, axes: Mapping[int, int] = ROWS) -> Mask:
    """Turns a mask of [batch, length] into one of an operand of attention."""
    return moved(mask, (x.shape[0], x.shape[axes[1]]), x.shape, axes)


def to_tokens(mask: Mask, x: Value, axes: Mapping[int, int] = ROWS) -> Mask:
    """Turns a mask of an operand of attention into one of [batch, length]."""
    return moved(mask, x.shape, (x.shape[0], x.shape[axes[1]]), {0: 0, axes[1]: 1})


def keys_of_samples(queries: Mask, node: Node) -> Mask:
    """Covers the keys of the samples that have any of those queries. Both are [batch, length]."""
    q, k = node.inputs[:2]
    return moved(queries, q.shape[:2], k.shape[:2], {0: 0})


def pixel_axes(node: Node) -> dict[int, int]:
    """Maps a convolution's axes but for the channels, as its inputs have them, to its result's."""
    assert isinstance(node.op, Convolution)
    return {0: 0} | {axis: axis - node.op.channels_last for axis in node.op.window.axes}


def channels_first(node: Node) -> Shape:
    """The shape of a convolution's result, with a single channel where its inputs have theirs."""
    shape = node.outputs[0].shape
    first, *pixels = (shape[axis] for axis in pixel_axes(node).values())
    return first, 1, *pixels
