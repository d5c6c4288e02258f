"""Finds the tiles of attention that can be skipped without changing any result.

A tile is skipped if each of its probabilities is exactly zero, and multiplies only finite numbers.
Two phases prove that. The first reads the masks, and holds for any products up to `MOST_PRODUCT`.
The second checks that a head's data keeps to that bound. If it does not, the head skips nothing.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

from refold.codegen.cpu.attention_tiles import Tiles
from refold.codegen.cpu.blocking import ceil_div
from refold.codegen.cpu.scratch import Scratch, filled, for_each, reduction, repeated, when
from refold.codegen.loop_nest import LoopNest, SerialLoop, Statement, Store
from refold.codegen.scalar import Immediate, Inside, Scalar, apply, holds, select
from refold.ir.attention import UNDERFLOW, AttentionGradient
from refold.ir.graph import Graph, Value
from refold.ir.index import ZERO, Guard, Index, Variable

MOST_PRODUCT = 2.0**24  # far above the products of any sound model, and far below a mask of -1e9
MOST_FACTOR = 2.0**32  # for values, gradients and weights, so that no product of them overflows


def _any(conditions: Iterable[Scalar]) -> Scalar:
    return functools.reduce(functools.partial(apply, "bit_or"), conditions)


def _all(conditions: Iterable[Scalar]) -> Scalar:
    return functools.reduce(functools.partial(apply, "bit_and"), conditions)


class LiveTiles:
    """Adds the two phases, if the scores have a mask, and loops over the tiles that remain."""

    def __init__(self, tiles: Tiles) -> None:
        self.tiles = t = tiles
        self._is_masked = bool(t.read_by(t.op.score))
        if not self._is_masked:
            return
        # Only a float can make the weight of a zero probability anything but zero.
        self._checks_weight = any(t.terms[n].dtype.kind == "f" for n in t.read_by(t.op.weight))
        self._functions: list[Graph] = [t.op.score]
        if self._checks_weight:
            self._functions.append(t.op.weight)

        # Samples and heads that have the same mask share their marks.
        shapes = [t.terms[number].shape for number in t.read_by(*self._functions)]
        self._owners: list[Variable] = []
        if t.op.skips_rows or any(shape[0] > 1 for shape in shapes):
            self._owners.append(t.sample)
        if any(shape[1] > 1 for shape in shapes):
            self._owners += t.key_head, t.member
        extents = [loop.extent for loop in (*self._owners, t.band, t.block, t.tile)]
        self._live = Scratch.new(t.kernel.shared, t.dtype, *extents)  # 1 or 0
        self._unbounded = Scratch.new(t.kernel.shared, t.dtype, t.sample.extent, t.key_head.extent)
        self._mark_tiles()
        self._check_bounds()

    def loop(
        self,
        before: Sequence[Statement],
        body: Sequence[Statement],
        after: Sequence[Statement] = (),
    ) -> SerialLoop:
        """For each tile of keys that the band sees, runs `before`, then `body` for each block
        that sees it, and then `after`."""
        t = self.tiles
        exists = Guard(t.query(ZERO), t.queries)
        block = t.block.index
        blocks = repeated(t.block, body, exists, *t.live_blocks(block), *self._any_sees([block]))
        every = [ZERO + block for block in range(t.block.extent)]
        guards = *t.live_tile(t.tile.index), *self._any_sees(every)
        return repeated(t.tile, [*before, blocks, *after], *guards)

    def _any_sees(self, blocks: Sequence[Index]) -> list[Guard]:
        """The guard that one of these blocks of queries needs the current tile, if there is a
        mask."""
        if not self._is_masked:
            return []
        t, owner = self.tiles, [loop.index for loop in self._owners]
        marks = [self._live[*owner, t.band.index, block, t.tile.index] for block in blocks]
        marks.append(self._unbounded[t.sample.index, t.key_head.index])
        return [holds(_any(apply("less", 0, mark) for mark in marks))]

    def _mark_tiles(self) -> None:
        """Adds the phase that marks which tiles each block of queries needs.

        A score is monotonic in its product, so the two extreme products bound it. A query ignores a
        tile whose highest possible score lies far below one that it is sure to reach.
        """
        t = self.tiles
        evaluate, pack = t.packed_terms(*self._functions)
        highest = t.private(t.tile.extent, t.width)
        assured, assured_in_tile = t.private(t.width), t.private(t.width)

        def bound_tile(column: Index) -> list[Store]:
            @functools.cache
            def bounds(row: Index) -> list[Scalar]:
                ends = (Immediate(end, t.dtype) for end in (-MOST_PRODUCT, MOST_PRODUCT))
                a, b = (evaluate(t.op.score, row, column, end) for end in ends)
                is_sound = [a < math.inf, b < math.inf]
                if self._checks_weight:
                    weight = evaluate(t.op.weight, row, column, Immediate(1, t.dtype))
                    is_sound.append(apply("absolute", weight) < MOST_FACTOR)
                # An assured score of infinity stands for a row that may have a NaN.
                low = select(_all(is_sound), select(a < b, a, b), math.inf)
                high = apply("larger", a, b)
                return [t.only_inside(row, column, x, -math.inf) for x in (low, high)]

            low = reduction("larger", (t.height,), lambda row: bounds(row)[0])
            high = reduction("larger", (t.height,), lambda row: bounds(row)[1])
            return [assured_in_tile.set((column,), low), highest.set((t.tile.index, column), high)]

        def raise_assured(column: Index) -> list[Store]:
            found = apply("larger", assured[column,], assured_in_tile[column,])
            return [assured.set((column,), found)]

        def sees(tile: Index, column: Index) -> Scalar:
            high, best = highest[tile, column], assured[column,]
            is_negligible = high - best < UNDERFLOW
            if t.op.empty_is_zero:  # otherwise a row with no finite score is NaN throughout
                is_negligible = _any([is_negligible, apply("equal", high, -math.inf)])
            seen = select(_all([is_negligible, best < math.inf]), 0, Immediate(1, t.dtype))
            counts = *t.live_query(t.query(column)), *t.live_tile(tile)
            return select(Inside((Guard(t.query(column), t.queries), *counts)), seen, 0)

        def mark(tile: Index) -> list[Store]:
            seen = reduction("larger", (t.width,), functools.partial(sees, tile), in_lanes=True)
            return [self._live.set((*[loop.index for loop in grid], tile), seen)]

        grid = *self._owners, t.band, t.block
        each = [*pack, for_each((t.width,), bound_tile), for_each((t.width,), raise_assured)]
        marks = for_each((t.tile.extent,), mark)
        bounds = repeated(t.tile, each, *t.live_blocks(t.block.index), *t.live_tile(t.tile.index))
        t.kernel.add_phase(grid, [filled(assured, -math.inf), bounds, marks])

    def _check_bounds(self) -> None:
        """Adds the phase that flags each head whose data exceeds the bounds.

        It reads a head's data only if the marks would have it skip a tile.
        """
        t = self.tiles
        readers = [t.of_query, t.of_key, t.of_key]  # of the queries, keys and values
        if isinstance(t.op, AttentionGradient):
            readers.append(t.of_query)
        sizes = [t.private(1) for _ in readers]
        skips = t.private(1)
        place = t.sample.index, t.key_head.index

        def is_dead(member: Index, block: Index, tile: Index) -> Scalar:
            at = {t.sample: t.sample.index, t.key_head: t.key_head.index, t.member: member}
            band = block // t.block.extent, block % t.block.extent
            is_hidden = -self._live[*[at[loop] for loop in self._owners], *band, tile] + 1
            counts = *t.live_blocks_of_sample(block), *t.live_tile(tile)
            return select(Inside(counts), is_hidden, 0) if counts else is_hidden

        def count_skips() -> list[Store]:
            members = t.member.extent if t.member in self._owners else 1
            shape = members, ceil_div(t.queries, t.width), t.tile.extent
            return [skips.set((ZERO,), reduction("larger", shape, is_dead))]

        def judge() -> list[Store]:
            q, k, *factors = (size[ZERO,] for size in sizes)
            is_bounded = [q * k * t.node.inputs[1].shape[3] < MOST_PRODUCT / 2]
            is_bounded += [x < MOST_FACTOR for x in factors]
            return [self._unbounded.set(place, select(_all(is_bounded), 0, Immediate(1, t.dtype)))]

        measure = list(map(self._measure, t.node.inputs, sizes, readers))
        body = [
            for_each((), lambda: [self._unbounded.set(place, 0)]),
            for_each((), count_skips),
            when(apply("less", 0, skips[ZERO,]), [*measure, for_each((), judge)]),
        ]
        t.kernel.add_phase([t.sample, t.key_head], body)

    def _measure(self, x: Value, size: Scratch, read: Callable[..., Scalar]) -> LoopNest:
        """Stores the largest magnitude in the heads of `x` that share one head of keys, or NaN."""
        t = self.tiles
        members = x.shape[2] // t.key_head.extent

        def term(member: Index, at: Index, element: Index) -> Scalar:
            head = t.key_head.index * members + member
            return apply("absolute", read(x, at, head, element))

        found = reduction("maximum", (members, x.shape[1], x.shape[3]), term, in_lanes=True)
        return for_each((), lambda: [size.set((ZERO,), found)])
