"""Finds where each value is needed, going backwards from the results, which are needed whole."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from refold.ir import elementwise as ew
from refold.ir.attention import Attention, TiledAttention
from refold.ir.contractions import Conv, Convolution, ConvWeightGradient, MatMul
from refold.ir.graph import Graph, Kind, Node, Value
from refold.ir.indexing import Gather
from refold.ir.reductions import Reduce
from refold.ir.types import replaced
from refold.ir.views import Concat, Pad, Reshape, Slice
from refold.passes.rows.arrays import MaskArrays
from refold.passes.rows.layouts import (
    STATISTICS,
    channels_first,
    from_tokens,
    keys_of_samples,
    pixel_axes,
    to_tokens,
)
from refold.passes.rows.masks import (
    ALL,
    NONE,
    Mask,
    along,
    axes_of,
    both,
    either,
    moved,
    same_axes,
    to_input,
)


class Read(NamedTuple):
    """How a node reads an input."""

    touched: Mask  # the elements that reach a needed result
    wanted: Mask  # those whose values matter. Zeros will do for the rest


class Skip(NamedTuple):
    """The rows of a contraction that count, in the terms of `MaskedContraction`."""

    mask: Mask
    shape: tuple[int, ...]
    depth: bool = False


class Demand:
    """What is `needed` of each value, what each node `reads`, and what heavy nodes leave out."""

    def __init__(self, graph: Graph, supports: Mapping[Value, Mask], arrays: MaskArrays) -> None:
        self.needed: dict[Value, Mask] = defaultdict(lambda: NONE)
        self.reads: dict[Node, list[Read]] = {}
        self.skips: dict[Node, Skip] = {}
        self.tokens: dict[Node, tuple[Mask, Mask]] = {}  # the live queries and keys
        self._supports, self._arrays = supports, arrays
        self.results = [self._read(y, ALL, ALL) for y in graph.results]
        for node in reversed(graph.nodes):
            touched = self._touched(node)
            wanted = self._wanted(node, touched)
            self.reads[node] = list(map(self._read, node.inputs, touched, wanted))

    def _read(self, x: Value, touched: Mask, wanted: Mask) -> Read:
        wanted = both(wanted, self._supports[x])
        self.needed[x] = either(self.needed[x], wanted)
        return Read(touched, wanted)

    def _wanted(self, node: Node, touched: Sequence[Mask]) -> Sequence[Mask]:
        """A factor does not matter where the other is zero."""
        is_product = isinstance(node.op, Reduce) or node.op == ew.multiply
        if not (is_product and len(node.inputs) == 2):
            return touched
        others = [both(self._supports[x], self._arrays.nonzero(x)) for x in node.inputs[::-1]]
        return list(map(both, touched, others))

    def _touched(self, node: Node) -> Sequence[Mask]:
        """For each input, covers the elements that the needed ones of the outputs depend on."""
        op, inputs, y, arrays = node.op, node.inputs, node.outputs[0], self._arrays
        if op.kind is Kind.HOST or not all(x.size for x in (*inputs, y)):
            return [ALL] * len(inputs)
        needed = self.needed[y]
        match op:
            case ew.select:
                condition = arrays.condition(inputs[0])
                return needed, both(needed, condition.mask), both(needed, condition.otherwise.mask)
            case ew.Pointwise() | Reshape():
                return [needed] * len(inputs)
            case Slice() if op.step > 0:
                after = inputs[0].shape[op.axis] - 1 - op.last
                back = Pad(op.axis, op.start, after, op.step - 1)
                return [arrays.padded(needed, y.shape, inputs[0].shape, back)]
            case Pad():
                inside = Slice(op.axis, op.before, inputs[0].shape[op.axis], op.gap + 1)
                return [arrays.sliced(needed, y.shape, inputs[0].shape, inside)]
            case Concat():
                return self._of_pieces(op, node)
            case Gather():
                picked = arrays.picked(inputs[1], op.axis, inputs[0].shape)
                return both(to_input(needed, node, 0), picked), needed
            case MatMul(kind=Kind.CONTRACTION):
                return self._of_product(node)
            case Convolution():
                return [ALL, ALL] if op.mixes_pixels else self._of_convolution(op, node)
            case TiledAttention():
                return self._of_attention(op, node)
        if len(node.outputs) > 1 or op.kind is Kind.CONTRACTION:
            return [ALL] * len(inputs)
        return [to_input(needed, node, position) for position in range(len(inputs))]

    def _of_pieces(self, op: Concat, node: Node) -> list[Mask]:
        y, start, found = node.outputs[0], 0, []
        for piece in node.inputs:
            place = Slice(op.axis, start, piece.shape[op.axis])
            found.append(self._arrays.sliced(self.needed[y], y.shape, piece.shape, place))
            start += place.count
        return found

    def _of_product(self, node: Node) -> Sequence[Mask]:
        (a, b), y = node.inputs, node.outputs[0]
        batch, rows, columns = same_axes(range(y.rank - 2)), y.rank - 2, y.rank - 1
        shape, with_rows = replaced(b.shape, columns, 1), batch | {rows: rows}
        terms = both(
            moved(self._supports[a], a.shape, shape, batch | {columns: rows}),
            moved(self._supports[b], b.shape, shape, with_rows),
        )
        if rows in axes_of(terms, shape):
            self.skips[node] = Skip(terms, shape, depth=True)
            in_a = moved(terms, shape, a.shape, batch | {rows: columns})
            return in_a, moved(terms, shape, b.shape, with_rows)
        shape = replaced(y.shape, columns, 1)
        live = moved(self.needed[y], y.shape, shape, with_rows)
        if live != ALL:
            self.skips[node] = Skip(live, shape)
        return moved(live, shape, a.shape, with_rows), moved(live, shape, b.shape, batch)

    def _of_convolution(self, op: Convolution, node: Node) -> Sequence[Mask]:
        (a, b), y, arrays = node.inputs, node.outputs[0], self._arrays
        places = same_axes([0, *op.window.axes])
        if isinstance(op, ConvWeightGradient):
            shape = replaced(b.shape, 1, 1)
            terms = moved(self._supports[b], b.shape, shape, places)
            if terms != ALL:
                self.skips[node] = Skip(terms, shape, depth=True)
            images = arrays.under_windows(terms, shape, a.shape, op.window)
            return images, moved(terms, shape, b.shape, places)
        stored = pixel_axes(node)
        shape = tuple(n if axis in stored.values() else 1 for axis, n in enumerate(y.shape))
        live = moved(self.needed[y], y.shape, shape, same_axes(stored.values()))
        if live != ALL:
            self.skips[node] = Skip(live, shape)
        rows = moved(live, shape, channels_first(node), {new: old for old, new in stored.items()})
        spread = arrays.under_windows if isinstance(op, Conv) else arrays.over_pixels
        return spread(rows, channels_first(node), a.shape, op.window), along(live, shape, [])

    def _of_attention(self, op: TiledAttention, node: Node) -> Sequence[Mask]:
        q, k, v, *rest = node.inputs
        first, *outputs = node.outputs
        queries, keys, others = to_tokens(self.needed[first], first), NONE, []
        if isinstance(op, Attention):
            masks = [to_tokens(self.needed[y], y, STATISTICS) for y in outputs]
            queries = reduce(either, masks, queries)
        else:  # every query with a gradient adds to those of the keys
            dy, *statistics = rest[:4]
            queries = either(queries, to_tokens(self._supports[dy], dy))
            keys = either(*[to_tokens(self.needed[y], y) for y in outputs])
            others = [from_tokens(queries, x, STATISTICS) for x in statistics]
            others.insert(0, from_tokens(queries, dy))
        keys = either(keys, both(self._arrays.seen_keys(node), keys_of_samples(queries, node)))
        self.tokens[node] = queries, keys
        terms = [ALL] * len(op.terms(node.inputs))
        return [*map(from_tokens, (queries, keys, keys), (q, k, v)), *others, *terms]
