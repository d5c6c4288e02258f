"""Primitives that make constants or rearrange elements, and compute nothing."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refold.ir.dtypes import Array, DType, converted, widened
from refold.ir.graph import (
    OPERATORS,
    AxisMap,
    Gradients,
    Kind,
    Node,
    Primitive,
    Value,
    alike,
    trace,
)
from refold.ir.index import ZERO, Access, Guard, Index, flatten, unflatten
from refold.ir.types import Axes, Shape, TensorType, inverse, replaced, require, type_of


@dataclass(frozen=True, repr=False)
class Fill(Primitive):
    """One value everywhere. Held as bytes, so that NaN equals itself and -0.0 is not 0.0."""

    kind = Kind.VIEW
    bits: bytes
    type: TensorType

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.type.dtype)[0]

    def infer(self) -> TensorType:
        return self.type

    def reference(self) -> Array:
        return np.broadcast_to(self.value, self.type.shape)

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return alike(node, range(self.type.rank))

    def resized(self, node: Node, shape: Shape) -> Primitive:
        return Fill(self.bits, TensorType(shape, self.type.dtype))

    def __repr__(self) -> str:
        return f"Fill({self.value.item()!r})"


def full(shape: Sequence[int], value: float, dtype: DType) -> Value:
    element = converted(np.asarray(value), dtype)
    return Fill(element.tobytes(), TensorType(tuple(shape), dtype))()


def full_like(x: Value, value: float) -> Value:
    return full(x.shape, value, x.dtype)


def is_zero(x: Value) -> bool:
    """Whether a value is known to be zero everywhere."""
    return isinstance(x.op, Fill) and x.op.value == 0


@dataclass(frozen=True)
class Iota(Primitive):
    """Each element's row-major offset."""

    kind = Kind.VIEW
    type: TensorType

    def infer(self) -> TensorType:
        return self.type

    def reference(self) -> Array:
        return np.arange(self.type.size).astype(self.type.dtype).reshape(self.type.shape)

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return alike(node, range(self.type.rank))


def iota(shape: Sequence[int], dtype: DType) -> Value:
    return Iota(TensorType(tuple(shape), dtype))()


def positions_along(axis: int, shape: Shape, dtype: DType) -> Value:
    """Each element's index on one axis."""
    return broadcast(iota(replaced((1,) * len(shape), axis, shape[axis]), dtype), shape)


@dataclass(frozen=True)
class View(Primitive):
    """Each element is one element of the input or, where a guard fails, `outside`."""

    kind = Kind.VIEW

    @property
    def outside(self) -> float:
        return 0

    def shape(self, shape: Shape) -> Shape:
        """The output's shape, given the input's. Raises TypeMismatch."""
        raise NotImplementedError

    def source(self, position: tuple[Index, ...], shape: Shape) -> Access:
        """Where the element at `position` lies in an input of that shape."""
        raise NotImplementedError

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.shape(x.shape), x.dtype)

    def simplified(self, x: Value) -> Value | None:
        if isinstance(x.op, Fill):
            return full(self.shape(x.shape), x.op.value, x.dtype)
        return None

    def independent_rows(self, node: Node, position: int) -> int:
        pairs = zip(node.inputs[0].shape, node.outputs[0].shape, strict=False)
        return math.prod(a for a, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs))


@dataclass(frozen=True)
class Reshape(View):
    to: Shape

    def shape(self, shape: Shape) -> Shape:
        fits = math.prod(shape) == math.prod(self.to) and min(self.to, default=0) >= 0
        require(fits, f"cannot be reshaped to {self.to}")
        return self.to

    def source(self, position: tuple[Index, ...], shape: Shape) -> Access:
        return Access(unflatten(flatten(position, self.to), shape))

    def reference(self, x: Array) -> Array:
        return x.reshape(self.to)

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        return [reshape(dy, x.shape)]

    def simplified(self, x: Value) -> Value | None:
        if isinstance(x.op, Reshape):
            return reshape(x.node.inputs[0], self.to)
        return super().simplified(x)

    def resized(self, node: Node, shape: Shape) -> Primitive:
        return Reshape(shape)

    def independent_rows(self, node: Node, position: int) -> int:
        return node.outputs[0].size


