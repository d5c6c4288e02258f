"""Batch, layer, group, instance, L2 and local response normalisation."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from refold.ir.composites import Normalize, sum_pool, widen
from refold.ir.elementwise import cast, power, sqrt
from refold.ir.graph import Value
from refold.ir.reductions import reduce_mean, sum_products
from refold.ir.types import Axes, require
from refold.ir.views import reshape
from refold.ops.convolution import sliding
from refold.ops.shapes import along, axis_of


class Normalised(NamedTuple):
    """A normalised value, with statistics that pass no gradient and are at least 32 bits wide."""

    y: Value
    mean: Value
    variance: Value  # biased
    scale: Value  # 1 / deviation


def batch_norm(x: Value, gamma: Value, beta: Value, epsilon: float, axis: int = 1) -> Normalised:
    """Normalises by the batch's own statistics, which it returns as vectors like `gamma`."""
    others = tuple(number for number in range(x.rank) if number != axis)
    y, *statistics = _normalised(x, gamma, beta, epsilon, axis, others)
    return Normalised(y, *[reshape(value, gamma.shape) for value in statistics])


def frozen_batch_norm(
    x: Value, gamma: Value, beta: Value, mean: Value, variance: Value, epsilon: float, axis: int = 1
) -> Normalised:
    """Normalises by given statistics, as in inference."""
    deviation = sqrt(variance + epsilon)
    spread = partial(along, axis=axis, rank=x.rank)
    y = (widen(x) - spread(mean)) * spread(gamma / deviation) + spread(beta)
    return Normalised(cast(y, x.dtype), mean, variance, 1 / deviation)


def moving_average(old: Value, new: Value, momentum: float) -> Value:
    return old * momentum + new * (1 - momentum)


def layer_norm(x: Value, gamma: Value, beta: Value, epsilon: float, axis: int = -1) -> Normalised:
    axis = axis_of(axis, x.rank)
    return _normalised(x, gamma, beta, epsilon, axis, (axis,))


def instance_norm(x: Value, gamma: Value, beta: Value, epsilon: float) -> Normalised:
    require(x.rank > 2, "data must have 3 or more dimensions")
    return _normalised(x, gamma, beta, epsilon, 1, tuple(range(2, x.rank)))


def _normalised(
    x: Value, gamma: Value, beta: Value, epsilon: float, axis: int, over: Axes
) -> Normalised:
    gamma, beta = along(gamma, axis, x.rank), along(beta, axis, x.rank)
    return Normalised(*Normalize(over, epsilon).apply(x, gamma, beta))


def group_norm(x: Value, gamma: Value, beta: Value, epsilon: float, groups: int) -> Normalised:
    """Normalises groups of channels.

    `gamma` and `beta` have an element for each group or channel.
    """
    require(x.rank > 2, "data must have 3 or more dimensions")
    count, channels, *pixels = x.shape
    require(channels % groups == 0, f"{channels} channels cannot form {groups} groups")
    fits = gamma.shape in ((groups,), (channels,))
    require(fits, "gamma must have an element for each group or each channel")
    grouped = reshape(x, (count, groups, channels // groups, *pixels))
    gamma, beta = (
        reshape(v, (1, groups, v.size // groups, *[1] * len(pixels))) for v in (gamma, beta)
    )
    y, *statistics = Normalize(tuple(range(2, grouped.rank)), epsilon).apply(grouped, gamma, beta)
    return Normalised(reshape(y, x.shape), *[reshape(v, (count, groups)) for v in statistics])


def rms_norm(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    wide = widen(x)
    return cast(wide * (1 / sqrt(reduce_mean(wide * wide, axes) + epsilon)), x.dtype)


def unit_length(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    wide = widen(x)
    return cast(wide / sqrt(sum_products(wide, wide, axes) + epsilon), x.dtype)


def local_response_norm(x: Value, size: int, alpha: float, beta: float, offset: float) -> Value:
    require(size % 2 == 1, f"nsize must be odd, not {size}")
    wide = widen(x)
    window = sliding((size,), pad=(size // 2,), first_axis=1)
    energy = sum_pool(wide * wide, window) * (alpha / size) + offset
    usual = beta == 0.75  # two roots cost far less than a power
    return cast(wide / (sqrt(energy * sqrt(energy)) if usual else power(energy, beta)), x.dtype)
