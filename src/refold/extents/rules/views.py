"""The rules of primitives that work on each element alone, make constants, or rearrange."""

import itertools
from collections.abc import Sequence

from refold.extents.axes import Axes, Axis, equate, equate_products, fix
from refold.extents.rules.table import Padder, Rule, equate_around, guarded, masked, rule_for
from refold.extents.sites import Notes, Selection, Site
from refold.extents.values import Padded
from refold.ir import composites, special
from refold.ir.constants import Constant
from refold.ir.dtypes import INT64
from refold.ir.elementwise import Cast, Copy, Elementwise, cast, select
from refold.ir.graph import Primitive, Value
from refold.ir.indexing import take
from refold.ir.losses import Surrogate
from refold.ir.types import TensorType
from refold.ir.views import (
    Broadcast,
    Concat,
    Fill,
    Iota,
    Pad,
    Reshape,
    Slice,
    Transpose,
    Widen,
    broadcast,
    concat,
    full,
    iota,
    pad,
    reshape,
    slice_axis,
)

MOST_PIECES = 16  # an axis that is cut into more is being looped over, so the form has its size


@rule_for(Elementwise, Cast, Copy, Widen, Surrogate)
@rule_for(composites.StopGradient, composites.StraightThroughCast)
@rule_for(
    composites.Relu, composites.Sigmoid, composites.Gelu, special.CubeRoot, special.InverseErf
)
class Pointwise(Rule):
    def relate(self, op: Primitive, site: Site, notes: Notes) -> None:
        for axes in site.inputs:
            equate(axes, site.outputs[0])


class Shaped(Rule):
    """A primitive of which the shape and type of the output say all but the class."""

    def form(self, op: Primitive) -> object:
        return type(op)

    def relate(self, op: Primitive, site: Site, notes: Notes) -> None:
        pass


@rule_for(Fill)
class Filling(Shaped):
    def constant(self, op: Fill) -> bytes:
        return op.bits

    def pad(self, op: Fill, site: Site, padder: Padder) -> Value:
        shape = padder.bounds.shape(site.outputs[0])
        if number := padder.variable("constant", site.constant_slot):
            return broadcast(number, shape)
        return Fill(op.bits, TensorType(shape, op.type.dtype))()


@rule_for(Constant)
class Holding(Shaped):
    def constant(self, op: Constant) -> bytes:
        return op.data

    def pad(self, op: Constant, site: Site, padder: Padder) -> Value:
        return padder.variable("constant", site.constant_slot) or op()


@rule_for(Iota)
class Counting(Shaped):
    """It counts the valid elements only, so random numbers do not depend on the bounds."""

    def pad(self, op: Iota, site: Site, padder: Padder) -> Value:
        (axes,), dtype = site.outputs, op.type.dtype
        shape = padder.bounds.shape(axes)
        if not padder.bounds.vary(*[x for axis in axes for x in axis.factors()][1:]):
            return iota(shape, dtype)
        starts = full((1,), 0, INT64)
        for axis, following in itertools.pairwise(axes):
            rows = starts + padder.positions(axis)
            starts = reshape(rows * padder.extent(following), (*rows.shape, 1))
        # The last sum is the only large one. Integers wrap alike before it and after.
        narrow = dtype if dtype.kind in "iu" else INT64
        return cast(cast(starts, narrow) + cast(padder.positions(axes[-1]), narrow), dtype)


@rule_for(Reshape)
class Reshaping(Shaped):
    def relate(self, op: Primitive, site: Site, notes: Notes) -> None:
        equate_products(site.inputs[0], site.outputs[0])

    def pad(self, op: Reshape, site: Site, padder: Padder, x: Padded) -> Value:
        return reshape(x.value, padder.bounds.shape(site.outputs[0]))


@rule_for(Transpose)
class Transposing(Rule):
    def relate(self, op: Transpose, site: Site, notes: Notes) -> None:
        equate([site.inputs[0][at] for at in op.order], site.outputs[0])


@rule_for(Broadcast)
class Broadcasting(Shaped):
    def relate(self, op: Primitive, site: Site, notes: Notes) -> None:
        repeated = [at for at, axis in enumerate(site.inputs[0]) if axis.size == 1]
        equate_around(repeated, site.inputs[0], site.outputs[0])

    def pad(self, op: Broadcast, site: Site, padder: Padder, x: Padded) -> Value:
        (axes,) = site.outputs
        y = broadcast(x.value, padder.bounds.shape(axes))
        repeated = [new for old, new in zip(x.axes, axes, strict=True) if old.size == 1]
        return guarded(padder, y, axes, x) if padder.bounds.vary(*repeated) else y


