"""What the two kernels of attention share: the tiles, their packing, and which can be skipped.

A tile of scores has a row for each key and a column for each query. Vectors then run along the
queries, so a softmax never sums across a vector, and keys and values are never transposed.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from refold.codegen.cpu.blocking import ceil_div
from refold.codegen.cpu.tiles import Matrix, Multiply
from refold.codegen.loop_nest import Counters, Kernel, LoopNest, SerialLoop, Statement, Store
from refold.codegen.reader import BufferMap, Reader
from refold.codegen.scalar import (
    Immediate,
    Inside,
    Load,
    Lookup,
    MemRef,
    Reduction,
    Scalar,
    apply,
    convert,
    load,
    select,
)
from refold.ir.attention import TiledAttention
from refold.ir.dtypes import INT32, DType, widened
from refold.ir.graph import Graph, Node, Value
from refold.ir.index import ZERO, Access, Guard, Index, Variable, flatten, undecided
from refold.ir.types import Shape
from refold.target import CpuTarget

MOST_KEYS = 64  # in a tile. The number sets the order of sums, so it follows from the length alone
MOST_QUERIES = 64  # in a tile
BAND = 256  # queries that share one packing of the keys
WAYS = 4  # a column is reduced in so many parts, to hide the latency of each step
MASKED = 1e8  # a bias this far below its row's largest leaves a probability of zero

ALWAYS, NEVER = Guard(ZERO, 1), Guard(ZERO + 1, 1)


class Scratch:
    """An array in a kernel's scratch."""

    def __init__(self, memory: MemRef, shape: Shape) -> None:
        self.memory, self.shape = memory, shape

    def __getitem__(self, place: tuple[Index, ...]) -> Load:
        return load(self.memory, flatten(place, self.shape))

    def set(self, place: tuple[Index, ...], value: Scalar | float) -> Store:
        value = value if isinstance(value, Scalar) else Immediate(value, self.memory.dtype)
        return Store(self.memory, flatten(place, self.shape), value)

    def matrix(self, *outer: Index, turned: bool = False) -> Matrix:
        """Its last two axes."""
        strides = (1, self.shape[-1]) if turned else (self.shape[-1], 1)
        return Matrix(self.memory, flatten((*outer, ZERO, ZERO), self.shape), *strides)


def for_each(
    shape: Shape, stores: Callable[..., Sequence[Store]], *limits: Callable[..., Guard]
) -> LoopNest:
    """`stores`, and each limit, take an index for each axis."""

    def nest(counters: Counters) -> Sequence[Store]:
        place = [counters.count(f"axis{axis}", size) for axis, size in enumerate(shape)]
        counters.guards += [limit(*place) for limit in limits]
        return stores(*place)

    return LoopNest(nest)


def filled(array: Scratch, value: float) -> LoopNest:
    return for_each(array.shape, lambda *place: [array.set(place, value)])


def repeated(loop: Variable, body: Sequence[Statement], *guards: Guard) -> SerialLoop:
    return SerialLoop((loop,), tuple(body), undecided(guards))


