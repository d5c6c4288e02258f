"""The rules of convolutions, pooling and other sliding windows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from refold.extents.axes import Axes, equate, fix
from refold.extents.rules.table import Padder, Rule, equate_around, guarded, masked, rule_for
from refold.extents.sites import Notes, Site
from refold.extents.values import Padded
from refold.ir.composites import MaxPool
from refold.ir.contractions import Conv, ConvDataGradient
from refold.ir.elementwise import maximum
from refold.ir.graph import Value
from refold.ir.reductions import Reduce
from refold.ir.types import Shape
from refold.ir.windows import Col2Im, Unfold, Window
from refold.ops.pooling import with_count


def _slack(window: Window, i: int) -> int:
    """How many more pixels than windows there are on the window's axis `i`, at a stride of 1."""
    return (window.size[i] - 1) * window.dilation[i] - window.before[i] - window.after[i]


def _windows_over(window: Window, i: int, pixels: int) -> int:
    return (pixels - _slack(window, i) - 1) // window.stride[i] + 1


def _most_pixels_under(window: Window, i: int, windows: int) -> int:
    return windows * window.stride[i] + _slack(window, i)


def _relate(window: Window, pixels: Axes, windows: Axes, notes: Notes, is_transposed: bool) -> None:
    for i, at in enumerate(window.axes):
        if window.stride[i] == 1 and not _slack(window, i):
            equate([pixels[at]], [windows[at]])
        elif is_transposed:
            notes.derive(pixels[at], [windows[at]], partial(_most_pixels_under, window, i))
        else:
            notes.derive(windows[at], [pixels[at]], partial(_windows_over, window, i))


def _slides_over_padding(padder: Padder, positions: Sequence[int], *all_axes: Axes) -> bool:
    return padder.bounds.vary(*[axes[at] for axes in all_axes for at in positions])


def _entering(padder: Padder, x: Padded, positions: Sequence[int], filler: float = 0) -> Value:
    """What lies past the extents then reads as the window's own padding does."""
    y = masked(padder, x, filler)
    for at in positions:
        y = padder.compacted(y, at, x.axes[at])
    return y


def _leaving(padder: Padder, y: Value, positions: Sequence[int], axes: Axes, *x: Padded) -> Value:
    for at in positions:
        y = padder.spread(y, at, axes)
    return guarded(padder, y, axes, *x)


def _without_far_padding(window: Window) -> Window:
    """That only decides how many windows there are, which the output's shape says too."""
    return replace(window, after=(0,) * len(window.axes))


def _pixels(padder: Padder, window: Window, windows: Shape, pixels: Axes) -> Shape:
    """Returns a shape over which the window slides to give `windows`, and that holds `pixels`."""
    shape = list(padder.bounds.shape(pixels))
    for i, at in enumerate(window.axes):
        if _windows_over(window, i, shape[at]) != windows[at]:
            shape[at] = _most_pixels_under(window, i, windows[at])
    return tuple(shape)


@rule_for(Conv, ConvDataGradient)
class Convolving(Rule):
    def form(self, op: Conv | ConvDataGradient) -> object:
        return replace(op, pixels=()) if isinstance(op, ConvDataGradient) else op

    def relate(self, op: Conv | ConvDataGradient, site: Site, notes: Notes) -> None:
        if op.channels_last:
            return super().relate(op, site, notes)
        (x, filters), (y,) = site.inputs, site.outputs
        fix([*filters, x[1], y[1]])
        equate(x[:1], y[:1])
        if isinstance(op, Conv):
            return _relate(op.window, x, y, notes, is_transposed=False)
        return _relate(op.window, y, x, notes, is_transposed=True)

    def pad(
        self, op: Conv | ConvDataGradient, site: Site, padder: Padder, x: Padded, filters: Padded
    ) -> Value:
        sides, (axes,) = op.window.axes, site.outputs
        if not filters.learns and not _slides_over_padding(padder, sides, x.axes, axes):
            return op(x.value, filters.value)
        given = _entering(padder, x, sides)
        if isinstance(op, ConvDataGradient):
            op = replace(op, pixels=_pixels(padder, op.window, given.shape, axes)[2:])
        return _leaving(padder, op(given, filters.value), sides, axes, x, filters)


@rule_for(MaxPool)
class Pooling(Rule):
    def form(self, op: MaxPool) -> object:
        return replace(op, window=_without_far_padding(op.window))

    def relate(self, op: MaxPool, site: Site, notes: Notes) -> None:
        equate(*site.outputs)
        equate_around(op.window.axes, site.inputs[0], site.outputs[0])
        _relate(op.window, site.inputs[0], site.outputs[0], notes, is_transposed=False)

    def pad(self, op: MaxPool, site: Site, padder: Padder, x: Padded) -> Sequence[Value]:
        sides, axes = op.window.axes, site.outputs[0]
        if not _slides_over_padding(padder, sides, x.axes, axes):
            return op.apply(x.value)
        lowest = Reduce(maximum, ()).identity(x.value.dtype)
        given = _entering(padder, x, sides, lowest)
        window = with_count(op.window, given.shape, padder.bounds.shape(axes))
        largest, winner = replace(op, window=window).apply(given)
        return _leaving(padder, largest, sides, axes, x), _leaving(padder, winner, sides, axes)


@rule_for(Unfold)
class Unfolding(Rule):
    def form(self, op: Unfold) -> object:
        return Unfold, _without_far_padding(op.window), repr(op.value)

    def relate(self, op: Unfold, site: Site, notes: Notes) -> None:
        taps, *windows = site.outputs[0]
        fix([taps])
        equate_around(op.window.axes, site.inputs[0], windows)
        _relate(op.window, site.inputs[0], windows, notes, is_transposed=False)

    def pad(self, op: Unfold, site: Site, padder: Padder, x: Padded) -> Value:
        sides, (axes,) = op.window.axes, site.outputs
        if not _slides_over_padding(padder, sides, x.axes, axes[1:]):
            return op(x.value)
        given = _entering(padder, x, sides, op.value)
        window = with_count(op.window, given.shape, padder.bounds.shape(axes[1:]))
        y = Unfold(window, op.value)(given)
        return _leaving(padder, y, [at + 1 for at in sides], axes, x)


@rule_for(Col2Im)
class Folding(Rule):
    def form(self, op: Col2Im) -> object:
        return Col2Im, op.window

    def relate(self, op: Col2Im, site: Site, notes: Notes) -> None:
        taps, *windows = site.inputs[0]
        fix([taps])
        equate_around(op.window.axes, site.outputs[0], windows)
        _relate(op.window, site.outputs[0], windows, notes, is_transposed=True)

    def pad(self, op: Col2Im, site: Site, padder: Padder, x: Padded) -> Value:
        sides, (axes,) = op.window.axes, site.outputs
        taps = _entering(padder, x, [at + 1 for at in sides])
        y = Col2Im(op.window, _pixels(padder, op.window, taps.shape[1:], axes))(taps)
        return _leaving(padder, y, sides, axes, x)