def reshape(x: Value, shape: Sequence[int]) -> Value:
    return x if tuple(shape) == x.shape else Reshape(tuple(shape))(x)


@dataclass(frozen=True)
class Decode(Primitive):
    """Floats, from the arrays that hold them in some format. Each subclass is a format.

    It counts as a view, so no pass stores the result: a kernel that reads an element decodes it.
    The inputs and the result differ only on their last axis.
    """

    kind = Kind.VIEW

    def expand(self, *parts: Value) -> Value:
        """Builds the result from views and elementwise primitives."""
        raise NotImplementedError

    def reference(self, *parts: Array) -> Array:
        graph = trace(self.expand, *map(type_of, parts))
        arrays = dict(zip(graph.parameters, parts, strict=True))
        for node in graph.nodes:
            arrays[node.outputs[0]] = node.op.reference(*[arrays[x] for x in node.inputs])
        return arrays[graph.results[0]]

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return alike(node, range(node.outputs[0].rank - 1))


@dataclass(frozen=True)
class Widen(View, Decode):
    """16-bit floats, read as float32. For the quantised formats, see `quantised.py`."""

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.shape, widened(x.dtype))

    def source(self, position: tuple[Index, ...], shape: Shape) -> Access:
        return Access(position)

    def expand(self, *parts: Value) -> Value:
        return OPERATORS["cast"](parts[0], widened(parts[0].dtype))

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        return [OPERATORS["cast"](dy, x.dtype)]

    def simplified(self, x: Value) -> Value | None:
        return x if x.dtype == widened(x.dtype) else None

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return alike(node, range(node.outputs[0].rank))


@dataclass(frozen=True)
class Transpose(View):
    order: Axes

    def shape(self, shape: Shape) -> Shape:
        require(sorted(self.order) == list(range(len(shape))), f"{self.order} is no order of axes")
        return tuple(shape[axis] for axis in self.order)

    def source(self, position: tuple[Index, ...], shape: Shape) -> Access:
        return Access(tuple(position[axis] for axis in inverse(self.order)))

    def reference(self, x: Array) -> Array:
        return x.transpose(self.order)

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        return [transpose(dy, inverse(self.order))]

    def simplified(self, x: Value) -> Value | None:
        if isinstance(x.op, Broadcast):
            return broadcast(transpose(x.node.inputs[0], self.order), self.shape(x.shape))
        moved = [axis for axis in self.order if x.shape[axis] != 1]
        if moved == sorted(moved):
            return reshape(x, self.shape(x.shape))
        if isinstance(x.op, Transpose):
            return transpose(x, self.order)
        return super().simplified(x)

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return [AxisMap((source, axis)) for axis, source in enumerate(self.order)]

    def independent_rows(self, node: Node, position: int) -> int:
        unmoved = itertools.takewhile(lambda pair: pair[0] == pair[1], enumerate(self.order))
        return math.prod(node.inputs[0].shape[axis] for axis, _ in unmoved)


def transpose(x: Value, order: Sequence[int]) -> Value:
    Transpose(tuple(order)).shape(x.shape)  # refuses a bad order
    if isinstance(x.op, Transpose):
        order, x = [x.op.order[axis] for axis in order], x.node.inputs[0]
    return x if list(order) == sorted(order) else Transpose(tuple(order))(x)


