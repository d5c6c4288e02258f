"""Attention on the CPU, by the method of FlashAttention (Dao and others, 2022).

Forward keeps each query's largest score so far, and rescales its sums when that grows. Backward
works the probabilities out again from the final statistics: each query's largest score, and its
*share*, which is 1 over its sum of exponentials.

A *tile* of scores has a row for each of some keys, and a column for each query of a *block*. A
*band* is some blocks of one head's queries. `t.member` counts the heads of queries that share one
head of keys, and `t.private` allocates scratch for each thread. See `attention_tiles.py`.

`op.score` turns a product of a query and a key into a score. `op.weight` turns a probability into
the weight of a value, as dropout does. `live.loop` skips the tiles that a mask wholly hides.
"""

import math
from collections.abc import Mapping, Sequence

from refold.codegen.cpu.attention_masks import LiveTiles
from refold.codegen.cpu.attention_tiles import PARTIALS, Tiles
from refold.codegen.cpu.blocking import ceil_div
from refold.codegen.cpu.scratch import Scratch, filled, for_each, reduction, repeated, when
from refold.codegen.functions import exp_of_negative
from refold.codegen.loop_nest import Kernel, LoopNest, SerialLoop, Statement, Store
from refold.codegen.reader import BufferMap
from refold.codegen.scalar import Immediate, Inside, Scalar, apply, select
from refold.ir import elementwise
from refold.ir.attention import DEAD_STATISTICS, Attention, AttentionGradient
from refold.ir.graph import Node, Value
from refold.ir.index import ZERO, Guard, Index, Variable
from refold.target import CpuTarget

MOST_PARTS = 8  # threads that share a head's keys, each with gradients of its own for them
SUMMING_COST = 1.1  # the time with a phase that sums those gradients, over the time without


def describe_attention(
    node: Node, kernel: Kernel, storage: Mapping[Value, BufferMap], target: CpuTarget
) -> None:
    """Adds the phases of attention, or of its gradient, to the kernel."""
    tiles = Tiles(node, kernel, storage, target)
    live = LiveTiles(tiles)
    if isinstance(node.op, Attention):
        _forward(tiles, live, node.op)
    else:
        assert isinstance(node.op, AttentionGradient)
        _backward(tiles, live, node.op)
    kernel.multiply_adds += node.op.multiply_adds(node)


def _forward(t: Tiles, live: LiveTiles, op: Attention) -> None:
    """Adds the forward phase, in which a chunk is one band of one head's queries."""
    q, k, v = t.node.inputs[:3]
    y, *statistics = t.node.outputs
    block, blocks = t.block.index, t.block.extent
    queries, pack_queries = t.packed_queries(q, transposed=True)
    keys, pack_keys = t.packed_keys(k)
    values, pack_values = t.packed_keys(v)
    evaluate, pack_terms = t.packed_terms(op.score, op.weight)
    tile, partials = t.private(t.height, t.width), t.private(PARTIALS, t.width)
    # For each query so far, `sums` is its weighted sum of values and `total` its sum of
    # exponentials. Both are relative to its `largest` score.
    sums, correction = t.private(blocks, v.shape[3], t.width), t.private(t.width)
    largest, total = t.private(blocks, t.width), t.private(blocks, t.width)

    def score(row: Index, column: Index) -> list[Store]:
        found = evaluate(op.score, row, column, tile[row, column])
        return [tile.set((row, column), t.only_inside(row, column, found, -math.inf))]

    def raise_largest(column: Index) -> list[Store]:
        """Updates a query's largest score, and finds the factor that rescales its old sums."""
        old = largest[block, column]
        new = t.combined("larger", partials, column, old)
        return [
            # Once a query has met an infinite score, its sums of zeros must stay zeros.
            correction.set((column,), select(old < new, exp_of_negative(old - new), 1)),
            largest.set((block, column), new),
        ]

    def exponentiate(row: Index, column: Index) -> list[Store]:
        return [
            tile.set((row, column), exp_of_negative(tile[row, column] - largest[block, column]))
        ]

    def add_up(column: Index) -> list[Store]:
        rescaled = total[block, column] * correction[column,]
        return [total.set((block, column), t.combined("add", partials, column, rescaled))]

    def weigh(row: Index, column: Index) -> list[Store]:
        """Applies `op.weight`, such as dropout, after the exponentials have been totalled."""
        found = evaluate(op.weight, row, column, tile[row, column])
        return [tile.set((row, column), t.only_inside(row, column, found, 0))]

    def rescale(at: Index, column: Index) -> list[Store]:
        return [sums.set((block, at, column), sums[block, at, column] * correction[column,])]

    def invert(*place: Index) -> list[Store]:
        """Replaces a query's total by its share, so `total` holds shares from here on."""
        share: Scalar = apply("divide", 1, total[place])
        if op.empty_is_zero:
            share = select(apply("equal", total[place], 0), 0, share)
        return [total.set(place, share)]

    def keep_statistics(block: Index, column: Index) -> list[Store]:
        """Writes out a query's largest score and share, for the backward pass."""
        place = t.sample.index, t.head, t.query(column, block), ZERO
        pairs = zip(statistics, (largest, total), strict=True)
        return [t.write(output, place, own[block, column]) for output, own in pairs]

    scores = t.dot_products(keys, queries, tile)
    sums_sizes = v.shape[3], t.height, t.width
    each_block = [
        *pack_terms,
        *scores.each_block,
        for_each(tile.shape, score),
        t.reduced("larger", tile, partials),
        for_each(correction.shape, raise_largest),
        for_each(tile.shape, exponentiate),
        t.reduced("add", tile, partials),
        for_each(correction.shape, add_up),
        *([for_each(tile.shape, weigh)] if op.weight.nodes else []),
        for_each(sums.shape[1:], rescale),
        *t.multiply(
            values.matrix(transposed=True), tile.matrix(), sums.matrix(block), sums_sizes, adds=True
        ),
    ]
    each_tile = [pack_keys, pack_values, *scores.each_tile]
    sweep = [filled(sums, 0), filled(total, 0), live.loop(each_tile, each_block)]
    band = [
        pack_queries,
        *scores.each_band,
        *_again_after_overflow(t, sweep, sums, largest),
        for_each(total.shape, invert),
        for_each(total.shape, keep_statistics, lambda b, c: Guard(t.query(c, b), t.queries)),
        *_settle_nan_rows(t, total),
        *t.unpacked_queries(y, lambda b, at, column: sums[b, at, column] * total[b, column]),
    ]
    if_live = SerialLoop((), tuple(band), tuple(t.live_band()))
    t.kernel.add_phase([t.sample, t.key_head, t.member, t.band], [if_live])


