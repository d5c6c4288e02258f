"""Random numbers as a pure function of a key, a stream and each element's position.

A recomputed dropout mask is therefore the same mask, and need never be stored.
"""

from collections.abc import Sequence

from refold.ir.elementwise import cast
from refold.ir.graph import Value
from refold.ir.types import FLOAT32, INT64, UINT32, TensorType
from refold.ir.views import iota, reshape, slice_axis

KEY = TensorType((2,), UINT32)  # the caller draws a new one for each step


def _scramble(x: Value) -> Value:
    """A bijection of 32 bits in which every input bit moves about half of the output bits. The
    multipliers are those of MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


def uniform(key: Value, stream: int, shape: Sequence[int]) -> Value:
    """float32 in [0, 1). Each random node of a graph takes its own `stream`."""
    first, second = (reshape(slice_axis(key, 0, i, i + 1), ()) for i in range(2))
    first = _scramble(first + stream)
    second = _scramble(second ^ first)
    counter = iota(shape, UINT32)
    if counter.size > 2**32:
        second = second + cast(iota(shape, INT64) >> 32, UINT32)
    bits = _scramble(_scramble(counter + first) ^ second)
    return cast(cast(bits >> 8, "int32"), FLOAT32) * 2.0**-24
