"""Factorizations and solvers for stacks of matrices. They run on the host, in LAPACK."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from refold.errors import Error
from refold.ir.composites import gradients_or_zeros
from refold.ir.contractions import matmul, swap_last
from refold.ir.dtypes import FLOAT32, FLOAT64, INT32, Array
from refold.ir.elementwise import equal, select
from refold.ir.graph import Gradients, Node, Value
from refold.ir.host import HostPrimitive
from refold.ir.types import TensorType, require
from refold.ir.views import full_like, iota, reshape


def diagonal_numbers(rows: int, columns: int) -> Value:
    """The diagonal that each element of a matrix lies on: 0 for the main one, positive above it."""
    return iota((1, columns), INT32) - iota((rows, 1), INT32)


def identity_like(x: Value) -> Value:
    return select(equal(diagonal_numbers(*x.shape[-2:]), 0), 1, full_like(x, 0))


def triangle(x: Value, lower: bool, offset: int = 0) -> Value:
    """Zeroes all but the lower or the upper triangle, which ends at the diagonal `offset`."""
    require(x.rank > 1, "needs matrices")
    numbers = diagonal_numbers(*x.shape[-2:])
    return select(numbers <= offset if lower else numbers >= offset, x, 0)


def _mirrored(x: Value) -> Value:
    """The symmetric matrices that have the lower triangles of `x`."""
    return select(diagonal_numbers(*x.shape[-2:]) <= 0, x, swap_last(x))


def _require_matrices(x: TensorType, square: bool = True) -> None:
    require(x.dtype in (FLOAT32, FLOAT64), "needs float32 or float64")
    require(x.rank > 1, "needs matrices")
    require(not square or x.shape[-2] == x.shape[-1], "needs square matrices")


def _lapack(function: Any, x: Array, failure: str) -> Any:
    """Calls a function of `np.linalg`, and raises Error with the message `failure` if it fails."""
    try:
        with np.errstate(all="ignore"):
            return function(x)
    except np.linalg.LinAlgError:
        raise Error(failure) from None


@dataclass(frozen=True)
class _OnMatrices(HostPrimitive):
    def operations(self, node: Node) -> float:
        return 4 * node.inputs[-1].size * node.inputs[0].shape[-2]

    def working_bytes(self, node: Node) -> int:
        """NumPy works on float64 copies, and LAPACK takes up to two more matrices."""
        return 6 * FLOAT64.itemsize * node.inputs[-1].size


@dataclass(frozen=True)
class SolveTriangular(_OnMatrices):
    """The x for which a @ x = b, reading only one triangle of a."""

    lower: bool

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        _require_matrices(a)
        require((a.shape[:-1], a.dtype) == (b.shape[:-1], b.dtype), "the matrices do not fit")
        return b

    def reference(self, a: Array, b: Array) -> Array:
        """Solves by substitution, since NumPy's only solver would factorize `a` again."""
        x, size = b.astype(FLOAT64), a.shape[-1]
        with np.errstate(all="ignore"):
            for i in range(size) if self.lower else reversed(range(size)):
                row = slice(i, i + 1)
                known = slice(i) if self.lower else slice(i + 1, size)
                x[..., row, :] -= a[..., row, known] @ x[..., known, :]
                x[..., row, :] /= a[..., row, row]
            return x.astype(b.dtype)

    def gradient(self, dy: Value, y: Value, a: Value, b: Value) -> Gradients:
        db = SolveTriangular(not self.lower)(swap_last(a), dy)
        return [triangle(-matmul(db, swap_last(y)), self.lower), db]


@dataclass(frozen=True)
class Cholesky(_OnMatrices):
    """The lower triangular y for which y @ y.T = x. It reads the lower triangle of x, and the
    gradient is that among symmetric matrices."""

    def infer(self, x: TensorType) -> TensorType:
        _require_matrices(x)
        return x

    def reference(self, x: Array) -> Any:
        return _lapack(
            np.linalg.cholesky, x, "a matrix that is not positive definite has no Cholesky factor"
        )

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        upper, solve = swap_last(y), SolveTriangular(lower=False)
        middle = _mirrored(matmul(upper, triangle(dy, lower=True)))
        return [solve(upper, swap_last(solve(upper, middle))) * 0.5]


@dataclass(frozen=True)
class Inverse(_OnMatrices):
    def infer(self, x: TensorType) -> TensorType:
        _require_matrices(x)
        return x

    def reference(self, x: Array) -> Any:
        return _lapack(np.linalg.inv, x, "a singular matrix has no inverse")

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        return [-matmul(swap_last(y), matmul(dy, swap_last(y)))]


