"""Pooling of regions of interest, whose sizes are data.

Images are [n, c, h, w]. A region is the number of its image, then its left, top, right and bottom
in pixels. One whose image does not exist, or whose edges are not finite, pools nothing.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from refold.ir.dtypes import FLOAT64, INT64, Array
from refold.ir.graph import Gradients, Node, Value
from refold.ir.host import HostPrimitive
from refold.ir.types import Shape, TensorType, require, type_of

Patch: TypeAlias = tuple[int, slice, slice, slice]

_MOST_SAMPLES = 4096  # on one side of a bin, so that a wild region cannot exhaust the memory


def _usable(regions: Array, images: int) -> Iterator[tuple[int, int, Array, Array]]:
    """Each region's number, its image, and where it starts and ends on the two axes."""
    for number, region in enumerate(regions):
        if np.isfinite(region).all() and 0 <= region[0] < images:
            yield number, int(region[0]), region[[2, 4]], region[[1, 3]]


def _whole_pixels(span: Array, bins: int, size: int) -> tuple[Array, Array]:
    """The pixels at which each bin starts and stops. Neighbours may share one."""
    edges = np.arange(bins + 1, dtype=span.dtype) * ((span[1] - span[0]) / bins) + span[0]
    starts, stops = np.floor(edges[:-1]), np.ceil(edges[1:])
    return starts.clip(0, size).astype(INT64), stops.clip(0, size).astype(INT64)


