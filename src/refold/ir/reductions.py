"""Primitives that reduce axes away. A reduced axis stays, with size 1."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refold.ir.dtypes import INT64, Array, DType, dtype_of, index_type, widened
from refold.ir.elementwise import (
    Elementwise,
    absolute,
    add,
    cast,
    equal,
    maximum,
    minimum,
    multiply,
    select,
    sign,
)
from refold.ir.graph import OPERATORS, AxisMap, Gradients, Kind, Node, Primitive, Value, alike
from refold.ir.types import Axes, TensorType, require
from refold.ir.views import broadcast, full


@dataclass(frozen=True)
class Reduce(Primitive):
    """Reduces with `add`, `multiply`, `maximum` or `minimum`.

    A sum may take two inputs: it then adds their products, each with a single rounding.
    """

    kind = Kind.LOOP_NEST
    combine: Elementwise
    axes: Axes

    def identity(self, dtype: DType) -> Any:
        """The result of reducing no elements."""
        if self.combine.neutral is not None:
            return int(self.combine.neutral)  # a sum of nothing is +0
        if dtype.kind in "iu":
            return dtype.lowest if self.combine == maximum else dtype.highest
        if dtype.kind == "b":
            return self.combine == minimum
        return -math.inf if self.combine == maximum else math.inf

    def infer(self, x: TensorType, *factor: TensorType) -> TensorType:
        require(factor == () or (factor == (x,) and self.combine == add), "has unequal factors")
        require(all(0 <= axis < x.rank for axis in self.axes), f"has no axes {self.axes}")
        require(
            x.dtype.kind in self.combine.kinds and x.dtype == widened(x.dtype),
            "cannot reduce this type",
        )
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        return TensorType(shape, x.dtype)

    def reference(self, x: Array, *factor: Array) -> Array:
        ufunc = getattr(np, self.combine.function)
        wide = x.astype("float64") if x.dtype.kind == "f" else x
        if factor:
            wide = wide * factor[0]
        reduced = ufunc.reduce(wide, self.axes, keepdims=True, initial=self.identity(dtype_of(x)))
        return np.asarray(reduced).astype(x.dtype)

    def gradient(self, dy: Value, y: Value, x: Value, *factor: Value) -> Gradients:
        if factor:
            return [dy * factor[0], dy * x]
        if self.combine == add:
            return [broadcast(dy, x.shape)]
        if self.combine != multiply:
            return [select(equal(x, y), dy, 0)]
        # The product of the others, without dividing by a zero or an infinity.
        zero, infinite = equal(x, 0), absolute(x) > x.dtype.highest
        tame = select(zero, 1, select(infinite, sign(x), x))
        dx = dy * self(tame) / tame
        if x.dtype.kind == "f":
            dx = select(self._is_elsewhere(infinite), dx * math.inf, dx)
        return [select(self._is_elsewhere(zero), 0, dx)]

    def _is_elsewhere(self, holds: Value) -> Value:
        """For each element, whether a condition holds for another that it is reduced with."""
        ones = cast(holds, index_type(holds.size))
        return reduce_sum(ones, self.axes) > ones

    def simplified(self, x: Value, *factor: Value) -> Value | None:
        if not x.size:
            return full(self.infer(x.type).shape, self.identity(x.dtype), x.dtype)
        if all(x.shape[axis] == 1 for axis in self.axes):
            return x * factor[0] if factor else x
        return None

    def permuted(self, order: Axes) -> Primitive:
        return replace(self, axes=tuple(sorted(order.index(axis) for axis in self.axes)))

    def axis_maps(self, node: Node) -> list[AxisMap]:
        # The last axis decides how vectors run, and so the bits of a sum. It is never carried.
        long = [axis for axis, size in enumerate(node.inputs[0].shape) if size > 1]
        maps = alike(node, [axis for axis in long[:-1] if axis not in self.axes])
        if self.combine == add:
            maps += [AxisMap((*[axis] * len(node.inputs), None)) for axis in self.axes]
        return maps

    def operations(self, node: Node) -> float:
        return node.inputs[0].size

    def independent_rows(self, node: Node, position: int) -> int:
        shape = node.inputs[0].shape
        return math.prod(shape[: min((a for a in self.axes if shape[a] > 1), default=len(shape))])


def reduce(combine: Elementwise, x: Value, axes: Iterable[int], *factor: Value) -> Value:
    """Reduces `axes`, which may be negative. 16-bit floats accumulate in 32 bits."""
    chosen = tuple(sorted({axis + x.rank if axis < 0 else axis for axis in axes}))
    wide = [cast(value, widened(x.dtype)) for value in (x, *factor)]
    return cast(Reduce(combine, chosen)(*wide), x.dtype)


def reduce_sum(x: Value, axes: Iterable[int]) -> Value:
    return reduce(add, x, axes)


def reduce_max(x: Value, axes: Iterable[int]) -> Value:
    return reduce(maximum, x, axes)


def reduce_min(x: Value, axes: Iterable[int]) -> Value:
    return reduce(minimum, x, axes)


def sum_products(a: Value, b: Value, axes: Iterable[int]) -> Value:
    shape = np.broadcast_shapes(a.shape, b.shape)
    return reduce(add, broadcast(a, shape), axes, broadcast(b, shape))


def reduce_mean(x: Value, axes: Iterable[int]) -> Value:
    """The mean over `axes`.

    For integers it rounds towards zero, and is right even if their sum would overflow.
    """
    axes = tuple(axes)
    narrow = x.dtype.kind in "iu" and x.dtype.itemsize < 8
    total = reduce_sum(cast(x, INT64 if narrow else widened(x.dtype)), axes)
    count = x.size // max(total.size, 1)
    if narrow or x.dtype.kind == "f":
        return cast(total / count, x.dtype)
    shares = x / count
    spare = reduce_sum(x - shares * count, axes)
    mean = reduce_sum(shares, axes) + spare / count
    rest = spare - spare / count * count
    return select(sign(mean) * sign(rest) < 0, mean + sign(rest), mean)


OPERATORS["sum"] = reduce_sum
