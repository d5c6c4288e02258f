"""`mx.np.linalg`. Its functions take stacks of matrices."""

import functools
import math
from typing import Any

import numpy as onp

from refold.mx.compat.exceptions import InvalidValue, Unimplemented
from refold.mx.numpy import products, shaping
from refold.mx.numpy.creation import eye
from refold.mx.numpy.fallback import fallback, in_numpy
from refold.mx.numpy.multiarray import alike, apply, operand, sizes
from refold.mx.numpy.products import cross, matmul, outer, tensordot

__all__ = [
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "tensorinv",
    "tensorsolve",
    "trace",
    "vecdot",
    "vector_norm",
]

cond = fallback(onp.linalg.cond)
eig, eigvals = fallback(onp.linalg.eig), fallback(onp.linalg.eigvals)
matrix_rank, pinv = fallback(onp.linalg.matrix_rank), fallback(onp.linalg.pinv)


def lstsq(a: Any, b: Any, rcond: Any = "warn") -> Any:
    return in_numpy(onp.linalg.lstsq, a, b, -1 if rcond == "warn" else rcond)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    # MXNet's `flag` is 1 to treat a matrix as a vector, and 2 for the nuclear norm.
    if ord in (None, "fro", "f"):
        order, flag = 2.0, -2 if ord is None and axis is None else 1
    else:
        order, flag = (2.0, 2) if ord == "nuc" else (float(ord), -1)
    return apply("_npi_norm", operand(x), ord=order, axis=axis, keepdims=keepdims, flag=flag)


def matrix_norm(x: Any, ord: Any = "fro", axis: Any = (-2, -1), keepdims: bool = False) -> Any:
    return norm(x, ord, axis, keepdims)


def vector_norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    order = 2.0 if ord is None else float(ord)
    return apply("_npi_norm", operand(x), ord=order, axis=axis, keepdims=keepdims, flag=1)


def inv(a: Any) -> Any:
    return apply("_linalg_inverse", operand(a))


def _for_each_matrix(result: Any, a: Any) -> Any:
    """The classic operators give shape (1,) for a single matrix."""
    return shaping.squeeze(result) if a.ndim == 2 else result


def det(a: Any) -> Any:
    return _for_each_matrix(apply("_linalg_det", a := operand(a)), a)


def slogdet(a: Any) -> tuple[Any, ...]:
    a = operand(a)
    return tuple(_for_each_matrix(y, a) for y in apply("_linalg_slogdet", a))


def solve(a: Any, b: Any) -> Any:
    return apply("_npi_solve", *alike(a, b))


def cholesky(a: Any, upper: bool = False) -> Any:
    return apply("_npi_cholesky", operand(a), lower=not upper)


def qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "r", None):
        raise Unimplemented(f"qr has the modes 'reduced' and 'r', not {mode!r}")
    q, r = apply("_npi_qr", operand(a))
    return r if mode == "r" else (q, r)


def eigh(a: Any, UPLO: str = "L", upper: bool = False) -> tuple[Any, ...]:
    return tuple(apply("_npi_eigh", operand(a), UPLO="U" if upper else UPLO))


def eigvalsh(a: Any, UPLO: str = "L", upper: bool = False) -> Any:
    return eigh(a, UPLO, upper)[0]


def svd(a: Any) -> tuple[Any, ...]:
    """Returns the thin factors, for which `(u * s) @ vt` is `a`."""
    return tuple(apply("_npi_svd", operand(a)))


def svdvals(a: Any) -> Any:
    return svd(a)[1]


def matrix_transpose(a: Any) -> Any:
    return shaping.swapaxes(a, -2, -1)


def diagonal(a: Any, offset: int = 0) -> Any:
    return shaping.diagonal(a, offset, -2, -1)


def trace(a: Any, offset: int = 0) -> Any:
    return products.trace(a, offset, -2, -1)


def vecdot(a: Any, b: Any, axis: Any = None) -> Any:
    """As in MXNet, without an axis it flattens both arrays."""
    if axis is None:
        return products.vdot(a, b)
    vectors = [shaping.moveaxis(x, axis, -1) for x in shaping.broadcast_arrays(a, b)]
    return products.einsum("...i,...i", *vectors)


def multi_dot(arrays: Any) -> Any:
    return functools.reduce(products.dot, arrays)


def matrix_power(a: Any, n: int) -> Any:
    a, (n,) = operand(a), sizes(n)
    if a.ndim < 2 or a.shape[-2] != a.shape[-1]:
        raise InvalidValue(f"matrix_power needs square matrices, not shape {a.shape}")
    if n < 0:
        return matrix_power(inv(a), -n)
    if n == 0:
        return shaping.broadcast_to(eye(a.shape[-1], dtype=a.dtype, device=a.context), a.shape)
    if n == 1:
        return a.copy()
    even = matrix_power(matmul(a, a), n // 2)
    return matmul(even, a) if n % 2 else even


def tensorinv(a: Any, ind: int = 2) -> Any:
    a = operand(a)
    return inv(a.reshape(math.prod(a.shape[:ind]), -1)).reshape(a.shape[ind:] + a.shape[:ind])


def tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    a, b = alike(a, b)
    if axes is not None:
        a = shaping.moveaxis(a, axes, range(-len(axes), 0))
    return solve(a.reshape(b.size, -1), b.reshape(-1)).reshape(a.shape[b.ndim :])
