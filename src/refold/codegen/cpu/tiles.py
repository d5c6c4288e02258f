"""The core of every contraction: a tile of a matrix product, summed in registers."""

from dataclasses import dataclass
from typing import NamedTuple

from refold.codegen.cpu.arithmetic import compute
from refold.codegen.cpu.builder import POINTER, Function, LlvmModule
from refold.codegen.cpu.expressions import Point
from refold.codegen.loop_nest import CACHE_LINE, Statement
from refold.codegen.scalar import MemRef
from refold.ir.dtypes import BOOL, DType
from refold.ir.index import Guard, Index
from refold.target import CpuTarget

UNROLL = 4


class Matrix(NamedTuple):
    buffer: MemRef
    offset: Index
    row_stride: int
    column_stride: int = 1


class Prefetch(NamedTuple):
    """A part of b's buffer to fetch meanwhile: from an offset, so many elements for each step."""

    offset: Index
    pace: int


@dataclass(frozen=True)
class Multiply(Statement):
    """c = a @ b, for a strip of rows and one panel of columns. The rows of b and c are
    contiguous. The product is added to c unless `fresh` holds."""

    a: Matrix
    b: Matrix
    c: Matrix
    rows: int
    columns: int
    depth: int
    fresh: Guard
    ahead: Prefetch | None = None


def tile_heights(rows: int, columns: int, dtype: DType, target: CpuTarget) -> list[int]:
    """A strip's rows, shared evenly among as few tiles as the registers allow."""
    vectors = columns // target.lanes(dtype)
    count = -(-rows // ((target.registers - vectors - 1) // vectors))
    return [(rows + number) // count for number in reversed(range(count))]


def emit_multiply(point: Point, statement: Multiply) -> None:
    code, a, b, c = point.code, statement.a, statement.b, statement.c
    fresh = point.holds([statement.fresh])
    row = 0
    for height in tile_heights(statement.rows, statement.columns, c.buffer.dtype, point.target):
        code.call(
            _tile_function(code.module, point.target, statement, height),
            point.address(a.buffer, a.offset + row * a.row_stride),
            point.address(b.buffer, b.offset),
            point.address(c.buffer, c.offset + row * c.row_stride),
            point.address(b.buffer, statement.ahead.offset if statement.ahead else b.offset),
            fresh,
        )
        row += height


def _tile_function(module: LlvmModule, target: CpuTarget, statement: Multiply, rows: int) -> str:
    """A function of its own, so that every register is free for it."""
    a, b, c, depth = statement.a, statement.b, statement.c, statement.depth
    dtype, lanes = c.buffer.dtype, target.lanes(c.buffer.dtype)
    pace = statement.ahead.pace if statement.ahead else 0
    shape = (rows, statement.columns, depth, *a[2:], b.row_stride, c.row_stride, pace)
    name = f"tile_{dtype}_{'_'.join(map(str, shape))}{'_fresh' * statement.fresh.always}"
    if name in module.functions:
        return name
    code = Function(module, name, POINTER, POINTER, POINTER, POINTER, BOOL)
    left, right, out, ahead, fresh = code.parameters
    columns = range(0, statement.columns, lanes)
    places = {
        (i, j): code.element(out, i * c.row_stride + j, dtype) for i in range(rows) for j in columns
    }
    sums = {place: code.cell(code.constant(0, dtype, lanes)) for place in places}
    for i in range(rows):
        code.prefetch(places[i, 0])
        code.prefetch(code.element(places[i, 0], statement.columns - 1, dtype))

    whole = depth // UNROLL * UNROLL
    for start, stop, step in (0, whole, UNROLL), (whole, depth, depth - whole):
        if start == stop:
            continue
        with code.loop(start, stop, step) as k:
            a_at = code.element(left, k * a.column_stride, dtype)
            b_at = code.element(right, k * b.row_stride, dtype)
            for line in range(0, step * pace, CACHE_LINE // dtype.itemsize):
                code.prefetch(
                    code.element(code.element(ahead, k * pace, dtype), line, dtype), level=2
                )
            for iteration in range(step):
                ys = [
                    code.load(code.element(b_at, iteration * b.row_stride + j, dtype), dtype, lanes)
                    for j in columns
                ]
                for i in range(rows):
                    x = code.load(
                        code.element(a_at, i * a.row_stride + iteration * a.column_stride, dtype),
                        dtype,
                    )
                    for j, y in zip(columns, ys, strict=True):
                        terms = [code.splat(x, lanes), y, sums[i, j].get()]
                        sums[i, j].set(compute("fma", terms, dtype, target))

    if not statement.fresh.always:
        with code.when(fresh.combine("xor", True)):
            for place, at in places.items():
                terms = [code.load(at, dtype, lanes, stable=False), sums[place].get()]
                sums[place].set(compute("add", terms, dtype, target))
    for place, at in places.items():
        code.store(at, sums[place].get())
    return name
