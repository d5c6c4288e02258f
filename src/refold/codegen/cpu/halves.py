"""Products of factors that are rounded to 16-bit integers as they are packed.

The instructions take two terms of a sum from each 32-bit *word*. Any two may share one, so long as
both factors agree. Here they lie `SPAN` apart, so that a vector of words is made of two plain
vectors of terms, whichever way the factor lies in memory.

Each line of a block has a scale, which keeps its integers within 16 bits, and their Euclidean
length within `LONGEST`. By the Cauchy-Schwarz inequality, no sum of products can then overflow.

A line is *regular* if those integers resolve its terms well. If a few terms dwarf the others, it is
*wide*, and a second *plane* of integers holds what rounding left over. If that is not enough
either, or a term is not finite, it is *irregular*, and its sums are made in float32.

All this is decided for each line alone, from sums that are exact in any order. So no result depends
on which lines share a tile, or on how they lie in memory.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from refold.codegen.cpu.packing import Block, Packed, filling, pack, place_for
from refold.codegen.cpu.scratch import ALWAYS, NEVER, Scratch, for_each, reduction, repeated, when
from refold.codegen.cpu.tiles import Matrix, Multiply
from refold.codegen.loop_nest import Kernel, LoopNest, Statement, Store
from refold.codegen.scalar import Immediate, Scalar, apply, fma, load, reinterpret, select
from refold.ir.dtypes import FLOAT32, INT32, DType
from refold.ir.index import ZERO, Index, Variable

SPAN = 16
MOST_TERMS = 512  # in a line
LARGEST = 32767
LONGEST = 46_300  # its square is under 2**31, even after rounding has added to it
ROUGH = 127  # a length is estimated from integers up to this, whose squares add up exactly
FINER = 2**11  # the steps of the second plane in one of the first. Its length is then in bounds
SAFEST = 2.0**100  # a largest magnitude beyond this, or below its reciprocal, is irregular

# A term of `RESOLVED` steps is about as precise as in bfloat16. Counting no further than that, the
# nonzero terms of a line must have `QUORUM` steps on average.
RESOLVED, QUORUM = 128, 72

_ROUNDER = 1.5 * 2**23  # a float this large has no fraction, and its low bits count in ones
_ROUNDER_BITS, _EXPONENT_BITS = 0x4B400000, 0x7F800000


class Plane(NamedTuple):
    """Integers for each term of a block."""

    words: Packed
    scales: Scratch  # by set and line. A line that does not use the plane has zero


class Scaled(NamedTuple):
    """A block as integers."""

    source: Block
    first: Plane
    second: Plane  # filled only for a set that has a wide line
    irregular: Scratch  # by set and line: 1 or 0
    not_regular_lines: Scratch  # how many each set has
    irregular_lines: Scratch


def words_for(terms: Index) -> Index:
    """How many words of a line hold its first terms."""
    return (terms + (2 * SPAN - 1)) // (2 * SPAN) * SPAN


def pack_scaled(source: Block, kernel: Kernel) -> tuple[Scaled, Statement]:
    """Goes through one set at a time, which stays in the cache for all the passes over it."""
    assert source.depth <= MOST_TERMS
    assert source.depth % (2 * SPAN) == 0

    def new(*shape: int, dtype: DType = FLOAT32) -> Scratch:
        return Scratch.new(kernel.private, dtype, *shape)

    def plane() -> Plane:
        words = place_for(replace(source, depth=source.depth // 2), kernel, INT32)
        return Plane(words, new(source.sets, source.lines))

    current = Variable("set", source.sets)
    at, block = current.index, source.part(current.index)
    floats, staging = pack(replace(block, is_right=False), kernel, FLOAT32)  # in its own order
    largest, squares, factors = (new(source.lines) for _ in range(3))
    votes = new(source.lines, dtype=INT32)
    first, second, irregular = plane(), plane(), new(source.sets, source.lines)
    not_regular_lines, irregular_lines = new(source.sets), new(source.sets)

    def each_line(stores: Callable[[Index], list[Store]]) -> LoopNest:
        return for_each((source.lines,), stores)

    def reduce(into: Scratch, function: str, term: Callable[[Scalar, Index], Scalar]) -> LoopNest:
        """Reduces each line, given what each of its terms contributes."""

        def stores(line: Index) -> list[Store]:
            def each(k: Index) -> Scalar:
                return term(floats.element(ZERO, line, k), line)

            total = reduction(function, (source.depth,), each, not source.lines_adjacent)
            return [into.set((line,), total)]

        return each_line(stores)

    def count(into: Scratch) -> LoopNest:
        total = reduction("add", (source.lines,), lambda line: irregular[at, line], in_lanes=True)
        return for_each((), lambda: [into.set((at,), total)])

    def fill(plane: Plane, integer: Callable[[Scalar, Index], Scalar]) -> LoopNest:
        """Fills the current set of a plane. `integer` gives a sum with `_ROUNDER`."""

        def word(_: Index, line: Index, place: Index) -> Scalar:
            k = place // SPAN * (2 * SPAN) + place % SPAN
            terms = [floats.element(ZERO, line, k + apart) for apart in (0, SPAN)]
            low, high = (reinterpret(integer(x, line), INT32) for x in terms)
            return apply("bit_or", apply("bit_and", low, 0xFFFF), apply("shift_left", high, 16))

        return filling(plane.words, replace(block, element=word, depth=block.depth // 2), 0, at)

    def start_factor(line: Index) -> list[Store]:
        most = largest[line,]
        is_safe = apply("bit_and", apply("less", 1 / SAFEST, most), most < SAFEST)
        return [factors.set((line,), select(is_safe, apply("divide", ROUGH, most), 0))]

    def rough_square(x: Scalar, line: Index) -> Scalar:
        rough = fma(x, factors[line,], _ROUNDER) - _ROUNDER
        return rough * rough

    def finish_factor(line: Index) -> list[Store]:
        length = apply("sqrt", squares[line,]) + 0.5 * source.depth**0.5  # with what rounding hid
        gain = apply("minimum", apply("divide", LONGEST, length), LARGEST / ROUGH)
        # A power of two, so that small integers and most numbers of bfloat16 stay exact.
        exponent = apply("bit_and", reinterpret(factors[line,] * gain, INT32), _EXPONENT_BITS)
        return [factors.set((line,), reinterpret(exponent, FLOAT32))]

    def vote(fineness: int) -> LoopNest:
        return reduce(votes, "add", lambda x, line: _vote(x, factors[line,] * fineness))

    def is_resolved(line: Index) -> Scalar:
        # The sum of squares is NaN if any term is not finite.
        is_finite = squares[line,] < 2.0**24
        return apply("bit_and", is_finite, apply("less_equal", 0, votes[line,]))

    def step(line: Index) -> Scalar:
        has_steps = apply("bit_and", is_resolved(line), apply("less", 0, factors[line,]))
        return select(has_steps, apply("divide", 1, factors[line,]), 0)

    def judge(line: Index) -> list[Store]:
        flag = select(is_resolved(line), 0, Immediate(1, FLOAT32))
        return [first.scales.set((at, line), step(line)), irregular.set((at, line), flag)]

    def scale_second(line: Index) -> list[Store]:
        return [second.scales.set((at, line), step(line) * irregular[at, line] * (1 / FINER))]

    def rounded(x: Scalar, line: Index) -> Scalar:
        return fma(x, factors[line,], _ROUNDER)

    def left_over(x: Scalar, line: Index) -> Scalar:
        return fma(fma(x, factors[line,], -(rounded(x, line) - _ROUNDER)), FINER, _ROUNDER)

    rarely = [vote(FINER), each_line(scale_second), each_line(judge), fill(second, left_over)]
    each_set = [
        staging,
        reduce(largest, "larger", lambda x, _: apply("absolute", x)),
        each_line(start_factor),
        reduce(squares, "add", rough_square),
        each_line(finish_factor),
        vote(1),
        each_line(judge),
        fill(first, rounded),
        count(not_regular_lines),
        when(_any(not_regular_lines[at,]), rarely),
        count(irregular_lines),
    ]
    scaled = Scaled(source, first, second, irregular, not_regular_lines, irregular_lines)
    return scaled, repeated(current, each_set)


def _vote(x: Scalar, factor: Scalar) -> Scalar:
    """By how many steps a term exceeds `QUORUM`. A zero has no say."""
    size = apply("absolute", x)
    steps = reinterpret(fma(size, factor, _ROUNDER), INT32) - _ROUNDER_BITS
    # The bits of any normal float are a far larger integer than `QUORUM`.
    return apply("minimum", steps, RESOLVED) - apply("minimum", reinterpret(size, INT32), QUORUM)


def scaled_multiply(
    a: Scaled, b: Scaled, strip: Index, panel: Index, model: Multiply, kernel: Kernel
) -> list[Statement]:
    """Does as `model` does, for one strip and one panel. Its `live_depth` must count words."""
    c, depth = model.c, a.source.depth
    assert isinstance(c, Matrix)

    def multiply(left: Plane, right: Plane) -> Multiply:
        words = left.words.left(strip), right.words.right(panel)
        scales = left.scales[strip, ZERO], right.scales[panel, ZERO]
        return replace(model, a=words[0], b=words[1], depth=depth // 2, scales=scales)

    def adding(left: Plane, right: Plane) -> Multiply:
        return replace(multiply(left, right), fresh=NEVER)

    sums = Scratch.new(kernel.private, FLOAT32, model.rows, model.columns)
    left, pack_left = pack(a.source.part(strip), kernel, FLOAT32)
    right, pack_right = pack(b.source.part(panel), kernel, FLOAT32)
    matrices = left.left(ZERO), right.right(ZERO), sums.matrix()
    plainly = Multiply(*matrices, model.rows, model.columns, depth, ALWAYS)

    def add_irregular(i: Index, j: Index) -> list[Store]:
        is_regular = apply("equal", a.irregular[strip, i] + b.irregular[panel, j], 0)
        offset = c.offset + i * c.row_stride + j
        so_far = load(c.buffer, offset)
        return [Store(c.buffer, offset, select(is_regular, so_far, so_far + sums[i, j]))]

    in_a, in_b = _any(a.not_regular_lines[strip,]), _any(b.not_regular_lines[panel,])
    mending = [pack_left, pack_right, plainly, for_each(sums.shape, add_irregular)]
    return [
        multiply(a.first, b.first),
        when(in_a, [adding(a.second, b.first)]),
        when(in_b, [adding(a.first, b.second), when(in_a, [adding(a.second, b.second)])]),
        when(_any(a.irregular_lines[strip,] + b.irregular_lines[panel,]), mending),
    ]


def _any(count: Scalar) -> Scalar:
    return apply("less", 0, count)
