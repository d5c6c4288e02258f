"""The rules of primitives whose positions are data, or that go along an axis in order."""

import math
from collections.abc import Sequence

from refold.extents.axes import Axis, equate, fix
from refold.extents.rules.table import Padder, Rule, equate_around, guarded, masked, rule_for
from refold.extents.rules.views import Pointwise
from refold.extents.sites import Notes, Site
from refold.extents.values import Padded
from refold.ir.checks import Check
from refold.ir.elementwise import cast, minimum
from refold.ir.graph import Value
from refold.ir.host import ArgSort
from refold.ir.indexing import Gather, Scatter
from refold.ir.scans import CTC, RunningSum


def _clipped(padder: Padder, indices: Value, axis: Axis) -> Value:
    """An index past the end means the last element, which is not the last of the padded axis."""
    if not padder.bounds.vary(axis):
        return indices
    return minimum(indices, cast(padder.extent(axis) - 1, indices.dtype))


@rule_for(Gather)
class Gathering(Rule):
    def relate(self, op: Gather, site: Site, notes: Notes) -> None:
        equate_around(op.axis, *site.inputs)
        equate(site.inputs[1], site.outputs[0])

    def pad(self, op: Gather, site: Site, padder: Padder, x: Padded, indices: Padded) -> Value:
        axis = x.axes[op.axis]
        y = op(padder.compacted(x.value, op.axis, axis), _clipped(padder, indices.value, axis))
        is_repeated = padder.bounds.vary(indices.axes[op.axis])
        return guarded(padder, y, indices.axes, x) if is_repeated else y


@rule_for(Scatter)
class Scattering(Rule):
    def form(self, op: Scatter) -> object:
        return Scatter, op.axis

    def relate(self, op: Scatter, site: Site, notes: Notes) -> None:
        equate(site.inputs[0], site.inputs[1])
        equate_around(op.axis, site.inputs[0], site.outputs[0])

    def pad(self, op: Scatter, site: Site, padder: Padder, x: Padded, indices: Padded) -> Value:
        at, (axes,) = op.axis, site.outputs
        updates = masked(padder, x) if padder.bounds.vary(x.axes[at]) else x.value
        places = _clipped(padder, indices.value, axes[at])
        return padder.spread(Scatter(at, padder.bounds.of(axes[at]))(updates, places), at, axes)


@rule_for(RunningSum)
class Accumulating(Pointwise):
    def pad(self, op: RunningSum, site: Site, padder: Padder, x: Padded) -> Value:
        y = op(padder.compacted(masked(padder, x), op.axis, x.axes[op.axis]))
        return guarded(padder, padder.spread(y, op.axis, x.axes), x.axes, x)


@rule_for(ArgSort)
class Sorting(Pointwise):
    """The padding sorts last: nothing is greater, and equal elements keep their order."""

    def pad(self, op: ArgSort, site: Site, padder: Padder, x: Padded) -> Value:
        dtype = x.value.dtype
        last = math.nan if dtype.kind == "f" else True if dtype.kind == "b" else dtype.highest
        y = op(padder.compacted(masked(padder, x, last), op.axis, x.axes[op.axis]))
        return padder.spread(y, op.axis, x.axes)


@rule_for(Check)
class Checking(Pointwise):
    def pad(self, op: Check, site: Site, padder: Padder, x: Padded, holds: Padded) -> Value:
        return op(x.value, masked(padder, holds, True))


@rule_for(CTC)
class Aligning(Rule):
    """It is told the lengths, so it reads no padding. A row of padding has lengths of zero."""

    def relate(self, op: CTC, site: Site, notes: Notes) -> None:
        (scores, labels, frames, lengths), (losses, slopes) = site.inputs, site.outputs
        equate(scores, slopes)
        equate([labels[0], frames[0], lengths[0], losses[0]], [scores[1]] * 4)
        fix(scores[2:])
        notes.compact += scores[0], labels[1]

    def pad(self, op: CTC, site: Site, padder: Padder, *inputs: Padded) -> Sequence[Value]:
        return op.apply(*[masked(padder, x) for x in inputs])
