"""Grouped products. A program reads where its group starts and stops, and loops over just that."""

from collections.abc import Mapping

from refold.codegen.loop_nest import Kernel
from refold.codegen.reader import BufferMap, Reader
from refold.codegen.triton.arithmetic import cast
from refold.codegen.triton.expressions import PointBlock
from refold.codegen.triton.function import OwnLaunch
from refold.codegen.triton.source import Term
from refold.codegen.triton.tiles import Tile, side
from refold.ir.dtypes import BOOL, INT32
from refold.ir.graph import Value
from refold.ir.grouped import GroupedMatMul
from refold.ir.index import Guard, Variable
from refold.target import GpuTarget

DEPTH = 32  # terms that are multiplied at once
SIDE_BYTES = 256  # of a tile of the result, in the factors' type
SHARE_OF_THE_LIBRARY = 0.6  # the speed that is assumed for it


def describe_grouped_product(
    result: Value, kernel: Kernel, storage: Mapping[Value, BufferMap], target: GpuTarget
) -> None:
    product = _Product(result, storage, target.tf32)
    write = product.of_rows if isinstance(result.op, GroupedMatMul) else product.of_terms
    kernel.add_phase([product.group, product.strip, product.panel], [OwnLaunch(write)])
    gain = target.product_gain(result.dtype) * SHARE_OF_THE_LIBRARY
    kernel.multiply_adds += int(result.op.multiply_adds(result.node) / gain)


class _Product:
    """A program has one group, one panel of columns, and one strip of rows. Where it is the rows
    that are grouped, there are as many strips as an even share needs, and they take turns."""

    def __init__(self, result: Value, storage: Mapping[Value, BufferMap], tf32: bool) -> None:
        self._result, self._storage, self._tf32 = result, storage, tf32
        self._a, self._b, *self._ends = result.node.inputs
        self.group = Variable("group", self._ends[0].size)
        rows, columns = result.shape[-2:]
        if isinstance(result.op, GroupedMatMul):
            rows = -(-rows // self.group.extent)
        most = SIDE_BYTES // result.dtype.itemsize
        self._row, self._column = (
            Variable("row", side(rows, most)),
            Variable("column", side(columns, most)),
        )
        self._term = Variable("term", DEPTH)
        self.strip = Variable("strip", -(-rows // self._row.extent))
        self.panel = Variable("panel", -(-columns // self._column.extent))
        self._across = self.panel.index * self._column.extent + self._column.index

    def of_rows(self, block: PointBlock) -> None:
        code, (rows, depth), height = block.code, self._a.shape, self._row.extent
        start, stop = self._group_s_ends(block, rows)
        strip = block.index(block.resolve(self.strip.index))
        start = code.let(f"{start} + {strip} * {height}", INT32)
        stride, step = self.strip.extent * height, Variable("step", -(-depth // DEPTH))
        with code.loop_between(*self._counted(block, start, stop, stride)) as turn:
            first = code.let(f"{start} + {turn} * {stride}", INT32)
            result = Tile(block, self._storage, self._row, self._column)
            row, inside = _from(result, self._row, first, stop, rows)
            sums = result.zeros()
            with code.loop(step.extent) as counter:
                term, at = step.index * DEPTH + self._term.index, result.block.bind(step, counter)
                a = Tile(at, self._storage, self._row, self._term).read(
                    self._a, (row.index, term), [inside]
                )
                place = self.group.index, term, self._across
                b = Tile(at, self._storage, self._term, self._column).read(self._b, place)
                code.write(f"{sums} = {result.product(a, b, self._tf32, sums)}")
            result.write(self._result, (row.index, self._across), sums, [inside])

    def of_terms(self, block: PointBlock) -> None:
        code, depth = block.code, self._b.shape[0]
        start, stop = self._group_s_ends(block, depth)
        row = self.strip.index * self._row.extent + self._row.index
        result = Tile(block, self._storage, self._row, self._column)
        sums = result.zeros()
        with code.loop_between(*self._counted(block, start, stop, DEPTH)) as turn:
            first = code.let(f"{start} + {turn} * {DEPTH}", INT32)
            left = Tile(block, self._storage, self._row, self._term)
            term, inside = _from(left, self._term, first, stop, depth)
            a = left.read(self._a, (row, term.index), [inside])
            right = Tile(block, self._storage, self._term, self._column)
            term, inside = _from(right, self._term, first, stop, depth)
            b = right.read(self._b, (term.index, self._across), [inside])
            code.write(f"{sums} = {result.product(a, b, self._tf32, sums)}")
        result.write(self._result, (self.group.index, row, self._across), sums)

    def _group_s_ends(self, block: PointBlock, size: int) -> list[Term]:
        """Its start and its stop, held inside the ragged axis whatever the data say."""
        ends = [block.value(Reader(self._storage).read(x, (self.group.index,))) for x in self._ends]
        return [block.code.let(f"tl.minimum(tl.maximum({x}, 0), {size})", INT32) for x in ends]

    @staticmethod
    def _counted(block: PointBlock, start: Term, stop: Term, stride: int) -> tuple[Term, Term]:
        """The ends of a loop that has a turn for each stride from `start` to `stop`."""
        turns = block.code.let(f"({stop} - {start} + {stride - 1}) // {stride}", INT32)
        return block.code.constant(0, INT32), turns


def _from(tile: Tile, axis: Variable, first: Term, stop: Term, size: int) -> tuple[Variable, Guard]:
    """Lays one axis of a tile along the ragged axis, from `first` on. Returns the place there, and
    the guard that this is before `stop`."""
    code, offset = tile.code, tile.block.bound[axis]
    at = code.let(f"{first} + {offset}", INT32, offset)
    is_past = cast(code, code.let(f"{at} >= {stop}", BOOL, at), INT32)
    place, past = Variable("place", max(size, 2)), Variable("past", 2)
    tile.block = tile.block.bind(place, at).bind(past, is_past)
    return place, Guard(past.index, 1)
