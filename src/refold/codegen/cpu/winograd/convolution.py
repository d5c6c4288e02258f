"""A convolution, or its data gradient, by Winograd's method."""

import itertools
import math
from collections.abc import Sequence

from refold.codegen.cpu.blocking import ceil_div, choose_strip
from refold.codegen.cpu.contraction import epilogue
from refold.codegen.cpu.scratch import ALWAYS, Scratch, for_each, reduction, repeated, when
from refold.codegen.cpu.tiles import Multiply
from refold.codegen.cpu.winograd import toom_cook
from refold.codegen.cpu.winograd.cancellation import bulk_of, magnitude, margin, smallest_of
from refold.codegen.cpu.winograd.tiling import PLANES, ImageTiles, Offsets, Planes, gathered
from refold.codegen.cpu.winograd.toom_cook import OUTPUTS, SPAN, TAPS, in_two_dimensions
from refold.codegen.loop_nest import Counters, LoopNest, SerialLoop, Statement, Store
from refold.codegen.reader import Reader
from refold.codegen.scalar import Immediate, Inside, MemRef, Reduction, Scalar, apply, holds, select
from refold.ir.contractions import TALL
from refold.ir.dtypes import FLOAT32
from refold.ir.index import ZERO, Access, Guard, Index, Variable, undecided, unflatten

TILES = 32  # to a chunk: enough to pay for streaming the filters past them
PIXELS = OUTPUTS * OUTPUTS
# A window of zeros has no scale of its own to measure an error by, so its result counts as this.
# The tiles of a sparse gradient then pass, but not a huge pixel among zeros.
EMPTY_WINDOW = 1 / 16
# A gradient fades to almost nothing round the places that the loss reads. Its results count as at
# least this, which excuses errors of a few times 1e-7.
FAINT_GRADIENT = 2.0**-10


class TiledConvolution(ImageTiles):
    """Builds the phases of one convolution.

    Whichever of the tiles and the filters are fewer are transformed first, for all threads. A chunk
    then transforms its share of the others, multiplies, and transforms back.
    """

    def add_phases(self) -> None:
        kernel, panel = self.kernel, self.panel
        all_panels = ceil_div(self.outputs, panel)
        by_tiles = self.tiles > self.outputs
        count = ceil_div(self.tiles, ceil_div(self.tiles, TILES)) if by_tiles else self.tiles
        strip = choose_strip(count, panel, FLOAT32, self.target)
        strips = Variable("strip", ceil_div(count, strip))
        panels = Variable("panel", all_panels if by_tiles else 1)
        rows, columns = strips.extent * strip, panels.extent * panel
        tiles_shape = PLANES, rows, self.terms
        filters_shape = PLANES, panels.extent * self.terms, panel

        if by_tiles:
            filters = Planes.new(kernel.shared, *filters_shape)
            each = Variable("each", all_panels)
            kernel.add_phase([each], [self._spread_filters(filters, each.index, each.index)])
            tiles = own = Planes.new(kernel.private, *tiles_shape)
            block = Variable("block", ceil_div(self.tiles, rows))
            first_tile, first_output = block.index * rows, ZERO
            spread = self.spread_images(tiles, ZERO, first_tile, ZERO, (rows, self.inputs))
        else:
            tiles = Planes.new(kernel.shared, *tiles_shape)
            each = Variable("each", rows)
            one_tile = self.spread_images(tiles, each.index, each.index, ZERO, (1, self.inputs))
            kernel.add_phase([each], [one_tile])
            filters = own = Planes.new(kernel.private, *filters_shape)
            block = Variable("block", all_panels)
            first_tile, first_output = ZERO, block.index * panel
            spread = self._spread_filters(filters, ZERO, block.index)

        sums = Planes.new(kernel.private, PLANES, rows, columns)
        plane = Variable("plane", PLANES)
        a = tiles.matrix(plane.index, strips.index * strip, ZERO)
        b = filters.matrix(plane.index, panels.index * self.terms, ZERO)
        c = sums.matrix(plane.index, strips.index * strip, panels.index * panel)
        multiply = Multiply(a, b, c, strip, panel, self.terms, ALWAYS)
        products = SerialLoop((plane, panels, strips), (multiply,))

        row = Variable("row", rows)
        tile = _TileResults(self, first_tile + row.index, first_output, panels)
        each_tile = [*tile.gather(sums, row.index), tile.repair(own.buffer), tile.finish()]
        finish = repeated(row, each_tile, Guard(tile.number, self.tiles))
        kernel.add_phase([block], [spread, products, finish])

    def weight(self, reader: Reader, output: Index, channel: Index, tap: Offsets) -> Scalar:
        """Reads one tap of a filter, mirrored for a data gradient."""
        place = (output, channel, *tap)
        if self.backwards:
            place = (
                channel,
                output,
                *[ZERO + (n - 1) - at for n, at in zip(self.taps_shape, tap, strict=True)],
            )
        return reader.read_or(0, self.b, Access(place, (Guard(output, self.outputs),)))

    def _spread_filters(self, into: Planes, slot: Index, panel: Index) -> LoopNest:
        """Transforms one panel of the filters, and stores it as the panel `slot` of `into`."""

        def stores(layer: Index, channel: Index, column: Index) -> list[Store]:
            reader, output = Reader(self.storage), panel * self.panel + column

            def weight(i: int, j: int) -> Scalar:
                return self.weight(
                    reader, output, channel, self.with_layer(layer, (ZERO + i, ZERO + j))
                )

            spread = in_two_dimensions(toom_cook.spread_filter, TAPS, weight)
            return into.store(spread, slot * self.terms + layer * self.inputs + channel, column)

        return for_each((self.layers, self.inputs, self.panel), stores)


