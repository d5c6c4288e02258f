"""Attention within a sliding window, as in Longformer. Arrays are [batch, time, heads, width].

A token sees `reach` earlier ones, itself, and then any later ones that the window has room for.
Each head takes steps of its own `dilation`.
"""

from refold.ir.dtypes import INT64
from refold.ir.elementwise import cast, select
from refold.ir.graph import Value
from refold.ir.indexing import gather
from refold.ir.reductions import reduce_sum
from refold.ir.types import require
from refold.ir.views import iota, reshape, transpose
from refold.ops.indexing import clipped
from refold.ops.shapes import along, drop_axis, expand_dims


def _places(like: Value, dilation: Value, reach: int, size: int) -> Value:
    """Returns the times that each window holds, as [1, time, heads, size]."""
    fits = like.rank == 4 and dilation.shape == like.shape[2:3]
    require(fits, "needs [batch, time, heads, width], and a dilation for each head")
    steps = along(iota((size,), INT64) - reach, 3, 4) * along(cast(dilation, INT64), 2, 4)
    return along(iota(like.shape[1:2], INT64), 1, 4) + steps


def _windows(x: Value, dilation: Value, reach: int, size: int) -> Value:
    """Returns [batch, time, heads, size, width], with zeros beyond the ends of the sequence."""
    places = _places(x, dilation, reach, size)
    batch, time, heads, width = x.shape
    rows = reshape(transpose(places, (0, 1, 3, 2)), (1, time * size, heads, 1))
    found = select((rows >= 0) & (rows < time), gather(x, clipped(rows, 0, time - 1), 1), 0)
    return transpose(reshape(found, (batch, time, size, heads, width)), (0, 1, 3, 2, 4))


def scores(queries: Value, keys: Value, dilation: Value, reach: int, size: int) -> Value:
    require(queries.shape == keys.shape, "the queries and the keys must have one shape")
    windows = _windows(keys, dilation, reach, size)
    return drop_axis(reduce_sum(expand_dims(queries, 3) * windows, [4]))


def attended(weights: Value, values: Value, dilation: Value, reach: int, size: int) -> Value:
    require(weights.shape == (*values.shape[:3], size), f"needs {size} scores for each value")
    windows = _windows(values, dilation, reach, size)
    return drop_axis(reduce_sum(expand_dims(weights, 4) * windows, [3]), 3)


def mask(like: Value, dilation: Value, lengths: Value, reach: int, size: int) -> Value:
    """Returns whether both tokens of each score lie within their sequence."""
    places = _places(like, dilation, reach, size)
    fits = like.shape[3] == size and lengths.shape == like.shape[:1]
    require(fits, f"needs {size} scores for each token, and a length for each sequence")
    ends, times = along(cast(lengths, INT64), 0, 4), along(iota(like.shape[1:2], INT64), 1, 4)
    return (places >= 0) & (places < ends) & (times < ends)
