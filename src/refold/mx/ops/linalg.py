"""Products and diagonals of stacks of matrices."""

import functools

from refold.ir.contractions import matmul, swap_last
from refold.ir.elementwise import equal, log, select
from refold.ir.graph import Value
from refold.ir.reductions import reduce_sum
from refold.ir.types import INT32, require
from refold.ir.views import iota, move_axis, pad, reshape, slice_axis, transpose
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import axis_of
from refold.mx.ops.shaping import expand_dims, squeeze


def _turned(x: Value, transposed: bool) -> Value:
    require(x.rank > 1, "needs matrices")
    return swap_last(x) if transposed else x


@operator("_linalg_gemm2", "linalg_gemm2")
def gemm2(
    A: Value,
    B: Value,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1,
    axis: int = -2,
) -> Value:
    require(A.rank == B.rank > 1, "needs matrices, or stacks of them of one rank")
    axis = axis_of(axis, A.rank)
    require(axis < A.rank - 1, "the last axis holds the columns, so it cannot hold the rows")
    a, b = move_axis(A, axis, -2), move_axis(B, axis, -2)
    require(a.shape[:-2] == b.shape[:-2], "the stacks differ in shape")
    return move_axis(matmul(_turned(a, transpose_a), _turned(b, transpose_b)) * alpha, -2, axis)


@operator("_linalg_gemm", "linalg_gemm")
def gemm(
    A: Value,
    B: Value,
    C: Value,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1,
    beta: float = 1,
    axis: int = -2,
) -> Value:
    product = gemm2(A, B, transpose_a=transpose_a, transpose_b=transpose_b, alpha=alpha, axis=axis)
    require(product.shape == C.shape, f"C must have shape {product.shape}")
    return product + C * beta


@operator("_linalg_syrk", "linalg_syrk")
def syrk(A: Value, *, transpose: bool = False, alpha: float = 1) -> Value:
    return gemm2(A, A, transpose_a=transpose, transpose_b=not transpose, alpha=alpha)


def _diagonal_numbers(rows: int, columns: int) -> Value:
    """0 on the main diagonal, and positive above it."""
    return iota((1, columns), INT32) - iota((rows, 1), INT32)


def triangle(x: Value, lower: bool, offset: int = 0) -> Value:
    require(x.rank > 1, "needs matrices")
    numbers = _diagonal_numbers(*x.shape[-2:])
    return select(numbers <= offset if lower else numbers >= offset, x, 0)


@operator("_linalg_trmm", "linalg_trmm")
def trmm(
    A: Value,
    B: Value,
    *,
    transpose: bool = False,
    rightside: bool = False,
    lower: bool = True,
    alpha: float = 1,
) -> Value:
    a = _turned(triangle(A, lower), transpose)
    return gemm2(B, a, alpha=alpha) if rightside else gemm2(a, B, alpha=alpha)


@operator("_linalg_extractdiag", "linalg_extractdiag")
def diagonal(A: Value, *, offset: int = 0) -> Value:
    require(A.rank > 1, "needs matrices")
    *stack, rows, columns = A.shape
    row, column = max(-offset, 0), max(offset, 0)
    count, start = min(rows - row, columns - column), row * columns + column
    require(count > 0, f"there is no diagonal {offset}")
    flat, step = reshape(A, (*stack, rows * columns)), columns + 1
    return slice_axis(flat, len(stack), start, start + (count - 1) * step + 1, step)


@operator("_linalg_makediag", "linalg_makediag")
def diagonal_matrix(A: Value, *, offset: int = 0) -> Value:
    rows = expand_dims(pad(A, -1, max(-offset, 0), max(offset, 0)), axis=-1)
    size = rows.shape[-2]
    return select(equal(_diagonal_numbers(size, size), offset), rows, 0)


@operator("_linalg_sumlogdiag", "linalg_sumlogdiag")
def sum_log_diagonal(A: Value) -> Value:
    return squeeze(reduce_sum(log(diagonal(A)), [-1]), axis=(-1,))


@operator("diag")
def diag(data: Value, *, k: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    if data.rank == 1:
        return diagonal_matrix(data, offset=k)
    pair = [axis_of(axis1, data.rank), axis_of(axis2, data.rank)]
    others = [axis for axis in range(data.rank) if axis not in pair]
    return diagonal(transpose(data, others + pair), offset=k)


@operator("khatri_rao")
def khatri_rao(*args: Value) -> Value:
    require(
        all(x.rank == 2 and x.shape[1] == args[0].shape[1] for x in args), "needs equal columns"
    )

    def paired(a: Value, b: Value) -> Value:
        return reshape(expand_dims(a, axis=1) * b, (a.shape[0] * b.shape[0], a.shape[1]))

    return functools.reduce(paired, args)
