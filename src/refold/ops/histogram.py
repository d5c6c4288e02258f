"""Counting values by the bin that each falls in."""

from refold.ir.dtypes import FLOAT64, INT64, DType
from refold.ir.elementwise import cast, minimum, select
from refold.ir.graph import Value
from refold.ir.indexing import Scatter, take
from refold.ir.types import require
from refold.ir.views import full, iota, reshape, slice_axis


def even_edges(low: float, high: float, bins: int, dtype: DType) -> Value:
    """The edges of equal bins. As in NumPy, a range of no width is widened to 1."""
    if low == high:
        low, high = low - 0.5, high + 0.5
    steps = cast(iota((bins + 1,), INT64), FLOAT64)
    return cast(select(steps < bins, steps * ((high - low) / bins) + low, high), dtype)


def histogram(x: Value, edges: Value) -> Value:
    """Counts values between ascending edges, as int64.

    A bin holds its lower edge, and the last one both.
    """
    require(edges.rank == 1 and edges.size > 1, "the edges must be a vector of 2 or more")
    x, bins = reshape(x, (x.size,)), edges.size - 1
    found = full(x.shape, 0, INT64)
    for bit in reversed(range((bins - 1).bit_length())):  # a binary search
        probe = minimum(found + 2**bit, bins - 1)
        found = select(take(edges, probe, 0) <= x, probe, found)
    inside = (x >= slice_axis(edges, 0, 0, 1)) & (x <= slice_axis(edges, 0, -1, None))
    return Scatter(0, bins)(cast(inside, INT64), found)
