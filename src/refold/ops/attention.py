"""Scaled dot-product attention. Queries, keys and values are [..., time, width]."""

import math

from refold.ir.contractions import matmul, swap_last
from refold.ir.elementwise import select
from refold.ir.factorizations import diagonal_numbers
from refold.ir.graph import Value
from refold.ops.activations import softmax


def scaled(queries: Value) -> Value:
    return queries / math.sqrt(math.prod(queries.shape[-1:]))


def scores(queries: Value, keys: Value) -> Value:
    return matmul(scaled(queries), swap_last(keys))


def attention(queries: Value, keys: Value, values: Value, causal: bool = False) -> Value:
    """If `causal`, no query sees a later key."""
    found = scores(queries, keys)
    if causal:
        found = select(diagonal_numbers(*found.shape[-2:]) <= 0, found, -math.inf)
    return matmul(softmax(found), values)
