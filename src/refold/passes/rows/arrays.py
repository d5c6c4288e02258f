"""Between masks and the graph: the masks that its conditions give, and the arrays that hold masks.

A flag's array is always *light*: the forward pass can compute it from its arguments before any
contraction. So a mask is ready in time for every kernel that it concerns.

Masks are made between `Unsliced` copies, and so ahead of any loop that streaming makes. Inside one,
they would cut it in two, or have it import what the samples share, such as a causal triangle.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

from refold.ir.attention import TiledAttention, elementwise, pairs_shape
from refold.ir.contractions import Convolution, MatMul
from refold.ir.dtypes import BOOL, FLOAT32, INT32
from refold.ir.elementwise import (
    Cast,
    bit_and,
    bit_or,
    cast,
    maximum,
    minimum,
    not_equal,
)
from refold.ir.graph import Graph, Kind, Node, Primitive, Stage, Value
from refold.ir.indexing import Scatter
from refold.ir.masked import Unsliced
from refold.ir.reductions import reduce_max, reduce_sum
from refold.ir.step import Step
from refold.ir.types import Shape, replaced
from refold.ir.views import (
    Broadcast,
    Fill,
    Pad,
    Reshape,
    Slice,
    Transpose,
    Widen,
    broadcast,
    full,
    reshape,
    transpose,
)
from refold.ir.windows import Col2Im, Unfold, Window
from refold.passes.rows.masks import (
    ALL,
    LARGEST_MASK,
    NONE,
    Digit,
    Flag,
    Mask,
    axes_of,
    both,
    digits_of,
    flag_of,
    implies,
    moved,
    only,
    same_axes,
    to_output,
)

FEW = 4  # picking rows gives a mask only if it takes no more than one in so many
MOST_PRODUCT = 2.0**64  # of a query and a key. A mask must hide a key even from such a product
UNDERFLOW = -750  # the exponential of anything lower is zero, even in float64


class Condition(NamedTuple):
    """Covers the true elements of an array of bools."""

    mask: Mask
    is_exact: bool

    @property
    def otherwise(self) -> "Condition":
        """Covers the false elements."""
        flags = [flag for clause in self.mask for flag in clause]
        if self.is_exact and len(flags) == 1:
            return Condition(only(flags[0].opposite), True)
        return Condition(ALL, False)


class MaskArrays:
    """Makes the masks of one step. Equal requests give the same arrays, and so equal masks."""

    def __init__(self, step: Step) -> None:
        arguments = step.arguments
        self._light = {*arguments.inputs, *filter(None, [arguments.key]), *step.constant_parameters}
        for node in step.graph.nodes:
            is_cheap = node.op.kind in (Kind.VIEW, Kind.ELEMENTWISE, Kind.LOOP_NEST)
            if is_cheap and node.origin.stage is Stage.FORWARD and self._light >= {*node.inputs}:
                self._light.update(node.outputs)
        self._most_rows = min(max(map(_rows, step.graph.nodes)), LARGEST_MASK)
        self._made: dict[tuple[object, ...], Value] = {}
        self.condition = cache(self._condition)
        self.array = cache(self._array)
        self._stored = cache(self._store)

    def _once(self, function: Callable[..., Value], *arguments: object) -> Value:
        if (key := (function, *arguments)) not in self._made:
            self._made[key] = function(*arguments)
        return self._made[key]

    def _is_flag(self, x: Value) -> bool:
        return x in self._light and 0 < x.size <= self._most_rows

    # From the graph to masks

    def _condition(self, x: Value) -> Condition:
        op, inputs = x.op, x.node.inputs
        if isinstance(op, Fill):
            return Condition(ALL if op.value else NONE, True)
        if isinstance(op, Reshape):
            return self.condition(inputs[0])
        if isinstance(op, Broadcast | Transpose):
            mask, is_exact = self.condition(inputs[0])
            found = to_output(mask, x.node, 0)
            return Condition(found, is_exact and [*map(len, found)] == [*map(len, mask)])
        if op == bit_and:
            a, b = map(self.condition, inputs)
            found = both(a.mask, b.mask)
            return Condition(found, a.is_exact and b.is_exact and implies(found, b.mask))
        return Condition(only(flag_of(x)), True) if self._is_flag(x) else Condition(ALL, False)

    def nonzero(self, x: Value) -> Mask:
        """Covers the nonzero elements of a factor that is a mask in all but type."""
        op, inputs = x.op, x.node.inputs
        if isinstance(op, Reshape | Widen):
            return self.nonzero(inputs[0])
        if isinstance(op, Broadcast | Transpose):
            return to_output(self.nonzero(inputs[0]), x.node, 0)
        if x.dtype == BOOL:
            return self.condition(x).mask
        if isinstance(op, Cast):
            return self.nonzero(inputs[0])
        if x.dtype.kind != "f" and self._is_flag(x) and not isinstance(op, Fill):
            return only(flag_of(self._once(not_equal, x, 0)))
        return ALL

    # Through what moves elements along an axis. Each takes a mask of a value of the shape `old`,
    # and gives one for the shape `new`.

    def sliced(self, mask: Mask, old: Shape, new: Shape, op: Slice) -> Mask:
        return self._through(mask, old, new, [op.axis], op)

    def padded(self, mask: Mask, old: Shape, new: Shape, op: Pad) -> Mask:
        takes_few = op.axis < len(old) - 1 and FEW * old[op.axis] <= new[op.axis]
        return self._through(mask, old, new, [op.axis], op, always=takes_few)

    def under_windows(self, mask: Mask, old: Shape, new: Shape, window: Window) -> Mask:
        """From some windows to the pixels that they cover."""
        sizes = tuple(new[axis] for axis in window.axes)
        return self._through(mask, old, new, window.axes, _covered, window, sizes)

    def over_pixels(self, mask: Mask, old: Shape, new: Shape, window: Window) -> Mask:
        """From some pixels to the windows that touch them."""
        return self._through(mask, old, new, window.axes, _touching, window)

    def _through(
        self,
        mask: Mask,
        old: Shape,
        new: Shape,
        axes: Sequence[int],
        function: Callable[..., Value],
        *settings: object,
        always: bool = False,
    ) -> Mask:
        """Applies a function that changes some axes to the array of a mask that varies on them."""
        shared = [axis for axis in range(len(old)) if axis not in axes and old[axis] == new[axis]]
        found = moved(mask, old, new, same_axes(shared))
        mask = moved(mask, old, old, same_axes([*shared, *axes]))
        varying = axes_of(mask, old)
        if varying.isdisjoint(axes) and not always:
            return found
        varying = {*axes} if varying.isdisjoint(axes) else varying | {*axes}
        small = tuple(size if axis in varying else 1 for axis, size in enumerate(old))
        given = self.array(moved(mask, old, small, same_axes(varying)), small)
        return both(found, self._spread(self._once(function, given, *settings), new))

    def _spread(self, array: Value, shape: Shape) -> Mask:
        """The mask of an array that broadcasts to that shape."""
        if not 0 < array.size <= self._most_rows:
            return ALL
        return moved(only(flag_of(array)), array.shape, shape, same_axes(range(array.rank)))

    def picked(self, indices: Value, axis: int, shape: Shape) -> Mask:
        """Covers the elements of a value of that shape that a gather reads."""
        if axis == len(shape) - 1 or FEW * indices.shape[axis] > shape[axis]:
            return ALL
        small = indices.node.inputs[0] if isinstance(indices.op, Broadcast) else indices
        if small not in self._light:
            return ALL
        return self._spread(self._once(_hit, small, axis, shape[axis]), shape)

    def seen_keys(self, node: Node) -> Mask:
        """Covers the keys that any query of an attention sees, as a mask of [batch, keys]."""
        op = node.op
        assert isinstance(op, TiledAttention)
        pairs = zip(op.score.parameters[1:], op.terms(node.inputs), strict=True)
        read = {scalar: term for scalar, term in pairs if op.score.readers[scalar]}
        if not self._light >= {*read.values()} or not any(map(_may_pad, read.values())):
            return ALL
        score = Graph((op.score.parameters[0], *read), op.score.results)
        if (key := (repr(score), *read.values())) not in self._made:
            self._made[key] = _seen(score, list(read.values()))
        batch, _, _, keys = pairs_shape(*node.inputs[:2])
        return self._spread(self._made[key], (batch, keys))

    # From masks to the graph

    def _array(self, mask: Mask, shape: Shape) -> Value:
        """The mask as bools of that shape: a view of a small, stored array."""
        if mask in (ALL, NONE):
            return full(shape, mask == ALL, BOOL)
        sizes, is_varying = _cut(math.prod(shape), digits_of(mask))
        small = tuple(size if varies else 1 for size, varies in zip(sizes, is_varying, strict=True))
        stored = self._stored(moved(mask, sizes, small, same_axes(range(len(sizes)))))
        return reshape(broadcast(reshape(stored, small), sizes), shape)

    def _store(self, mask: Mask) -> Value:
        """Evaluates a mask that varies on every digit of its value."""
        digits = digits_of(mask)
        clauses = sorted(
            (sorted(clause, key=_age) for clause in mask), key=lambda x: [*map(_age, x)]
        )
        found = reduce(
            bit_or, [reduce(bit_and, map(partial(_laid_out, digits), x)) for x in clauses]
        )
        return Unsliced()(reshape(found, (found.size,)))


def _rows(node: Node) -> int:
    """The most elements that a mask of a contraction could have."""
    if isinstance(node.op, MatMul):
        *batch, rows, depth = node.inputs[0].shape
        return math.prod(batch) * max(rows, depth * (node.origin.stage is Stage.BACKWARD))
    if isinstance(node.op, Convolution | TiledAttention):
        x, axis = node.inputs[0], 1 if isinstance(node.op, Convolution) else 3
        return x.size // max(x.shape[axis], 1)
    return 0


def _cut(size: int, digits: Iterable[Digit]) -> tuple[Shape, list[bool]]:
    """A shape of that size with an axis for each digit, and which of its axes those are."""
    axes = []
    for stride, count in digits:
        axes += [(size // (stride * count), False), (count, True)]
        size = stride
    axes = [axis for axis in (*axes, (size, False)) if axis[0] > 1]
    return tuple(count for count, _ in axes), [varies for _, varies in axes]


def _age(flag: Flag) -> tuple[object, ...]:
    """A key that orders flags alike in every process."""
    return flag.array.node.serial, *flag[1:]


def _laid_out(digits: Sequence[Digit], flag: Flag) -> Value:
    """A flag as an array with an axis for each of the digits."""
    axes = [
        axis
        for stride, size in flag.digits
        for axis, digit in enumerate(digits)
        if stride <= digit.stride < stride * size
    ]
    x = Unsliced()(flag.array)
    x = reshape(x if flag.holds else x ^ True, [digits[a].size for a in axes])
    x = transpose(x, sorted(range(len(axes)), key=axes.__getitem__))
    return reshape(x, [digit.size if axis in axes else 1 for axis, digit in enumerate(digits)])


def _covered(windows: Value, window: Window, sizes: Shape) -> Value:
    shape = windows.shape
    for axis, size in zip(window.axes, sizes, strict=True):
        shape = replaced(shape, axis, size)
    taps = broadcast(cast(windows, FLOAT32), (window.taps, *windows.shape))
    return Col2Im(window, shape)(taps) > 0


def _touching(pixels: Value, window: Window) -> Value:
    counts = reduce_sum(Unfold(window)(cast(pixels, FLOAT32)), [0])
    return reshape(counts > 0, counts.shape[1:])


def _hit(indices: Value, axis: int, size: int) -> Value:
    return Scatter(axis, size)(full(indices.shape, 1, INT32), Unsliced()(indices)) > 0


def _may_pad(term: Value) -> bool:
    """Whether a term could hide a key from every query. Positions and triangles do not."""
    batch, _, queries, keys = term.shape
    return keys > 1 and (batch > 1 or (queries == 1 and term.dtype.kind in "bf"))


def _seen(score: Graph, terms: list[Value]) -> Value:
    """Whether any query gives each key a probability above zero, as [batch, keys].

    A score is monotonic in its product, so the two extreme products bound it. A query that sees no
    key at all has NaN or zeros whatever the keys hold, unless its mask is finite.
    """
    shape = tuple(map(max, zip(*[term.shape for term in terms], strict=True)))
    terms = [Unsliced()(term) if 1 in term.shape[2:] else term for term in terms]

    def bound(extreme: Primitive, most: float) -> Value:
        ends = (full(shape, end, score.parameters[0].dtype) for end in (-most, most))
        return extreme(*[elementwise(score, end, *terms) for end in ends])

    # The two bounds share no float, which would be stored for every query and key.
    assured = reduce_max(bound(minimum, 2 * MOST_PRODUCT), [3])
    highest = bound(maximum, MOST_PRODUCT)
    margin = highest - maximum(assured, assured.dtype.lowest)
    is_hidden = reduce_max(margin, [1, 2]) < UNDERFLOW  # which NaN is not
    return reshape(is_hidden ^ True, (shape[0], shape[3]))