def move_axis(x: Value, source: int, target: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(target % x.rank, source % x.rank)
    return transpose(x, order)


@dataclass(frozen=True)
class Broadcast(View):
    """Repeats axes of size 1. The rank stays."""

    to: Shape

    def shape(self, shape: Shape) -> Shape:
        fits = len(shape) == len(self.to) and all(
            a in (1, b) for a, b in zip(shape, self.to, strict=True)
        )
        require(fits, f"cannot be broadcast to {self.to}")
        return self.to

    def source(self, position: tuple[Index, ...], shape: Shape) -> Access:
        return Access(tuple(ZERO if n == 1 else i for i, n in zip(position, shape, strict=True)))

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, self.to)

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        repeated = [axis for axis, size in enumerate(x.shape) if size != self.to[axis]]
        return [OPERATORS["sum"](dy, repeated)]

    def simplified(self, x: Value) -> Value | None:
        if isinstance(x.op, Broadcast):
            return broadcast(x.node.inputs[0], self.to)
        return super().simplified(x)

    def permuted(self, order: Axes) -> Primitive:
        return Broadcast(tuple(self.to[axis] for axis in order))

    def axis_maps(self, node: Node) -> list[AxisMap]:
        sizes = enumerate(node.inputs[0].shape)
        return [AxisMap((axis if size == self.to[axis] else None, axis)) for axis, size in sizes]

    def resized(self, node: Node, shape: Shape) -> Primitive:
        return Broadcast(shape)


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    """Broadcasts as NumPy does: missing axes are added in front."""
    x = reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    return x if tuple(shape) == x.shape else Broadcast(tuple(shape))(x)


