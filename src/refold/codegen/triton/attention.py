"""Attention with any mask, bias or dropout, by FlashAttention's method.

The backward pass is two launches, so that no sum needs atomic additions: one over blocks of
queries, and one over tiles of keys.
"""

import math
from collections.abc import Mapping

from refold.codegen.functions import OWN_FUNCTIONS
from refold.codegen.loop_nest import Kernel
from refold.codegen.reader import BufferMap
from refold.codegen.triton.attention_tiles import LiveTiles, Tiles
from refold.codegen.triton.expressions import Computed, PointBlock
from refold.codegen.triton.function import OwnLaunch
from refold.codegen.triton.source import POINTS, Term
from refold.codegen.triton.tiles import WHOLE, Tile
from refold.ir.attention import AttentionGradient
from refold.ir.dtypes import FLOAT32, INT32
from refold.ir.graph import Node, Value
from refold.ir.index import ZERO
from refold.target import GpuTarget

REPEATED_WORK = 7 / 5  # both launches of the backward pass compute the scores and their gradients


def describe_attention(
    node: Node, kernel: Kernel, storage: Mapping[Value, BufferMap], target: GpuTarget
) -> None:
    t = Tiles(node, storage)
    writer = _Writer(node, t, LiveTiles(t, kernel), target.tf32)
    work = node.op.multiply_adds(node) / target.product_gain(node.inputs[0].dtype)
    by_queries = t.sample, t.key_head, t.member, t.block
    if isinstance(node.op, AttentionGradient):
        kernel.add_phase(by_queries, [OwnLaunch(writer.queries_gradient)])
        kernel.add_phase([t.sample, t.key_head, t.tile], [OwnLaunch(writer.keys_gradients)])
        work *= REPEATED_WORK
    else:
        kernel.add_phase(by_queries, [OwnLaunch(writer.forward)])
    kernel.multiply_adds += int(work)


