"""The gradient of a convolution's filters, by Winograd's method."""

import math
from typing import NamedTuple

from refold.codegen.cpu.blocking import ENOUGH_CHUNKS, ceil_div
from refold.codegen.cpu.contraction import epilogue
from refold.codegen.cpu.scratch import Scratch, for_each, reduction, repeated, when
from refold.codegen.cpu.tiles import Matrix, Multiply
from refold.codegen.cpu.winograd import toom_cook
from refold.codegen.cpu.winograd.cancellation import bulk_of, magnitude, margin, smallest_of
from refold.codegen.cpu.winograd.tiling import LINE, PLANES, ImageTiles, Planes, gathered
from refold.codegen.cpu.winograd.toom_cook import OUTPUTS, TAPS, in_two_dimensions
from refold.codegen.loop_nest import Counters, LoopNest, SerialLoop, Statement, Store
from refold.codegen.reader import Reader
from refold.codegen.scalar import Scalar, apply
from refold.ir.dtypes import FLOAT32
from refold.ir.graph import Value
from refold.ir.index import ZERO, Access, Guard, Index, Variable, flatten, unflatten

MOST_INPUTS, MOST_OUTPUTS = 64, 128  # channels in a block
MOST_TILES = 64  # in a step
STRIP = LINE
ALL_TAPS = TAPS * TAPS


class _Cut(NamedTuple):
    size: int
    blocks: int


def _evenly(total: int, most: int, unit: int) -> _Cut:
    """Cuts `total` into near-equal blocks, whose size is a multiple of `unit`."""
    size = ceil_div(ceil_div(total, ceil_div(total, most)), unit) * unit
    return _Cut(size, ceil_div(total, size))


