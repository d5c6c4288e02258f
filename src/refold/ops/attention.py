"""Scaled dot-product attention. Queries, keys and values are [..., time, width].

It is spelled out here, as users spell it out. `passes/attention` finds both.
"""

import math
from collections.abc import Callable

from refold.ir.attention import SHORTEST
from refold.ir.composites import Softmax, widen
from refold.ir.contractions import matmul, swap_last
from refold.ir.dtypes import BOOL, FLOAT16
from refold.ir.elementwise import cast, select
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
    dtype = values.dtype
    if min(queries.shape[-2], keys.shape[-2]) < SHORTEST:  # no kernel keeps its scores in 32 bits
        queries, keys, values = map(widen, (queries, keys, values))
    elif dtype == FLOAT16 and 0 < scale < 1:  # or the products might overflow
        scale, exponent = math.frexp(scale)
        queries = queries * 2.0**exponent  # which rounds nothing
    found = widen(matmul(queries, swap_last(keys))) * scale
    if causal:
        found = select(diagonal_numbers(*found.shape[-2:]) <= 0, found, -math.inf)
    if mask is not None:
        found = select(mask, found, -math.inf) if mask.dtype == BOOL else found + widen(mask)
    weights = Softmax(found.rank - 1, empty_is_zero=True)(found)
    return cast(matmul(cast(drop(weights) if drop else weights, values.dtype), values), dtype)
