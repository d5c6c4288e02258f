"""Sums of products."""

from collections.abc import Iterable
from typing import Any

from refold.mx.compat.exceptions import InvalidType
from refold.mx.numpy.multiarray import alike, apply, operand, sizes
from refold.mx.numpy.shaping import ravel

__all__ = [
    "cross",
    "dot",
    "einsum",
    "inner",
    "kron",
    "matmul",
    "outer",
    "tensordot",
    "trace",
    "vdot",
]


def dot(a: Any, b: Any, out: Any = None) -> Any:
    return apply("_npi_dot", *alike(a, b), out=out)


def matmul(a: Any, b: Any, out: Any = None) -> Any:
    return apply("_npi_matmul", *alike(a, b), out=out)


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    if not isinstance(axes, Iterable):
        return apply("_npi_tensordot_int_axes", *alike(a, b), axes=axes)
    of_a, of_b = map(sizes, axes)
    return apply("_npi_tensordot", *alike(a, b), a_axes_summed=of_a, b_axes_summed=of_b)


def inner(a: Any, b: Any) -> Any:
    a, b = alike(a, b)
    return tensordot(a, b, (-1, -1) if a.ndim and b.ndim else 0)


def outer(a: Any, b: Any) -> Any:
    return tensordot(ravel(a), ravel(b), 0)


def vdot(a: Any, b: Any) -> Any:
    return tensordot(ravel(a), ravel(b), 1)


def einsum(*operands: Any, out: Any = None, optimize: Any = False) -> Any:
    """Contracts the operands from left to right, whatever `optimize` says."""
    if len(operands) < 2:
        raise InvalidType("einsum takes subscripts and at least one array")
    if isinstance(operands[0], str):
        return apply("_npi_einsum", *alike(*operands[1:]), subscripts=operands[0], out=out)

    def letters(axes: Any) -> str:
        return "".join("..." if n is ... else chr(n + (65 if n < 26 else 71)) for n in axes)

    # Each array is followed by numbers for its axes, and last may come those of the result.
    pairs = len(operands) // 2
    result = f"->{letters(operands[-1])}" if len(operands) % 2 else ""
    subscripts = ",".join(map(letters, operands[1::2])) + result
    return einsum(subscripts, *operands[: 2 * pairs : 2], out=out)


def kron(a: Any, b: Any) -> Any:
    return apply("_npi_kron", *alike(a, b))


def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    return apply("_npi_cross", *alike(a, b), axisa=axisa, axisb=axisb, axisc=axisc)


def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, out: Any = None) -> Any:
    return apply("_npi_trace", operand(a), offset=offset, axis1=axis1, axis2=axis2, out=out)
