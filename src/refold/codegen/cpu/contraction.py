"""Describes a contraction and its epilogue as loops round the register tile.

A chunk packs a block of `b` into panels, then takes strips of `a` in turn: packs each, multiplies
it by every panel, and hands the sums to the epilogue while they are in the cache. See `packing.py`,
and `halves.py` for factors that are rounded as they are packed.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

from refold.codegen.cpu.blocking import ceil_div, choose_blocking
from refold.codegen.cpu.extents import Cut, Extent, Share
from refold.codegen.cpu.halves import pack_scaled, scaled_multiply, words_for
from refold.codegen.cpu.packing import Block, pack
from refold.codegen.cpu.products import Map, Product, Runs, Selection, as_products
from refold.codegen.cpu.scratch import repeated
from refold.codegen.cpu.tiles import Matrix, Multiply, Prefetch, Rows
from refold.codegen.loop_nest import Counters, Kernel, LoopNest, SerialLoop, Statement, Store
from refold.codegen.reader import BufferMap, Reader
from refold.codegen.scalar import (
    Immediate,
    Load,
    Lookup,
    Position,
    Scalar,
    apply,
    convert,
    load,
    walk,
)
from refold.ir.contractions import Contraction
from refold.ir.dtypes import INT32, widened
from refold.ir.fused import TiledGroup
from refold.ir.graph import Value
from refold.ir.grouped import Grouped
from refold.ir.index import ZERO, Access, Guard, Index, Variable, flatten, undecided, unflatten
from refold.ir.masked import unmasked
from refold.target import CpuTarget

BUSY_ROWS = 4  # a tile with fewer takes as long, waiting for its sums
SCALING_COST = 2  # of packing scaled integers, over that of packing floats
FULL_ROUNDS = 4  # with so many chunks for each thread, their number need not be a multiple
ELEMENTS_TO_FINISH = 8192  # in a chunk of a phase that only runs the epilogue

# What packs the band of `a`, what packs the block of `b`, and what multiplies a strip by a panel.
_Work = tuple[Sequence[Statement], Sequence[Statement], Statement]


def describe_contraction(
    tiled_group: TiledGroup, kernel: Kernel, storage: dict[Value, BufferMap], target: CpuTarget
) -> None:
    """Adds the phases of a tiled group that a contraction leads."""
    for product in as_products(tiled_group.values[0].node):
        _Description(product, tiled_group, kernel, storage, target).add_phases()


def epilogue(
    tiled_group: TiledGroup,
    storage: dict[Value, BufferMap],
    counters: Counters,
    at: Access,
    total: Scalar,
) -> list[Store]:
    """The stores of the tiled group's values at one element, given the contraction's sum there."""
    first = tiled_group.values[0]
    reader = Reader(storage)
    offset = flatten(at.position, first.shape)
    counters.guards += at.guards
    reader.at_hand[first] = convert(total, first.dtype)
    stores = []
    for value in tiled_group.values:
        position = at.position if value.shape == first.shape else unflatten(offset, value.shape)
        if value is not first:
            reader.at_hand[value] = reader.compute(value, position)
        if home := storage.get(value):
            place = home.offset(position, value.shape) if home.within else offset
            stores.append(Store(home.buffer, place, reader.at_hand[value]))
    return stores


class _Description:
    """Builds the phases of one product: its blocking, its packing and its epilogue."""

    def __init__(
        self,
        product: Product,
        tiled_group: TiledGroup,
        kernel: Kernel,
        storage: dict[Value, BufferMap],
        target: CpuTarget,
    ) -> None:
        self.product = product
        self.tiled_group = tiled_group
        self.kernel = kernel
        self.storage = storage
        self.target = target
        self.dtype = widened(product.a.dtype)
        op = unmasked(tiled_group.values[0].op)
        assert isinstance(op, Contraction | Grouped)
        self.half = target.half_tile if op.rounds else None
        self.turns = op.turns if isinstance(op, Grouped) else 1
        self.batch = Variable("batch", product.batch)

    def add_phases(self) -> None:
        if not self.product.depth:
            rows = Cut(self.product.rows, Variable("rows", 1), self.product.rows)
            self._finish_apart(Extent(rows), lambda *_: Immediate(0, self.dtype))
            return
        self._block()
        if self.cut.parts > 1:
            self._multiply_in_parts()
        elif not self.has_epilogue and (result := self._result_in_place()):
            self._multiply(result)
        else:
            sums, finish = self._result_through_epilogue()
            self._multiply(sums, SerialLoop((), (finish,), undecided([self._on_last_step()])))

    def _block(self) -> None:
        """Chooses the blocking, and names the loops and the corner of the block that each stands
        at."""
        product = self.product
        self.has_epilogue = len(self.tiled_group.values) > 1 or product.a.dtype != self.dtype
        self.cut = cut = choose_blocking(
            product,
            self.dtype,
            self.target,
            rows_contiguous=self._rows_contiguous,
            has_epilogue=self.has_epilogue,
            half=self.half,
            splits=self.tiled_group.is_gradient and not isinstance(product.live_rows, Runs),
        )

        self.part = Variable("part", cut.parts)
        self.row_block = Variable("rows", cut.row_blocks)
        self.column_block = Variable("columns", cut.column_blocks)
        self.step, self.band = Variable("step", cut.steps), Variable("band", cut.bands)
        self.strip, self.panel = Variable("strip", cut.strips), Variable("panel", cut.panels)

        # Rows and terms are counted within the chunk. `rows` and `terms` say which they are.
        self.first_k = self.step.index * cut.depth
        self.first_column = self.column_block.index * cut.columns
        self.band_row = self.band.index * (cut.strips * cut.strip)
        self.strip_row = self.band_row + self.strip.index * cut.strip
        self.panel_column = self.first_column + self.panel.index * cut.panel

        threads, others = self.target.threads, product.batch * cut.column_blocks
        team = threads // math.gcd(threads, others) if others < FULL_ROUNDS * threads else 1
        rows = Cut(product.rows, self.row_block, cut.rows)
        self.rows = self._extent(rows, product.live_rows, cut.strips * cut.strip, team)
        terms = Cut(product.depth, self.part, cut.steps * cut.depth)
        self.terms = self._extent(terms, product.live_depth, 1, cut.parts)

    def _extent(self, cut: Cut, live: Selection | Runs | None, unit: int, team: int) -> Extent:
        if live is None:
            return Extent(cut)
        share, batch = Share(cut, self.kernel, self.batch, unit, team), self.batch.index
        reader = Reader(self.storage)
        if isinstance(live, Runs):
            share.take_run(*[reader.read(x, (batch,)) for x in live])
        else:
            share.take_where(lambda at: reader.read_or(0, live.mask, live.place(batch, at)))
        return share

    def _terms_left(self) -> Index:
        """How many terms follow the first of this step. With none at all, one step writes zeros."""
        assert isinstance(self.terms, Share)
        last = apply("maximum", self.terms.count - 1, 0)
        return Lookup(last, self.terms.cut.size, "last").index - self.first_k

    def _has_step(self) -> Guard:
        if self.terms.is_fixed:
            return self.terms.has(self.first_k)
        return Guard(self._terms_left(), self.terms.cut.size)

    def _on_last_step(self) -> Guard:
        if self.terms.is_fixed:
            return Guard(self.step.index - (self.cut.steps - 1), 1)
        return Guard(self._terms_left(), self.cut.depth)

    def _live_depth(self) -> Index | None:
        """The number of terms in this step, or of words of them, if that is not fixed."""
        if not isinstance(self.terms, Share):
            return None
        left = self.terms.count - Position(self.first_k, INT32)
        terms = Lookup(apply("minimum", left, self.cut.depth), self.cut.depth + 1, "depth").index
        return words_for(terms) if self.half else terms

    def _multiply(self, c: Matrix | Rows, *after_strip: Statement) -> None:
        """Adds the phase that sums the product into `c`, and counts its cost."""
        product, cut = self.product, self.cut
        pack_a, pack_b, multiply = self._in_integers(c) if self.half else self._in_full(c)
        panels = repeated(self.panel, [multiply], Guard(self.panel_column, product.columns))
        strips = repeated(self.strip, [panels, *after_strip], self.rows.has(self.strip_row))
        bands = repeated(self.band, [*pack_a, strips], self.rows.has(self.band_row))
        steps = repeated(self.step, [*pack_b, bands], self._has_step(), self.rows.has(ZERO))
        self.kernel.add_phase([self.batch, self.part, self.row_block, self.column_block], [steps])

        # Groups share out the rows or the terms. How many a mask leaves is not known: count all.
        rows, depth = product.rows, product.depth
        if isinstance(product.live_rows, Runs):
            rows = ceil_div(rows, product.batch * self.turns)
        if isinstance(product.live_depth, Runs):
            depth = ceil_div(depth, product.batch)
        packed = len(pack_a) * cut.column_blocks * rows / 2
        packed += len(pack_b) * ceil_div(rows, cut.rows) * product.columns
        packed *= SCALING_COST if self.half else 1
        products = max(rows, BUSY_ROWS) * product.columns / (self.half.gain if self.half else 1)
        each_depth = products + self.target.packing_cost * packed
        self.kernel.multiply_adds += int(product.batch * depth * each_depth)

    def _tile(self, a: Matrix | Rows, b: Matrix, c: Matrix | Rows) -> Multiply:
        cut, fresh = self.cut, Guard(self.step.index, 1)
        has_row = None if self.rows.is_fixed else lambda i: self.rows.has(self.strip_row + i)
        sizes = cut.strip, cut.panel, cut.depth
        return Multiply(a, b, c, *sizes, fresh, None, self._live_depth(), has_row)

    def _in_full(self, c: Matrix | Rows) -> _Work:
        """A factor that already lies as the tile wants it is not packed."""
        cut, k = self.cut, Variable("k", self.cut.depth)
        pack_a, pack_b, b = [], [], self._panel_as_it_lies
        if not (b and b.column_stride == 1 and (b.row_stride == cut.panel or cut.rows <= 18)):
            packed, nest = pack(self._right(), self.kernel, self.dtype)
            b, pack_b = packed.right(self.panel.index), [nest]
        a = self._strip_in_place(partial(self._element_of_a, k=self.first_k + k.index), k)
        if a is None:
            packed, nest = pack(self._left(), self.kernel, self.dtype)
            a, pack_a = packed.left(self.strip.index), [nest]
        ahead = self._next_block(b) if not pack_b and b.row_stride == cut.panel else None
        return pack_a, pack_b, replace(self._tile(a, b, c), ahead=ahead)

    def _in_integers(self, c: Matrix | Rows) -> _Work:
        b, pack_b = pack_scaled(self._right(), self.kernel)
        a, pack_a = pack_scaled(self._left(), self.kernel)
        model = self._tile(a.words.left(ZERO), b.words.right(ZERO), c)
        sets, is_forward = (self.strip.index, self.panel.index), not self.tiled_group.is_gradient
        each = scaled_multiply(a, b, sets, model, self.kernel, is_forward)
        return [pack_a], [pack_b], SerialLoop((), tuple(each))

    def _next_block(self, b: Matrix) -> Prefetch:
        """The part of `b` to prefetch.

        Packed weights come from memory, and meet few rows. Each strip therefore fetches a share of
        the block that this thread is likely to need next.
        """
        cut = self.cut
        pace = ceil_div(cut.panel, cut.strips * cut.bands)
        blocks = 1 if cut.steps > 1 else cut.panels * self.target.threads
        share = (self.band.index * cut.strips + self.strip.index) * (pace * cut.depth)
        return Prefetch(b.offset + share + blocks * cut.depth * cut.panel, pace)

    def _multiply_in_parts(self) -> None:
        """Adds a phase that gives each part of the depth its own result, and one that sums them."""
        cut = self.cut
        rows, columns = cut.row_blocks * cut.rows, cut.column_blocks * cut.columns
        shape = cut.parts, self.product.batch, rows, columns
        parts = self.kernel.shared(self.dtype, math.prod(shape))
        first_row = self.row_block.index * cut.rows  # a chunk's rows lie together, listed or not
        corner = self.part.index, self.batch.index, first_row + self.strip_row, self.panel_column
        self._multiply(Matrix(parts, flatten(corner, shape), columns))

        def total(row: Index, column: Index) -> Scalar:
            place = self.batch.index, first_row + row, column
            terms = [load(parts, flatten((ZERO + p, *place), shape)) for p in range(cut.parts)]
            return sum(terms[1:], terms[0])

        self._finish_apart(self.rows, total)

    def _element(self, x: Value, source: Access, *guards: Guard) -> Scalar:
        guarded = Access(source.position, (*source.guards, *guards))
        return convert(Reader(self.storage).read_or(0, x, guarded), self.dtype)

    def _element_of_a(self, row: Index, k: Index) -> Scalar:
        p, is_live, k = self.product, self._is_live(k), self.terms.at(k)
        source = p.in_a(self.batch.index, row, k)
        return self._element(p.a, source, Guard(row, p.rows), Guard(k, p.depth), *is_live)

    def _element_of_b(self, k: Index, column: Index) -> Scalar:
        p, is_live, k = self.product, self._is_live(k), self.terms.at(k)
        source = p.in_b(self.batch.index, k, column)
        return self._element(p.b, source, Guard(k, p.depth), Guard(column, p.columns), *is_live)

    def _is_live(self, k: Index) -> list[Guard]:
        """The guard that a term counts, where a block is filled up with zeros after the last."""
        return [self.terms.has(k)] if self.half and not self.terms.is_fixed else []

    @cached_property
    def _rows_contiguous(self) -> bool:
        """Whether the neighbours in memory of an element of `a` are in other rows."""
        return self._adjacent_axes(self.product.a, self.product.in_a) == (True, False)

    @cached_property
    def _columns_contiguous(self) -> bool:
        """Whether those of an element of `b` are not just its neighbours in the depth."""
        return self._adjacent_axes(self.product.b, self.product.in_b) != (True, False)

    def _adjacent_axes(self, x: Value, place: Map) -> tuple[bool, bool]:
        """For the rows of a factor and for its columns, whether the next one is next in memory."""
        next_one = Variable("next", 2)

        def is_adjacent(row: Index, column: Index) -> bool:
            element = Reader(self.storage).read(x, place(ZERO, row, column).position)
            loads = [scalar for scalar in walk([element]) if isinstance(scalar, Load)]
            most = max([load.buffer.size for load in loads], default=0)
            return any(y.offset.stride(next_one) == 1 for y in loads if y.buffer.size == most)

        steps = next_one.index, next_one.index * 2  # two weights may share a byte
        return any(is_adjacent(n, ZERO) for n in steps), any(is_adjacent(ZERO, n) for n in steps)

    def _left(self) -> Block:
        """The current band of `a`."""
        cut = self.cut
        row_at = self.rows.at if self._rows_contiguous else self.rows.at_or_last

        def element(strip: Index, i: Index, k: Index) -> Scalar:
            row = row_at(self.band_row + strip * cut.strip + i)
            return self._element_of_a(row, self.first_k + k)

        sizes = cut.strips, cut.strip, cut.depth
        return Block(element, *sizes, False, self._rows_contiguous, self._worth_packing)

    def _right(self) -> Block:
        """The current block of `b`."""
        cut = self.cut

        def element(panel: Index, j: Index, k: Index) -> Scalar:
            return self._element_of_b(self.first_k + k, self.first_column + panel * cut.panel + j)

        sizes = cut.panels, cut.panel, cut.depth
        return Block(element, *sizes, True, self._columns_contiguous, self._worth_packing)

    @cached_property
    def _panel_as_it_lies(self) -> Matrix | None:
        k, j = Variable("k", self.cut.depth), Variable("j", self.cut.panel)
        element = self._element_of_b(self.first_k + k.index, self.panel_column + j.index)
        return _as_matrix(element, k, j)

    def _worth_packing(self, k: Index) -> list[Guard]:
        """Stops packing after the last term that counts. Otherwise a block is filled with zeros."""
        return [] if self.terms.is_fixed or self.half else [self.terms.has(self.first_k + k)]

    def _result_in_place(self) -> Matrix | Rows | None:
        """The result itself, if the tiles can write straight to it."""
        product, cut, result = self.product, self.cut, self.tiled_group.values[0]
        j = Variable("j", cut.panel)

        def element(row: Index) -> Scalar:
            at = product.in_result(self.batch.index, row, self.panel_column + j.index)
            return Reader(self.storage).read(result, at.position, undecided(at.guards))

        # A last strip that is not full must repeat a row, which one packed in vectors cannot.
        overruns = product.rows % cut.strip if self.rows.is_fixed else self._rows_contiguous
        is_mended = self.half and not self.rows.is_fixed  # row by row
        if overruns or is_mended or product.columns % cut.panel:
            return None
        return self._strip_in_place(element, j)

    def _strip_in_place(
        self, element: Callable[[Index], Scalar], along: Variable
    ) -> Matrix | Rows | None:
        """The current strip of an array as it lies, if its rows are stored and contiguous.

        `element` gives the general element of a row of the product, which `along` runs through.
        """
        rows = self.rows
        if not isinstance(rows, Share):
            i = Variable("i", self.cut.strip)
            found = _as_matrix(element(rows.at(self.strip_row + i.index)), i, along)
            return found if found and found.column_stride == 1 else None

        # Past its last row, a tile repeats that row. It then stores equal sums in one place.
        def offset_of(i: int) -> Index:
            found = element(rows.at_or_last(self.strip_row + i))
            assert isinstance(found, Load)
            return found.offset - along.index

        first = element(rows.at_or_last(self.strip_row))
        if not isinstance(first, Load) or first.guards or first.offset.stride(along) != 1:
            return None
        return Rows(first.buffer, offset_of)

    def _result_through_epilogue(self) -> tuple[Matrix, LoopNest]:
        """A private matrix for the sums, and the loop nest that runs the epilogue on a strip of
        it."""
        product, cut = self.product, self.cut
        width = cut.columns + cut.panel  # not a power of two, for the sake of the cache's sets
        waiting = cut.steps > 1  # sums then outlive their strip
        sums = self.kernel.private(self.dtype, (cut.rows if waiting else cut.strip) * width)
        strip_stride = cut.strip * width if waiting else 0
        start = (self.band.index * cut.strips + self.strip.index) * strip_stride

        def stores(counters: Counters) -> list[Store]:
            i = counters.count("i", cut.strip)
            j = counters.count("j", min(cut.columns, product.columns))
            row, column = self.strip_row + i, self.first_column + j
            counters.guards += self.rows.has(row), Guard(column, product.columns)
            at = product.in_result(self.batch.index, self.rows.at(row), column)
            return epilogue(
                self.tiled_group, self.storage, counters, at, load(sums, start + i * width + j)
            )

        return Matrix(sums, start + self.panel.index * cut.panel, width), LoopNest(stores)

    def _finish_apart(self, rows: Extent, total: Callable[[Index, Index], Scalar]) -> None:
        """Adds a phase that runs the epilogue on `total(row, column)`, for each chunk's rows."""
        product, most = self.product, rows.cut.size
        height = min(max(ELEMENTS_TO_FINISH // product.columns, 1), most)
        piece = Variable("piece", ceil_div(most, height))

        def stores(counters: Counters) -> list[Store]:
            row = piece.index * height + counters.count("i", height)
            column = counters.count("j", product.columns)
            counters.guards += Guard(row, most), rows.has(row)
            at = product.in_result(self.batch.index, rows.at(row), column)
            return epilogue(self.tiled_group, self.storage, counters, at, total(row, column))

        self.kernel.add_phase([self.batch, rows.cut.block, piece], [LoopNest(stores)])


def _as_matrix(element: Scalar, row: Variable, column: Variable) -> Matrix | None:
    """The strided matrix that `element` is the general element of, if it is one."""
    if not isinstance(element, Load) or element.guards:
        return None
    row_stride, column_stride = element.offset.stride(row), element.offset.stride(column)
    if row_stride is None or column_stride is None:
        return None
    corner = element.offset - row.index * row_stride - column.index * column_stride
    return Matrix(element.buffer, corner, row_stride, column_stride)
