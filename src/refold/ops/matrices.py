"""Diagonals and triangles of matrices, and what follows from the factorizations."""

import functools
import math
from collections.abc import Sequence

from refold.ir.contractions import matmul, swap_last
from refold.ir.dtypes import FLOAT64, INT64
from refold.ir.elementwise import cast, equal, exp, select, sqrt
from refold.ir.factorizations import (
    LogDeterminant,
    SolveTriangular,
    diagonal_numbers,
    identity_like,
    triangle,
)
from refold.ir.graph import Value
from refold.ir.indexing import take
from refold.ir.types import require
from refold.ir.views import iota, pad, reshape, slice_axis
from refold.ops.shapes import expand_dims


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