class _Writer:
    """Writes the program of each launch."""

    def __init__(self, node: Node, tiles: Tiles, live: LiveTiles, tf32: bool) -> None:
        self._inputs, self._outputs = node.inputs, node.outputs
        self._tiles, self._live, self._tf32 = tiles, live, tf32

    def forward(self, at: PointBlock) -> None:
        t, code, (q, k, v), y = self._tiles, at.code, self._inputs[:3], self._outputs[0]
        queries, (result, place) = self._of_queries(at, q), t.of_queries(at, y)

        def for_each_query(start: float) -> Term:
            column = f"tl.broadcast_to({code.constant(start, FLOAT32)}, [{t.row.extent}, 1])"
            return code.variable(column, FLOAT32, POINTS)

        largest, total, sums = for_each_query(FLOAT32.lowest), for_each_query(0), result.zeros()
        # A row whose softmax is NaN still gives zeros, if a mask after the softmax hides all of it.
        may_hide = bool(t.terms_of(t.op.weight)) and not t.op.empty_is_zero
        shows = for_each_query(0) if may_hide else None
        with self._live.loop(at, t.tile) as inner:
            pairs = t.pairs(inner)
            products = self._dots(pairs, queries, self._of_keys(inner, k))
            scores = pairs.only_where(
                [t.key_exists], t.evaluate(pairs, t.op.score, products), -math.inf
            )
            highest = f"tl.maximum({largest}, {pairs.each_row(scores, 'MAXIMUM')})"
            raised = code.variable(highest, FLOAT32, POINTS)
            decay, exponentials = (self._exp(pairs, x, raised) for x in (largest, scores))
            weights = self._weighted(pairs, exponentials)
            decayed = code.variable(f"{sums} * {decay}", FLOAT32, WHOLE)
            added = result.product(weights, self._of_keys(inner, v), self._tf32, decayed)
            code.write(f"{total} = {total} * {decay} + {pairs.each_row(exponentials, 'ADD')}")
            code.write(f"{sums} = {added}")
            code.write(f"{largest} = {raised}")
            if shows:
                passed = self._weighted(pairs, code.constant(math.nan, FLOAT32))
                is_nan = code.variable(f"({passed} != {passed}).to(tl.int32)", INT32, WHOLE)
                code.write(f"{shows} += {pairs.each_row(is_nan, 'MAXIMUM')}")
        share = code.variable(f"tl.div_rn({code.constant(1, FLOAT32)}, {total})", FLOAT32, POINTS)
        if t.op.empty_is_zero:
            share = code.variable(f"tl.where({total} == 0, 0, {share})", FLOAT32, POINTS)
        mean = f"tl.where({shows} > 0, {sums} * {share}, 0)" if shows else f"{sums} * {share}"
        result.write(y, place, code.variable(mean, FLOAT32, WHOLE))
        for statistic, found in zip(self._outputs[1:], (largest, share), strict=True):
            result.write(statistic, (t.sample.index, t.head, t.query, ZERO), found)

    def queries_gradient(self, at: PointBlock) -> None:
        t, (q, k, v, dy), dq = self._tiles, self._inputs[:4], self._outputs[0]
        queries, arriving = self._of_queries(at, q), self._of_queries(at, dy)
        result, place = t.of_queries(at, dq)
        sums = result.zeros()
        with self._live.loop(at, t.tile) as inner:
            pairs, keys = t.pairs(inner), self._of_keys(inner, k)
            returned = self._dots(pairs, arriving, self._of_keys(inner, v))
            _, slopes = self._back(pairs, self._dots(pairs, queries, keys), returned)
            at.code.write(f"{sums} = {result.product(slopes, keys, self._tf32, sums)}")
        result.write(dq, place, sums)

    def keys_gradients(self, at: PointBlock) -> None:
        t, code, (q, k, v, dy), (_, dk, dv) = self._tiles, at.code, self._inputs[:4], self._outputs
        keys, values = self._of_keys(at, k), self._of_keys(at, v)
        (of_keys, key_place), (of_values, value_place) = t.of_keys(at, dk), t.of_keys(at, dv)
        key_sums, value_sums = of_keys.zeros(), of_values.zeros()
        with (
            code.loop(t.member.extent) as member,
            self._live.loop(at.bind(t.member, member), t.block) as inner,
        ):
            pairs = t.pairs(inner, keys_first=True)
            queries, arriving = self._of_queries(inner, q), self._of_queries(inner, dy)
            products, returned = (
                self._dots(pairs, keys, queries),
                self._dots(pairs, values, arriving),
            )
            probabilities, slopes = self._back(pairs, products, returned)
            weights = pairs.only_where([t.query_exists], self._weighted(pairs, probabilities), 0)
            code.write(f"{key_sums} = {of_keys.product(slopes, queries, self._tf32, key_sums)}")
            code.write(
                f"{value_sums} = {of_values.product(weights, arriving, self._tf32, value_sums)}"
            )
        of_keys.write(dk, key_place, key_sums)
        of_values.write(dv, value_place, value_sums)

    def _back(self, pairs: Tile, products: Term, returned: Term) -> tuple[Term, Term]:
        """The probabilities and the gradients of the products, given those of the weights."""
        t, code = self._tiles, pairs.code
        assert isinstance(t.op, AttentionGradient)
        largest, share, total = (t.term(pairs, x) for x in self._inputs[4:7])
        exponentials = self._exp(pairs, t.evaluate(pairs, t.op.score, products), largest)
        probabilities = code.variable(f"{exponentials} * {share}", FLOAT32, WHOLE)
        weighted = t.evaluate(pairs, t.op.weight, returned)
        of_scores = code.variable(f"{probabilities} * ({weighted} - {total})", FLOAT32, WHOLE)
        slopes = t.evaluate(pairs, t.op.slope, products, of_scores)
        return probabilities, pairs.only_where([t.query_exists, t.key_exists], slopes, 0)

    def _weighted(self, pairs: Tile, x: Term) -> Term:
        t = self._tiles
        return pairs.only_where([t.key_exists], t.evaluate(pairs, t.op.weight, x), 0)

    def _exp(self, pairs: Tile, x: Term, less: Term) -> Term:
        """The hardware's approximation is far finer than a 16-bit result needs."""
        difference = pairs.code.variable(f"{x} - {less}", FLOAT32, x.axes | less.axes)
        if self._inputs[0].dtype.itemsize == 2:
            return pairs.code.let(f"tl.exp({difference})", FLOAT32, difference)
        return pairs.block.value(OWN_FUNCTIONS["exp"](Computed(difference, FLOAT32)))

    def _dots(self, pairs: Tile, a: Term, b: Term) -> Term:
        """The dot product of each row of one tile with each row of another."""
        return pairs.product(a, pairs.code.let(f"tl.trans({b})", b.dtype, b), self._tf32)

    def _of_queries(self, at: PointBlock, x: Value) -> Term:
        tile, place = self._tiles.of_queries(at, x)
        return tile.read(x, place)

    def _of_keys(self, at: PointBlock, x: Value) -> Term:
        tile, place = self._tiles.of_keys(at, x)
        return tile.read(x, place)