@dataclass(frozen=True)
class LogDeterminant(_OnMatrices):
    """The determinant's sign, and the logarithm of its size. A singular matrix gets no gradient."""

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        _require_matrices(x)
        return (TensorType(x.shape[:-2], x.dtype),) * 2

    def reference(self, x: Array) -> tuple[Array, ...]:
        with np.errstate(all="ignore"):
            return tuple(map(np.asarray, np.linalg.slogdet(x)))

    def pullback(self, node: Node, arriving: Gradients) -> Gradients:
        x, sign = node.inputs[0], node.outputs[0]
        if (dy := arriving[1]) is None:
            return [None]
        each = (*sign.shape, 1, 1)
        singular = equal(reshape(sign, each), 0)
        inverse = Inverse()(select(singular, identity_like(x), x))
        return [select(singular, 0, swap_last(inverse) * reshape(dy, each))]


@dataclass(frozen=True)
class FactorLQ(_OnMatrices):
    """q with orthonormal rows, and the lower triangular l for which l @ q = x."""

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        _require_matrices(x, square=False)
        require(x.shape[-2] <= x.shape[-1], "cannot have more rows than columns")
        return x, TensorType((*x.shape[:-1], x.shape[-2]), x.dtype)

    def reference(self, x: Array) -> tuple[Array, ...]:
        factors = _lapack(np.linalg.qr, x.mT, "the LQ factorization failed")
        return tuple(factor.mT for factor in factors)

    def pullback(self, node: Node, arriving: Gradients) -> Gradients:
        q, lower = node.outputs
        dq, dl = gradients_or_zeros(node, arriving)
        upper = swap_last(lower)
        middle = _mirrored(matmul(upper, triangle(dl, lower=True)) - matmul(dq, swap_last(q)))
        return [SolveTriangular(lower=False)(upper, dq + matmul(middle, q))]


@dataclass(frozen=True)
class SymmetricEigen(_OnMatrices):
    """The eigenvectors, as rows whose largest element is positive, and the ascending eigenvalues.
    It reads the lower triangle, and the gradient is that among symmetric matrices."""

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        _require_matrices(x)
        require(x.shape[-1] > 0, "the matrices cannot be empty")
        return x, TensorType(x.shape[:-1], x.dtype)

    def reference(self, x: Array) -> tuple[Array, ...]:
        values, columns = _lapack(np.linalg.eigh, x, "the eigenvalues do not converge")
        largest = np.take_along_axis(columns, abs(columns).argmax(-2, keepdims=True), -2)
        return np.where(largest < 0, -columns, columns).mT, values

    def pullback(self, node: Node, arriving: Gradients) -> Gradients:
        u, values = node.outputs
        du, dvalues = gradients_or_zeros(node, arriving)
        column = reshape(values, (*values.shape, 1))
        gaps, turn = column - swap_last(column), matmul(du, swap_last(u))
        # Within a repeated eigenvalue's space, no turn of the vectors changes the matrix.
        middle = select(equal(gaps, 0), 0, (turn - swap_last(turn)) / (gaps * 2))
        middle = middle + identity_like(u) * reshape(dvalues, column.shape)
        return [matmul(swap_last(u), matmul(middle, u))]


@dataclass(frozen=True)
class SingularFactors(_OnMatrices):
    """The square u, the descending singular values s, and the vt with orthonormal rows for which
    (u * s) @ vt = x."""

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        _require_matrices(x, square=False)
        require(0 < x.shape[-2] <= x.shape[-1], "needs rows, and at least as many columns")
        square = TensorType((*x.shape[:-1], x.shape[-2]), x.dtype)
        return square, TensorType(x.shape[:-1], x.dtype), x

    def reference(self, x: Array) -> tuple[Array, ...]:
        thin = partial(np.linalg.svd, full_matrices=False)
        return tuple(_lapack(thin, x, "the singular values do not converge"))

    def pullback(self, node: Node, arriving: Gradients) -> Gradients:
        u, values, vt = node.outputs
        du, dvalues, dvt = gradients_or_zeros(node, arriving)
        column = reshape(values, (*values.shape, 1))
        row = swap_last(column)
        left, right = matmul(swap_last(u), du), matmul(vt, swap_last(dvt))
        turns = (left - swap_last(left)) * row + column * (right - swap_last(right))
        gaps = row * row - column * column
        middle = select(equal(gaps, 0), 0, turns / gaps)
        middle = middle + identity_like(u) * reshape(dvalues, column.shape)
        # The part of the gradient of vt that lies outside the span of its rows.
        outside = select(equal(column, 0), 0, (dvt - matmul(swap_last(right), vt)) / column)
        return [matmul(u, matmul(middle, vt) + outside)]