class TiledWeightGradient(ImageTiles):
    """Builds the phases of one weight gradient.

    A chunk sums a block of the gradient over a part of the tiles. The block has a row for each of
    some input channels in each layer, and a column for each of some output channels.
    """

    def add_phases(self) -> None:
        self._block()
        kernel, part = self.kernel, self.part
        self.images = Planes.new(kernel.private, PLANES, self.depth, self.height)
        self.features = Planes.new(kernel.private, PLANES, self.depth, self.width)
        self.sums = Planes.new(kernel.private, PLANES, self.height, self.width)
        blocks = self.row_block, self.column_block

        # The taps of each part wait in shared memory. A lone part's can stay with their thread.
        if part.extent == 1:
            self.taps = Planes.new(kernel.private, ALL_TAPS, self.height, self.width)
            kernel.add_phase([part, *blocks], [*self._sum_taps(), LoopNest(self._finish)])
        else:
            rows = math.prod(loop.extent for loop in (part, *blocks)) * self.height
            self.taps = Planes.new(kernel.shared, ALL_TAPS, rows, self.width)
            kernel.add_phase([part, *blocks], self._sum_taps())
            kernel.add_phase(blocks, [LoopNest(self._finish)])

    def _block(self) -> None:
        """Names the loops, and the corner of the block that each stands at."""
        most = max(MOST_INPUTS // self.layers, STRIP)
        self.channels, across = _evenly(self.inputs, most, STRIP)
        self.height = self.layers * self.channels
        self.width, along = _evenly(self.outputs, MOST_OUTPUTS, self.panel)
        self.depth, all_steps = _evenly(self.tiles, MOST_TILES, 1)
        steps = ceil_div(all_steps, ceil_div(ENOUGH_CHUNKS, across * along))
        self.part, self.step = Variable("part", ceil_div(all_steps, steps)), Variable("step", steps)
        self.row_block, self.column_block = Variable("rows", across), Variable("columns", along)
        self.first_tile = (self.part.index * steps + self.step.index) * self.depth
        self.first_input = self.row_block.index * self.channels
        self.first_output = self.column_block.index * self.width

    def _first_row(self, part: Index) -> Index:
        """Says where a part's block begins in `taps`."""
        if self.part.extent == 1:
            return ZERO
        shape = self.part.extent, self.row_block.extent, self.column_block.extent
        return flatten((part, self.row_block.index, self.column_block.index), shape) * self.height

    def _sum_taps(self) -> list[Statement]:
        """Sums one part of the tiles into the block's taps, and repairs them if they are
        inaccurate."""

        def spread_features(tile: Index, column: Index) -> list[Store]:
            reader = Reader(self.storage)

            def pixel(i: int, j: int) -> Scalar:
                return reader.read_or(0, self.b, self._feature(tile, column, ZERO + i, ZERO + j))

            spread = in_two_dimensions(toom_cook.spread_outputs, OUTPUTS, pixel)
            return self.features.store(spread, tile, column)

        def gather(row: Index, column: Index) -> list[Store]:
            planes = self.sums.elements(PLANES, row, column)
            results = gathered(toom_cook.gather_filter, planes)
            return [
                *self.taps.store(results, self._first_row(self.part.index) + row, column),
                bulks.set((row, column), bulk_of(planes, results)),
                smallest.set((row, column), smallest_of([*map(magnitude, results)])),
            ]

        bulks, smallest = (self._private(self.height, self.width) for _ in range(2))
        counts = self.depth, self.channels
        one_step = [
            self.spread_images(self.images, ZERO, self.first_tile, self.first_input, counts),
            for_each((self.depth, self.width), spread_features),
            self._multiply(PLANES, self.height, self.sums, ZERO, Guard(self.step.index, 1)),
        ]
        return [
            repeated(self.step, one_step, Guard(self.first_tile, self.tiles)),
            for_each(bulks.shape, gather),
            *self._repair(bulks, smallest),
        ]

    def _private(self, *shape: int) -> Scratch:
        return Scratch.new(self.kernel.private, FLOAT32, *shape)

    def _feature(self, tile: Index, column: Index, *offsets: Index) -> Access:
        place = self.first_tile + tile, self.first_output + column
        return self.locate(self.b.shape, *place, offsets)

    def _multiply(
        self, planes: int, rows: int, into: Planes, first_row: Index, fresh: Guard
    ) -> SerialLoop:
        """Multiplies each plane of the images, transposed, by the same plane of the features."""
        plane = Variable("plane", planes)
        strips = Variable("strip", rows // STRIP)
        panels = Variable("panel", self.width // self.panel)
        images = self.images
        row, column = strips.index * STRIP, panels.index * self.panel
        a = Matrix(images.buffer, images.at(plane.index, ZERO, row), 1, images.row_stride)
        b = self.features.matrix(plane.index, ZERO, column)
        c = into.matrix(plane.index, first_row + row, column)
        multiply = Multiply(a, b, c, STRIP, self.panel, self.depth, fresh)
        return SerialLoop((plane, strips, panels), (multiply,))

    def _repair(self, bulks: Scratch, smallest: Scratch) -> list[Statement]:
        """Sums the block again directly if any row or column is inaccurate: a huge pixel of the
        images spoils a row, and one of the features a column."""
        total, deficits = self._private(1), self._private(2)
        by_row, by_column = self._private(self.height), self._private(self.width)
        count = min(self.height, self.terms) * min(self.width, self.outputs)

        def add_up() -> list[Store]:
            found = reduction("add", smallest.shape, lambda *at: smallest[at], in_lanes=True)
            return [total.set((ZERO,), found)]

        def margin_at(*at: Index) -> Scalar:
            # A channel that is rarely active has taps that are truly zero. The block's mean
            # gives those a scale.
            return margin(bulks[at], apply("larger", smallest[at], total[ZERO,] * (1 / count)))

        def judge_row(row: Index) -> list[Store]:
            found = reduction("add", (self.width,), lambda j: margin_at(row, j), in_lanes=True)
            return [by_row.set((row,), found)]

        def judge_column(column: Index) -> list[Store]:
            found = reduction("add", (self.height,), lambda i: margin_at(i, column))
            return [by_column.set((column,), found)]

        def worst(margins: Scratch, slot: Index) -> LoopNest:
            found = reduction("larger", margins.shape, lambda n: -margins[n,], in_lanes=True)
            return for_each((), lambda: [deficits.set((slot,), found)])

        deficit = apply("larger", deficits[ZERO,], deficits[ZERO + 1,])
        return [
            for_each((), add_up),
            for_each(by_row.shape, judge_row),
            for_each(by_column.shape, judge_column),
            worst(by_row, ZERO),
            worst(by_column, ZERO + 1),
            when(apply("less", 0, deficit), [self._sum_directly()]),
        ]

    def _sum_directly(self) -> SerialLoop:
        """Recomputes the block as direct sums, taking one of the 16 pixels of each tile at a time,
        with the 9 that its window holds in one layer."""
        layer, pixel = Variable("layer", self.layers), Variable("pixel", OUTPUTS * OUTPUTS)
        offsets = unflatten(pixel.index, (OUTPUTS, OUTPUTS))

        def image(tile: Index, row: Index, *tap: Index) -> Access:
            place = self.first_tile + tile, layer.index, self.first_input + row
            return self.locate_input(*place, offsets, tap)

        def read(x: Value, source: Access, partner: Access) -> Scalar:
            # Where either factor is padding both are zero, as zero times infinity would be NaN.
            guarded = Access(source.position, (*source.guards, *partner.guards))
            return Reader(self.storage).read_or(0, x, guarded)

        def pack_images(tile: Index, u: Index, v: Index, row: Index) -> list[Store]:
            found = read(self.a, image(tile, row, u, v), self._feature(tile, ZERO, *offsets))
            return [Store(self.images.buffer, self.images.at(u * TAPS + v, tile, row), found)]

        def pack_features(tile: Index, u: Index, v: Index, column: Index) -> list[Store]:
            found = read(self.b, self._feature(tile, column, *offsets), image(tile, ZERO, u, v))
            place = self.features.at(u * TAPS + v, tile, column)
            return [Store(self.features.buffer, place, found)]

        is_first = Guard(self.step.index + pixel.index, 1)
        first_row = self._first_row(self.part.index) + layer.index * self.channels
        one_pixel = [
            for_each((self.depth, TAPS, TAPS, self.channels), pack_images),
            for_each((self.depth, TAPS, TAPS, self.width), pack_features),
            self._multiply(ALL_TAPS, self.channels, self.taps, first_row, is_first),
        ]
        one_step = SerialLoop((layer, pixel), tuple(one_pixel))
        return repeated(self.step, [one_step], Guard(self.first_tile, self.tiles))

    def _finish(self, counters: Counters) -> list[Store]:
        """Sums the parts, and hands the results to the epilogue."""
        extents = min(self.width, self.outputs), min(self.channels, self.inputs), self.layers
        column, channel, layer, tap = map(counters.count, "oilt", (*extents, ALL_TAPS))
        row = layer * self.channels + channel
        first, *others = [
            self.taps.element(tap, self._first_row(ZERO + part) + row, column)
            for part in range(self.part.extent)
        ]
        channels = self.first_output + column, self.first_input + channel
        guards = tuple(map(Guard, channels, (self.outputs, self.inputs)))
        at = Access((*channels, *self.with_layer(layer, unflatten(tap, (TAPS, TAPS)))), guards)
        return epilogue(self.tiled_group, self.storage, counters, at, sum(others, first))
