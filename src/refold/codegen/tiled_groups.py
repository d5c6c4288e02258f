"""Describes a tiled group: a phase whose chunks are tiles, with a loop nest for each value."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from refold.codegen.loop_nest import Counters, Kernel, LoopNest, Store
from refold.codegen.reader import BufferMap, Place, Reader
from refold.codegen.scalar import Immediate, MemRef, Reduction, Scalar, Space, load
from refold.ir.elementwise import Pointwise
from refold.ir.fused import Fused, LiveRows, TiledGroup
from refold.ir.graph import Graph, Kind, Value
from refold.ir.index import ZERO, Guard, Variable, flatten, unflatten
from refold.ir.indexing import Scatter
from refold.ir.reductions import Reduce
from refold.ir.types import Shape, divisors
from refold.ir.views import Concat, Pad, Reshape, Transpose
from refold.ir.windows import Unfold

TILE = 16384  # elements: stays in the cache, and is worth handing to a thread
LARGEST_ROW = 2**17
SHORTEST_ROW = 256
NARROWEST_ROW = 32  # that still fills vectors
SHORT_AXIS = 3
LINE = 16  # elements


def lay_out_storage(fused: Fused) -> tuple[Kernel, dict[Value, BufferMap]]:
    """An empty kernel, and the buffers of every value that outlives its tiled group."""
    arguments = (*fused.body.parameters, *fused.body.results)
    kernel = Kernel(len(arguments))
    storage = {
        value: BufferMap(MemRef(Space.ARGUMENT, position, value.dtype, value.size))
        for position, value in enumerate(arguments)
    }
    for joined in [y for y in fused.body.results if isinstance(y.op, Concat)]:
        storage |= _pieces_in_place(joined, storage[joined], fused)
    earlier: list[Value] = []
    for tiled_group in fused.tiled_groups:
        region = Graph((*fused.body.parameters, *earlier), tiled_group.values)
        for value in earlier:
            if region.readers[value] and value not in storage:
                storage[value] = BufferMap(kernel.shared(value.dtype, value.size))
        earlier += tiled_group.values
    return kernel, storage


def _pieces_in_place(joined: Value, home: BufferMap, fused: Fused) -> dict[Value, BufferMap]:
    """Places inside a concatenation each product that nothing else reads, which saves its copy."""
    assert isinstance(joined.op, Concat)
    groups = [x.values for x in fused.tiled_groups if x.values[0].op.kind is Kind.CONTRACTION]
    stride = math.prod(joined.shape[joined.op.axis + 1 :])
    return {
        piece: BufferMap(home.buffer, ZERO - start * stride, joined.shape)
        for piece, start in _pieces(joined, {})
        if any(piece in values for values in groups)
        and piece not in fused.body.results
        and fused.body.readers[piece] == [joined.node]
        and joined.node.inputs.count(piece) == 1
    }


@dataclass(frozen=True)
class _RowTiles:
    """Cuts each value of a tiled group into `rows` equal rows, and those into tiles."""

    rows: int
    height: int  # rows to a tile

    @property
    def tile(self) -> Variable:
        return Variable("tile", -(-self.rows // self.height))

    def position(self, counters: Counters, shape: Shape) -> Place:
        """Counts through this tile's part of an array."""
        row = self.tile.index * self.height + counters.count("row", self.height)
        counters.guards.append(Guard(row, self.rows))
        width = math.prod(shape) // self.rows
        return unflatten(row * width + counters.count("column", width), shape)


def describe_tiled_group(
    tiled_group: TiledGroup, kernel: Kernel, outliving: dict[Value, BufferMap], tile: int = TILE
) -> None:
    """Adds phases whose chunks visit about `tile` elements, where the values allow it."""
    values = [value for value in tiled_group.values if value.size]
    if not values:
        return
    first = values[0]
    if (
        isinstance(first.op, Concat)
        and len(values) == 1
        and tiled_group.rows < first.size // LARGEST_ROW
    ):
        # There are too few rows to share out, so each piece gets a phase of its own.
        for piece, start in _pieces(first, outliving):
            tiling = _tile(piece.shape, piece.size, piece.size, False, tile)
            nest = LoopNest(partial(_place_piece, first, piece, start, tiling, outliving, ()))
            kernel.add_phase([tiling.tile], [nest], piece.size)
        return

    heaviest = max(values, key=_work)
    tiling = _tile(
        heaviest.shape, _work(heaviest), tiled_group.rows, _reductions_in_lanes(heaviest), tile
    )
    tiling = _tiling_for_transpose(heaviest, tiled_group.rows, {*outliving, *values}) or tiling
    tiling = _tiling_for_windows(heaviest, tiled_group.rows, tile) or tiling
    storage = dict(outliving)
    for value in values:
        if value not in storage:
            size = value.size // tiling.rows * tiling.height
            storage[value] = BufferMap(kernel.private(value.dtype, size), tiling.tile.index * size)
    runs = _runs(values, storage)
    # A mask that the group itself computes is not there yet.
    live = tuple(x for x in tiled_group.live if x.mask in outliving and x.mask not in values)
    tiled_group = tiled_group._replace(live=live)
    nests = [nest for run in runs for nest in _nests(run, tiling, storage, tiled_group)]
    kernel.add_phase([tiling.tile], nests, _work(heaviest))


