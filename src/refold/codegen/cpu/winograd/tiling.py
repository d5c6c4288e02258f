"""What the kernels of Winograd's method share: the tiles of an image, and their transforms."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from refold.codegen.cpu.blocking import ceil_div
from refold.codegen.cpu.scratch import Allocate, for_each
from refold.codegen.cpu.tiles import Matrix
from refold.codegen.cpu.winograd import toom_cook
from refold.codegen.cpu.winograd.toom_cook import OUTPUTS, SPAN, Transform, in_two_dimensions
from refold.codegen.loop_nest import Kernel, LoopNest, Store
from refold.codegen.reader import BufferMap, Reader
from refold.codegen.scalar import MemRef, Scalar, load
from refold.ir.contractions import ConvDataGradient, Convolution
from refold.ir.dtypes import FLOAT32
from refold.ir.fused import TiledGroup
from refold.ir.graph import Value
from refold.ir.index import ZERO, Access, Guard, Index, unflatten
from refold.ir.types import Shape
from refold.target import CpuTarget

PLANES = SPAN * SPAN
LINE = 16  # elements; added to strides, so that they do not all fall in one set of the cache
TILES_AHEAD = 2  # a tile reads short pieces of six distant rows, which no processor foresees

Offsets = Sequence[Index]  # perhaps a plane, then a row and a column, from the corner of a tile


@dataclass(frozen=True)
class Planes:
    """Matrices of one shape, stored one after another."""

    buffer: MemRef
    plane_stride: int
    row_stride: int

    @staticmethod
    def new(allocate: Allocate, planes: int, rows: int, columns: int) -> "Planes":
        row_stride = columns if columns % 128 else columns + LINE
        plane_stride = (ceil_div(rows * row_stride, LINE) | 1) * LINE
        return Planes(allocate(FLOAT32, planes * plane_stride), plane_stride, row_stride)

    def at(self, plane: Index | int, row: Index, column: Index) -> Index:
        return row * self.row_stride + column + plane * self.plane_stride

    def matrix(self, plane: Index, row: Index, column: Index) -> Matrix:
        return Matrix(self.buffer, self.at(plane, row, column), self.row_stride)

    def element(self, plane: Index | int, row: Index, column: Index) -> Scalar:
        return load(self.buffer, self.at(plane, row, column))

    def elements(self, count: int, row: Index, column: Index) -> list[Scalar]:
        """Loads the same element of the first `count` planes."""
        return [self.element(plane, row, column) for plane in range(count)]

    def store(self, values: Iterable[Scalar], row: Index, column: Index) -> list[Store]:
        return [Store(self.buffer, self.at(n, row, column), x) for n, x in enumerate(values)]


def gathered(transform: Transform, planes: Sequence[Scalar]) -> list[Scalar]:
    """Transforms one element of each of the 36 planes back, in both dimensions."""
    return in_two_dimensions(transform, SPAN, lambda i, j: planes[i * SPAN + j])


@dataclass
class ImageTiles:
    """The tiles of one convolution, numbered through the batch in row-major order."""

    tiled_group: TiledGroup
    kernel: Kernel
    storage: dict[Value, BufferMap]
    target: CpuTarget

    def __post_init__(self) -> None:
        first = self.tiled_group.values[0]
        assert isinstance(first.op, Convolution)
        self.op = first.op
        self.a, self.b = first.node.inputs
        images, filters = self.op.shapes(self.a.shape, self.b.shape)
        self.backwards = isinstance(self.op, ConvDataGradient)  # then with mirrored filters
        self.result = images if self.backwards else self.op.features(images, filters)
        self.taps_shape, before = self.op.window.size, self.op.window.before
        mirrored = [taps - 1 - n for taps, n in zip(self.taps_shape, before, strict=True)]
        self.before = tuple(mirrored) if self.backwards else before
        self.layers = math.prod(self.taps_shape[:-2])
        corners = [ceil_div(n, OUTPUTS) for n in self.result[-2:]]
        self.grid = (self.result[0], *self.result[2:-2], *corners)
        self.tiles = math.prod(self.grid)
        self.inputs, self.outputs = self.a.shape[1], self.result[1]
        lanes = self.target.lanes(FLOAT32)  # a narrow panel keeps the filters in the cache
        self.panel = lanes if self.outputs <= lanes else 2 * lanes
        self.terms = self.layers * self.inputs  # of each sum over channels
        transforms = 8 * PLANES * self.tiles * (self.terms + self.outputs)
        self.kernel.multiply_adds += PLANES * self.tiles * self.terms * self.outputs + transforms

    def with_layer(self, layer: Index, offsets: Offsets) -> Offsets:
        """Puts the layer in front of a row and a column, if these are volumes."""
        return (layer, *offsets)[-len(self.taps_shape) :]

    def pixel(self, tile: Index, offsets: Offsets) -> tuple[Index, list[Index]]:
        """The sample of a tile, and the position at `offsets` from its corner."""
        sample, *plane, row, column = unflatten(tile, self.grid)
        corner = *plane, row * OUTPUTS, column * OUTPUTS
        offsets = (ZERO, *offsets)[-len(corner) :]
        return sample, [start + offset for start, offset in zip(corner, offsets, strict=True)]

    def locate(self, shape: Shape, tile: Index, channel: Index, offsets: Offsets) -> Access:
        """Finds the pixel at `offsets` from a tile's corner, in an array of that shape."""
        sample, at = self.pixel(tile, offsets)
        guards = Guard(tile, self.tiles), Guard(channel, shape[1]), *map(Guard, at, shape[2:])
        return Access((sample, channel, *at), guards)

    def locate_input(self, tile: Index, layer: Index, channel: Index, *parts: Offsets) -> Access:
        """Finds the pixel of a 6x6 tile whose offsets are the sum of `parts`."""
        within = [sum((part[axis] for part in parts), ZERO) for axis in (0, 1)]
        offsets = [x - n for x, n in zip(self.with_layer(layer, within), self.before, strict=True)]
        return self.locate(self.a.shape, tile, channel, offsets)

    def spread_images(
        self, into: Planes, row: Index, first_tile: Index, first_channel: Index, counts: Shape
    ) -> LoopNest:
        """Transforms `counts` tiles and channels of each layer. The first tile goes in `row`."""
        tiles, channels = counts

        def stores(tile: Index, layer: Index, channel: Index) -> list[Store]:
            reader = Reader(self.storage)
            place = first_tile + tile, layer, first_channel + channel

            def pixel(i: int, j: int) -> Scalar:
                return reader.read_or(0, self.a, self.locate_input(*place, (ZERO + i, ZERO + j)))

            spread = in_two_dimensions(toom_cook.spread_data, SPAN, pixel)
            return into.store(spread, row + tile, layer * channels + channel)

        return replace(for_each((tiles, self.layers, channels), stores), ahead=TILES_AHEAD)
