"""Activations, and the softmax family."""

import math

from refold.ir.composites import Gelu, LogSoftmax, Relu, Sigmoid, Softmax
from refold.ir.elementwise import absolute, cast, exp, expm1, log1p, minimum, select, tanh
from refold.ir.graph import Operand, Value
from refold.ir.types import replaced, require
from refold.ir.views import positions_along, reshape
from refold.ops.indexing import clipped
from refold.ops.random import RandomSource
from refold.ops.shapes import axis_of

_SELU_SCALE, _SELU_SLOPE = 1.0507009873554805, 1.6732632423543772
_LINEAR_FROM = 20  # where softplus(x) rounds to x

relu, sigmoid, gelu = Relu(), Sigmoid(), Gelu()


def softplus(x: Value, linear_from: float = _LINEAR_FROM) -> Value:
    # The branch not taken must stay finite, or its zero gradient becomes NaN.
    return select(x > linear_from, x, log1p(exp(minimum(x, linear_from))))


def softsign(x: Value) -> Value:
    return x / (absolute(x) + 1)


def log_sigmoid(x: Value) -> Value:
    return -softplus(-x)


def mish(x: Value) -> Value:
    return x * tanh(softplus(x))


def gelu_by_tanh(x: Value) -> Value:
    """The tanh approximation of GELU, written with a sigmoid."""
    return x * sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))


def silu(x: Value) -> Value:
    return x * sigmoid(x)


def elu(x: Value, slope: float) -> Value:
    return select(x > 0, x, expm1(minimum(x, 0)) * slope)


def selu(x: Value) -> Value:
    return elu(x, _SELU_SLOPE) * _SELU_SCALE


def leaky_relu(x: Value, slope: Operand) -> Value:
    return select(x > 0, x, x * slope)


def randomised_relu(x: Value, low: float, high: float, random: RandomSource | None) -> Value:
    """A leaky ReLU whose slopes are drawn from `low` to `high`, or halfway without `random`."""
    share = cast(random.uniform(x.shape), x.dtype) if random else 0.5
    return leaky_relu(x, share * (high - low) + low)


def hard_sigmoid(x: Value, slope: float, offset: float) -> Value:
    line = x * slope + offset
    return select(line <= 0, 0, select(line >= 1, 1, line))


def softmax(x: Value, axis: int = -1) -> Value:
    return Softmax(axis_of(axis, x.rank))(x)


def log_softmax(x: Value, axis: int = -1) -> Value:
    return LogSoftmax(axis_of(axis, x.rank))(x)


def softmax_of_first(x: Value, lengths: Value, axis: int) -> Value:
    """A softmax over the first `lengths` elements of each row. The others give 0."""
    lengths = clipped(reshape(lengths, replaced(x.shape, axis, 1)), 0, x.shape[axis])
    inside = positions_along(axis, x.shape, lengths.dtype) < lengths
    return select(inside, softmax(select(inside, x, -math.inf), axis), 0)


def masked_softmax(x: Value, inside: Value, axis: int, logarithm: bool = False) -> Value:
    """A softmax over the elements where `inside` holds.

    The others have no probability, even if no element of their row is inside.
    """
    require(x.dtype.kind == "f", "data must hold floats")
    x = select(inside, x, x.dtype.lowest)  # finite, lest an empty row be NaN
    if logarithm:
        return select(inside, log_softmax(x, axis), -math.inf)
    return select(inside, softmax(x, axis), 0)