@dataclass(frozen=True)
class Slice(View):
    """`count` elements of one axis, from `start`, `step` apart. The step may be negative."""

    axis: int
    start: int
    count: int
    step: int = 1

    @property
    def last(self) -> int:
        return self.start + (self.count - 1) * self.step

    def shape(self, shape: Shape) -> Shape:
        require(0 <= self.axis < len(shape), f"has no axis {self.axis}")
        inside = all(0 <= end < shape[self.axis] for end in (self.start, self.last))
        require(self.count == 0 or inside, f"has no elements {self.start} to {self.last}")
        return replaced(shape, self.axis, self.count)

    def source(self, position: tuple[Index, ...], shape: Shape) -> Access:
        moved = position[self.axis] * self.step + self.start
        return Access((*position[: self.axis], moved, *position[self.axis + 1 :]))

    def reference(self, x: Array) -> Array:
        before = (slice(None),) * self.axis
        return x[(*before, slice(self.start, None, self.step))][(*before, slice(self.count))]

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        if not self.count:
            return [None]
        first, last = sorted((self.start, self.last))
        dy = reverse(dy, self.axis) if self.step < 0 else dy
        return [pad(dy, self.axis, first, x.shape[self.axis] - 1 - last, gap=abs(self.step) - 1)]

    def simplified(self, x: Value) -> Value | None:
        if x.op == Concat(self.axis):
            start = 0
            for piece in x.node.inputs:
                inside = range(start, start + piece.shape[self.axis])
                if self.start in inside and self.last in inside:
                    return _slice(piece, self.axis, self.start - start, self.count, self.step)
                start = inside.stop
        return super().simplified(x)

    def permuted(self, order: Axes) -> Primitive:
        return Slice(order.index(self.axis), self.start, self.count, self.step)

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return _axis_maps_around(node, self.axis, [self.start] if self.step == 1 else [1])

    def resized(self, node: Node, shape: Shape) -> Primitive:
        count = shape[self.axis]
        return Slice(self.axis, self.start * count // max(self.count, 1), count, self.step)

    def independent_rows(self, node: Node, position: int) -> int:
        return math.prod(node.inputs[0].shape[: self.axis])


def _axis_maps_around(node: Node, axis: int, edges: Sequence[int]) -> list[AxisMap]:
    """The axis maps of a node that cuts or joins one axis at `edges`, and carries the others."""
    unit = math.gcd(*edges, *[value.shape[axis] for value in (*node.inputs, *node.outputs)])
    axis_maps = alike(node, range(node.outputs[0].rank))
    axis_maps[axis] = axis_maps[axis]._replace(unit=unit)
    return axis_maps


def _slice(x: Value, axis: int, start: int, count: int, step: int) -> Value:
    takes_all = (start, count, step) == (0, x.shape[axis], 1)
    return x if takes_all else Slice(axis, start, count, step)(x)


def slice_axis(x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
    """Python's `start:stop:step` on one axis."""
    chosen = range(x.shape[axis])[start:stop:step]
    return _slice(x, axis % x.rank, chosen.start if chosen else 0, len(chosen), step)


def reverse(x: Value, axis: int) -> Value:
    return slice_axis(x, axis, None, None, -1)


@dataclass(frozen=True)
class Pad(View):
    """Puts `value` before and after one axis, and `gap` times between its elements."""

    axis: int
    before: int
    after: int
    gap: int = 0
    value: float = 0

    @property
    def outside(self) -> float:
        return self.value

    def span(self, size: int) -> int:
        return size + max(size - 1, 0) * self.gap

    def shape(self, shape: Shape) -> Shape:
        require(0 <= self.axis < len(shape), f"has no axis {self.axis}")
        require(min(self.before, self.after, self.gap) >= 0, "padding cannot be negative")
        return replaced(shape, self.axis, self.before + self.span(shape[self.axis]) + self.after)

    def source(self, position: tuple[Index, ...], shape: Shape) -> Access:
        shifted, step = position[self.axis] - self.before, self.gap + 1
        guards = Guard(shifted, self.span(shape[self.axis])), Guard(shifted % step, 1)
        return Access((*position[: self.axis], shifted // step, *position[self.axis + 1 :]), guards)

    def reference(self, x: Array) -> Array:
        y = np.full(self.shape(x.shape), self.value, x.dtype)
        Slice(self.axis, self.before, x.shape[self.axis], self.gap + 1).reference(y)[...] = x
        return y

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        return [_slice(dy, self.axis, self.before, x.shape[self.axis], self.gap + 1)]

    def simplified(self, x: Value) -> Value | None:
        return None if x.size else full(self.shape(x.shape), self.value, x.dtype)

    def permuted(self, order: Axes) -> Primitive:
        return Pad(order.index(self.axis), self.before, self.after, self.gap, self.value)

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return _axis_maps_around(node, self.axis, [1] if self.gap else [self.before])

    def resized(self, node: Node, shape: Shape) -> Primitive:
        new, old = shape[self.axis], node.outputs[0].shape[self.axis]
        return replace(self, before=self.before * new // old, after=self.after * new // old)


def pad(x: Value, axis: int, before: int, after: int, value: float = 0, gap: int = 0) -> Value:
    return Pad(axis % x.rank, before, after, gap, value)(x) if before or after or gap else x


@dataclass(frozen=True)
class Concat(Primitive):
    kind = Kind.LOOP_NEST
    axis: int

    def infer(self, *pieces: TensorType) -> TensorType:
        require(all(0 <= self.axis < piece.rank for piece in pieces), f"has no axis {self.axis}")
        rests = {(replaced(piece.shape, self.axis, 0), piece.dtype) for piece in pieces}
        require(len(rests) == 1, f"pieces may differ only on axis {self.axis}")
        total = sum(piece.shape[self.axis] for piece in pieces)
        return TensorType(replaced(pieces[0].shape, self.axis, total), pieces[0].dtype)

    def reference(self, *pieces: Array) -> Array:
        return np.concatenate(pieces, self.axis)

    def gradient(self, dy: Value, y: Value, *pieces: Value) -> Gradients:
        sizes = [piece.shape[self.axis] for piece in pieces]
        starts = itertools.accumulate(sizes, initial=0)
        return [_slice(dy, self.axis, at, n, 1) for at, n in zip(starts, sizes, strict=False)]

    def simplified(self, *pieces: Value) -> Value | None:
        filled = [piece for piece in pieces if piece.size]
        return concat(filled, self.axis) if 0 < len(filled) < len(pieces) else None

    def permuted(self, order: Axes) -> Primitive:
        return Concat(order.index(self.axis))

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return _axis_maps_around(node, self.axis, [])

    def independent_rows(self, node: Node, position: int) -> int:
        return math.prod(node.outputs[0].shape[: self.axis])


@dataclass(frozen=True)
class StoredConcat(Concat):
    """A concatenation whose slices are read from it, and never from its pieces."""


def concat(pieces: Sequence[Value], axis: int) -> Value:
    if axis < 0:
        axis += pieces[0].rank
    return pieces[0] if len(pieces) == 1 else Concat(axis)(*pieces)