class _TileResults:
    """The 4x4 results of one tile, in the panels of output channels that a chunk has.

    Each panel is judged by its own results and the tile's own pixels. The bits therefore do not
    depend on how tiles and panels are dealt into chunks.
    """

    def __init__(
        self, tiling: TiledConvolution, number: Index, first_output: Index, panels: Variable
    ) -> None:
        self.tiling, self.number, self.first_output = tiling, number, first_output
        self.panels, self.width = panels, min(tiling.panel, tiling.outputs)
        self.columns = panels.extent * self.width
        self.pixels = Planes.new(tiling.kernel.private, PIXELS, 1, self.columns)
        self.bulks, self.margins = self._private(self.columns), self._private(self.columns)
        self.panel_margins = self._private(panels.extent)

    def _private(self, *shape: int) -> Scratch:
        return Scratch.new(self.tiling.kernel.private, FLOAT32, *shape)

    def gather(self, sums: Planes, row: Index) -> list[Statement]:
        """Transforms a row of `sums` back, and works out each panel's margin."""

        def stores(column: Index) -> list[Store]:
            planes = sums.elements(PLANES, row, column)
            results = gathered(toom_cook.gather_outputs, planes)
            bulk, smallest = bulk_of(planes, results), self._smallest([*map(magnitude, results)])
            return [
                *self.pixels.store(results, ZERO, column),
                self.bulks.set((column,), bulk),
                self.margins.set((column,), margin(bulk, smallest)),
            ]

        return [for_each((self.columns,), stores), self._sum_margins()]

    def _smallest(self, magnitudes: Sequence[Scalar]) -> Scalar:
        """Finds a channel's smallest result, leaving out those beyond the edge of the image."""
        columns = [self._smallest_along(0, magnitudes[j::OUTPUTS]) for j in range(OUTPUTS)]
        smallest = self._smallest_along(1, columns)
        if self.tiling.backwards and self.tiling.tiled_group.is_gradient:
            return apply("larger", smallest, FAINT_GRADIENT)
        return smallest

    def _smallest_along(self, axis: int, line: Sequence[Scalar]) -> Scalar:
        """The smallest of a row or column of the tile, leaving out what lies beyond the image.

        A strip of a tall image cannot tell which of its rows those are, so there they count.
        """
        size = self.tiling.result[axis - 2]
        is_tall = axis == 0 and len(self.tiling.result) == 4 and size >= TALL
        always_inside = OUTPUTS if is_tall else size % OUTPUTS or OUTPUTS
        smallest = smallest_of(line[:always_inside])
        if always_inside == OUTPUTS:
            return smallest
        start = unflatten(self.number, self.tiling.grid)[axis - 2] * OUTPUTS
        is_complete = Inside((Guard(start + OUTPUTS - 1, size),))
        penalty = select(is_complete, Immediate(0, FLOAT32), math.inf)
        return smallest_of([smallest_of(line[always_inside:]) + penalty, smallest])

    def _sum_margins(self) -> LoopNest:
        width = self.width

        def stores(panel: Index) -> list[Store]:
            first = panel * width
            total = reduction("add", (width,), lambda j: self.margins[first + j,], in_lanes=True)
            return [self.panel_margins.set((panel,), total)]

        return for_each(self.panel_margins.shape, stores)

    def repair(self, spare: MemRef) -> Statement:
        """Replaces the inaccurate panels by direct sums. It may overwrite `spare`."""
        patches = Scratch(spare, (self.tiling.layers, self.tiling.inputs, TAPS, TAPS, PIXELS))
        assert math.prod(patches.shape) <= spare.size
        lowest = smallest_of([self.panel_margins[ZERO + n,] for n in range(self.panels.extent)])
        is_inaccurate = self.panel_margins[self.panels.index,] < 0
        directly = repeated(self.panels, self._sum_directly(patches), holds(is_inaccurate))
        return when(lowest < 0, [*self._excuse_empty_windows(), self._sum_margins(), directly])

    def _excuse_empty_windows(self) -> list[Statement]:
        """Works the margins out again, now with `EMPTY_WINDOW`. No margin can fall."""
        t = self.tiling
        sizes, floors = self._private(SPAN, SPAN), self._private(OUTPUTS, OUTPUTS)

        def measure(*pixel: Index) -> list[Store]:
            def term(layer: Index, channel: Index) -> Scalar:
                source = t.locate_input(self.number, layer, channel, pixel)
                return magnitude(Reader(t.storage).read_or(0, t.a, source))

            return [sizes.set(pixel, reduction("add", (t.layers, t.inputs), term, in_lanes=True))]

        def set_floor(i: Index, j: Index) -> list[Store]:
            window = [sizes[i + u, j + v] for u, v in itertools.product(range(TAPS), repeat=2)]
            is_empty = apply("equal", sum(window[1:], window[0]), 0)
            return [floors.set((i, j), select(is_empty, Immediate(EMPTY_WINDOW, FLOAT32), 0))]

        def judge(column: Index) -> list[Store]:
            counted = [
                apply("larger", magnitude(result), floors[unflatten(ZERO + n, floors.shape)])
                for n, result in enumerate(self.pixels.elements(PIXELS, ZERO, column))
            ]
            found = margin(self.bulks[column,], self._smallest(counted))
            return [self.margins.set((column,), found)]

        return [
            for_each(sizes.shape, measure),
            for_each(floors.shape, set_floor),
            for_each(self.margins.shape, judge),
        ]

    def _sum_directly(self, patches: Scratch) -> list[Statement]:
        """Recomputes the current panel as direct sums.

        Vectors run along the tile's pixels, so that the filters are read as they lie.
        """
        t, square = self.tiling, (OUTPUTS, OUTPUTS)
        inside = self._private(t.layers, TAPS, TAPS, PIXELS)
        totals = self._private(self.width, PIXELS)
        first_column = self.panels.index * self.width

        def pack(
            layer: Index, u: Index, v: Index, i: Index, j: Index, channel: Index
        ) -> list[Store]:
            source = t.locate_input(self.number, layer, channel, (i, j), (u, v))
            found = Reader(t.storage).read_or(0, t.a, source)
            return [patches.set((layer, channel, u, v, i * OUTPUTS + j), found)]

        def mark(layer: Index, u: Index, v: Index, i: Index, j: Index) -> list[Store]:
            guards = undecided(t.locate_input(self.number, layer, ZERO, (i, j), (u, v)).guards)
            found = select(Inside(guards), Immediate(1, FLOAT32), 0)
            return [inside.set((layer, u, v, i * OUTPUTS + j), found)]

        def multiply(column: Index, pixel: Index) -> list[Store]:
            loops = tuple(map(Variable, ("layer", "channel", "u", "v"), patches.shape))
            layer, channel, u, v = (loop.index for loop in loops)
            output = self.first_output + first_column + column
            weight = t.weight(Reader(t.storage), output, channel, t.with_layer(layer, (u, v)))
            # Padding is left out of the sum: its zero times an infinite weight would be NaN.
            weight = select(apply("equal", inside[layer, u, v, pixel], 0), 0, weight)
            factors = patches[layer, channel, u, v, pixel], weight
            total = Reduction("add", Immediate(0, FLOAT32), loops, factors, False, FLOAT32)
            return [totals.set((column, pixel), total)]

        def replace(pixel: Index, column: Index) -> list[Store]:
            place = self.pixels.at(pixel, ZERO, first_column + column)
            return [Store(self.pixels.buffer, place, totals[column, pixel])]

        return [
            for_each((t.layers, TAPS, TAPS, *square, t.inputs), pack),
            for_each((t.layers, TAPS, TAPS, *square), mark),
            for_each(totals.shape, multiply),
            for_each((PIXELS, self.width), replace),
        ]

    def finish(self) -> LoopNest:
        """Hands the results to the epilogue."""
        t = self.tiling

        def stores(counters: Counters) -> list[Store]:
            extents = OUTPUTS, OUTPUTS, min(self.columns, t.outputs)
            i, j, column = map(counters.count, "ijo", extents)
            sample, at = t.pixel(self.number, (i, j))
            output = self.first_output + column
            guards = *map(Guard, at, t.result[2:]), Guard(output, t.outputs)
            place = (sample, *at, output) if t.op.channels_last else (sample, output, *at)
            total = self.pixels.element(i * OUTPUTS + j, ZERO, column)
            return epilogue(t.tiled_group, t.storage, counters, Access(place, guards), total)

        return LoopNest(stores)
