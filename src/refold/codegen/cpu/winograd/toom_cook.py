"""The transforms of Winograd's F(4, 3): four outputs of three taps from six multiplications.

Filter and data are read as polynomials, evaluated at 0, two pairs of opposite points and infinity,
multiplied there, and interpolated back.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import polynomial

from refold.codegen.scalar import Scalar, fma

OUTPUTS, TAPS = 4, 3
SPAN = OUTPUTS + TAPS - 1
POINTS = (0.0, 0.75, -0.75, 1.5, -1.5)  # exact in binary, and better conditioned than 1 and 2

Transform = Callable[[Sequence[Scalar]], list[Scalar]]
_Rows = list[list[float]]


def _powers(count: int) -> _Rows:
    """The matrix that evaluates a polynomial of `count` coefficients at each point."""
    return [*np.vander(POINTS, count, increasing=True).tolist(), [0.0] * (count - 1) + [1.0]]


def _dot(weights: Sequence[float], xs: Sequence[Scalar]) -> Scalar:
    """The weighted sum of `xs`.

    It skips zero weights, and starts from a weight of 1 if it has one.
    """
    terms = sorted(((w, x) for w, x in zip(weights, xs, strict=True) if w), key=lambda t: t[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for weight, x in terms[1:]:
        total = fma(x, weight, total)
    return total


def _to_points(rows: _Rows) -> Transform:
    """The transform that multiplies by a matrix with a row for each point.

    Rows for opposite points differ only in the sign of their odd columns.
    """

    def transform(xs: Sequence[Scalar]) -> list[Scalar]:
        ys = [_dot(rows[0], xs)]
        for row in rows[1], rows[3]:
            even, odd = _dot(row[::2], xs[::2]), _dot(row[1::2], xs[1::2])
            ys += even + odd, even - odd
        return [*ys, _dot(rows[5], xs)]

    return transform


def _from_points(rows: _Rows) -> Transform:
    """The transpose of `_to_points(rows)`."""

    def transform(xs: Sequence[Scalar]) -> list[Scalar]:
        paired = [(xs[1] + xs[2], xs[3] + xs[4]), (xs[1] - xs[2], xs[3] - xs[4])]
        return [
            _dot([rows[r][column] for r in (0, 1, 3, 5)], [xs[0], *paired[column % 2], xs[5]])
            for column in range(len(rows[0]))
        ]

    return transform


_OTHERS = [polynomial.polyfromroots([q for q in POINTS if q != p]) for p in POINTS]
_DATA = [*[[*row.tolist(), 0] for row in _OTHERS], polynomial.polyfromroots(POINTS).tolist()]
_SCALES = [*[1 / polynomial.polyval(p, row) for p, row in zip(POINTS, _OTHERS, strict=True)], 1]
_FILTER = [
    [float(scale * x) for x in row] for scale, row in zip(_SCALES, _powers(TAPS), strict=True)
]

spread_data = _to_points(_DATA)
spread_filter, gather_filter = _to_points(_FILTER), _from_points(_FILTER)
spread_outputs, gather_outputs = _to_points(_powers(OUTPUTS)), _from_points(_powers(OUTPUTS))


def in_two_dimensions(
    transform: Transform, size: int, element: Callable[[int, int], Scalar]
) -> list[Scalar]:
    """Transforms a square of `element(row, column)` both ways. The result is row-major."""
    columns = [transform([element(row, column) for row in range(size)]) for column in range(size)]
    return [y for row in zip(*columns, strict=True) for y in transform(row)]
