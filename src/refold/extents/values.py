"""What the rules build padded graphs from: extents, masks, and moves along an axis.

An element is *valid* if it lies within the extent of every factor. The others hold anything at all,
and so do their gradients. The rules keep two things true:

- No valid element depends on one that is not. So what sums over an axis first *masks* its input.
- No valid element's gradient depends on that of one that is not. So what repeats an element along
  an axis masks its output. A mask is a select, whose gradient masks too.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from refold.extents.axes import Axes, Axis, factors_of
from refold.ir.dtypes import INT32, INT64
from refold.ir.elementwise import cast, select
from refold.ir.graph import Value, current_origin
from refold.ir.indexing import take
from refold.ir.types import Shape, replaced
from refold.ir.views import (
    Broadcast,
    Reshape,
    Transpose,
    broadcast,
    full,
    iota,
    pad,
    reshape,
    slice_axis,
)


class Padded(NamedTuple):
    value: Value
    axes: Axes
    learns: bool  # a gradient will be wanted for it


class Bounds(dict[Axis, int]):
    """The bound of each factor that varies."""

    def of(self, axis: Axis) -> int:
        return math.prod(self.get(factor, factor.size) for factor in axis.factors())

    def shape(self, axes: Axes) -> Shape:
        return tuple(map(self.of, axes))

    def vary(self, *axes: Axis) -> bool:
        return any(factor in self for axis in axes for factor in axis.factors())

    def is_compact(self, axis: Axis) -> bool:
        """Whether its valid elements come first, each at its true position."""
        return not self.vary(*axis.factors()[1:])


class Variable(NamedTuple):
    """An input of a padded graph that no front end knows of."""

    kind: str  # "extent", "offset" or "constant"
    number: int  # among those of its kind


class Builder:
    """Builds the values of one padded graph. `value_of` gives that of a variable."""

    def __init__(
        self,
        bounds: Bounds,
        variables: Mapping[Hashable, Variable],
        value_of: Callable[[Variable], Value],
    ) -> None:
        self.bounds, self._variables, self._value_of = bounds, variables, value_of
        self._axes: dict[Value, Axes] = {}  # of the values that a mask may be moved back to
        self._zeroed: set[Value] = set()
        self._masks: dict[Hashable, Value] = {}

    def variable(self, kind: str, key: Hashable) -> Value | None:
        """Returns the value for a factor or a slot, or None if that is the same in every call."""
        variable = self._variables.get((kind, key))
        return None if variable is None else self._value_of(variable)

    def extent(self, *axes: Axis) -> Value:
        """Returns the product of their true sizes, as an int64."""
        factors = factors_of(axes)
        total = full((), math.prod(x.size for x in factors if x not in self.bounds), INT64)
        for factor in factors:
            if extent := self.variable("extent", factor):
                total = total * cast(extent, INT64)
        return total

    # Masks

    def valid(self, axes: Axes) -> Value:
        """Returns which elements are valid. It has size 1 on each axis that does not vary."""
        varying = tuple(axis.factors() if self.bounds.vary(axis) else () for axis in axes)
        key = varying, current_origin().stage
        if key not in self._masks:
            ones = (1,) * len(axes)
            masks = [
                reshape(self._valid_along(axis), replaced(ones, at, self.bounds.of(axis)))
                for at, axis in enumerate(axes)
                if varying[at]
            ]
            self._masks[key] = functools.reduce(operator.and_, masks)
        return self._masks[key]

    def _valid_along(self, axis: Axis) -> Value:
        shape = self.bounds.shape(axis.factors())
        masks = [
            iota(replaced((1,) * len(shape), at, shape[at]), INT32) < extent
            for at, factor in enumerate(axis.factors())
            if (extent := self.variable("extent", factor))
        ]
        return broadcast(functools.reduce(operator.and_, masks), shape)

    def masked(self, x: Value, axes: Axes, filler: float = 0) -> Value:
        """Puts `filler` in place of every element that is not valid."""
        if not self.bounds.vary(*axes) or (filler == 0 and x in self._zeroed):
            return x
        if self._is_plain_view(x, axes):
            # Masking the source leaves the view in sight, as of keys that heads share.
            (source,) = x.node.inputs
            y = x.op(self.masked(source, self._axes[source], filler))
        else:
            y = select(self.valid(axes), x, filler)
        if filler == 0:
            self._zeroed.add(y)
        return y

    def _is_plain_view(self, x: Value, axes: Axes) -> bool:
        """Whether it only rearranges another value, or repeats that along axes that are fixed."""
        if not isinstance(x.op, Reshape | Transpose | Broadcast):
            return False
        if (source := self._axes.get(x.node.inputs[0])) is None:
            return False
        counts = [sum(factor in self.bounds for factor in factors_of(a)) for a in (source, axes)]
        return counts[0] == counts[1]

    def note(self, x: Value, axes: Axes) -> None:
        self._axes[x] = axes

    # Positions along an axis

    def positions(self, axis: Axis) -> Value:
        """Returns the true position of each valid element of the padded axis."""
        if self.bounds.is_compact(axis):
            return iota((self.bounds.of(axis),), INT64)
        total = full((), 0, INT64)
        for factor in axis.factors():
            digits = iota((self.bounds.of(factor),), INT64)
            total = reshape(total, (*total.shape, 1)) * self.extent(factor) + digits
        return reshape(total, (total.size,))

    def compacted(self, x: Value, at: int, axis: Axis) -> Value:
        """Moves each valid element of one axis to its true position. The others come after."""
        if self.bounds.is_compact(axis):
            return x
        outermost, *inner = axis.factors()
        rest, places, stride = iota((x.shape[at],), INT64), full((), 0, INT64), 1
        for factor in reversed(inner):
            extent = self.extent(factor)
            places = places + (rest - rest / extent * extent) * stride
            rest, stride = rest / extent, stride * self.bounds.of(factor)
        # Past the extents, it must never come back to a valid element.
        is_valid = rest < self.extent(outermost)
        return take(x, select(is_valid, places + rest * stride, x.shape[at] - 1), at)

    def spread(self, y: Value, at: int, axes: Axes, filler: float = 0) -> Value:
        """Undoes `compacted`, for a value of any size on that axis. `axes` are the result's."""
        axis, size = axes[at], self.bounds.of(axes[at])
        y = pad(slice_axis(y, at, 0, size), at, 0, max(size - y.shape[at], 0), filler)
        if self.bounds.is_compact(axis):
            return y
        y = take(y, self.positions(axis), at)
        # The other axes may be yet to be spread, so the mask is along this one alone.
        return select(self.valid([x if n == at else Axis(1) for n, x in enumerate(axes)]), y, 0)
