"""The core of every contraction: a tile of a matrix product, summed in registers."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from refold.codegen.cpu.arithmetic import compute
from refold.codegen.cpu.builder import POINTER, Closure, Function, Register
from refold.codegen.cpu.expressions import Point
from refold.codegen.loop_nest import CACHE_LINE, Statement
from refold.codegen.scalar import Load, MemRef
from refold.ir.dtypes import BOOL, INT32, INT64, DType
from refold.ir.index import Guard, Index
from refold.target import CpuTarget, HalfTile

UNROLL = 4


class Matrix(NamedTuple):
    """A strided matrix inside a buffer. The offset and the strides are in elements."""

    buffer: MemRef
    offset: Index
    row_stride: int
    column_stride: int = 1


class Rows(NamedTuple):
    """A matrix whose rows are contiguous, but may lie anywhere in a buffer."""

    buffer: MemRef
    offset_of: Callable[[int], Index]  # a row


class Prefetch(NamedTuple):
    """A part of b's buffer to fetch meanwhile: from an offset, so many elements for each step."""

    offset: Index
    pace: int


@dataclass(frozen=True)
class Multiply(Statement):
    """c = a @ b, for a strip of rows and one panel of columns. The rows of b and c are
    contiguous. The product is added to c unless `fresh` holds.

    With `scales`, `a` and `b` are words of two integers, it runs on the target's `half_tile`, and
    `depth` counts words. `live_depth` and `has_row` are for sizes that are known only at run time.
    """

    a: Matrix | Rows
    b: Matrix
    c: Matrix | Rows
    rows: int
    columns: int
    depth: int
    fresh: Guard
    ahead: Prefetch | None = None
    live_depth: Index | None = None  # the number of terms, in place of `depth`
    has_row: Callable[[int], Guard] | None = None  # a tile runs only if it has its first row
    scales: tuple[Load, Load] | None = None  # the first row's, and the first column's


class _Strides(NamedTuple):
    """The strides of a register tile's matrices, in elements. Without one for its rows, a matrix is
    given by the address of each."""

    a_row: int | None
    a_column: int
    b_row: int
    c_row: int | None
    pace: int  # of the prefetch


