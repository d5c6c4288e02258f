"""3x3 convolution and its gradients by Winograd's method, in a quarter of the multiplications.

Each 4x4 tile of features comes from a 6x6 tile of images. Transformed, the tiles and the filters
meet in 36 independent matrix products, which the usual register tile computes.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from refold.codegen.cpu import toom_cook
from refold.codegen.cpu.blocking import ENOUGH_CHUNKS, ceil_div, choose_strip
from refold.codegen.cpu.contraction import epilogue
from refold.codegen.cpu.tiles import Matrix, Multiply
from refold.codegen.cpu.toom_cook import OUTPUTS, SPAN, TAPS, Transform, in_two_dimensions
from refold.codegen.loop_nest import Counters, Kernel, LoopNest, SerialLoop, Statement, Store
from refold.codegen.reader import BufferMap, Reader
from refold.codegen.scalar import MemRef, Scalar, load
from refold.ir.contractions import ConvDataGradient, Convolution, ConvWeightGradient
from refold.ir.dtypes import FLOAT32
from refold.ir.fused import TiledGroup
from refold.ir.graph import Node, Value
from refold.ir.index import ZERO, Access, Guard, Index, Variable, flatten, undecided, unflatten
from refold.ir.types import Shape
from refold.target import CpuTarget

PLANES = SPAN * SPAN
FEWEST_CHANNELS = 16  # below this the transforms cost more than they save
TILES = 32  # to a chunk: enough to pay for streaming the filters past them
GRADIENT_BLOCK = 64, 128, 64  # input channels, output channels and tiles at a time
LINE = 16  # elements; added to strides, so that they do not all fall in one set of the cache
ALWAYS = Guard(ZERO, 1)


def suits_winograd(node: Node) -> bool:
    """The batch size has no say, so that a slice of a batch gets the bits that the whole does."""
    op = node.op
    if not isinstance(op, Convolution) or node.outputs[0].dtype != FLOAT32:
        return False
    if op.direct or op.groups > 1:
        return False
    if (op.window.size, op.window.stride, op.window.dilation) != ((TAPS, TAPS), (1, 1), (1, 1)):
        return False
    images, filters = op.shapes(*[x.shape for x in node.inputs])
    pixels = op.features(images, filters)[2:]
    wasted = math.prod(ceil_div(n, OUTPUTS) * OUTPUTS for n in pixels) / math.prod(pixels)
    return min(filters[:2]) >= FEWEST_CHANNELS and wasted < 2 and math.prod(pixels) >= 36


def describe_winograd(
    tiled_group: TiledGroup, kernel: Kernel, storage: dict[Value, BufferMap], target: CpuTarget
) -> None:
    first = tiled_group.values[0]
    kind = _FilterGradient if isinstance(first.op, ConvWeightGradient) else _WinogradShape
    kind(tiled_group, kernel, storage, target).add_phases()


@dataclass(frozen=True)
class _Planes:
    """Equal matrices, one after another."""

    buffer: MemRef
    plane_stride: int
    row_stride: int

    @staticmethod
    def new(allocate: Callable[..., MemRef], planes: int, rows: int, columns: int) -> "_Planes":
        row_stride = columns + LINE * (columns % 128 == 0)
        plane_stride = (ceil_div(rows * row_stride, LINE) | 1) * LINE
        return _Planes(allocate(FLOAT32, planes * plane_stride), plane_stride, row_stride)

    def at(self, plane: Index | int, row: Index, column: Index) -> Index:
        return row * self.row_stride + column + plane * self.plane_stride

    def matrix(self, plane: Variable, row: Index, column: Index) -> Matrix:
        return Matrix(self.buffer, self.at(plane.index, row, column), self.row_stride)

    def store(self, values: Iterable[Scalar], row: Index, column: Index) -> list[Store]:
        return [Store(self.buffer, self.at(n, row, column), x) for n, x in enumerate(values)]

    def gathered(self, transform: Transform, row: Index, column: Index) -> list[Scalar]:
        return in_two_dimensions(
            transform, SPAN, lambda i, j: load(self.buffer, self.at(i * SPAN + j, row, column))
        )


@dataclass
class _Winograd:
    tiled_group: TiledGroup
    kernel: Kernel
    storage: dict[Value, BufferMap]
    target: CpuTarget

    def __post_init__(self) -> None:
        first = self.tiled_group.values[0]
        assert isinstance(first.op, Convolution)
        self.op, (self.a, self.b) = first.op, first.node.inputs
        images, filters = self.op.shapes(self.a.shape, self.b.shape)
        self.backwards = isinstance(self.op, ConvDataGradient)  # then with mirrored filters
        self.result = images if self.backwards else self.op.features(images, filters)
        self.before = tuple(TAPS - 1 - n if self.backwards else n for n in self.op.window.before)
        self.grid = (self.result[0], *[ceil_div(n, OUTPUTS) for n in self.result[2:]])
        self.tiles, self.inputs, self.outputs = (
            math.prod(self.grid),
            self.a.shape[1],
            self.result[1],
        )
        self.panel = 2 * self.target.lanes(FLOAT32)  # narrow, so that the filters stay in the cache
        transforms = 8 * PLANES * self.tiles * (self.inputs + self.outputs)
        self.kernel.multiply_adds += PLANES * self.tiles * self.inputs * self.outputs + transforms

    def spread_tile(
        self, x: Value, tile: Index, channel: Index, transform: Transform, size: int, before: Shape
    ) -> list[Scalar]:
        """A square of pixels, transformed. Beyond x it is zero."""
        reader, (sample, *corner) = Reader(self.storage), unflatten(tile, self.grid)

        def pixel(*step: int) -> Scalar:
            at = [c * OUTPUTS + s - b for c, s, b in zip(corner, step, before, strict=True)]
            guards = (
                Guard(tile, self.tiles),
                Guard(channel, x.shape[1]),
                *map(Guard, at, x.shape[2:]),
            )
            return reader.read_or(0, x, Access((sample, channel, *at), guards))

        return in_two_dimensions(transform, size, pixel)

    def spread_images(
        self, into: _Planes, row: Index, first: tuple[Index, Index], counts: Shape
    ) -> LoopNest:
        """Transforms `counts` tiles and channels, from the `first` of each, to rows from `row`."""

        def stores(counters: Counters) -> list[Store]:
            t, c = map(counters.count, "tc", counts)
            spread = toom_cook.spread_data, SPAN, self.before
            return into.store(
                self.spread_tile(self.a, first[0] + t, first[1] + c, *spread), row + t, c
            )

        return LoopNest(stores)


class _WinogradShape(_Winograd):
    """Whichever of the tiles and the filters are fewer are transformed first, for all threads.
    A chunk then transforms its share of the others, multiplies, and transforms back."""

    def add_phases(self) -> None:
        kernel, panel, all_panels = self.kernel, self.panel, ceil_div(self.outputs, self.panel)
        by_tiles = self.tiles > self.outputs
        count = ceil_div(self.tiles, ceil_div(self.tiles, TILES)) if by_tiles else self.tiles
        strip = choose_strip(count, panel, FLOAT32, self.target)
        strips, panels = (
            Variable("strip", ceil_div(count, strip)),
            Variable("panel", all_panels if by_tiles else 1),
        )
        rows, columns = strips.extent * strip, panels.extent * panel

        def new_tiles(allocate: Callable[..., MemRef]) -> _Planes:
            return _Planes.new(allocate, PLANES, rows, self.inputs)

        def new_filters(allocate: Callable[..., MemRef]) -> _Planes:
            return _Planes.new(allocate, PLANES, panels.extent * self.inputs, panel)

        if by_tiles:
            filters, each = new_filters(kernel.shared), Variable("each", all_panels)
            kernel.add_phase([each], [self._spread_filters(filters, each.index, each.index)])
            tiles, block = new_tiles(kernel.private), Variable("block", ceil_div(self.tiles, rows))
            first_tile, first_output = block.index * rows, ZERO
            own = self.spread_images(tiles, ZERO, (first_tile, ZERO), (rows, self.inputs))
        else:
            tiles, each = new_tiles(kernel.shared), Variable("each", rows)
            kernel.add_phase(
                [each],
                [self.spread_images(tiles, each.index, (each.index, ZERO), (1, self.inputs))],
            )
            filters, block = new_filters(kernel.private), Variable("block", all_panels)
            first_tile, first_output = ZERO, block.index * panel
            own = self._spread_filters(filters, ZERO, block.index)

        sums, plane = _Planes.new(kernel.private, PLANES, rows, columns), Variable("plane", PLANES)
        a = tiles.matrix(plane, strips.index * strip, ZERO)
        b = filters.matrix(plane, panels.index * self.inputs, ZERO)
        c = sums.matrix(plane, strips.index * strip, panels.index * panel)
        products = SerialLoop(
            (plane, panels, strips), (Multiply(a, b, c, strip, panel, self.inputs, ALWAYS),)
        )
        finish = self._finish(sums, rows, columns, first_tile, first_output)
        kernel.add_phase([block], [own, products, finish])

    def _spread_filters(self, into: _Planes, slot: Index, panel: Index) -> LoopNest:
        def stores(counters: Counters) -> list[Store]:
            c, j = counters.count("c", self.inputs), counters.count("j", self.panel)
            reader, output = Reader(self.storage), panel * self.panel + j

            def weight(*tap: int) -> Scalar:
                place = (output, c, *[ZERO + t for t in tap])
                if self.backwards:
                    place = (c, output, *[ZERO + (TAPS - 1 - t) for t in tap])
                return reader.read_or(0, self.b, Access(place, (Guard(output, self.outputs),)))

            spread = in_two_dimensions(toom_cook.spread_filter, TAPS, weight)
            return into.store(spread, slot * self.inputs + c, j)

        return LoopNest(stores)

    def _finish(
        self, sums: _Planes, rows: int, columns: int, first_tile: Index, first_output: Index
    ) -> SerialLoop:
        pixels, row = (
            _Planes.new(self.kernel.private, OUTPUTS**2, 1, columns),
            Variable("row", rows),
        )
        tile, width = first_tile + row.index, min(columns, self.outputs)

        def gather(counters: Counters) -> list[Store]:
            o = counters.count("o", columns)
            return pixels.store(sums.gathered(toom_cook.gather_outputs, row.index, o), ZERO, o)

        def finish(counters: Counters) -> list[Store]:
            i, j, o = map(counters.count, "ijo", (OUTPUTS, OUTPUTS, width))
            sample, *corner = unflatten(tile, self.grid)
            at, output = [corner[0] * OUTPUTS + i, corner[1] * OUTPUTS + j], first_output + o
            guards = *map(Guard, at, self.result[2:]), Guard(output, self.outputs)
            place = (sample, *at, output) if self.op.channels_last else (sample, output, *at)
            total = load(pixels.buffer, pixels.at(i * OUTPUTS + j, ZERO, o))
            return epilogue(self.tiled_group, self.storage, counters, Access(place, guards), total)

        return SerialLoop(
            (row,), (LoopNest(gather), LoopNest(finish)), undecided([Guard(tile, self.tiles)])
        )


class _FilterGradient(_Winograd):
    """A chunk sums a block of the transformed filters' gradient over a part of the tiles."""

    def add_phases(self) -> None:
        kernel, panel, strip = self.kernel, self.panel, LINE
        (height, across), (width, along), (depth, all_steps) = map(
            _evenly, (self.inputs, self.outputs, self.tiles), GRADIENT_BLOCK, (strip, panel, 1)
        )
        steps = ceil_div(all_steps, ceil_div(ENOUGH_CHUNKS, across * along))
        part, step = Variable("part", ceil_div(all_steps, steps)), Variable("step", steps)
        row_block, column_block = Variable("rows", across), Variable("columns", along)
        first_tile = (part.index * steps + step.index) * depth
        first_input, first_output = row_block.index * height, column_block.index * width

        images = _Planes.new(kernel.private, PLANES, depth, height)
        features = _Planes.new(kernel.private, PLANES, depth, width)
        sums = _Planes.new(kernel.private, PLANES, height, width)

        def spread_features(counters: Counters) -> list[Store]:
            t, o = map(counters.count, "to", (depth, width))
            spread = toom_cook.spread_outputs, OUTPUTS, (0, 0)
            return features.store(
                self.spread_tile(self.b, first_tile + t, first_output + o, *spread), t, o
            )

        plane, strips = Variable("plane", PLANES), Variable("strip", height // strip)
        panels = Variable("panel", width // panel)
        a = Matrix(
            images.buffer, images.at(plane.index, ZERO, strips.index * strip), 1, images.row_stride
        )
        b = features.matrix(plane, ZERO, panels.index * panel)
        c = sums.matrix(plane, strips.index * strip, panels.index * panel)
        multiply = Multiply(a, b, c, strip, panel, depth, fresh=Guard(step.index, 1))
        one_step = (
            self.spread_images(images, ZERO, (first_tile, first_input), (depth, height)),
            LoopNest(spread_features),
            SerialLoop((plane, strips, panels), (multiply,)),
        )
        body: list[Statement] = [
            SerialLoop((step,), one_step, undecided([Guard(first_tile, self.tiles)]))
        ]

        # The taps of each part wait in shared memory. A lone part's can stay with their thread.
        alone, blocks = part.extent == 1, (part.extent, across, along)
        copies = 1 if alone else math.prod(blocks)
        taps = _Planes.new(
            kernel.private if alone else kernel.shared, TAPS**2, copies * height, width
        )

        def first_row(part: Index) -> Index:
            return (
                ZERO
                if alone
                else flatten((part, row_block.index, column_block.index), blocks) * height
            )

        def gather(counters: Counters) -> list[Store]:
            i, o = map(counters.count, "io", (height, width))
            return taps.store(
                sums.gathered(toom_cook.gather_filter, i, o), first_row(part.index) + i, o
            )

        def finish(counters: Counters) -> list[Store]:
            extents = min(width, self.outputs), min(height, self.inputs), TAPS**2
            o, i, tap = map(counters.count, "oit", extents)
            terms = [
                load(taps.buffer, taps.at(tap, first_row(ZERO + p) + i, o))
                for p in range(part.extent)
            ]
            channels = first_output + o, first_input + i
            guards = tuple(map(Guard, channels, (self.outputs, self.inputs)))
            at = Access((*channels, *unflatten(tap, (TAPS, TAPS))), guards)
            return epilogue(self.tiled_group, self.storage, counters, at, sum(terms[1:], terms[0]))

        body += [LoopNest(gather), *[LoopNest(finish)] * alone]
        kernel.add_phase([part, row_block, column_block], body)
        if not alone:
            kernel.add_phase([row_block, column_block], [LoopNest(finish)])


def _evenly(total: int, most: int, unit: int) -> tuple[int, int]:
    """The size, a multiple of `unit`, and the number of near-equal blocks."""
    size = ceil_div(ceil_div(total, ceil_div(total, most)), unit) * unit
    return size, ceil_div(total, size)