def _again_after_overflow(
    t: Tiles, sweep: Sequence[Statement], sums: Scratch, largest: Scratch
) -> list[Statement]:
    """Runs `sweep`, the loop over all keys, and once more if any sum is not finite.

    Huge values can overflow the sums, since the exponentials are not yet divided by their total.
    Such a query starts again from a `largest` so high that its exponentials add up to less than 1.
    The other queries get the same bits as the first time.
    """
    start, overflows = t.private(*largest.shape), t.private(*largest.shape)
    pending = t.private(1)  # not 0 while an attempt is due: 1 at first, NaN after an overflow
    headroom = math.log(t.keys) + 1

    def find_overflows(block: Index, column: Index) -> list[Store]:
        zero_or_nan = reduction("add", sums.shape[1:2], lambda at: sums[block, at, column] * 0)
        return [overflows.set((block, column), zero_or_nan)]

    def choose_start(*place: Index) -> list[Store]:
        is_finite = apply("equal", overflows[place], 0)
        return [start.set(place, select(is_finite, t.dtype.lowest, largest[place] + headroom))]

    def note_any() -> list[Store]:
        found = reduction("add", overflows.shape, lambda *place: overflows[place], in_lanes=True)
        return [pending.set((ZERO,), found)]

    attempt = [
        for_each(largest.shape, lambda *place: [largest.set(place, start[place])]),
        *sweep,
        for_each(overflows.shape, find_overflows),
        for_each(start.shape, choose_start),
        for_each((), note_any),
    ]
    if_pending = when(apply("not_equal", pending[ZERO,], 0), attempt)
    attempts = repeated(Variable("attempt", 2), [if_pending])
    return [filled(start, t.dtype.lowest), filled(pending, 1), attempts]


