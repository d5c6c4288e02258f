"""New tensors: constant, counting or random."""

from collections.abc import Callable
from typing import Any

import torch

from refold.errors import Error
from refold.ir.composites import stop_gradient
from refold.ir.dtypes import FLOAT64, INT64, widened
from refold.ir.elementwise import cast, floor
from refold.ir.graph import Value
from refold.ir.views import broadcast, full, iota
from refold.ops import random
from refold.torch.aten.table import Call, Scalar, lowers


def _filled(call: Call, filler: Scalar) -> Value:
    return broadcast(call.typed(filler), call.shape)


_EMPTY = "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"
lowers(*_EMPTY, "zeros", "zeros_like", "new_zeros", "zero")(lambda call, *_: _filled(call, 0))
lowers("ones", "ones_like", "new_ones")(lambda call, *_: _filled(call, 1))
lowers("full", "full_like", "new_full", "fill", "scalar_tensor")(
    lambda call, *given: _filled(call, given[-1])
)


@lowers("arange")
def arange(call: Call, *bounds: float) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    start, step = (start, step) if call.dtype.kind == "f" else (int(start), int(step))
    counts = iota(call.shape, INT64)
    return (cast(counts, FLOAT64) if start % 1 or step % 1 else counts) * step + start


def _draws(name: str, *overloads: str) -> Callable[[Any], None]:
    """A draw from a generator of the caller's is left to PyTorch."""

    def declare(draw: Any) -> None:
        @lowers(name, *overloads)
        def lower(call: Call, *arguments: Any, generator: Any = None) -> Any:
            return NotImplemented if generator else stop_gradient(draw(call, *arguments))

    return declare


def _spread(call: Call, x: Scalar) -> Value:
    return broadcast(call.typed(x, widened(call.dtype)), call.shape)


@lowers("rand.default", "rand_like.default")
def _fraction(call: Call, *_: Any) -> Value:
    drawn = call.capture.random.uniform(call.shape)
    if call.result_type in (torch.float16, torch.bfloat16):
        steps = 2 / torch.finfo(call.result_type).eps
        drawn = floor(drawn * steps) / steps  # rounding to nearest could reach 1
    return drawn


@_draws("uniform")
def _uniform(call: Call, _: Value, low: float, high: float) -> Value:
    if not low <= high:
        raise Error(f"uniform cannot draw from {low} up to {high}")
    return random.uniform(call.capture.random, _spread(call, low), _spread(call, high))


@_draws("normal_functional")
def _normal(call: Call, _: Value, mean: float, deviation: float) -> Value:
    if not deviation >= 0:
        raise Error(f"the standard deviation of normal must be 0 or more, not {deviation}")
    return random.normal(call.capture.random, _spread(call, mean), _spread(call, deviation))


@_draws("randn", "randn_like")
def _standard_normal(call: Call, _: Any) -> Value:
    zero = full(call.shape, 0, widened(call.dtype))
    return random.normal(call.capture.random, zero, zero + 1)


@_draws("exponential")
def _exponential(call: Call, _: Value, rate: float) -> Value:
    if not rate > 0:
        raise Error(f"the rate of exponential must be above 0, not {rate}")
    return random.exponential(call.capture.random, _spread(call, rate))


@_draws("bernoulli")
def _bernoulli(call: Call, x: Value, *chance: Scalar) -> Value:
    draws = call.capture.random.uniform(call.shape)
    chances = call.typed(chance[0] if chance else x, draws.dtype)
    call.require_fractions(chances, "the probabilities of bernoulli")
    return draws < chances


@_draws("randint")
def _integers(call: Call, *arguments: Any) -> Value:
    low, high = (0, *arguments[:-1])[-2:]
    return random.integers(call.capture.random, low, high, call.shape)


@_draws("randperm")
def _permutation(call: Call, count: int) -> Value:
    return random.shuffled(call.capture.random, iota((count,), INT64))


@lowers("dropout")
def dropout(call: Call, x: Value, rate: float, training: bool) -> Any:
    """Otherwise it gives its input itself."""
    return random.dropout(call.capture.random, x, rate) if training and rate else NotImplemented
