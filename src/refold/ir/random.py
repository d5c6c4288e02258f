"""Random numbers as a pure function of a key, a stream and each element's position.

A recomputed dropout mask is therefore the same mask, and need never be stored.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from refold.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, Array
from refold.ir.elementwise import cast, cos, log, sqrt
from refold.ir.graph import Node, Value
from refold.ir.host import HostPrimitive
from refold.ir.types import TensorType
from refold.ir.views import iota, reshape, slice_axis

KEY = TensorType((2,), UINT32)  # the caller draws a new one for each step


def _scramble(x: Value) -> Value:
    """A bijection of 32 bits in which every input bit moves about half of the output bits. The
    multipliers are those of MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


def key_at(key: Value, position: Value) -> Value:
    """A key of its own for each trip of a loop."""
    return _scramble(key + _scramble(cast(position, UINT32) + 1))


def uniform(key: Value, stream: int, shape: Sequence[int]) -> Value:
    """Draws float32 in [0, 1). Each random node of a graph takes its own `stream`."""
    first, second = (reshape(slice_axis(key, 0, i, i + 1), ()) for i in range(2))
    first = _scramble(first + stream)
    second = _scramble(second ^ first)
    counter = iota(shape, UINT32)
    if counter.size > 2**32:
        second = second + cast(iota(shape, INT64) >> 32, UINT32)
    bits = _scramble(_scramble(counter + first) ^ second)
    return cast(cast(bits >> 8, INT32), FLOAT32) * 2.0**-24


def normal_from(radius: Value, angle: Value) -> Value:
    """Box and Muller's transform of two uniform numbers in [0, 1)."""
    return sqrt((0 - log(1 - radius)) * 2) * cos(angle * math.tau)


@dataclass(frozen=True)
class Draw(HostPrimitive):
    """Draws float64 from a distribution that is sampled by rejection, one for each element of its
    parameter: a gamma's shape or a Poisson's rate. A parameter out of range gives NaN."""

    distribution: Literal["standard_gamma", "poisson"]
    stream: int

    def infer(self, key: TensorType, parameter: TensorType) -> TensorType:
        return TensorType(parameter.shape, FLOAT64)

    def reference(self, key: Array, parameter: Array) -> Array:
        sample = getattr(np.random.default_rng([*key, self.stream]), self.distribution)
        valid = (parameter >= 0) & (parameter.astype(FLOAT64) < 2.0**62)
        return np.where(valid, sample(np.where(valid, parameter, 0)), np.nan)

    def operations(self, node: Node) -> float:
        return 1000 * node.outputs[0].size

    def working_bytes(self, node: Node) -> int:
        return 4 * node.outputs[0].type.nbytes
