"""Primitives that leave rows out. `passes/rows` makes them, after differentiation.

An element that one of them leaves out is *dead*: it may hold anything. So is every element that is
computed from a dead one, up to a `Merge` that does not choose it.
"""

from dataclasses import dataclass

import numpy as np

from refold.ir.contractions import Contraction
from refold.ir.dtypes import BOOL, Array
from refold.ir.elementwise import Copy, Pointwise
from refold.ir.graph import AxisMap, Kind, Node, Primitive
from refold.ir.types import TensorType, require


@dataclass(frozen=True)
class MaskedContraction(Primitive):
    """A contraction of its first two inputs, under the mask that is its third.

    The mask has the shape of the result, but for a single column or channel. The other rows of the
    result are dead. If it masks the `depth`, it has the shape of the second input in the same way,
    and the other terms are left out of each sum.
    """

    kind = Kind.CONTRACTION
    inner: Contraction
    depth: bool = False

    def infer(self, a: TensorType, b: TensorType, mask: TensorType) -> TensorType:
        y = self.inner.infer(a, b)
        shape = (b if self.depth else y).shape
        fits = mask.rank == len(shape) and np.broadcast_shapes(mask.shape, shape) == shape
        require(fits and mask.dtype == BOOL, f"needs a mask for the rows of {shape}")
        return y

    def reference(self, a: Array, b: Array, mask: Array) -> Array:
        zero = np.zeros((), a.dtype)
        if not self.depth:
            return np.where(mask, self.inner.reference(a, b), zero)
        # An element of `a` is read if it meets a term that counts.
        is_read = self.inner.meets(a.shape, np.broadcast_to(mask, b.shape))
        return self.inner.reference(np.where(is_read, a, zero), np.where(mask, b, zero))

    def multiply_adds(self, node: Node) -> int:
        return self.inner.multiply_adds(node)

    def axis_maps(self, node: Node) -> list[AxisMap]:
        maps, mask = [], node.inputs[2]
        unmasked = Node(self.inner, node.inputs[:2], [node.outputs[0].type])
        for (a, b, y), _ in self.inner.axis_maps(unmasked):
            axis = b if self.depth else y
            maps.append(AxisMap((a, b, None if axis is None or mask.shape[axis] == 1 else axis, y)))
        return maps


def unmasked(op: Primitive) -> Primitive:
    """The contraction inside a masked one. Any other primitive is itself."""
    return op.inner if isinstance(op, MaskedContraction) else op


@dataclass(frozen=True)
class Merge(Pointwise):
    """A `select` whose branches may be dead where they are not chosen.

    It takes a condition, the two branches, and a mask outside which its own result is dead.
    """

    def infer(
        self, first: TensorType, a: TensorType, b: TensorType, live: TensorType
    ) -> TensorType:
        require(a == b and first == live == TensorType(a.shape, BOOL), "the inputs do not match")
        return a

    def reference(self, first: Array, a: Array, b: Array, live: Array) -> Array:
        return np.where(first, a, b)


@dataclass(frozen=True)
class Unsliced(Copy):
    """A copy that streaming cannot pass. It keeps the making of masks out of loops."""

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return []
