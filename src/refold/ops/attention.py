"""Scaled dot-product attention. Queries, keys and values are [..., time, width].

It is spelled out here, as users spell it out. `passes/attention` finds both.
"""

import math
from collections.abc import Callable

from refold.ir.composites import Softmax
from refold.ir.contractions import matmul, swap_last
from refold.ir.dtypes import BOOL
from refold.ir.elementwise import select
from refold.ir.factorizations import diagonal_numbers
from refold.ir.graph import Value
from refold.ops.shapes import repeated


def scaled(queries: Value) -> Value:
    """Divides the queries by the square root of their width."""
    return queries / math.sqrt(math.prod(queries.shape[-1:]))


def scores(queries: Value, keys: Value) -> Value:
    return matmul(scaled(queries), swap_last(keys))


def attention(
    queries: Value,
    keys: Value,
    values: Value,
    causal: bool = False,
    *,
    mask: Value | None = None,
    scale: float | None = None,
    drop: Callable[[Value], Value] | None = None,
) -> Value:
    """Computes softmax(queries @ keys.T * scale) @ values.

    If `causal`, no query sees a later key. A `mask` says which it sees, or is added to the scores.
    A query that sees none gives zeros. Neighbouring heads may share their keys.
    """
    if keys.rank > 2 and 1 < keys.shape[-3] < queries.shape[-3]:
        group = queries.shape[-3] // keys.shape[-3]
        keys, values = (repeated(x, x.rank - 3, group) for x in (keys, values))
    scale = queries.shape[-1] ** -0.5 if scale is None else scale
    if queries.dtype.itemsize < 4:  # or the products might overflow
        queries, scale = queries * scale, 1
    found = matmul(queries, swap_last(keys)) * scale
    if causal:
        found = select(diagonal_numbers(*found.shape[-2:]) <= 0, found, -math.inf)
    if mask is not None:
        found = select(mask, found, -math.inf) if mask.dtype == BOOL else found + mask
    weights = Softmax(found.rank - 1, empty_is_zero=True)(found)
    return matmul(drop(weights) if drop else weights, values)