def _pooled(images: Shape, regions: Shape, bins: Shape, groups: int = 1) -> Shape:
    """The shape of the pooled output. Raises TypeMismatch."""
    require(len(images) == 4 and regions[1:] == (5,), "needs images, and 5 numbers for each region")
    require(images[1] % groups == 0, f"{images[1]} channels cannot be shared among {groups} bins")
    return (regions[0], images[1] // groups, *bins)


@dataclass(frozen=True)
class Bins:
    """How a region is averaged: over whole pixels, or over `samples` interpolated points on each
    side of a bin, 0 meaning about one a pixel. With `groups`, the channels form a grid of that
    shape, and each bin reads only those at its own place."""

    shape: Shape
    samples: int | Literal["pixels"]
    groups: Shape = (1, 1)

    def weights(self, span: Array, bins: int, size: int) -> Array:
        """How much each pixel of one axis counts in each bin, as [bins, size]."""
        if self.samples == "pixels":
            starts, stops = (edge[:, None] for edge in _whole_pixels(span, bins, size))
            pixels = np.arange(size)
            return np.asarray(((starts <= pixels) & (pixels < stops)) / (stops - starts).clip(1))
        step = (span[1] - span[0]) / bins
        weights = np.zeros((bins, size))
        count = int(np.clip(self.samples or np.ceil(step), 0, _MOST_SAMPLES))
        rows = np.arange(bins)[:, None]
        points = span[0] + step * (rows + (np.arange(count) + 0.5) / count)
        share = ((points >= -1) & (points <= size)) / count
        below, fraction = np.divmod(np.nan_to_num(points).clip(0, size - 1), 1)
        np.add.at(weights, (rows, below.astype(INT64)), share * (1 - fraction))
        np.add.at(weights, (rows, (below.astype(INT64) + 1).clip(0, size - 1)), share * fraction)
        return weights

    def parts(self, regions: Array, images: Shape) -> Iterator[tuple[Patch, Patch, Array, Array]]:
        """Yields (bins, pixels, down, across), such that the bins are down @ pixels @ across.T."""
        for number, image, *spans in _usable(regions, images[0] if math.prod(images) else 0):
            down, across = map(self._bands, spans, self.shape, self.groups, images[2:])
            for row, bin_rows, rows, vertical in down:
                for column, bin_columns, columns, horizontal in across:
                    channels = slice(row * self.groups[1] + column, None, math.prod(self.groups))
                    bins = (number, slice(None), bin_rows, bin_columns)
                    yield bins, (image, channels, rows, columns), vertical, horizontal

    def _bands(
        self, span: Array, bins: int, groups: int, size: int
    ) -> list[tuple[int, slice, slice, Array]]:
        """For each group on one axis: its bins, the pixels that they read, and the weights."""
        weights, bands = self.weights(span, bins, size), []
        for group in range(groups):
            own = slice(-(-group * bins // groups), -(-(group + 1) * bins // groups))
            if (read := np.flatnonzero(weights[own].any(0))).size:
                pixels = slice(read[0], read[-1] + 1)
                bands.append((group, own, pixels, weights[own, pixels]))
        return bands

    def working_bytes(self, images: Shape) -> int:
        samples = _MOST_SAMPLES if self.samples == 0 else 0
        height, width = map(max, images[2:], self.shape)
        tables = sum(self.shape) * (8 * samples + 4 * (height + width))
        return FLOAT64.itemsize * (3 * images[1] * height * width + tables)


@dataclass(frozen=True)
class _Filling(HostPrimitive):
    """A primitive that is defined by its `run`, which fills its one output in place."""

    def reference(self, *arrays: Array) -> Array:
        type = self.infer(*[type_of(array) for array in arrays])
        assert isinstance(type, TensorType)
        output = np.empty(type.shape, type.dtype)
        self.run(arrays, [output])
        return output

    def operations(self, node: Node) -> float:
        regions = node.inputs[1].shape[0]
        return 500_000 * regions + 100 * max(node.inputs[0].size, node.outputs[0].size)


@dataclass(frozen=True)
class AverageRegions(_Filling):
    """Averages each bin of each region."""

    bins: Bins

    def infer(self, images: TensorType, regions: TensorType) -> TensorType:
        shape = _pooled(images.shape, regions.shape, self.bins.shape, math.prod(self.bins.groups))
        return TensorType(shape, images.dtype)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        (images, regions), (pooled,) = inputs, outputs
        pooled[...] = 0
        for bins, pixels, down, across in self.bins.parts(regions, images.shape):
            pooled[bins] = down @ images[pixels] @ across.T

    def gradient(self, dy: Value, y: Value, images: Value, regions: Value) -> Gradients:
        return [SpreadRegions(self.bins, images.shape)(dy, regions), None]

    def working_bytes(self, node: Node) -> int:
        return self.bins.working_bytes(node.inputs[0].shape)


@dataclass(frozen=True)
class SpreadRegions(_Filling):
    """The transpose of AverageRegions."""

    bins: Bins
    images: Shape

    def infer(self, pooled: TensorType, regions: TensorType) -> TensorType:
        return TensorType(self.images, pooled.dtype)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        (pooled, regions), (images,) = inputs, outputs
        images[...] = 0
        for bins, pixels, down, across in self.bins.parts(regions, self.images):
            images[pixels] += down.T @ pooled[bins] @ across

    def gradient(self, dy: Value, y: Value, pooled: Value, regions: Value) -> Gradients:
        return [AverageRegions(self.bins)(dy, regions), None]

    def working_bytes(self, node: Node) -> int:
        return self.bins.working_bytes(self.images)


@dataclass(frozen=True)
class LocateMaxima(_Filling):
    """The offset in the images of each bin's first largest pixel, or -1 if the bin is empty.
    The regions' edges are whole numbers."""

    bins: Shape

    def infer(self, images: TensorType, regions: TensorType) -> TensorType:
        return TensorType(_pooled(images.shape, regions.shape, self.bins), INT64)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        (images, regions), (offsets,) = inputs, outputs
        count, channels, height, width = images.shape
        offsets[...] = -1
        for number, image, down, across in _usable(regions, count):
            tops, bottoms = self._edges(down, self.bins[0], height)
            lefts, rights = self._edges(across, self.bins[1], width)
            planes = (image * channels + np.arange(channels)) * height
            for i, j in np.ndindex(self.bins):
                patch = images[image, :, tops[i] : bottoms[i], lefts[j] : rights[j]]
                if patch.size:
                    row, column = divmod(patch.reshape(channels, -1).argmax(1), patch.shape[2])
                    offsets[number, :, i, j] = (planes + tops[i] + row) * width + lefts[j] + column

    @staticmethod
    def _edges(span: Array, bins: int, size: int) -> list[Array]:
        """The pixels at which each bin starts and stops.

        It rounds before it shifts, so that a region's bins do not depend on where it lies.
        """
        start, extent = int(span[0].clip(-(2**31), 2**31)), span - span[0]
        return [(edge + start).clip(0, size) for edge in _whole_pixels(extent, bins, 2**32)]

    def working_bytes(self, node: Node) -> int:
        images = node.inputs[0].type
        return images.nbytes // max(images.shape[0], 1) + 8 * INT64.itemsize * images.shape[1]