def _work(value: Value) -> int:
    """The number of elements that computing a value visits."""
    if isinstance(value.op, Reduce | Scatter):
        return max(value.size, value.node.inputs[0].size)
    return value.size


def _reductions_in_lanes(value: Value) -> bool:
    """Whether a value is a reduction of the axis that is contiguous in its input."""
    if not isinstance(value.op, Reduce):
        return False
    long = [axis for axis, size in enumerate(value.node.inputs[0].shape) if size > 1]
    return bool(long) and long[-1] in value.op.axes


def _tile(shape: Shape, work: int, most_rows: int, in_lanes: bool, tile: int) -> _RowTiles:
    """Chooses tiles that each take about `tile` of the `work`.

    Rows are full trailing axes where they can be, so that inner loops need no division.
    """
    size = math.prod(shape)
    widths = [
        w for w in itertools.accumulate((1, *shape[::-1]), lambda a, b: a * b) if w > 1 or in_lanes
    ]
    width = next((w for w in widths if w * work >= SHORTEST_ROW * size), size)
    if width * work > LARGEST_ROW * size:  # a short row is better than a part of a long one
        width = max([w for w in widths if NARROWEST_ROW <= w < width], default=width)
    for wider in widths:  # a short axis joins the row, where its iterations can share their loads
        if work > size and width < wider <= min(SHORT_AXIS * width, tile):
            width = wider
    rows = math.gcd(size // width, most_rows)
    if work // rows > LARGEST_ROW:
        finer = [rows * n for n in divisors(most_rows // rows)]
        wide_enough = [n for n in finer if in_lanes or size // n >= NARROWEST_ROW or n == size]
        if wide_enough:
            rows = next((n for n in wide_enough if work // n <= tile), wide_enough[-1])
    most = min(rows, max(tile * rows // work, 32 if rows == size and not in_lanes else 1))
    even = max(n for n in divisors(rows) if n <= most)
    return _RowTiles(rows, even if 2 * even > most else most)


def _tiling_for_transpose(value: Value, most_rows: int, stored: set[Value]) -> _RowTiles | None:
    """Tiles a transposing copy so that each tile holds full cache lines of its source too.

    Returns None for any other value.
    """
    while isinstance(value.op, Pointwise) and value.node.inputs[0] not in stored:
        value = value.node.inputs[0]
    if not isinstance(value.op, Transpose):
        return None
    axis = value.op.order.index(value.rank - 1)
    rows = math.prod(value.shape[: axis + 1])
    if value.size // rows * LINE <= TILE or most_rows % rows or axis == value.rank - 1:
        return None
    return _RowTiles(rows, min(rows, LINE if value.shape[axis] % LINE != LINE // 2 else LINE // 2))


def _tiling_for_windows(value: Value, most_rows: int, tile: int) -> _RowTiles | None:
    """Tiles a sum over windows with channels last by rows of pixels, or else returns None.

    Neighbouring windows then share their loads, and so do neighbouring taps.
    """
    if not (isinstance(value.op, Reduce) and len(value.node.inputs) == 2):
        return None
    windows = value.node.inputs[0]
    while isinstance(windows.op, Reshape | Transpose | Pad):
        windows = windows.node.inputs[0]
    if not isinstance(windows.op, Unfold) or windows.rank - 2 in windows.op.window.axes:
        return None
    rows = math.prod(value.shape[:-2])
    return _RowTiles(rows, 1) if tile == TILE and rows >= 8 and most_rows % rows == 0 else None


def _runs(values: list[Value], storage: dict[Value, BufferMap]) -> list[list[Value]]:
    """Groups the values that share a loop nest: neighbouring reductions of one shape, of which none
    reads another. Any other value is alone."""
    runs: list[list[Value]] = []
    for value in values:
        if runs and _reduction_alike(runs[-1][0], value) and len(runs[-1]) < 3:
            region = Graph(tuple(storage), value.node.inputs)
            if not any(region.readers[other] or other in region.results for other in runs[-1]):
                runs[-1].append(value)
                continue
        runs.append([value])
    return runs


def _reduction_alike(a: Value, b: Value) -> bool:
    both = isinstance(a.op, Reduce) and isinstance(b.op, Reduce)
    return both and (a.shape, a.node.inputs[0].shape) == (b.shape, b.node.inputs[0].shape)


def _nests(
    values: list[Value], tiling: _RowTiles, storage: dict[Value, BufferMap], group: TiledGroup
) -> list[LoopNest]:
    """The loop nests that compute one tile of a run of values."""
    first = values[0]
    live = [x for x in group.live if all(x._replace(value=y) in group.live for y in values)]
    live = [x for x in live if x.value is first]

    def each_element(compute: Callable[[Reader, Counters, Value, Place], Scalar]) -> LoopNest:
        def stores(counters: Counters) -> list[Store]:
            reader, position = Reader(storage), tiling.position(counters, first.shape)
            counters.skips += [_is_live(rows, position, storage) for rows in live]
            return [
                _store(v, position, compute(reader, counters, v, position), storage) for v in values
            ]

        return LoopNest(stores)

    def scatter(counters: Counters) -> list[Store]:
        assert isinstance(first.op, Scatter)
        reader = Reader(storage)
        axis = first.op.axis
        updates, indices = first.node.inputs[:2]
        assert tiling.rows == 1, "an update may land anywhere"
        position = tuple(counters.count(f"axis{n}", size) for n, size in enumerate(updates.shape))
        at = reader.look_up(reader.read(indices, position), first.shape[axis])
        target = (*position[:axis], at, *position[axis + 1 :])
        store = _store(first, target, reader.read(updates, position), storage)
        along = counters.reduction_over(f"axis{axis}", updates.shape[axis])[1]
        return [replace(store, adds=True, in_order=() if group.is_gradient else tuple(along))]

    match first.op:
        case Reduce():
            return [each_element(_reduction)]
        case Concat():
            placers = [
                partial(_place_piece, first, *p, tiling, storage, live)
                for p in _pieces(first, storage)
            ]
            return [LoopNest(placer) for placer in placers]
        case Scatter() if start := first.node.inputs[2:]:
            copy = each_element(lambda reader, _, __, position: reader.read(start[0], position))
            return [copy, LoopNest(scatter)]
        case Scatter():
            return [each_element(lambda *_: Immediate(0, first.dtype)), LoopNest(scatter)]
    return [each_element(lambda reader, _, value, position: reader.compute(value, position))]


def _is_live(rows: LiveRows, position: Place, storage: dict[Value, BufferMap]) -> Scalar:
    offset = flatten(position, rows.value.shape)
    digits = [offset // stride % size for stride, size in rows.digits]
    return load(storage[rows.mask].buffer, flatten(digits, tuple(size for _, size in rows.digits)))


def _store(
    value: Value, position: Place, element: Scalar, storage: dict[Value, BufferMap]
) -> Store:
    return Store(storage[value].buffer, storage[value].offset(position, value.shape), element)


def _pieces(joined: Value, storage: dict[Value, BufferMap]) -> list[tuple[Value, int]]:
    """The inputs of a concatenation that are not already stored inside it, and where each
    begins."""
    assert isinstance(joined.op, Concat)
    sizes = [piece.shape[joined.op.axis] for piece in joined.node.inputs]
    pairs = zip(joined.node.inputs, itertools.accumulate(sizes, initial=0), strict=False)
    return [(x, start) for x, start in pairs if x not in storage or not storage[x].within]


def _place_piece(
    joined: Value,
    piece: Value,
    start: int,
    tiling: _RowTiles,
    storage: dict[Value, BufferMap],
    live: Sequence[LiveRows],
    counters: Counters,
) -> list[Store]:
    """The stores that copy one input of a concatenation to its place."""
    assert isinstance(joined.op, Concat)
    axis, position = joined.op.axis, tiling.position(counters, piece.shape)
    target = (*position[:axis], position[axis] + start, *position[axis + 1 :])
    counters.skips += [_is_live(rows, target, storage) for rows in live]
    return [_store(joined, target, Reader(storage).read(piece, position), storage)]


def _reduction(reader: Reader, counters: Counters, value: Value, position: Place) -> Scalar:
    """The expression for one element of a `Reduce`."""
    op, inputs = value.op, value.node.inputs
    assert isinstance(op, Reduce)
    shape, in_lanes = inputs[0].shape, _reductions_in_lanes(value)
    axes = [axis for axis in op.axes if shape[axis] > 1]
    start = Immediate(op.identity(value.dtype), value.dtype)

    looped = axes[:-1] if in_lanes else axes
    counted = [counters.reduction_over(f"reduce{axis}", shape[axis]) for axis in looped]
    if in_lanes:  # never split, for that would change which elements share a lane
        lanes = Variable("lanes", shape[axes[-1]])
        counted.append((lanes.index, [lanes]))
    loops = tuple(loop for _, digits in counted for loop in digits)
    moved = {axis: at for axis, (at, _) in zip(axes, counted, strict=True)}
    place = tuple(moved.get(axis, index) for axis, index in enumerate(position))
    factors = tuple(reader.read(x, place) for x in inputs)
    return Reduction(op.combine.function, start, loops, factors, in_lanes, value.dtype)
