"""Dense layers, and sums of products over any axes."""

import math
from collections.abc import Sequence

from refold.ir.contractions import matmul, swap_last
from refold.ir.dtypes import INT32
from refold.ir.elementwise import cast, clip, select
from refold.ir.graph import Value
from refold.ir.grouped import GroupedMatMul, GroupedSums
from refold.ir.reductions import reduce_sum
from refold.ir.types import require
from refold.ir.views import concat, full, iota, pad, reshape, slice_axis, transpose
from refold.ops.matrices import diagonal
from refold.ops.shapes import along, as_matrix


def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    """A dense layer on the last axis. The weight has a row for each output."""
    y = matmul(as_matrix(x, -1), swap_last(weight))
    y = y if bias is None else y + along(bias, 1, 2)
    return reshape(y, (*x.shape[:-1], weight.shape[0]))


def grouped_product(a: Value, b: Value, ends: Value) -> Value:
    """Multiplies groups, which lie one after another up to the ascending `ends`, on a ragged axis.

    With a stack of matrices for `b`, that axis is the rows of `a`, and with one for `a`, the
    columns of `b`. With two matrices it is the depth, and the result is a stack. What lies past the
    last end counts as zeros.
    """
    if a.rank == 3:
        return swap_last(grouped_product(swap_last(b), swap_last(a), ends))
    require(a.rank == 2 and ends.rank == 1, "needs a matrix, and a vector of ends")
    count = a.shape[0] if b.rank == 3 else a.shape[1]
    ends = cast(clip(ends, 0, count), INT32)
    cuts, is_inside = (
        slice_axis(ends, 0, 0, -1),
        iota((count, 1), INT32) < slice_axis(ends, 0, -1, None),
    )
    groups = pad(cuts, 0, 1, 0), concat([cuts, full((1,), count, INT32)], 0)
    if b.rank == 3:
        return select(is_inside, GroupedMatMul()(select(is_inside, a, 0), b, *groups), 0)
    return GroupedSums()(select(swap_last(is_inside), a, 0), select(is_inside, b, 0), *groups)


def _grouped(x: Value, *groups: Sequence[int]) -> Value:
    """Transposes and reshapes `x` to one axis for each group of its axes."""
    ordered = transpose(x, [axis for group in groups for axis in group])
    return reshape(ordered, [math.prod(x.shape[axis] for axis in group) for group in groups])


def contracted(
    a: Value, b: Value, a_summed: list[int], b_summed: list[int], batch: int = 0
) -> Value:
    """Sums products over pairs of axes, as `tensordot` does.

    The first `batch` axes are shared, and lead the result. Then come a's other axes, and b's.
    """
    sizes = [a.shape[axis] for axis in a_summed], [b.shape[axis] for axis in b_summed]
    require(sizes[0] == sizes[1], f"cannot sum sizes {sizes[0]} against {sizes[1]}")
    rows = [axis for axis in range(batch, a.rank) if axis not in a_summed]
    columns = [axis for axis in range(batch, b.rank) if axis not in b_summed]
    shared = [range(batch)] if batch else []
    y = matmul(_grouped(a, *shared, rows, a_summed), _grouped(b, *shared, b_summed, columns))
    return reshape(
        y, [*a.shape[:batch], *(a.shape[i] for i in rows), *(b.shape[i] for i in columns)]
    )


_Term = tuple[Value, str]  # with a letter for each axis


def _arranged(term: _Term, letters: str) -> Value:
    """Sums away the axes that `letters` lacks, and orders the others."""
    x, own = term
    spare = [axis for axis, letter in enumerate(own) if letter not in letters]
    order = [own.index(letter) for letter in letters]
    y = transpose(reduce_sum(x, spare) if spare else x, order + spare)
    return reshape(y, y.shape[: len(order)])


def _without_repeats(x: Value, word: str) -> _Term:
    """Takes the diagonal of the axes that share a letter."""
    for first, letter in enumerate(word):
        if (second := word.find(letter, first + 1)) > 0:
            require(x.shape[first] == x.shape[second], f"the sizes of {letter} differ")
            rest = [axis for axis in range(x.rank) if axis not in (first, second)]
            letters = "".join(word[axis] for axis in rest) + letter
            return _without_repeats(diagonal(transpose(x, [*rest, first, second])), letters)
    return x, word


def _without_broadcasts(terms: Sequence[_Term]) -> list[_Term]:
    """Drops each axis of size 1 whose letter has another size elsewhere."""
    axes = [list(zip(word, x.shape, strict=True)) for x, word in terms]
    long = {letter for own in axes for letter, size in own if size != 1}
    kept = [{letter: n for letter, n in own if n != 1 or letter not in long} for own in axes]
    pairs = zip(terms, kept, strict=True)
    return [(reshape(x, tuple(sizes.values())), "".join(sizes)) for (x, _), sizes in pairs]


def _multiplied(first: _Term, second: _Term, needed: str) -> _Term:
    """Contracts two terms of an einsum, keeping the letters that are still `needed`."""
    _, a = first
    _, b = second
    shared = "".join(letter for letter in a if letter in b and letter in needed)
    summed = "".join(letter for letter in a if letter in b and letter not in needed)
    rows = "".join(letter for letter in a if letter not in b and letter in needed)
    columns = "".join(letter for letter in b if letter not in a and letter in needed)
    x, y = _arranged(first, shared + summed + rows), _arranged(second, shared + summed + columns)
    require(x.shape[: len(shared)] == y.shape[: len(shared)], f"the sizes of {shared} differ")
    axes = list(range(len(shared), len(shared + summed)))
    return contracted(x, y, axes, axes, len(shared)), shared + rows + columns


def matrix_product(a: Value, b: Value) -> Value:
    """A matrix product, with NumPy's rules for vectors and for stacks."""
    require(a.rank > 0 and b.rank > 0, "cannot multiply by a scalar")
    if b.rank <= 2:
        return contracted(a, b, [a.rank - 1], [0])
    if a.rank == 1:
        return contracted(a, b, [0], [b.rank - 2])
    return matmul(a, b)


def einsum(subscripts: str, data: Sequence[Value]) -> Value:
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    words = given.split(",")
    require(len(words) == len(data), f"{subscripts!r} does not describe {len(data)} inputs")
    spans = [
        x.rank - len(word) + 3 if "..." in word else 0 for x, word in zip(data, words, strict=True)
    ]
    unnamed = "".join(chr(0x100 + axis) for axis in range(max(spans)))
    words = [
        w.replace("...", unnamed[len(unnamed) - n :]) for w, n in zip(words, spans, strict=True)
    ]
    once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
    wanted = wanted.replace("...", unnamed) if arrow else unnamed + "".join(once)
    fits = all(len(word) == x.rank for x, word in zip(data, words, strict=True))
    fits = fits and len(set(wanted)) == len(wanted) and set(wanted) <= set("".join(words))
    require(fits, f"{subscripts!r} must name each axis of each input, and of the result only once")
    term, *others = _without_broadcasts(list(map(_without_repeats, data, words)))
    for at, other in enumerate(others, 1):
        term = _multiplied(term, other, wanted + "".join(word for _, word in others[at:]))
    return _arranged(term, wanted)
