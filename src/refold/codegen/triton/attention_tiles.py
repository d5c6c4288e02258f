"""How attention is cut into tiles on a GPU, and which of those it can skip.

A tile is skipped if each of its probabilities is exactly zero, for any products up to
`MOST_PRODUCT`. As in PyTorch's fused kernels, a NaN in such a tile goes unnoticed.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from refold.codegen.loop_nest import Kernel
from refold.codegen.reader import BufferMap, Reader
from refold.codegen.scalar import MemRef
from refold.codegen.triton.expressions import Computed, PointBlock
from refold.codegen.triton.function import OwnLaunch
from refold.codegen.triton.source import POINTS, Term
from refold.codegen.triton.tiles import WHOLE, Tile, side, store
from refold.ir.attention import UNDERFLOW, TiledAttention
from refold.ir.dtypes import BOOL, FLOAT32, INT32
from refold.ir.graph import Graph, Node, Value
from refold.ir.index import ZERO, Guard, Index, Variable, flatten
from refold.ir.types import power_of_two

LONGEST_SIDE = 64
OPERAND_BYTES = 2**14  # of a tile of queries, keys or values, so that a few fit in shared memory
MOST_PRODUCT = 2.0**100  # which a mask of the lowest float still outweighs


class Tiles:
    """The variables of one attention. A *block* is some queries, and a *tile* some keys."""

    def __init__(self, node: Node, storage: Mapping[Value, BufferMap]) -> None:
        assert isinstance(node.op, TiledAttention)
        self.op, self.storage, self.terms = node.op, storage, node.op.terms(node.inputs)
        q, k, v = node.inputs[:3]
        widest = side(max(q.shape[3], v.shape[3]), 2**30) * q.dtype.itemsize
        most = min(LONGEST_SIDE, OPERAND_BYTES // widest)
        self.row, self.column = (
            Variable("row", side(q.shape[1], most)),
            Variable("column", side(k.shape[1], most)),
        )
        self.block = Variable("block", -(-q.shape[1] // self.row.extent))
        self.tile = Variable("tile", -(-k.shape[1] // self.column.extent))
        self.sample, self.key_head = Variable("sample", q.shape[0]), Variable("kv", k.shape[2])
        self.member = Variable("member", q.shape[2] // k.shape[2])  # of the heads that share keys
        self.head = self.key_head.index * self.member.extent + self.member.index
        self.query = self.block.index * self.row.extent + self.row.index
        self.key = self.tile.index * self.column.extent + self.column.index
        self.query_exists, self.key_exists = (
            Guard(self.query, q.shape[1]),
            Guard(self.key, k.shape[1]),
        )

    def of_queries(self, at: PointBlock, x: Value) -> tuple[Tile, tuple[Index, ...]]:
        """The current block's tile of an array that is shaped like the queries, and its place."""
        element = Variable("element", side(x.shape[3], 2**30))
        place = self.sample.index, self.query, self.head, element.index
        return Tile(at, self.storage, self.row, element), place

    def of_keys(self, at: PointBlock, x: Value) -> tuple[Tile, tuple[Index, ...]]:
        element = Variable("element", side(x.shape[3], 2**30))
        place = self.sample.index, self.key, self.key_head.index, element.index
        return Tile(at, self.storage, self.column, element), place

    def pairs(self, at: PointBlock, keys_first: bool = False) -> Tile:
        """The tile of scores. Each query has a row, unless each key has."""
        axes = (self.column, self.row) if keys_first else (self.row, self.column)
        return Tile(at, self.storage, *axes)

    def term(self, pairs: Tile, x: Value) -> Term:
        """Reads an array that broadcasts to the scores."""
        place = zip((self.sample.index, self.head, self.query, self.key), x.shape, strict=True)
        return pairs.element(x, tuple(at if size > 1 else ZERO for at, size in place))

    def terms_of(self, function: Graph) -> dict[Value, Value]:
        """The terms that a function of scalars reads, by its parameters."""
        parameters = function.parameters[len(function.parameters) - len(self.terms) :]
        return {
            x: term for x, term in zip(parameters, self.terms, strict=True) if function.readers[x]
        }

    def evaluate(self, pairs: Tile, function: Graph, *first: Term) -> Term:
        """Applies one of the attention's functions to these arguments, and the terms."""
        given = dict(zip(function.parameters, first, strict=False))
        given |= {x: self.term(pairs, term) for x, term in self.terms_of(function).items()}
        reader = Reader({})
        reader.at_hand = {x: Computed(term, term.dtype) for x, term in given.items()}
        return pairs.block.value(reader.read(function.results[0], ()))


