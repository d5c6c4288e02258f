"""Sliding windows, which pooling and convolution share."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from refold.ir.dtypes import Array
from refold.ir.graph import AxisMap, Gradients, Kind, Node, Primitive, Value
from refold.ir.index import Access, Guard, Index, flatten, unflatten
from refold.ir.types import Axes, Shape, TensorType, require
from refold.ir.views import View, full

LARGE_PICTURE = 2**14  # pixels, from which sums go row by row, so that strips can take them


@dataclass(frozen=True)
class Window:
    """A window of `size` taps on some axes. Tap `t` of window `i` lies at
    `i * stride + t * dilation - before`."""

    axes: Axes
    size: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    after: Shape

    def __post_init__(self) -> None:
        lengths = {len(x) for x in (self.size, self.stride, self.dilation, self.before, self.after)}
        require(lengths == {len(self.axes)}, f"a window needs {len(self.axes)} of each setting")
        positive = min(self.size + self.stride + self.dilation, default=1) > 0
        require(positive, "a window's size, stride and dilation must be positive")
        require(min(self.before + self.after, default=0) >= 0, "padding cannot be negative")

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    def slide(self, shape: Shape) -> Shape:
        """`shape`, with the number of windows on each of the axes."""
        require(all(axis < len(shape) for axis in self.axes), f"has no axes {self.axes}")
        counts = list(shape)
        for i, axis in enumerate(self.axes):
            span = (self.size[i] - 1) * self.dilation[i] + 1
            padded = self.before[i] + shape[axis] + self.after[i]
            require(span <= padded, f"a window of {span} exceeds the padded size {padded}")
            counts[axis] = (padded - span) // self.stride[i] + 1
        return tuple(counts)

    def source(self, position: tuple[Index, ...], tap: Index, shape: Shape) -> Access:
        """Where one tap of the window at `position` lies."""
        moved, guards = list(position), []
        for i, (axis, offset) in enumerate(zip(self.axes, unflatten(tap, self.size), strict=True)):
            moved[axis] = (
                position[axis] * self.stride[i] + offset * self.dilation[i] - self.before[i]
            )
            guards.append(Guard(moved[axis], shape[axis]))
        return Access(tuple(moved), tuple(guards))

    def permuted(self, order: Axes) -> "Window":
        return replace(self, axes=tuple(order.index(axis) for axis in self.axes))

    def mirrored(self) -> "Window | None":
        """The window that slides the other way, if it has no gaps and needs no cropping."""
        reaches = [(size - 1) * gap for size, gap in zip(self.size, self.dilation, strict=True)]
        before, after = (
            tuple(reach - own for reach, own in zip(reaches, side, strict=True))
            for side in (self.before, self.after)
        )
        fits = set(self.stride) == {1} and min(*before, *after) >= 0
        return replace(self, before=before, after=after) if fits else None

    def padding(self, rank: int) -> list[tuple[int, int]]:
        """The padding before and after each axis of an array, as `np.pad` takes it."""
        widths = dict(zip(self.axes, zip(self.before, self.after, strict=True), strict=True))
        return [widths.get(axis, (0, 0)) for axis in range(rank)]

    def views(self, padded: Array, counts: Shape) -> Iterator[Array]:
        """For each tap, what it sees of a padded array."""
        for tap in np.ndindex(self.size):
            where = [slice(None)] * padded.ndim
            for i, axis in enumerate(self.axes):
                start = tap[i] * self.dilation[i]
                where[axis] = slice(start, start + counts[axis] * self.stride[i], self.stride[i])
            yield padded[tuple(where)]


@dataclass(frozen=True)
class Unfold(View):
    """Every window, with the taps on a new first axis. Padding reads as `value`."""

    window: Window
    value: float = 0

    @property
    def outside(self) -> float:
        return self.value

    def shape(self, shape: Shape) -> Shape:
        return (self.window.taps, *self.window.slide(shape))

    def source(self, position: tuple[Index, ...], shape: Shape) -> Access:
        return self.window.source(position[1:], position[0], shape)

    def reference(self, x: Array) -> Array:
        padded = np.pad(x, self.window.padding(x.ndim), constant_values=self.value)
        return np.stack(list(self.window.views(padded, self.window.slide(x.shape))))

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        return [Col2Im(self.window, x.shape)(dy)]

    def simplified(self, x: Value) -> Value | None:
        return None if x.size else full(self.shape(x.shape), self.value, x.dtype)

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return [
            AxisMap((a, a + 1)) for a in range(node.inputs[0].rank) if a not in self.window.axes
        ]

    def independent_rows(self, node: Node, position: int) -> int:
        return 1


@dataclass(frozen=True)
class Col2Im(Primitive):
    """The transpose of Unfold: adds each tap back to where it lay in an array of `shape`."""

    kind = Kind.ELEMENTWISE
    window: Window
    shape: Shape

    def infer(self, taps: TensorType) -> TensorType:
        require(taps.shape == Unfold(self.window).shape(self.shape), "does not match its windows")
        require(taps.dtype.kind != "b", "cannot add this type")
        return TensorType(self.shape, taps.dtype)

    def sources(self, position: tuple[Index, ...]) -> Iterator[Access]:
        """The taps that may lie at `position`."""
        window, counts = self.window, self.window.slide(self.shape)
        choices = [self._choices(i, position[axis]) for i, axis in enumerate(window.axes)]
        for chosen in itertools.product(*choices):
            moved, guards = list(position), []
            for axis, (number, _, guard) in zip(window.axes, chosen, strict=True):
                moved[axis] = number
                guards += [guard, Guard(number, counts[axis])]
            tap = flatten([offset for _, offset, _ in chosen], window.size)
            yield Access((tap, *moved), tuple(guards))

    def _choices(self, i: int, index: Index) -> list[tuple[Index, Index, Guard]]:
        """The taps that may lie at `index` on the window's axis `i`, each as (window, tap, the
        guard that it exists)."""
        size, stride, dilation = self.window.size[i], self.window.stride[i], self.window.dilation[i]
        padded = index + self.window.before[i]
        if dilation == 1:  # only every stride-th tap can lie here
            taps = [padded % stride + back * stride for back in range(-(-size // stride))]
            return [
                (padded // stride - back, tap, Guard(tap, size)) for back, tap in enumerate(taps)
            ]
        starts = [padded - tap * dilation for tap in range(size)]
        return [(s // stride, Index({}, tap), Guard(s % stride, 1)) for tap, s in enumerate(starts)]

    def reference(self, taps: Array) -> Array:
        widths = self.window.padding(len(self.shape))
        padded = np.pad(np.zeros(self.shape, taps.dtype), widths)
        for view, tap in zip(self.window.views(padded, taps.shape[1:]), taps, strict=True):
            view += tap
        inside = [slice(at, at + n) for (at, _), n in zip(widths, self.shape, strict=True)]
        return padded[tuple(inside)]

    def gradient(self, dy: Value, y: Value, taps: Value) -> Gradients:
        return [Unfold(self.window)(dy)]

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return [AxisMap((a + 1, a)) for a in range(len(self.shape)) if a not in self.window.axes]

    def resized(self, node: Node, shape: Shape) -> Primitive:
        return Col2Im(self.window, shape)

    def operations(self, node: Node) -> float:
        return 2 * max(node.inputs[0].size, node.outputs[0].size)
