"""Primitives whose positions are data. An index out of range is moved to the nearest end."""

import math
from dataclasses import dataclass

import numpy as np

from refold.ir.dtypes import BFLOAT16, BOOL, INT32, INT64, Array, index_type, widened
from refold.ir.elementwise import cast, clip, equal, select
from refold.ir.graph import AxisMap, Gradients, Kind, Node, Primitive, Value, alike
from refold.ir.types import TensorType, replaced, require
from refold.ir.views import broadcast, full, positions_along, reshape


def _check_indices(indices: TensorType, other: TensorType, axis: int) -> None:
    require(indices.dtype in (INT32, INT64), "indices must be int32 or int64")
    require(0 <= axis < other.rank == indices.rank, f"needs equal ranks and an axis {axis}")
    same = replaced(indices.shape, axis, 0) == replaced(other.shape, axis, 0)
    require(same, f"the shapes may differ only on axis {axis}")


@dataclass(frozen=True)
class Gather(Primitive):
    """NumPy's `take_along_axis`."""

    kind = Kind.ELEMENTWISE
    axis: int

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        _check_indices(indices, x, self.axis)
        require(x.size > 0 or indices.size == 0, "cannot pick from an empty axis")
        return TensorType(indices.shape, x.dtype)

    def reference(self, x: Array, indices: Array) -> Array:
        line = indices[tuple(slice(None if step else 1) for step in indices.strides)]
        if indices.size and line.size == line.shape[self.axis] == indices.shape[self.axis]:
            return x.take(line.ravel(), self.axis, mode="clip")  # whole slices, ten times as fast
        return np.take_along_axis(x, indices.clip(0, max(x.shape[self.axis] - 1, 0)), self.axis)

    def gradient(self, dy: Value, y: Value, x: Value, indices: Value) -> Gradients:
        wide = cast(dy, widened(dy.dtype))
        return [cast(Scatter(self.axis, x.shape[self.axis])(wide, indices), dy.dtype), None]

    def operations(self, node: Node) -> float:
        return 4 * node.outputs[0].size

    def axis_maps(self, node: Node) -> list[AxisMap]:
        others = [axis for axis in range(node.outputs[0].rank) if axis != self.axis]
        return [*alike(node, others), AxisMap((None, self.axis, self.axis))]

    def independent_rows(self, node: Node, position: int) -> int:
        shape = node.outputs[0].shape
        return math.prod(shape[: self.axis] if position == 0 else shape)


@dataclass(frozen=True)
class Scatter(Primitive):
    """The transpose of Gather: adds each update at its index, on an axis of `size` zeros.

    A late pass may give it a third input, to start from in place of the zeros.
    """

    kind = Kind.LOOP_NEST
    axis: int
    size: int

    def infer(self, updates: TensorType, indices: TensorType, *_: TensorType) -> TensorType:
        _check_indices(indices, updates, self.axis)
        require(updates.shape == indices.shape, "needs one index for each update")
        require(updates.dtype not in (BOOL, BFLOAT16), "cannot add this type")
        return TensorType(replaced(updates.shape, self.axis, self.size), updates.dtype)

    def reference(self, updates: Array, indices: Array, *start: Array) -> Array:
        y = np.zeros(replaced(updates.shape, self.axis, self.size), updates.dtype)
        y[...] = start[0] if start else 0
        where: list[Array] = list(np.indices(indices.shape, sparse=True))
        where[self.axis] = indices.clip(0, self.size - 1)
        if y.size:
            np.add.at(y, tuple(where), updates)
        return y

    def gradient(self, dy: Value, y: Value, updates: Value, indices: Value) -> Gradients:
        return [Gather(self.axis)(dy, indices), None]

    def simplified(self, updates: Value, indices: Value) -> Value | None:
        shape = replaced(updates.shape, self.axis, self.size)
        if not updates.size:
            return full(shape, 0, updates.dtype)
        if updates.shape[self.axis] > 1:
            return None
        # A single update needs no sum, so its readers can compute it in passing.
        inside = cast(clip(indices, 0, self.size - 1), index_type(self.size))
        return select(equal(positions_along(self.axis, shape, inside.dtype), inside), updates, 0)

    def operations(self, node: Node) -> float:
        return 4 * node.inputs[0].size

    def axis_maps(self, node: Node) -> list[AxisMap]:
        others = [axis for axis in range(node.outputs[0].rank) if axis != self.axis]
        return [*alike(node, others), AxisMap((self.axis, self.axis, None))]


def gather(x: Value, indices: Value, axis: int) -> Value:
    """`take_along_axis`; the other axes of `indices` may have size 1."""
    axis %= x.rank
    return Gather(axis)(x, broadcast(indices, replaced(x.shape, axis, indices.shape[axis])))


def take(x: Value, indices: Value, axis: int) -> Value:
    """NumPy's `take`: the axes of `indices` stand in for `axis`."""
    axis %= x.rank
    taken = gather(x, reshape(indices, replaced((1,) * x.rank, axis, indices.size)), axis)
    return reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
