"""Diagonals and triangles of matrices, and what follows from the factorizations."""

import functools
import math
from collections.abc import Sequence

from refold.ir.contractions import matmul, swap_last
from refold.ir.dtypes import FLOAT64, INT64
from refold.ir.elementwise import absolute, cast, equal, exp, select, sqrt
from refold.ir.factorizations import (
    FactorLQ,
    Inverse,
    LogDeterminant,
    SingularFactors,
    SolveTriangular,
    diagonal_numbers,
    identity_like,
    triangle,
)
from refold.ir.graph import Value
from refold.ir.indexing import take
from refold.ir.reductions import reduce_max, reduce_min, reduce_sum
from refold.ir.types import require
from refold.ir.views import concat, iota, pad, reshape, slice_axis, transpose
from refold.ops.shapes import expand_dims, roll


def determinant(x: Value) -> Value:
    """The determinant, computed in float64 since the exponential magnifies the logarithm's
    rounding."""
    require(x.dtype.kind == "f", "needs floats")
    sign, logarithm = LogDeterminant().apply(cast(x, FLOAT64))
    return cast(sign * exp(logarithm), x.dtype)


def cholesky_inverse(lower: Value) -> Value:
    """The inverse of the matrix that has this Cholesky factor."""
    inverse = SolveTriangular(lower=True)(lower, identity_like(lower))
    return matmul(swap_last(inverse), inverse)


def pack_triangle(x: Value, lower: bool) -> Value:
    """The lower triangle of square matrices row by row, or the upper one column by column."""
    if not lower:
        return pack_triangle(swap_last(x), lower=True)
    size = x.shape[-1]
    places = iota((size * (size + 1) // 2,), INT64)
    rows = cast((sqrt(cast(places * 8 + 1, FLOAT64)) - 1) / 2, INT64)
    columns = places - rows * (rows + 1) / 2
    return take(reshape(x, (*x.shape[:-2], size * size)), rows * size + columns, -1)


def unpack_triangle(x: Value, lower: bool) -> Value:
    """Undoes `pack_triangle`, with zeros in the other triangle."""
    if not lower:
        return swap_last(unpack_triangle(x, lower=True))
    size = math.isqrt(2 * x.shape[-1])
    require(size * (size + 1) == 2 * x.shape[-1], f"{x.shape[-1]} elements do not fill a triangle")
    rows, columns = iota((size, 1), INT64), iota((1, size), INT64)
    return triangle(take(x, rows * (rows + 1) / 2 + columns, -1), lower=True)


def diagonal(A: Value, *, offset: int = 0) -> Value:
    require(A.rank > 1, "needs matrices")
    *stack, rows, columns = A.shape
    row, column = max(-offset, 0), max(offset, 0)
    count, start = min(rows - row, columns - column), row * columns + column
    require(count >= 0, f"there is no diagonal {offset}")
    flat, step = reshape(A, (*stack, rows * columns)), columns + 1
    return slice_axis(flat, len(stack), start, start + count * step, step)


def diagonal_matrix(A: Value, *, offset: int = 0) -> Value:
    rows = expand_dims(pad(A, -1, max(-offset, 0), max(offset, 0)), -1)
    size = rows.shape[-2]
    return select(equal(diagonal_numbers(size, size), offset), rows, 0)


def khatri_rao(args: Sequence[Value]) -> Value:
    """The Kronecker product of each column."""
    require(
        all(x.rank == 2 and x.shape[1] == args[0].shape[1] for x in args), "needs equal columns"
    )

    def paired(a: Value, b: Value) -> Value:
        return reshape(expand_dims(a, 1) * b, (a.shape[0] * b.shape[0], a.shape[1]))

    return functools.reduce(paired, args)


def kronecker(a: Value, b: Value) -> Value:
    rank = max(a.rank, b.rank)
    outer, inner = ((1,) * (rank - x.rank) + x.shape for x in (a, b))
    spread = reshape(a, [n for size in outer for n in (size, 1)])
    blocks = spread * reshape(b, [n for size in inner for n in (1, size)])
    return reshape(blocks, [m * n for m, n in zip(outer, inner, strict=True)])


def cross(a: Value, b: Value) -> Value:
    """The cross product on the last axis. A vector of 2 elements gets a third, which is 0."""
    require({a.shape[-1], b.shape[-1]} <= {2, 3}, "needs vectors of 2 or 3 elements")
    a, b = (pad(x, -1, 0, 3 - x.shape[-1]) for x in (a, b))

    def turned(x: Value, shift: int) -> Value:
        return roll(x, x.rank - 1, shift)

    return turned(a, -1) * turned(b, 1) - turned(a, 1) * turned(b, -1)


def factor_qr(x: Value) -> tuple[Value, Value]:
    """q with orthonormal columns, and the upper triangular r for which q @ r = x."""
    require(x.rank > 1, "needs matrices")
    rows, columns = x.shape[-2:]
    q, r = map(swap_last, FactorLQ().apply(swap_last(slice_axis(x, -1, 0, rows))))
    if columns <= rows:
        return q, r
    return q, concat([r, matmul(swap_last(q), slice_axis(x, -1, rows, None))], -1)


def solve(a: Value, b: Value) -> Value:
    """The x for which a @ x = b, computed in float64."""
    require(a.dtype.kind == "f", "needs floats")
    return cast(matmul(Inverse()(cast(a, FLOAT64)), cast(b, FLOAT64)), a.dtype)


def singular_factors(x: Value) -> tuple[Value, ...]:
    """The thin singular value decomposition, of matrices of any shape."""
    require(x.rank > 1, "needs matrices")
    if x.shape[-2] <= x.shape[-1]:
        return SingularFactors().apply(x)
    u, values, vt = SingularFactors().apply(swap_last(x))
    return swap_last(vt), values, swap_last(u)


def matrix_norm(x: Value, axes: Sequence[int], order: float | None) -> Value:
    """The norm that a vector norm induces on two axes, which stay. An order of None gives the
    nuclear norm."""
    extreme = reduce_sum if order is None else reduce_max if order > 0 else reduce_min
    if order is None or abs(order) == 2:
        others = [axis for axis in range(x.rank) if axis not in axes]
        _, values, _ = singular_factors(transpose(x, [*others, *axes]))
        kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return reshape(extreme(values, [-1]), kept)
    require(abs(order) in (1, math.inf), f"matrices have no norm of order {order}")
    summed, compared = axes if abs(order) == 1 else axes[::-1]
    return extreme(reduce_sum(absolute(x), [summed]), [compared])
