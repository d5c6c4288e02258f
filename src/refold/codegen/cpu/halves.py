"""Products of factors that are rounded to 16 bits as they are packed.

The instructions take two terms of a sum from each 32-bit *word*. Any two may share one, so long as
both factors agree. Here they lie `SPAN` apart, so that a vector of words is made of two plain
vectors of terms, whichever way the factor lies in memory.

The halves are integers of 13 bits, with a scale for each line and each *group* of at most 128
terms, whose sum therefore cannot overflow. A scale serves badly where a few terms dwarf the others,
or are not finite. Such a group of a line is *irregular*: its scale is zero, and its sums are made
in float32 instead. That is decided for each line alone, so that no result depends on which lines
share a tile.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from refold.codegen.cpu.packing import Block, Packed, filling, pack, place_for
from refold.codegen.cpu.scratch import ALWAYS, Scratch, for_each, reduction, repeated, when
from refold.codegen.cpu.tiles import Matrix, Multiply
from refold.codegen.loop_nest import Kernel, LoopNest, Statement, Store
from refold.codegen.scalar import Immediate, Scalar, apply, fma, load, reinterpret, select
from refold.ir.dtypes import FLOAT32, INT32
from refold.ir.index import ZERO, Guard, Index, Variable

SPAN = 16
MOST_IN_A_GROUP = 128
LARGEST = 4095  # 128 products of these are just under 2**31
SAFEST = 2.0**100  # a largest magnitude beyond this, or below its reciprocal, is irregular
_ROUNDER = 1.5 * 2**23  # a float this large has no fraction, and its low bits count in ones


def _in_words(block: Block, word: Callable[[Scalar, Scalar], Scalar]) -> Block:
    def element(set: Index, line: Index, at: Index) -> Scalar:
        first = at // SPAN * (2 * SPAN) + at % SPAN
        return word(block.element(set, line, first), block.element(set, line, first + SPAN))

    def needs(at: Index) -> Sequence[Guard]:
        return block.needs(at // SPAN * (2 * SPAN))

    return replace(block, element=element, depth=block.depth // 2, needs=needs)


class Scaled(NamedTuple):
    """A block as integers."""

    words: Packed
    source: Block
    scales: Scratch  # by set, group and line
    irregular: Scratch  # the same: 1 or 0
    any_irregular: Scratch  # by set and group
    group: int  # terms


def pack_scaled(source: Block, group: int, kernel: Kernel) -> tuple[Scaled, Statement]:
    """Goes through one set at a time, which stays in the cache for its four passes.

    `source.needs` must hold for all of a group, or for none of it.
    """
    current = Variable("set", source.sets)
    block = source.part(current.index)
    floats, staging = pack(replace(block, is_right=False), kernel, FLOAT32)  # in its own order
    block = replace(block, element=floats.element)
    shape = source.depth // group, source.lines
    largest, oddness, factors = (Scratch.new(kernel.private, FLOAT32, *shape) for _ in range(3))
    scales, irregular = (
        Scratch.new(kernel.private, FLOAT32, source.sets, *shape) for _ in range(2)
    )
    any_irregular = Scratch.new(kernel.private, FLOAT32, source.sets, shape[0])

    def over_groups(extents: tuple[int, ...], stores: Callable[..., list[Store]]) -> LoopNest:
        count = len(block.needs(ZERO))
        limits = [lambda at, *_, n=n: block.needs(at * group)[n] for n in range(count)]
        return for_each(extents, stores, *limits)

    def reduced(function: str, term: Callable[[Scalar], Scalar], *place: Index) -> Scalar:
        at, line = place

        def each(k: Index) -> Scalar:
            return term(apply("absolute", block.element(ZERO, line, at * group + k)))

        return reduction(function, (group,), each, in_lanes=not block.lines_adjacent)

    def find_largest(*place: Index) -> list[Store]:
        return [largest.set(place, reduced("larger", lambda size: size, *place))]

    def find_oddness(*place: Index) -> list[Store]:
        votes = reduced("add", lambda size: _vote(size, largest[place]), *place)
        return [oddness.set(place, votes)]

    def choose_scales(*place: Index) -> list[Store]:
        most = largest[place]
        is_tame = apply("bit_and", apply("less_equal", oddness[place], 0), most < SAFEST)
        is_scaled = apply("bit_and", is_tame, apply("less", 1 / SAFEST, most))
        is_regular = apply("bit_or", is_scaled, apply("bit_and", is_tame, apply("equal", most, 0)))
        return [
            scales.set((current.index, *place), select(is_scaled, most * (1 / LARGEST), 0)),
            factors.set(place, select(is_scaled, apply("divide", LARGEST, most), 0)),
            irregular.set((current.index, *place), select(is_regular, 0, Immediate(1, FLOAT32))),
        ]

    def note_any(at: Index) -> list[Store]:
        place = current.index, at
        found = reduction("add", shape[1:], lambda line: irregular[*place, line], in_lanes=True)
        return [any_irregular.set(place, found)]

    def integer(_: Index, line: Index, k: Index) -> Scalar:
        scaled = fma(block.element(ZERO, line, k), factors[k // group, line], _ROUNDER)
        return reinterpret(scaled, INT32)

    def word(low: Scalar, high: Scalar) -> Scalar:
        return apply("bit_or", apply("bit_and", low, 0xFFFF), apply("shift_left", high, 16))

    words = place_for(replace(source, depth=source.depth // 2), kernel, INT32)
    each = [
        staging,
        *[over_groups(shape, stores) for stores in (find_largest, find_oddness, choose_scales)],
        over_groups(shape[:1], note_any),
        filling(words, _in_words(replace(block, element=integer), word), 0, current.index),
    ]
    return Scaled(words, source, scales, irregular, any_irregular, group), repeated(current, each)


def _vote(size: Scalar, largest: Scalar) -> Scalar:
    """A group is irregular unless these add up to 0 or less. So it is if two in five of its terms
    would round to almost nothing, or if a handful are 64 times all the rest. Zeros have no say,
    and an infinity or a NaN makes the sum NaN."""
    small = select(size < largest * 2.0**-12, 3, Immediate(0.125, FLOAT32))
    vote = select(size < largest * 2.0**-6, small, -2)
    return fma(size, 0, select(apply("equal", size, 0), 0, vote))


def scaled_multiply(
    a: Scaled, b: Scaled, places: tuple[Index, Index, Index], model: Multiply, kernel: Kernel
) -> list[Statement]:
    """Does as `model` does, for one strip, one panel and one group, which are the `places`."""
    (strip, panel, at), c, group = places, model.c, a.group
    assert isinstance(c, Matrix)
    scales = a.scales[strip, at, ZERO], b.scales[panel, at, ZERO]
    words = a.words.left(strip, at * (group // 2)), b.words.right(panel, at * (group // 2))
    integers = replace(model, a=words[0], b=words[1], depth=group // 2, scales=scales)

    sums = Scratch.new(kernel.private, FLOAT32, model.rows, model.columns)
    left, pack_left = pack(a.source.part(strip, at * group, group), kernel, FLOAT32)
    right, pack_right = pack(b.source.part(panel, at * group, group), kernel, FLOAT32)
    plainly = Multiply(
        left.left(ZERO), right.right(ZERO), sums.matrix(), model.rows, model.columns, group, ALWAYS
    )

    def add_irregular(i: Index, j: Index) -> list[Store]:
        is_regular = apply("equal", a.irregular[strip, at, i] + b.irregular[panel, at, j], 0)
        offset = c.offset + i * c.row_stride + j
        so_far = load(c.buffer, offset)
        return [Store(c.buffer, offset, select(is_regular, so_far, so_far + sums[i, j]))]

    count = a.any_irregular[strip, at] + b.any_irregular[panel, at]
    mending = [pack_left, pack_right, plainly, for_each(sums.shape, add_irregular)]
    return [integers, when(apply("less", 0, count), mending)]