def _settle_nan_rows(t: Tiles, shares: Scratch) -> list[Statement]:
    """Gives zeros for a query whose softmax is NaN, if a mask after the softmax replaces all of it.

    A row here is a row of the softmax: one query, and so a column of a tile. The kernel divides by
    its total last, where the graph does so before `op.weight`. That matters if the softmax is NaN
    and `op.weight` replaces every probability of the row by zero. Such a row's sums are already its
    result, so its share becomes 1.
    """
    if not any(node.op == elementwise.select for node in t.op.weight.nodes):
        return []
    evaluate, pack_terms = t.packed_terms(t.op.weight)
    settled, in_tile, count = t.private(*shares.shape), t.private(t.width), t.private(1)
    block = t.block.index

    def is_nan_row(block: Index, column: Index) -> Scalar:
        found = select(shares[block, column] < math.inf, 0, Immediate(1, t.dtype))
        query = t.query(column, block)
        return select(Inside((Guard(query, t.queries), *t.live_query(query))), found, 0)

    def count_rows() -> list[Store]:
        return [count.set((ZERO,), reduction("add", shares.shape, is_nan_row, in_lanes=True))]

    def weigh_nans(column: Index) -> list[Store]:
        """Sums `op.weight` of NaN over the tile's keys: 0 if all are masked, and otherwise NaN."""

        def weight(row: Index) -> Scalar:
            found = evaluate(t.op.weight, row, column, Immediate(math.nan, t.dtype))
            return t.only_inside(row, column, found, 0)

        return [in_tile.set((column,), reduction("add", (t.height,), weight))]

    def add_up(column: Index) -> list[Store]:
        return [settled.set((block, column), settled[block, column] + in_tile[column,])]

    def replace(*place: Index) -> list[Store]:
        return [shares.set(place, select(shares[place] < math.inf, shares[place], settled[place]))]

    each = [*pack_terms, for_each(in_tile.shape, weigh_nans), for_each(in_tile.shape, add_up)]
    search = SerialLoop((t.block, t.tile), tuple(each))
    repair = [filled(settled, 1), search, for_each(shares.shape, replace)]
    return [for_each((), count_rows), when(apply("less", 0, count[ZERO,]), repair)]


def _backward(t: Tiles, live: LiveTiles, op: AttentionGradient) -> None:
    """Adds the backward phases, which compute the gradients of the queries, keys and values."""
    q, k, v, dy, *given = t.node.inputs[:7]
    dq, dk, dv = t.node.outputs
    block, blocks = t.block.index, t.block.extent
    queries, pack_queries = t.packed_queries(q, transposed=False)
    seeds, pack_seeds = t.packed_queries(dy, transposed=False)
    queries_t, transpose_queries = t.packed_queries(q, transposed=True)
    seeds_t, transpose_seeds = t.packed_queries(dy, transposed=True)
    keys, pack_keys = t.packed_keys(k)
    values, pack_values = t.packed_keys(v)
    evaluate, pack_terms = t.packed_terms(op.score, op.weight)
    weights, slopes = t.private(t.height, t.width), t.private(t.height, t.width)
    statistics = [t.private(blocks, t.width) for _ in given]
    largest, share, dy_dot_y = statistics  # the last is each query's sum of dy times its result
    query_sums = t.private(blocks, q.shape[3], t.width)
    key_sums, value_sums = (t.private(t.height, t.padded_width(x)) for x in (k, v))

    def pack_statistics(block: Index, column: Index) -> list[Store]:
        place = t.sample.index, t.head, t.query(column, block), ZERO
        found = [t.read(x, *place) for x in given]
        if live := tuple(t.live_query(place[2])):
            found = [
                select(Inside(live), *pair) for pair in zip(found, DEAD_STATISTICS, strict=True)
            ]
        return [own.set((block, column), x) for own, x in zip(statistics, found, strict=True)]

    def differentiate(row: Index, column: Index) -> list[Store]:
        """Overwrites the two tiles of products with the factors that the gradients need.

        `weights` goes from key . query to the probability after `op.weight`. `slopes` goes from
        value . dy to the gradient of key . query.
        """
        at, own = (row, column), (block, column)
        product = weights[at]
        probability = exp_of_negative(evaluate(op.score, *at, product) - largest[own]) * share[own]
        d_score = probability * (evaluate(op.weight, *at, slopes[at]) - dy_dot_y[own])
        return [
            slopes.set(at, t.only_inside(*at, evaluate(op.slope, *at, product, d_score), 0)),
            weights.set(at, t.only_inside(*at, evaluate(op.weight, *at, probability), 0)),
        ]

    def by_keys(a: Scratch, b: Scratch, c: Scratch) -> list[Statement]:
        """c += a @ b, where a and c have a row for each key of the tile, and only the current block
        of b is used."""
        sizes = t.height, a.shape[1], c.shape[1]
        return t.multiply(a.matrix(), b.matrix(block), c.matrix(), sizes, adds=True)

    scores = t.dot_products(keys, queries_t, weights)
    d_weights = t.dot_products(values, seeds_t, slopes)
    sizes = q.shape[3], t.height, t.width
    each_block = [
        *pack_terms,
        *scores.each_block,
        *d_weights.each_block,
        for_each(weights.shape, differentiate),
        *by_keys(weights, seeds, value_sums),
        *by_keys(slopes, queries, key_sums),
        *t.multiply(
            keys.matrix(transposed=True), slopes.matrix(), query_sums.matrix(block), sizes, True
        ),
    ]
    each_tile = [pack_keys, pack_values, *scores.each_tile, *d_weights.each_tile]
    shared = _SharedGradients(t, (dk, dv))
    band = [
        *(pack_queries, pack_seeds, transpose_queries, transpose_seeds),
        *scores.each_band,
        *d_weights.each_band,
        for_each(largest.shape, pack_statistics),
        filled(query_sums, 0),
        live.loop(
            [*each_tile, filled(key_sums, 0), filled(value_sums, 0)],
            each_block,
            [shared.adding(dk, key_sums), shared.adding(dv, value_sums)],
        ),
        *t.unpacked_queries(dq, lambda *place: query_sums[place]),
    ]
    shared.add_phases(band)


