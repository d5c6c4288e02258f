"""Products of factors that are rounded to 16-bit integers as they are packed.

The instructions take two terms of a sum from each 32-bit *word*. Any two may share one, so long as
both factors agree. Here they lie `SPAN` apart, so that a vector of words is made of two plain
vectors of terms, whichever way the factor lies in memory.

Each line of a block has a scale, which keeps its integers within 16 bits, and their Euclidean
length within `LONGEST`. By the Cauchy-Schwarz inequality, no sum of products can then overflow.

Rounding loses a line's smallest terms. That is harmless unless the other line's large terms are
just those that meet them, as when outliers or padding meet zeros. So each line counts its
*resolved* terms, which keep about as many bits as in bfloat16, and its *blurred* ones, which do
not. A pair of lines is *doubtful* if one has a term that is not finite, or if its blurred terms
could meet half of the other's resolved ones. Its sum is then made in float32.

The counts and the scales come from sums that are exact in any order. So a forward value does not
depend on which lines share a tile, or on how they lie in memory.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from refold.codegen.cpu.packing import Block, Packed, filling, pack, place_for
from refold.codegen.cpu.scratch import ALWAYS, Scratch, for_each, reduction, repeated, when
from refold.codegen.cpu.tiles import Matrix, Multiply
from refold.codegen.loop_nest import Kernel, LoopNest, Statement, Store
from refold.codegen.scalar import Inside, Scalar, apply, convert, fma, load, reinterpret, select
from refold.ir.dtypes import FLOAT32, INT32, DType
from refold.ir.index import ZERO, Index, Variable, undecided

SPAN = 16
MOST_TERMS = 512  # in a line
LARGEST = 32767
LONGEST = 46_300  # its square is under 2**31, even after rounding has added to it
ROUGH = 127  # a length is estimated from integers up to this, whose squares add up exactly
RESOLVED = 128  # a term whose integer is smaller than this is partly blurred, in proportion
SAFEST = 2.0**100  # a line whose largest magnitude is beyond this, or its reciprocal, has no scale

_ROUNDER = 1.5 * 2**23  # a float this large has no fraction, and its low bits count in ones
_ROUNDER_BITS, _EXPONENT_BITS = 0x4B400000, 0x7F800000


class Counts(NamedTuple):
    """The resolved and blurred terms of a line, or the worst of each among a set's lines."""

    resolved: Scalar
    blurred: Scalar


class Scaled(NamedTuple):
    """A block as integers. The callables take a set, and `of_line` also a line."""

    words: Packed
    scales: Scratch  # by set and line
    depth: int
    of_line: Callable[[Index, Index], Counts]
    of_set: Callable[[Index], Counts]
    floats: Packed
    pack_floats: Callable[[Index], Statement]  # only the first time that a set is asked for


def words_for(terms: Index) -> Index:
    """How many words of a line hold its first terms."""
    return (terms + (2 * SPAN - 1)) // (2 * SPAN) * SPAN


