"""The linear algebra and the statistics of MXNet 2.0's NumPy mode."""

import functools
from typing import Literal

from refold.ir import factorizations
from refold.ir.contractions import swap_last
from refold.ir.dtypes import FLOAT64
from refold.ir.elementwise import cast
from refold.ir.graph import Value
from refold.ir.reductions import reduce_sum
from refold.ir.types import Shape, require
from refold.ir.views import broadcast, full, full_like, move_axis, reshape, slice_axis
from refold.mx.ops import linalg
from refold.mx.ops.numpy import axes_of, floating, promoted, reduced
from refold.mx.ops.registry import numbered_outputs, operator
from refold.mx.ops.relations import derived_dtype, same_shape
from refold.ops import arithmetic, matrices, reductions
from refold.ops.shapes import along, axis_of, drop_axis, expand_dims

_REAL = derived_dtype(lambda settings, dtype, *others: floating(dtype))
_PROMOTED = derived_dtype(lambda settings, *dtypes: promoted(*dtypes))


@operator("_npi_diag")
def diag(data: Value, *, k: int = 0) -> Value:
    require(data.rank in (1, 2), "needs a vector or a matrix")
    return linalg.diag(data, k=k)


@operator("_npi_diagonal")
def diagonal(data: Value, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    require(data.rank > 1, "needs matrices")
    return linalg.diag(data, k=offset, axis1=axis1, axis2=axis2)


@operator("_npi_trace")
def trace(data: Value, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    return drop_axis(reduce_sum(diagonal(data, offset=offset, axis1=axis1, axis2=axis2), [-1]))


@operator("_npi_kron")
def kron(a: Value, b: Value) -> Value:
    return matrices.kronecker(a, b)


@operator("_npi_cross")
def cross(a: Value, b: Value, *, axisa: int = -1, axisb: int = -1, axisc: int = -1) -> Value:
    a, b = move_axis(a, axis_of(axisa, a.rank), -1), move_axis(b, axis_of(axisb, b.rank), -1)
    y = matrices.cross(a, b)
    if a.shape[-1] == b.shape[-1] == 2:
        return drop_axis(slice_axis(y, -1, 2, 3))
    return move_axis(y, -1, axis_of(axisc, y.rank))


@operator("_npi_norm", dtypes=_REAL)
def norm(
    data: Value,
    *,
    ord: float = 2,
    axis: Shape | None = None,
    keepdims: bool = False,
    flag: int = -1,
) -> Value:
    """A `flag` of 1 or -2 treats the axes as one vector, and 2 asks for the nuclear norm."""
    x, count = cast(data, floating(data.dtype)), len(axes_of(data, axis))
    if flag in (1, -2) or (count == 1 and flag != 2):
        return reduced(functools.partial(reductions.vector_norm, order=ord), x, axis, keepdims)
    require(count == 2, "a norm of this order needs one axis or two")
    order = None if flag == 2 else ord
    return reduced(functools.partial(matrices.matrix_norm, order=order), x, axis, keepdims)


@operator("_npi_solve")
def solve(A: Value, B: Value) -> Value:
    require(A.rank > 1 and B.rank > 0, "needs matrices")
    if B.rank == 1 or B.shape == A.shape[:-1]:
        return drop_axis(matrices.solve(A, expand_dims(B, -1)))
    return matrices.solve(A, B)


@operator("_npi_cholesky", shapes=same_shape)
def cholesky(A: Value, *, lower: bool = True) -> Value:
    return linalg.potrf(A, lower=lower)


@operator("_npi_qr", outputs=lambda _: numbered_outputs(2))
def qr(A: Value) -> tuple[Value, Value]:
    return matrices.factor_qr(A)


@operator("_npi_eigh", outputs=lambda _: numbered_outputs(2))
def eigh(A: Value, *, UPLO: Literal["L", "U"] = "L") -> list[Value]:
    rows, values = factorizations.SymmetricEigen().apply(A if UPLO == "L" else swap_last(A))
    return [values, swap_last(rows)]


@operator("_npi_svd", outputs=lambda _: numbered_outputs(3))
def svd(A: Value) -> tuple[Value, ...]:
    return matrices.singular_factors(A)


@operator("_npi_polyval", dtypes=_PROMOTED)
def polyval(p: Value, x: Value) -> Value:
    require(p.rank == 1, "the coefficients must be a vector")
    dtype = promoted(p.dtype, x.dtype)
    return arithmetic.polynomial(cast(p, dtype), cast(x, dtype))


@operator("_npi_diff")
def diff(a: Value, *, n: int = 1, axis: int = -1) -> Value:
    require(n >= 0, f"n cannot be {n}")
    return arithmetic.differences(a, axis_of(axis, a.rank), n)


@operator(
    "_npi_average",
    dtypes=derived_dtype(lambda settings, *dtypes: floating(promoted(*dtypes))),
    takes_optional=lambda settings: settings.weighted,
    outputs=lambda settings: numbered_outputs(2) if settings.returned else ["output"],
)
def average(
    a: Value,
    weights: Value | None = None,
    *,
    axis: Shape | None = None,
    returned: bool = False,
    weighted: bool = True,
) -> list[Value]:
    weights, axes = weights or full_like(a, 1), axes_of(a, axis)
    if weights.shape != a.shape:
        fits = len(axes) == 1 and weights.shape == (a.shape[axes[0]],)
        require(fits, "needs a weight for each element, or for each place on the axis")
        weights = broadcast(along(weights, axes[0], a.rank), a.shape)
    dtype = floating(promoted(a.dtype, weights.dtype))
    results = reductions.weighted_mean(cast(a, dtype), cast(weights, dtype), axes)
    kept = [size for number, size in enumerate(a.shape) if number not in axes]
    return [reshape(y, kept) for y in results[: 1 + returned]]


@operator("_npi_percentile", dtypes=_REAL, takes_optional=lambda s: s.q_scalar is None)
def percentile(
    a: Value,
    q: Value | None = None,
    *,
    axis: Shape | None = None,
    interpolation: Literal["linear", "lower", "higher", "midpoint", "nearest"] = "linear",
    keepdims: bool = False,
    q_scalar: float | None = None,
) -> Value:
    axes, percents = axes_of(a, axis), q or full((), q_scalar or 0, FLOAT64)
    y = reductions.percentiles(cast(a, floating(a.dtype)), percents, axes, interpolation)
    sizes = [1 if at in axes else n for at, n in enumerate(a.shape) if keepdims or at not in axes]
    return reshape(y, (*percents.shape, *sizes))
