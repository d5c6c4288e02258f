"""What follows from the factorizations, and triangles packed into vectors."""

import math

from refold.ir.contractions import matmul, swap_last
from refold.ir.elementwise import cast, exp, sqrt
from refold.ir.factorizations import LogDeterminant, SolveTriangular, identity_like, triangle
from refold.ir.graph import Value
from refold.ir.indexing import take
from refold.ir.types import FLOAT64, INT64, require
from refold.ir.views import iota, reshape


def determinant(x: Value) -> Value:
    """Through float64, since the exponential magnifies the logarithm's rounding."""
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