def tile_heights(rows: int, columns: int, dtype: DType, target: CpuTarget) -> list[int]:
    """A strip's rows, shared evenly among as few tiles as the registers allow."""
    vectors = columns // target.lanes(dtype)
    if target.multiplies_by_lane:  # each row has a register of `a`, and two are for `b`
        most = (target.registers - 2) // (vectors + 1)
    else:
        most = (target.registers - vectors - 1) // vectors
    count = -(-rows // most)
    return [(rows + number) // count for number in reversed(range(count))]


def emit_multiply(point: Point, statement: Multiply) -> None:
    """Emits a call of the register tile for each part of the strip."""
    code, a, b, c = point.code, statement.a, statement.b, statement.c
    fresh = point.holds([statement.fresh])
    pace = statement.ahead.pace if statement.ahead else 0
    a_row, a_column = a[2:] if isinstance(a, Matrix) else (None, 1)
    c_row = c.row_stride if isinstance(c, Matrix) else None
    strides, dtype = _Strides(a_row, a_column, b.row_stride, c_row, pace), c.buffer.dtype
    live_depth = [] if statement.live_depth is None else [point.index(statement.live_depth)]

    def addresses(x: Matrix | Rows, rows: range) -> list[Register]:
        if isinstance(x, Rows):
            return [point.address(x.buffer, x.offset_of(row)) for row in rows]
        return [point.address(x.buffer, x.offset + rows.start * x.row_stride)]

    half = point.target.half_tile if statement.scales else None
    row = 0
    for height in tile_heights(statement.rows, statement.columns, dtype, point.target):
        shape = height, statement.columns, None if live_depth else statement.depth
        left, out = (addresses(x, range(row, row + height)) for x in (a, c))
        firsts = zip(statement.scales or (), (row, 0), strict=False)
        scales = [point.address(x.buffer, x.offset + first) for x, first in firsts]
        tile = _tile(shape, strides, dtype, half, statement.fresh.always, point.target)
        with ExitStack() as stack:
            if row and statement.has_row:
                stack.enter_context(code.when(point.holds([statement.has_row(row)])))
            code.call_closure(
                code.closure(tile),
                left[0],
                point.address(b.buffer, b.offset),
                out[0],
                point.address(b.buffer, statement.ahead.offset if statement.ahead else b.offset),
                fresh,
                *left[1:],
                *out[1:],
                *scales,
                *live_depth,
            )
        row += height


@lru_cache(maxsize=256)
def _tile(
    shape: tuple[int, int, int | None],
    strides: _Strides,
    dtype: DType,
    half: HalfTile | None,
    always_fresh: bool,
    target: CpuTarget,
) -> Closure:
    """Emits a register tile, as a function of its own so that every register is free for it.

    Its further parameters are the addresses of any rows without a stride, those of any scales, and
    the depth if the shape has none.
    """
    rows, width, depth = shape
    a_row, a_column, b_row, c_row, pace = strides
    lanes = target.lanes(dtype)
    code = Function(POINTER, POINTER, POINTER, POINTER, BOOL)
    left, right, out, ahead, fresh = code.parameters
    lefts = [left, *[code.add_parameter(POINTER) for _ in range(1, rows) if a_row is None]]
    outs = [out, *[code.add_parameter(POINTER) for _ in range(1, rows) if c_row is None]]
    columns = range(0, width, lanes)
    places = list(itertools.product(range(rows), columns))
    scales = [code.add_parameter(POINTER) for _ in range(2) if half]
    word, zeros = INT32 if half else dtype, code.constant(0, half.sum if half else dtype, lanes)
    sums = {place: code.cell(zeros) for place in places}

    def multiply_add(x: Register, y: Register, total: Register) -> Register:
        if half is None:
            return compute("fma", [x, y, total], dtype, target)
        factors = [z.reinterpreted(half.factor) for z in (y, x)]
        given = [total, *factors] if half.accumulates else factors
        made = code.pure(
            code.call_text(half.intrinsic, total.type, *given), half.sum, lanes, *given
        )
        # LLVM would add the unrolled steps' products to each other first, and spill them.
        return made if half.accumulates else code.opaque(total + made)

    def in_c(i: int, j: int) -> Register:
        if c_row is None or not i:
            return code.element(outs[i], j, dtype)
        return code.element(code.element(out, code.number(i * c_row), dtype), j, dtype)

    def in_a(i: int, k: Register, n: int) -> Register:
        """The address of row i's element k + n."""
        row, further = (lefts[i], 0) if a_row is None else (left, i * a_row)
        return code.element(code.element(row, k * a_column, dtype), further + n * a_column, dtype)

    with code.region():
        for i in range(rows):
            code.prefetch(in_c(i, 0))
            code.prefetch(in_c(i, width - 1))

    unrolled: Register | int
    if depth is None:
        given = code.add_parameter(INT64)
        unrolled = given.combine("and", -UNROLL)
        rest: tuple[Register | int, int] = given, 1
    else:
        unrolled, rest = depth - depth % UNROLL, (depth, depth % UNROLL)
    for start, stop, step in (0, unrolled, UNROLL), (unrolled, *rest):
        if start == stop:
            continue
        with code.loop(start, stop, step) as k:
            b_at = code.element(right, k * b_row, dtype)
            for line in range(0, step * pace, CACHE_LINE // dtype.itemsize):
                code.prefetch(
                    code.element(code.element(ahead, k * pace, dtype), line, dtype), level=2
                )
            totals = {place: sums[place].get() for place in places}
            by_lane = target.multiplies_by_lane and a_column == 1 and step == lanes
            for n in range(step):
                at = [code.element(b_at, n * b_row + j, dtype) for j in columns]
                if by_lane:  # one load serves a row for all the steps
                    xs = [code.load(in_a(i, k, 0), dtype, lanes) for i in range(rows)]
                    xs = [code.shuffle(x, x, [n] * lanes) for x in xs]
                    for j, y in zip(columns, (code.load(y, dtype, lanes) for y in at), strict=True):
                        for i, x in enumerate(xs):
                            totals[i, j] = compute("fma", [x, y, totals[i, j]], dtype, target)
                    continue
                ys = [code.load(y, word, lanes) for y in at]
                for i in range(rows):
                    x = code.splat(code.load(in_a(i, k, n), word), lanes)
                    for j, y in zip(columns, ys, strict=True):
                        totals[i, j] = multiply_add(x, y, totals[i, j])
            for place, total in totals.items():
                sums[place].set(total)

    with code.region():
        for i, j in places if scales else ():
            total = sums[i, j].get().convert("sitofp", dtype)
            of_row = code.splat(code.load(code.element(scales[0], i, dtype), dtype), lanes)
            of_columns = code.load(code.element(scales[1], j, dtype), dtype, lanes)
            # In this order, since the product of two scales might vanish.
            sums[i, j] = code.cell(total.combine("fmul", of_row).combine("fmul", of_columns))
        if not always_fresh:
            with code.when(fresh.combine("xor", True)):
                for place in places:
                    terms = [code.load(in_c(*place), dtype, lanes, stable=False), sums[place].get()]
                    sums[place].set(compute("add", terms, dtype, target))
        for place in places:
            code.store(in_c(*place), sums[place].get())
    return code.close()