def _derive_slice(notes: Notes, part: Axis, whole: Axis, step: int) -> None:
    """A slice that spans most of an axis will grow with it."""
    if part.size * step > whole.size / 2:
        notes.derive(part, [whole], lambda size: part.size - (whole.size - size) // step)


def _sliced(
    padder: Padder, x: Padded, at: int, start: Value | int, step: Value | int, axes: Axes
) -> Value:
    y = padder.compacted(x.value, at, x.axes[at])
    if isinstance(start, Value) or isinstance(step, Value):
        y = take(y, padder.positions(axes[at]) * step + start, at)
    else:
        y = padder.spread(slice_axis(y, at, start, None, step), at, axes)
    return guarded(padder, y, axes, x) if padder.bounds.vary(axes[at]) else y


@rule_for(Slice)
class Slicing(Rule):
    def form(self, op: Slice) -> object:
        return Slice, op.axis

    def offsets(self, op: Slice) -> Sequence[int]:
        return op.start, op.step

    def relate(self, op: Slice, site: Site, notes: Notes) -> None:
        equate_around(op.axis, site.inputs[0], site.outputs[0])
        whole, part = site.inputs[0][op.axis], site.outputs[0][op.axis]
        _derive_slice(notes, part, whole, abs(op.step))
        notes.selections.append(Selection(part, whole, op.start, site.offset_slots[0]))

    def pad(self, op: Slice, site: Site, padder: Padder, x: Padded) -> Value:
        start, step = (padder.variable("offset", slot) for slot in site.offset_slots)
        if not (start or step) and not padder.bounds.vary(
            x.axes[op.axis], site.outputs[0][op.axis]
        ):
            return op(x.value)
        return _sliced(padder, x, op.axis, start or op.start, step or op.step, site.outputs[0])


@rule_for(composites.Split)
class Splitting(Rule):
    def form(self, op: composites.Split) -> object:
        return composites.Split, op.axis

    def relate(self, op: composites.Split, site: Site, notes: Notes) -> None:
        equate_around(op.axis, site.inputs[0], *site.outputs)
        whole = site.inputs[0][op.axis]
        if len(site.outputs) > MOST_PIECES:
            fix([whole])
        for axes in site.outputs:
            _derive_slice(notes, axes[op.axis], whole, 1)

    def pad(self, op: composites.Split, site: Site, padder: Padder, x: Padded) -> Sequence[Value]:
        parts = [axes[op.axis] for axes in site.outputs]
        if not padder.bounds.vary(x.axes[op.axis], *parts):
            return op.apply(x.value)
        pieces: list[Value] = []
        start: Value | int = 0
        for part, axes in zip(parts, site.outputs, strict=True):
            pieces.append(_sliced(padder, x, op.axis, start, 1, axes))
            start = start + (padder.extent(part) if padder.bounds.vary(part) else part.size)
        return pieces


@rule_for(Pad)
class Bordering(Rule):
    def form(self, op: Pad) -> object:
        return Pad, op.axis, op.gap, repr(op.value)

    def offsets(self, op: Pad) -> Sequence[int]:
        return (op.before,)

    def relate(self, op: Pad, site: Site, notes: Notes) -> None:
        equate_around(op.axis, site.inputs[0], site.outputs[0])
        old, new = site.inputs[0][op.axis], site.outputs[0][op.axis]
        notes.derive(new, [old], lambda size: op.before + op.span(size) + op.after)

    def pad(self, op: Pad, site: Site, padder: Padder, x: Padded) -> Value:
        at, (axes,) = op.axis, site.outputs
        before = padder.variable("offset", site.offset_slots[0])
        if not before and not padder.bounds.vary(x.axes[at], axes[at]):
            return op(x.value)
        y = padder.compacted(masked(padder, x, op.value), at, x.axes[at])
        if before is None:
            return padder.spread(pad(y, at, op.before, 0, op.value, op.gap), at, axes, op.value)
        # An index beyond either end reads the border.
        y = take(pad(y, at, 1, 1, op.value, op.gap), padder.positions(axes[at]) + 1 - before, at)
        return guarded(padder, y, axes, x)


@rule_for(Concat)
class Joining(Rule):
    def relate(self, op: Concat, site: Site, notes: Notes) -> None:
        equate_around(op.axis, site.outputs[0], *site.inputs)
        parts = [axes[op.axis] for axes in site.inputs]
        notes.derive(site.outputs[0][op.axis], parts, lambda *sizes: sum(sizes))

    def pad(self, op: Concat, site: Site, padder: Padder, *pieces: Padded) -> Value:
        at, (axes,) = op.axis, site.outputs
        parts = [x.axes[at] for x in pieces]
        y = concat([padder.compacted(x.value, at, x.axes[at]) for x in pieces], at)
        if not padder.bounds.vary(*parts[:-1]):
            return padder.spread(y, at, axes)
        # Each position skips the padding of the pieces that end before it.
        places = positions = padder.positions(axes[at])
        end = full((), 0, INT64)
        for part in parts[:-1]:
            end, unused = end + padder.extent(part), padder.bounds.of(part) - padder.extent(part)
            places = places + select(positions >= end, unused, 0)
        return guarded(padder, take(y, places, at), axes, *pieces)