class LiveTiles:
    """Adds two launches that mark the tiles which count, if the scores have a mask."""

    def __init__(self, tiles: Tiles, kernel: Kernel) -> None:
        self._tiles = t = tiles
        shapes = [term.shape for term in t.terms_of(t.op.score).values()]
        self._is_masked = bool(shapes) and t.tile.extent > 1
        if not self._is_masked:
            return
        # Samples and heads that have the same mask share their marks.
        owners = [t.sample] if any(shape[0] > 1 for shape in shapes) else []
        if any(shape[1] > 1 for shape in shapes):
            owners += t.key_head, t.member
        grid = *owners, t.block, t.tile
        extents = tuple(x.extent for x in grid)
        self._place = flatten([x.index for x in grid], extents)
        self._highest, self._assured = (
            kernel.shared(FLOAT32, math.prod(extents)) for _ in range(2)
        )
        self._marks = kernel.shared(BOOL, math.prod(extents))
        kernel.add_phase(grid, [OwnLaunch(self._bound_scores)])
        kernel.add_phase(grid[:-1], [OwnLaunch(self._mark)])

    @contextmanager
    def loop(self, at: PointBlock, over: Variable) -> Iterator[PointBlock]:
        """Loops over the blocks or the tiles, from the first that counts to the last."""
        if not self._is_masked:
            with at.code.loop(over.extent) as counter:
                yield at.bind(over, counter)
            return
        line, exists = _along(at, over)
        marks, numbers = self._load(line, self._marks, exists), line.index(line.resolve(over.index))
        first = f"tl.reduce(tl.where({marks}, {numbers}, {over.extent}), 0, MINIMUM)"
        last = f"tl.reduce(tl.where({marks}, {numbers} + 1, 0), 0, MAXIMUM)"
        with at.code.loop_between(at.code.let(first, INT32), at.code.let(last, INT32)) as counter:
            yield at.bind(over, counter)

    def _bound_scores(self, at: PointBlock) -> None:
        """Stores the highest score that a tile can have, and one that all its queries are sure to
        reach. A score is monotonic in its product, so the two extreme products bound it."""
        t, code = self._tiles, at.code
        pairs, infinity = t.pairs(at), code.constant(math.inf, FLOAT32)
        ends = (code.constant(end, FLOAT32) for end in (-MOST_PRODUCT, MOST_PRODUCT))
        a, b = (pairs.block.repeated(t.evaluate(pairs, t.op.score, end), WHOLE) for end in ends)
        is_number = code.let(f"({a} == {a}) & ({b} == {b})", BOOL, a)
        high = code.let(f"tl.where({is_number}, tl.maximum({a}, {b}), {infinity})", FLOAT32, a)
        low = code.let(f"tl.where({is_number}, tl.minimum({a}, {b}), -{infinity})", FLOAT32, a)
        high = pairs.only_where([t.query_exists, t.key_exists], high, -math.inf)
        low = pairs.only_where(
            [t.query_exists], pairs.only_where([t.key_exists], low, -math.inf), math.inf
        )
        for buffer, x, combine in (self._highest, high, "MAXIMUM"), (self._assured, low, "MINIMUM"):
            bound = f"tl.reduce(tl.reduce({x}, 1, MAXIMUM), 0, {combine})"
            store(at, buffer, self._place, code.let(bound, FLOAT32))

    def _mark(self, at: PointBlock) -> None:
        """A block ignores a tile whose highest score is far below one that it is sure to reach."""
        code, (line, exists) = at.code, _along(at, self._tiles.tile)
        high, low = (self._load(line, x, exists) for x in (self._highest, self._assured))
        never = code.constant(-math.inf, FLOAT32)
        if inside := line.holds(line.resolve_guards([exists])):
            low = line.apply("select", [inside, low, never], FLOAT32)
        is_negligible = f"{high} - tl.reduce({low}, 0, MAXIMUM) < {UNDERFLOW}"
        if self._tiles.op.empty_is_zero:  # otherwise a row with no finite score is NaN throughout
            is_negligible = f"({is_negligible}) | ({high} == {never})"
        counts = code.let(f"tl.where({is_negligible}, 0, 1)", INT32, high)
        store(line, self._marks, self._place, counts, [exists])

    def _load(self, line: PointBlock, buffer: MemRef, exists: Guard) -> Term:
        return line.repeated(line.load(buffer, line.resolve(self._place), [exists]), POINTS)


def _along(at: PointBlock, variable: Variable) -> tuple[PointBlock, Guard]:
    """A block with a point for each value of the variable, and the guard that a point has one."""
    point = Variable("point", power_of_two(max(variable.extent, 2)))
    numbers = at.code.let(f"tl.arange(0, {point.extent})", INT32, axes=POINTS)
    line = replace(at, shape=(point.extent,), meaning={**at.meaning, variable: point.index})
    return line.bind(point, numbers), Guard(point.index, variable.extent)
