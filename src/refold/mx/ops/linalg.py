"""Products, parts and factorizations of stacks of matrices."""

from refold.ir import factorizations
from refold.ir.checks import checked
from refold.ir.contractions import matmul, swap_last
from refold.ir.elementwise import equal, log, not_equal
from refold.ir.factorizations import identity_like, triangle
from refold.ir.graph import Value
from refold.ir.reductions import reduce_sum
from refold.ir.types import require
from refold.ir.views import move_axis, pad, reshape, slice_axis, transpose
from refold.mx.ops.registry import numbered_outputs, operator
from refold.mx.ops.relations import same_shape
from refold.mx.ops.shaping import squeeze
from refold.ops import matrices
from refold.ops.matrices import diagonal, diagonal_matrix
from refold.ops.shapes import axis_of


def _turned(x: Value, transposed: bool) -> Value:
    require(x.rank > 1, "needs matrices")
    return swap_last(x) if transposed else x


def _square(x: Value) -> Value:
    require(x.rank > 1 and x.shape[-2] == x.shape[-1], "needs square matrices")
    return x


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
    a = _turned(triangle(_square(A), lower), transpose)
    return gemm2(B, a, alpha=alpha) if rightside else gemm2(a, B, alpha=alpha)


operator("_linalg_extractdiag", "linalg_extractdiag")(diagonal)
operator("_linalg_makediag", "linalg_makediag")(diagonal_matrix)


@operator("_linalg_sumlogdiag", "linalg_sumlogdiag")
def sum_log_diagonal(A: Value) -> Value:
    return squeeze(reduce_sum(log(diagonal(_square(A))), [-1]), axis=(-1,))


@operator("_linalg_extracttrian", "linalg_extracttrian")
def extract_triangle(A: Value, *, offset: int = 0, lower: bool = True) -> Value:
    """An offset decides the side, and `lower` only counts without one."""
    size = _square(A).shape[-1] - abs(offset)
    require(size > 0, f"there is no diagonal {offset}")
    for axis, start in ((-2, max(-offset, 0)), (-1, max(offset, 0))):
        A = slice_axis(A, axis, start, start + size)
    return matrices.pack_triangle(A, offset < 0 if offset else lower)


@operator("_linalg_maketrian", "linalg_maketrian")
def make_triangle(A: Value, *, offset: int = 0, lower: bool = True) -> Value:
    require(A.rank > 0, "needs vectors")
    below, above = max(-offset, 0), max(offset, 0)
    corner = matrices.unpack_triangle(A, offset < 0 if offset else lower)
    return pad(pad(corner, -2, below, above), -1, above, below)


@operator("_linalg_trsm", "linalg_trsm")
def trsm(
    A: Value,
    B: Value,
    *,
    transpose: bool = False,
    rightside: bool = False,
    lower: bool = True,
    alpha: float = 1,
) -> Value:
    turn = transpose != rightside  # x @ a = b is a.T @ x.T = b.T
    solve = factorizations.SolveTriangular(lower != turn)
    return _turned(solve(_turned(A, turn), _turned(B, rightside)), rightside) * alpha


@operator("_linalg_potrf", "linalg_potrf", shapes=same_shape)
def potrf(A: Value, *, lower: bool = True) -> Value:
    return _turned(factorizations.Cholesky()(_turned(A, not lower)), not lower)


@operator("_linalg_potri", "linalg_potri", shapes=same_shape)
def potri(A: Value, *, lower: bool = True) -> Value:
    valid = not_equal(A, 0) | equal(identity_like(_square(A)), 0)
    A = checked(A, valid, "potri: a matrix with 0 on its diagonal is no Cholesky factor")
    return matrices.cholesky_inverse(_turned(A, not lower))


@operator("_linalg_inverse", "linalg_inverse", shapes=same_shape)
def inverse(A: Value) -> Value:
    return factorizations.Inverse()(A)


@operator("_linalg_det", "linalg_det", outputs=lambda _: numbered_outputs(1))
def det(A: Value) -> Value:
    return reshape(matrices.determinant(A), A.shape[:-2] or (1,))


@operator("_linalg_slogdet", "linalg_slogdet", outputs=lambda _: numbered_outputs(2))
def slogdet(A: Value) -> list[Value]:
    return [reshape(y, y.shape or (1,)) for y in factorizations.LogDeterminant().apply(A)]


@operator("_linalg_gelqf", "linalg_gelqf", outputs=lambda _: numbered_outputs(2))
def gelqf(A: Value) -> tuple[Value, ...]:
    return factorizations.FactorLQ().apply(A)


@operator("_linalg_syevd", "linalg_syevd", outputs=lambda _: numbered_outputs(2))
def syevd(A: Value) -> tuple[Value, ...]:
    return factorizations.SymmetricEigen().apply(A)


@operator("diag")
def diag(data: Value, *, k: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    if data.rank == 1:
        return diagonal_matrix(data, offset=k)
    pair = [axis_of(axis1, data.rank), axis_of(axis2, data.rank)]
    others = [axis for axis in range(data.rank) if axis not in pair]
    return diagonal(transpose(data, others + pair), offset=k)


@operator("khatri_rao")
def khatri_rao(*args: Value) -> Value:
    return matrices.khatri_rao(args)
