"""Dropout, and draws from distributions: one for each element of their parameters."""

from refold.ir import random
from refold.ir.dtypes import FLOAT64, INT32, INT64, DType
from refold.ir.elementwise import cast, equal, floor, log, minimum, select
from refold.ir.graph import Value, parameter
from refold.ir.host import ArgSort
from refold.ir.indexing import take
from refold.ir.random import Draw, normal_from
from refold.ir.reductions import reduce_sum
from refold.ir.scans import RunningSum
from refold.ir.types import Axes, Shape, require
from refold.ir.views import reshape, slice_axis
from refold.ops.shapes import axis_of


class RandomSource:
    """Gives each random node of one graph a stream of its own, under one key."""

    def __init__(self) -> None:
        self.keys: list[Value] = []  # a parameter of the graph, once a node has asked for it
        self._streams = 0

    def stream(self) -> tuple[Value, int]:
        """Returns the key, and the number of a stream that no node has used."""
        if not self.keys:
            self.keys = [parameter("random key", random.KEY)]
        self._streams += 1
        return self.keys[0], self._streams - 1

    def uniform(self, shape: Shape) -> Value:
        """Draws float32 in [0, 1)."""
        return random.uniform(*self.stream(), shape)


def dropout(source: RandomSource | None, x: Value, rate: float, shared: Axes = ()) -> Value:
    """Zeroes elements at random, and scales the others up to match.

    One draw serves all along the `shared` axes. With no source, nothing is dropped.
    """
    require(0 <= rate <= 1, f"p must be from 0 to 1, not {rate}")
    axes = {axis_of(axis, x.rank) for axis in shared}
    if rate == 0 or source is None:
        return x
    draws = source.uniform(tuple(1 if axis in axes else n for axis, n in enumerate(x.shape)))
    return x * (cast(draws >= rate, x.dtype) * (1 / (1 - rate) if rate < 1 else 0))


def _unit(source: RandomSource, shape: Shape, dtype: DType) -> Value:
    """Draws from [0, 1), with 48 random bits if the type can hold them."""
    coarse = cast(source.uniform(shape), dtype)
    if dtype != FLOAT64:
        return coarse
    return coarse + cast(source.uniform(shape), dtype) * 2.0**-24


def uniform(source: RandomSource, low: Value, high: Value) -> Value:
    return _unit(source, low.shape, low.dtype) * (high - low) + low


def exponential(source: RandomSource, rate: Value) -> Value:
    return (0 - log(1 - _unit(source, rate.shape, rate.dtype))) / rate


def normal(source: RandomSource, mean: Value, deviation: Value) -> Value:
    radius = _unit(source, mean.shape, mean.dtype)
    angle = _unit(source, mean.shape, mean.dtype)
    return normal_from(radius, angle) * deviation + mean


def gamma(source: RandomSource, shape: Value, scale: Value) -> Value:
    key, stream = source.stream()
    return cast(Draw("standard_gamma", stream)(key, shape), shape.dtype) * scale


def poisson(source: RandomSource, rate: Value) -> Value:
    key, stream = source.stream()
    return cast(Draw("poisson", stream)(key, rate), rate.dtype)


def negative_binomial(source: RandomSource, successes: Value, chance: Value) -> Value:
    return poisson(source, gamma(source, successes, (1 - chance) / chance))


def generalized_negative_binomial(source: RandomSource, mean: Value, dispersion: Value) -> Value:
    rate = gamma(source, 1 / dispersion, dispersion * mean)
    return poisson(source, select(equal(dispersion, 0), mean, rate))


def integers(source: RandomSource, low: int, high: int, shape: Shape) -> Value:
    require(0 < high - low < 2**63, f"high must be above low, but they are {high} and {low}")
    steps = cast(floor(_unit(source, shape, FLOAT64) * (high - low)), INT64)
    if (span := high - low) > 2**32:  # one draw leaves gaps, which a second fills
        fine = cast(_unit(source, steps.shape, FLOAT64) * 2**32, INT64)
        steps = select(fine < span - steps, steps, steps - span) + fine
    return steps + low


def categorical(source: RandomSource, weights: Value, draws: int) -> Value:
    """Draws class numbers [rows, draws, 1] in proportion to weights [rows, classes]."""
    rows, classes = weights.shape
    bounds = RunningSum(2)(cast(reshape(weights, (rows, 1, classes)), FLOAT64))
    points = _unit(source, (rows, draws, 1), FLOAT64) * slice_axis(bounds, 2, -1, None)
    return minimum(reduce_sum(cast(bounds <= points, INT32), [2]), classes - 1)


def shuffled(source: RandomSource, x: Value) -> Value:
    return take(x, ArgSort(0)(_unit(source, x.shape[:1], FLOAT64)), 0)