class _SharedGradients:
    """The gradients of the keys and values, which several bands share.

    Every band adds to them, so the bands of one head of keys run in turn. Where that would leave
    threads idle, the bands are dealt into *parts*. Each part is a chunk with sums of its own, and a
    later phase adds those up.
    """

    def __init__(self, tiles: Tiles, outputs: tuple[Value, ...]) -> None:
        self.tiles = tiles
        threads = tiles.target.threads
        heads = tiles.sample.extent * tiles.key_head.extent
        bands = tiles.member.extent * tiles.band.extent

        def time(parts: int) -> float:
            """Estimates the time with that many parts, in units of the time of one band."""
            rounds = ceil_div(heads * parts, threads) * ceil_div(bands, parts)
            return rounds * SUMMING_COST if parts > 1 else rounds

        self.part = Variable("part", min(range(1, min(MOST_PARTS, bands) + 1), key=time))
        self.sums = {y: self._sums_for(y) for y in outputs}

    def _sums_for(self, y: Value) -> Scratch:
        """Where the parts of `y` are summed: in `y` itself if there is only one part."""
        t, shape = self.tiles, (self.part.extent, *y.shape)
        is_undivided = self.part.extent == 1
        memory = t.storage[y].buffer if is_undivided else t.kernel.shared(y.dtype, math.prod(shape))
        return Scratch(memory, shape)

    def _place(self, key: Index, element: Index) -> tuple[Index, ...]:
        return self.part.index, self.tiles.sample.index, key, self.tiles.key_head.index, element

    def adding(self, y: Value, tile: Scratch) -> LoopNest:
        """The loop nest that adds a tile's contribution to this part's sums for `y`."""
        t, sums = self.tiles, self.sums[y]

        def stores(row: Index, element: Index) -> list[Store]:
            place = self._place(t.key(row), element)
            return [sums.set(place, sums[place] + tile[row, element])]

        return for_each((t.height, y.shape[3]), stores, lambda row, _: Guard(t.key(row), t.keys))

    def add_phases(self, band: Sequence[Statement]) -> None:
        """Adds the phase that runs `band` for every band and, if needed, one that sums the
        parts."""
        t, parts = self.tiles, self.part.extent
        turn = t.member.index * t.band.extent + t.band.index + self.part.index
        # The guard lets a part run only the bands whose `turn` is a multiple of `parts`.
        bands = repeated(t.member, [repeated(t.band, band, Guard(turn % parts, 1), *t.live_band())])
        grid = t.sample, t.key_head, self.part
        t.kernel.add_phase(grid, [*map(self._cleared, self.sums.values()), bands])
        if parts > 1:
            sums = tuple(map(self._summed, self.sums))
            t.kernel.add_phase(
                [t.sample, t.tile], [SerialLoop((), sums, (*t.live_tile(t.tile.index),))]
            )

    def _cleared(self, sums: Scratch) -> LoopNest:
        def stores(key: Index, element: Index) -> list[Store]:
            return [sums.set(self._place(key, element), 0)]

        t = self.tiles
        limits = [lambda key, _: t.live_key(key)[0]] if t.op.skips_rows else []
        return for_each((t.keys, sums.shape[-1]), stores, *limits)

    def _summed(self, y: Value) -> LoopNest:
        """The loop nest that adds up the parts of `y`, for one tile of keys."""
        t = self.tiles

        def stores(row: Index, *rest: Index) -> list[Store]:
            place = t.sample.index, t.key(row), *rest
            first, *others = [self.sums[y][ZERO + n, *place] for n in range(self.part.extent)]
            return [t.write(y, place, sum(others, first))]

        return for_each((t.height, *y.shape[2:]), stores, lambda row, *_: Guard(t.key(row), t.keys))