def pack_scaled(source: Block, kernel: Kernel) -> tuple[Scaled, Statement]:
    """Goes through one set at a time, which stays in the cache for all the passes over it."""
    assert source.depth <= MOST_TERMS
    assert source.depth % (2 * SPAN) == 0

    def new(*shape: int, dtype: DType = FLOAT32) -> Scratch:
        return Scratch.new(kernel.private, dtype, *shape)

    current = Variable("set", source.sets)
    at, block = current.index, source.part(current.index)
    staged, staging = pack(replace(block, is_right=False), kernel, FLOAT32)  # in its own order
    words = place_for(replace(source, depth=source.depth // 2), kernel, INT32)
    floats = place_for(source, kernel, FLOAT32)
    largest, squares, factors = (new(source.lines) for _ in range(3))
    kept, present = (new(source.lines, dtype=INT32) for _ in range(2))
    scales, resolved, blurred = (new(source.sets, source.lines) for _ in range(3))
    least_resolved, most_blurred, has_floats = (new(source.sets) for _ in range(3))

    def each_line(stores: Callable[[Index], list[Store]]) -> LoopNest:
        return for_each((source.lines,), stores)

    def over_terms(function: str, line: Index, term: Callable[[Scalar], Scalar]) -> Scalar:
        """Reduces what `term` makes of the magnitudes in a line."""

        def each(k: Index) -> Scalar:
            return term(apply("absolute", staged.element(ZERO, line, k)))

        return reduction(function, (source.depth,), each, in_lanes=not source.lines_adjacent)

    def rounded(x: Scalar, line: Index) -> Scalar:
        return fma(x, factors[line,], _ROUNDER)

    def find_largest(line: Index) -> list[Store]:
        return [largest.set((line,), over_terms("larger", line, lambda size: size))]

    def start_factor(line: Index) -> list[Store]:
        most = largest[line,]
        is_safe = apply("bit_and", apply("less", 1 / SAFEST, most), most < SAFEST)
        return [factors.set((line,), select(is_safe, apply("divide", ROUGH, most), 0))]

    def sum_squares(line: Index) -> list[Store]:
        def square(size: Scalar) -> Scalar:
            rough = rounded(size, line) - _ROUNDER
            return rough * rough

        return [squares.set((line,), over_terms("add", line, square))]

    def finish_factor(line: Index) -> list[Store]:
        length = apply("sqrt", squares[line,]) + 0.5 * source.depth**0.5  # with what rounding hid
        gain = apply("minimum", apply("divide", LONGEST, length), LARGEST / ROUGH)
        # A power of two, so that small integers and most numbers of bfloat16 stay exact.
        exponent = apply("bit_and", reinterpret(factors[line,] * gain, INT32), _EXPONENT_BITS)
        return [factors.set((line,), reinterpret(exponent, FLOAT32))]

    def count(line: Index) -> list[Store]:
        """A whole term counts as `RESOLVED`, so that these are sums of integers."""

        def as_kept(size: Scalar) -> Scalar:
            integer = reinterpret(rounded(size, line), INT32) - _ROUNDER_BITS
            return apply("minimum", integer, RESOLVED)

        def as_present(size: Scalar) -> Scalar:
            # The bits of any normal float are a far larger integer.
            return apply("minimum", reinterpret(size, INT32), RESOLVED)

        pairs = (kept, as_kept), (present, as_present)
        return [total.set((line,), over_terms("add", line, term)) for total, term in pairs]

    def judge(line: Index) -> list[Store]:
        own, whole = (convert(total[line,], FLOAT32) for total in (kept, present))
        is_zero, has_scale = apply("equal", whole, 0), apply("less", 0, factors[line,])
        # The sum of squares is NaN if any term is not finite.
        is_sound = apply("bit_and", apply("bit_or", is_zero, has_scale), squares[line,] < math.inf)
        return [
            scales.set((at, line), select(has_scale, apply("divide", 1, factors[line,]), 0)),
            resolved.set((at, line), select(is_zero, SAFEST, own)),  # nothing can spoil its sums
            blurred.set((at, line), select(is_sound, whole - own, math.inf)),
        ]

    def note_worst(worst: Scratch, counts: Scratch, sign: int) -> LoopNest:
        found = reduction("larger", (source.lines,), lambda n: counts[at, n] * sign, in_lanes=True)
        return for_each((), lambda: [worst.set((at,), found)])

    def word(_: Index, line: Index, place: Index) -> Scalar:
        k = place // SPAN * (2 * SPAN) + place % SPAN
        terms = [staged.element(ZERO, line, k + apart) for apart in (0, SPAN)]
        low, high = (reinterpret(rounded(x, line), INT32) for x in terms)
        return apply("bit_or", apply("bit_and", low, 0xFFFF), apply("shift_left", high, 16))

    def pack_floats(set: Index) -> Statement:
        noting = for_each((), lambda: [has_floats.set((set,), 1)])
        return when(has_floats[set,] < 1, [filling(floats, source.part(set), 0, set), noting])

    def of_line(*place: Index) -> Counts:
        return Counts(resolved[place], blurred[place])

    def of_set(set: Index) -> Counts:
        return Counts(-least_resolved[set,], most_blurred[set,])

    passes = find_largest, start_factor, sum_squares, finish_factor, count, judge
    each_set = [
        staging,
        *map(each_line, passes),
        note_worst(least_resolved, resolved, -1),  # negated, since the reduction finds a maximum
        note_worst(most_blurred, blurred, 1),
        filling(words, replace(block, element=word, depth=block.depth // 2), 0, at),
        for_each((), lambda: [has_floats.set((at,), 0)]),
    ]
    scaled = Scaled(words, scales, source.depth, of_line, of_set, floats, pack_floats)
    return scaled, repeated(current, each_set)


def _is_doubtful(a: Counts, b: Counts) -> Scalar:
    return apply("bit_or", b.resolved < a.blurred * 2, a.resolved < b.blurred * 2)


def scaled_multiply(
    a: Scaled,
    b: Scaled,
    sets: tuple[Index, Index],
    model: Multiply,
    kernel: Kernel,
    is_forward: bool,
) -> list[Statement]:
    """Does as `model` does, for one strip and one panel. Its `live_depth` must count words.

    A gradient's tile is all summed in float32 if any of its pairs is doubtful. In a forward value,
    the other pairs must keep their bits.
    """
    (strip, panel), c = sets, model.c
    assert isinstance(c, Matrix)
    words = a.words.left(strip), b.words.right(panel)
    scales = a.scales[strip, ZERO], b.scales[panel, ZERO]
    integers = replace(model, a=words[0], b=words[1], depth=a.depth // 2, scales=scales)
    floats = a.floats.left(strip), b.floats.right(panel)
    plainly = replace(model, a=floats[0], b=floats[1], depth=a.depth, live_depth=None)

    carefully = [a.pack_floats(strip), b.pack_floats(panel)]
    if is_forward:
        sums = [Scratch.new(kernel.private, FLOAT32, model.rows, model.columns) for _ in range(2)]

        def choose(i: Index, j: Index) -> list[Store]:
            is_doubtful = _is_doubtful(a.of_line(strip, i), b.of_line(panel, j))
            chosen = select(is_doubtful, sums[0][i, j], sums[1][i, j])
            offset = c.offset + i * c.row_stride + j
            if fresh := undecided([model.fresh]):
                chosen = select(Inside(fresh), chosen, load(c.buffer, offset) + chosen)
            return [Store(c.buffer, offset, chosen)]

        for tile, own in zip((plainly, integers), sums, strict=True):
            carefully.append(replace(tile, c=own.matrix(), fresh=ALWAYS))
        carefully.append(for_each(sums[0].shape, choose))
    else:
        carefully.append(plainly)
    is_doubtful = _is_doubtful(a.of_set(strip), b.of_set(panel))
    return [when(apply("bit_xor", is_doubtful, True), [integers]), when(is_doubtful, carefully)]