class Tiles:
    """A band is some blocks of one head's queries. Each tile of keys meets each block in turn."""

    def __init__(
        self, node: Node, kernel: Kernel, storage: Mapping[Value, BufferMap], target: CpuTarget
    ) -> None:
        assert isinstance(node.op, TiledAttention)
        self.op, self.node, self.kernel, self.storage = node.op, node, kernel, storage
        q, k = node.inputs[:2]
        self.terms, self.dtype, self.target = node.op.terms(node.inputs), widened(q.dtype), target
        self.queries, self.keys = q.shape[1], k.shape[1]

        def padded(width: int) -> float:
            return ceil_div(self.queries, width) * (width + 8)  # a narrow tile does less at a go

        lanes = target.lanes(self.dtype)
        self.width = min(range(2 * lanes, MOST_QUERIES + 1, lanes), key=padded)
        self.tile = Variable("tile", ceil_div(self.keys, MOST_KEYS))
        self.height = ceil_div(self.keys, self.tile.extent * WAYS) * WAYS
        self.band = Variable("band", ceil_div(self.queries, BAND))
        self.block = Variable("block", ceil_div(self.queries, self.band.extent * self.width))

        self.sample, self.key_head = Variable("sample", q.shape[0]), Variable("kv", k.shape[2])
        self.member = Variable("member", q.shape[2] // k.shape[2])  # of the heads that share keys
        self.head = self.key_head.index * self.member.extent + self.member.index
        self._live = self._find_live_tiles() if self._read_by(self.op.score) else None

    def private(self, *shape: int, dtype: DType | None = None) -> Scratch:
        return Scratch(self.kernel.private(dtype or self.dtype, math.prod(shape)), shape)

    def query(self, column: Index, block: Index | None = None) -> Index:
        blocks = self.band.index * self.block.extent + (
            self.block.index if block is None else block
        )
        return blocks * self.width + column

    def key(self, row: Index) -> Index:
        return self.tile.index * self.height + row

    def only_inside(self, row: Index, column: Index, x: Scalar, outside: float) -> Scalar:
        guards = Guard(self.key(row), self.keys), Guard(self.query(column), self.queries)
        return select(Inside(undecided(guards)), x, outside) if undecided(guards) else x

    def read(self, x: Value, *place: Index, outside: float = 0) -> Scalar:
        """An axis of size 1 repeats."""
        place = tuple(at if size > 1 else ZERO for at, size in zip(place, x.shape, strict=True))
        source = Access(place, tuple(map(Guard, place, x.shape)))
        return Reader(self.storage).read_or(outside, x, source)

    def write(self, y: Value, place: tuple[Index, ...], value: Scalar) -> Store:
        return Store(self.storage[y].buffer, flatten(place, y.shape), convert(value, y.dtype))

    # Packing. What lies past the end of an axis is zero.

    def packed_queries(self, x: Value, turned: bool) -> tuple[Scratch, LoopNest]:
        """The band's part, as [block, query, element], or with the last two `turned`."""
        sizes = (x.shape[3], self.width) if turned else (self.width, self.whole_vectors(x))
        packed = self.private(self.block.extent, *sizes)

        def stores(block: Index, *place: Index) -> list[Store]:
            column, element = place[::-1] if turned else place
            found = self._element(x, self.query(column, block), self.head, element)
            return [packed.set((block, *place), found)]

        return packed, for_each(packed.shape, stores)

    def packed_keys(self, x: Value) -> tuple[Scratch, LoopNest]:
        packed = self.private(self.height, x.shape[3])

        def stores(row: Index, element: Index) -> list[Store]:
            found = self._element(x, self.key(row), self.key_head.index, element)
            return [packed.set((row, element), found)]

        return packed, for_each(packed.shape, stores)

    def _element(self, x: Value, at: Index, head: Index, element: Index) -> Scalar:
        guards = Guard(at, x.shape[1]), Guard(element, x.shape[3])
        source = Access((self.sample.index, at, head, element), guards)
        return convert(Reader(self.storage).read_or(0, x, source), self.dtype)

    def whole_vectors(self, x: Value) -> int:
        lanes = self.target.lanes(self.dtype)
        return ceil_div(x.shape[3], lanes) * lanes

    def unpacked_queries(self, y: Value, element: Callable[..., Scalar]) -> list[LoopNest]:
        """Stores the band's part of `y`, given by (block, element, query)."""
        rows = self.private(self.block.extent, self.width, y.shape[3])

        def turn(block: Index, at: Index, column: Index) -> list[Store]:
            return [rows.set((block, column, at), element(block, at, column))]

        def copy(block: Index, column: Index, at: Index) -> list[Store]:
            place = self.sample.index, self.query(column, block), self.head, at
            return [self.write(y, place, rows[block, column, at])]

        return [
            for_each((self.block.extent, y.shape[3], self.width), turn),
            for_each(rows.shape, copy, lambda b, c, _: Guard(self.query(c, b), self.queries)),
        ]

    def multiply(self, a: Matrix, b: Matrix, c: Matrix, sizes: Shape, adds: bool) -> list[Multiply]:
        """`sizes` are the rows, the depth and the columns."""
        rows, depth, columns = sizes
        found, panel = [], self.target.panel(self.dtype, columns)
        for at in range(0, columns, panel):
            right, out = (x._replace(offset=x.offset + at) for x in (b, c))
            width = min(panel, columns - at)
            found.append(Multiply(a, right, out, rows, width, depth, NEVER if adds else ALWAYS))
        return found

    # Masks, biases and dropout

    def _read_by(self, *functions: Graph) -> list[int]:
        numbers = range(-len(self.terms), 0)
        return [n for n in numbers if any(f.readers[f.parameters[n]] for f in functions)]

    def packed_terms(self, *functions: Graph) -> tuple[Callable[..., Scalar], list[LoopNest]]:
        """Packs a tile's part of the terms that these read. Also gives what evaluates one of the
        functions, from a row, a column and its first arguments."""

        def pack(term: Value) -> tuple[Scratch, LoopNest]:
            sizes = zip((self.height, self.width), term.shape[:1:-1], strict=True)
            packed = self.private(*[n if own > 1 else 1 for n, own in sizes], dtype=term.dtype)

            def stores(row: Index, column: Index) -> list[Store]:
                place = self.sample.index, self.head, self.query(column), self.key(row)
                return [packed.set((row, column), self.read(term, *place))]

            return packed, for_each(packed.shape, stores)

        packs = {number: pack(self.terms[number]) for number in self._read_by(*functions)}

        def evaluate(function: Graph, row: Index, column: Index, *first: Scalar) -> Scalar:
            reader = Reader({})
            reader.at_hand.update(zip(function.parameters, first, strict=False))
            for number, (packed, _) in packs.items():
                rows, columns = packed.shape
                place = row * (rows > 1), column * (columns > 1)
                reader.at_hand[function.parameters[number]] = packed[place]
            return reader.read(function.results[0], ())

        return evaluate, [nest for _, nest in packs.values()]

    def reduced(self, function: str, tile: Scratch, parts: Scratch) -> LoopNest:
        """Reduces the rows of a tile to the `WAYS` rows of `parts`."""
        start = Immediate(0 if function == "add" else -math.inf, self.dtype)
        size = math.prod(parts.shape)

        def stores(counters: Counters) -> list[Store]:
            at = counters.count("column", size)
            step, loops = counters.reduction_over("step", self.height // WAYS)
            term = load(tile.memory, step * size + at)
            total = Reduction(function, start, tuple(loops), (term,), False, self.dtype)
            return [Store(parts.memory, at, total)]

        return LoopNest(stores)

    def combined(self, function: str, parts: Scratch, column: Index, first: Scalar) -> Scalar:
        for way in range(WAYS):
            first = apply(function, first, parts[ZERO + way, column])
        return first

    def _find_live_tiles(self) -> Scratch:
        """Adds a phase that marks each tile that is not wholly masked, once for all the samples
        and heads that have the same mask."""
        shapes = [self.terms[number].shape for number in self._read_by(self.op.score)]
        by_sample, by_head = (any(shape[axis] > 1 for shape in shapes) for axis in (0, 1))
        owners = [self.sample] * by_sample + [self.key_head, self.member] * by_head
        self._grid = grid = (*owners, self.band, self.block)
        shape = (*[axis.extent for axis in grid], self.tile.extent)
        live = Scratch(self.kernel.shared(INT32, math.prod(shape)), shape)

        evaluate, pack = self.packed_terms(self.op.score)
        biases, parts = self.private(self.height, self.width), self.private(WAYS, self.width)
        highest, best = self.private(self.tile.extent, self.width), self.private(self.width)

        def bias(row: Index, column: Index) -> list[Store]:
            found = evaluate(self.op.score, row, column, Immediate(0, self.dtype))
            found = select(apply("equal", found, found), found, math.inf)
            return [biases.set((row, column), self.only_inside(row, column, found, -math.inf))]

        def note(column: Index) -> list[Store]:
            found = self.combined("larger", parts, column, parts[ZERO, column])
            return [
                highest.set((self.tile.index, column), found),
                best.set((column,), apply("larger", best[column,], found)),
            ]

        def mark(counters: Counters) -> list[Store]:
            tile, column = counters.count("other", self.tile.extent), Variable("lanes", self.width)
            own = highest[tile, column.index]
            is_far = own - best[column.index,] < -MASKED
            counts = select(apply("bit_or", is_far, apply("equal", own, -math.inf)), 0, one)
            total = Reduction("maximum", Immediate(0, INT32), (column,), (counts,), True, INT32)
            return [live.set((*[axis.index for axis in grid], tile), total)]

        one = Immediate(1, INT32)
        each = [*pack, for_each(biases.shape, bias), self.reduced("larger", biases, parts)]
        search = repeated(self.tile, [*each, for_each(best.shape, note)])
        self.kernel.add_phase(grid, [filled(best, -math.inf), search, LoopNest(mark)])
        return live

    def over_tiles(
        self,
        before: Sequence[Statement],
        body: Sequence[Statement],
        after: Sequence[Statement] = (),
    ) -> SerialLoop:
        """For each tile of keys that the band sees: `before`, `body` for each block that sees it,
        and `after`."""
        exists = Guard(self.query(ZERO), self.queries)
        blocks = repeated(self.block, body, exists, *self._any_sees([self.block.index]))
        every = [ZERO + block for block in range(self.block.extent)]
        return repeated(self.tile, [*before, blocks, *after], *self._any_sees(every))

    def _any_sees(self, blocks: Sequence[Index]) -> list[Guard]:
        if self._live is None:
            return []
        band = [axis.index for axis in self._grid[:-1]]
        first, *others = [self._live[*band, block, self.tile.index] for block in blocks]
        seen: Scalar = first
        for other in others:
            seen = apply("bit_or", seen, other)
        return [Guard(Lookup(seen, 2, len(blocks)).index - 1, 1)]
