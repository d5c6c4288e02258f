"""What the two kernels of attention share: the tiles and their packing.

A tile of scores has a row for each key and a column for each query. Vectors then run along the
queries, so a softmax never sums across a vector, and keys and values are never transposed.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from refold.codegen.cpu.blocking import ceil_div
from refold.codegen.cpu.halves import MOST_TERMS, SPAN, pack_scaled, scaled_multiply
from refold.codegen.cpu.packing import Block
from refold.codegen.cpu.scratch import ALWAYS, NEVER, Scratch, for_each, reduction, repeated
from refold.codegen.cpu.tiles import Matrix, Multiply
from refold.codegen.loop_nest import Kernel, LoopNest, Statement, Store
from refold.codegen.reader import BufferMap, Reader
from refold.codegen.scalar import (
    Inside,
    Scalar,
    apply,
    convert,
    holds,
    load,
    select,
)
from refold.ir.attention import TiledAttention
from refold.ir.dtypes import DType, widened
from refold.ir.graph import Graph, Node, Value
from refold.ir.index import ZERO, Access, Guard, Index, Variable, flatten, undecided
from refold.ir.types import Shape
from refold.ir.views import Fill
from refold.target import CpuTarget

MOST_KEYS = 64  # in a tile. The number sets the order of sums, so it follows from the length alone
MOST_QUERIES = 64  # in a tile
MOST_RAGGED_QUERIES = 32  # where rows are padded, so that a row's last tile wastes less
BAND = 256  # queries that share one packing of the keys
PARTIALS = 4  # a column is reduced in so many parts, to hide the latency of each step


class DotProducts(NamedTuple):
    """The statements that multiply keys by queries, by how often they run."""

    each_band: list[Statement]
    each_tile: list[Statement]
    each_block: list[Statement]


class Tiles:
    """The sizes and loops of one attention kernel, and the packing of its operands.

    A band is some blocks of one head's queries. Each tile of keys meets each block in turn.
    """

    def __init__(
        self, node: Node, kernel: Kernel, storage: Mapping[Value, BufferMap], target: CpuTarget
    ) -> None:
        assert isinstance(node.op, TiledAttention)
        self.op, self.node, self.kernel, self.storage = node.op, node, kernel, storage
        q, k = node.inputs[:2]
        self.terms = node.op.terms(node.inputs)
        self.dtype = widened(q.dtype)
        self.target = target
        self.queries, self.keys = q.shape[1], k.shape[1]

        def padded(width: int) -> float:
            return ceil_div(self.queries, width) * (width + 8)  # a narrow tile does less at a go

        lanes = target.lanes(self.dtype)
        is_ragged = self.op.skips_rows and not isinstance(self.terms[-1].op, Fill)
        most = MOST_RAGGED_QUERIES if is_ragged else MOST_QUERIES
        widths = list(range(2 * lanes, most + 1, lanes))
        if self.op.rounds:  # integers are packed in whole panels
            widths = [width for width in widths if width % target.panel(self.dtype, width) == 0]
        self.width = min(widths, key=padded)
        self.tile = Variable("tile", ceil_div(self.keys, MOST_KEYS))
        self.height = ceil_div(self.keys, self.tile.extent * PARTIALS) * PARTIALS
        self.band = Variable("band", ceil_div(self.queries, BAND))
        self.block = Variable("block", ceil_div(self.queries, self.band.extent * self.width))

        self.sample, self.key_head = Variable("sample", q.shape[0]), Variable("kv", k.shape[2])
        self.member = Variable("member", q.shape[2] // k.shape[2])  # of the heads that share keys
        self.head = self.key_head.index * self.member.extent + self.member.index
        if self.op.skips_rows:
            self._mark_live_rows()

    # Dead rows. Each method gives no guard if the attention has none.

    def _mark_live_rows(self) -> None:
        """Adds the phase that notes which blocks of queries and tiles of keys have a live row."""
        sample, blocks = self.sample.index, self.band.extent * self.block.extent

        def marked(
            count: int, size: int, is_live: Callable[[Index], list[Guard]]
        ) -> tuple[Scratch, LoopNest]:
            marks = Scratch.new(self.kernel.shared, self.dtype, self.sample.extent, count)

            def stores(at: Index) -> list[Store]:
                def each(row: Index) -> Scalar:
                    return convert(Inside(tuple(is_live(at * size + row))), self.dtype)

                return [marks.set((sample, at), reduction("larger", (size,), each))]

            return marks, for_each((count,), stores)

        self._live_blocks, mark_blocks = marked(blocks, self.width, self.live_query)
        self._live_tiles, mark_tiles = marked(self.tile.extent, self.height, self.live_key)
        self.kernel.add_phase([self.sample], [mark_blocks, mark_tiles])

    def live_blocks(self, *blocks: Index) -> list[Guard]:
        """The guard that one of these blocks of the current band has a live query."""
        return self.live_blocks_of_sample(
            *[self.band.index * self.block.extent + x for x in blocks]
        )

    def live_blocks_of_sample(self, *blocks: Index) -> list[Guard]:
        if not self.op.skips_rows:
            return []
        first, *others = [self._live_blocks[self.sample.index, block] for block in blocks]
        return [holds(apply("less", 0, sum(others, first)), "block")]

    def live_band(self) -> list[Guard]:
        return self.live_blocks(*[ZERO + block for block in range(self.block.extent)])

    def live_tile(self, tile: Index) -> list[Guard]:
        if not self.op.skips_rows:
            return []
        return [holds(apply("less", 0, self._live_tiles[self.sample.index, tile]), "tile")]

    def for_live_blocks(
        self, shape: Shape, stores: Callable[..., Sequence[Store]], *limits: Callable[..., Guard]
    ) -> LoopNest:
        """As `for_each`, over a shape whose first axis counts the band's blocks."""
        if self.op.skips_rows:
            limits = (*limits, lambda block, *_: self.live_blocks(block)[0])
        return for_each(shape, stores, *limits)

    def private(self, *shape: int, dtype: DType | None = None) -> Scratch:
        """Allocates an array in each thread's scratch."""
        return Scratch.new(self.kernel.private, dtype or self.dtype, *shape)

    def query(self, column: Index, block: Index | None = None) -> Index:
        """The number of the query in a column of a block, by default the current one."""
        if block is None:
            block = self.block.index
        return (self.band.index * self.block.extent + block) * self.width + column

    def key(self, row: Index) -> Index:
        """The number of the key in a row of the current tile."""
        return self.tile.index * self.height + row

    def only_inside(self, row: Index, column: Index, x: Scalar, outside: float) -> Scalar:
        """Gives `x` where the tile's key and query both exist, and `outside` in its padding."""
        guards = Guard(self.key(row), self.keys), Guard(self.query(column), self.queries)
        return select(Inside(undecided(guards)), x, outside) if undecided(guards) else x

    def read(
        self, x: Value, *place: Index, outside: float = 0, guards: Sequence[Guard] = ()
    ) -> Scalar:
        """Reads an element of `x`, repeating any axis of size 1."""
        place = tuple(at if size > 1 else ZERO for at, size in zip(place, x.shape, strict=True))
        source = Access(place, (*map(Guard, place, x.shape), *guards))
        return Reader(self.storage).read_or(outside, x, source)

    def live_query(self, at: Index) -> list[Guard]:
        """The guard that a query of the current sample is live, if some may not be."""
        return self._is_live(-2, at, ZERO)

    def live_key(self, at: Index) -> list[Guard]:
        return self._is_live(-1, ZERO, at)

    def _is_live(self, term: int, query: Index, key: Index) -> list[Guard]:
        if not self.op.skips_rows:
            return []
        mask = self.terms[term]
        exists = Guard(query + key, mask.shape[2] * mask.shape[3])  # also if the axis has size 1
        found = self.read(mask, self.sample.index, ZERO, query, key, guards=[exists])
        return [holds(found, f"live{term}")]

    def write(self, y: Value, place: tuple[Index, ...], value: Scalar) -> Store:
        return Store(self.storage[y].buffer, flatten(place, y.shape), convert(value, y.dtype))

    # Packing. What lies past the end of an axis is zero, and so is a dead row.

    def packed_queries(self, x: Value, transposed: bool) -> tuple[Scratch, LoopNest]:
        """Packs the band's part as [block, query, element], or with the last two `transposed`."""
        sizes = (x.shape[3], self.width) if transposed else (self.width, self.padded_width(x))
        packed = self.private(self.block.extent, *sizes)

        def stores(block: Index, *place: Index) -> list[Store]:
            column, element = place[::-1] if transposed else place
            found = self.of_query(x, self.query(column, block), self.head, element)
            return [packed.set((block, *place), found)]

        return packed, self.for_live_blocks(packed.shape, stores)

    def packed_keys(self, x: Value) -> tuple[Scratch, LoopNest]:
        """An array for the current tile's keys or values, and the loop nest that fills it."""
        packed = self.private(self.height, x.shape[3])

        def stores(row: Index, element: Index) -> list[Store]:
            found = self.of_key(x, self.key(row), self.key_head.index, element)
            return [packed.set((row, element), found)]

        return packed, for_each(packed.shape, stores)

    def of_query(self, x: Value, at: Index, head: Index, element: Index) -> Scalar:
        """Reads one element of the current sample's queries, or of its result's gradient."""
        return self._element(x, at, head, element, self.live_query(at))

    def of_key(self, x: Value, at: Index, head: Index, element: Index) -> Scalar:
        """Reads one element of the current sample's keys or values."""
        return self._element(x, at, head, element, self.live_key(at))

    def _element(
        self, x: Value, at: Index, head: Index, element: Index, live: list[Guard]
    ) -> Scalar:
        guards = Guard(at, x.shape[1]), Guard(element, x.shape[3]), *live
        source = Access((self.sample.index, at, head, element), guards)
        return convert(Reader(self.storage).read_or(0, x, source), self.dtype)

    def padded_width(self, x: Value) -> int:
        """Rounds the last axis up to a multiple of the vector's lanes."""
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
            self.for_live_blocks((self.block.extent, y.shape[3], self.width), turn),
            self.for_live_blocks(
                rows.shape, copy, lambda b, c, _: Guard(self.query(c, b), self.queries)
            ),
        ]

    def multiply(
        self, a: Matrix, b: Matrix, c: Matrix, sizes: Shape, adds: bool
    ) -> list[Statement]:
        """The statements for c = a @ b, or c += a @ b. `sizes` are the rows, depth and columns."""
        rows, depth, columns = sizes
        found: list[Statement] = []
        panel, fresh = self.target.panel(self.dtype, columns), NEVER if adds else ALWAYS
        for at in range(0, columns, panel):
            part, out = (x._replace(offset=x.offset + at) for x in (b, c))
            width = min(panel, columns - at)
            found.append(Multiply(a, part, out, rows, width, depth, fresh))
        return found

    def dot_products(self, keys: Scratch, queries: Scratch, tile: Scratch) -> DotProducts:
        """Fills a tile from packed keys and transposed queries, in integers if that is permitted.

        These factors serve many tiles. The other products of attention each have a factor that
        serves one, and finding its scales would cost all that integers save.
        """
        block, depth = self.block.index, keys.shape[1]
        if not self.op.rounds or depth % (2 * SPAN) or depth > MOST_TERMS:
            matrices = keys.matrix(), queries.matrix(block), tile.matrix()
            return DotProducts([], [], self.multiply(*matrices, (*keys.shape, self.width), False))
        columns = self.target.panel(self.dtype, self.width)
        panel = Variable("panel", self.width // columns)

        def of_query(at: Index, column: Index, k: Index) -> Scalar:
            return queries[at // panel.extent, k, at % panel.extent * columns + column]

        left = Block(lambda _, row, k: keys[row, k], 1, self.height, depth, False, False)
        right = Block(of_query, self.block.extent * panel.extent, columns, depth, True, True)
        (a, pack_a), (b, pack_b) = (pack_scaled(x, self.kernel) for x in (left, right))
        c = Matrix(tile.memory, panel.index * columns, self.width)
        model = Multiply(c, c, c, self.height, columns, depth, ALWAYS)
        # Backward works the scores out again, so they count as forward values there too.
        sets = ZERO, block * panel.extent + panel.index
        each = repeated(panel, scaled_multiply(a, b, sets, model, self.kernel, is_forward=True))
        return DotProducts([pack_b], [pack_a], [each])

    # Masks, biases and dropout

    def read_by(self, *functions: Graph) -> list[int]:
        """Lists the terms that any of the functions reads, counting back from the last."""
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

        packs = {number: pack(self.terms[number]) for number in self.read_by(*functions)}

        def evaluate(function: Graph, row: Index, column: Index, *first: Scalar) -> Scalar:
            reader = Reader({})
            reader.at_hand.update(zip(function.parameters, first, strict=False))
            for number, (packed, _) in packs.items():
                rows, columns = packed.shape
                place = (row if rows > 1 else ZERO), (column if columns > 1 else ZERO)
                reader.at_hand[function.parameters[number]] = packed[place]
            return reader.read(function.results[0], ())

        return evaluate, [nest for _, nest in packs.values()]

    def reduced(self, function: str, tile: Scratch, parts: Scratch) -> LoopNest:
        """Reduces the rows of a tile to the `PARTIALS` rows of `parts`."""
        size, steps = math.prod(parts.shape), (self.height // PARTIALS,)

        def stores(at: Index) -> list[Store]:
            total = reduction(function, steps, lambda step: load(tile.memory, step * size + at))
            return [Store(parts.memory, at, total)]

        return for_each((size,), stores)

    def combined(self, function: str, parts: Scratch, column: Index, first: Scalar) -> Scalar:
        """Reduces `first` and one column of `parts` to a single value."""
        for part in range(PARTIALS):
            first = apply(function, first, parts[ZERO + part, column])
        return first
