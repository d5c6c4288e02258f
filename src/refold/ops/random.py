"""Dropout, and draws from distributions: one for each element of their parameters."""

from refold.ir import random
from refold.ir.checks import checked
from refold.ir.composites import Sigmoid
from refold.ir.contractions import matmul
from refold.ir.dtypes import FLOAT64, INT32, INT64, DType
from refold.ir.elementwise import (
    cast,
    equal,
    exp,
    expm1,
    floor,
    log,
    maximum,
    minimum,
    select,
    sqrt,
)
from refold.ir.factorizations import Cholesky
from refold.ir.graph import Value, parameter
from refold.ir.host import ArgSort
from refold.ir.indexing import Scatter, take
from refold.ir.random import Draw, normal_from
from refold.ir.reductions import reduce_sum
from refold.ir.scans import RunningSum
from refold.ir.types import Axes, Shape, require
from refold.ir.views import concat, full, full_like, reshape, slice_axis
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


def _open_unit(source: RandomSource, like: Value) -> Value:
    """Draws from (0, 1), so that the logarithms of it and of its complement are finite."""
    return maximum(_unit(source, like.shape, like.dtype), 2.0**-like.dtype.precision)


def _standard_exponential(source: RandomSource, like: Value) -> Value:
    return -log(_open_unit(source, like))


def waiting_time(source: RandomSource, mean: Value) -> Value:
    """The exponential distribution, by its mean."""
    return _standard_exponential(source, mean) * mean


def laplace(source: RandomSource, centre: Value, scale: Value) -> Value:
    return centre + (waiting_time(source, scale) - waiting_time(source, scale))


def gumbel(source: RandomSource, mode: Value, scale: Value) -> Value:
    return mode - scale * log(_standard_exponential(source, mode))


def logistic(source: RandomSource, centre: Value, scale: Value) -> Value:
    chance = _open_unit(source, centre)
    return centre + scale * log(chance / (1 - chance))


def rayleigh(source: RandomSource, scale: Value) -> Value:
    return scale * sqrt(_standard_exponential(source, scale) * 2)


def weibull(source: RandomSource, shape: Value) -> Value:
    return exp(log(_standard_exponential(source, shape)) / shape)


def pareto(source: RandomSource, shape: Value) -> Value:
    """Pareto's second kind, which starts at 0."""
    return expm1(_standard_exponential(source, shape) / shape)


def power_law(source: RandomSource, shape: Value) -> Value:
    return exp(-_standard_exponential(source, shape) / shape)


def beta(source: RandomSource, a: Value, b: Value) -> Value:
    """Works on logarithms, since a gamma of a small shape underflows."""

    def log_gamma(shape: Value) -> Value:
        larger = gamma(source, shape + 1, full_like(shape, 1))
        return log(larger) - _standard_exponential(source, shape) / shape

    return Sigmoid()(log_gamma(a) - log_gamma(b))


def chi_square(source: RandomSource, freedom: Value) -> Value:
    return gamma(source, freedom / 2, full_like(freedom, 2))


def variance_ratio(source: RandomSource, above: Value, below: Value) -> Value:
    """The F distribution, by its two degrees of freedom."""
    return chi_square(source, above) * below / (chi_square(source, below) * above)


def correlated_normal(source: RandomSource, mean: Value, covariance: Value) -> Value:
    noise = normal(source, full_like(mean, 0), full_like(mean, 1))
    spread = matmul(Cholesky()(covariance), reshape(noise, (*mean.shape, 1)))
    return mean + reshape(spread, mean.shape)


def choices(
    source: RandomSource, options: int, count: int, weights: Value | None, replace: bool
) -> Value:
    """Draws `count` numbers below `options`, as int64."""
    if weights is None:
        if replace:
            return integers(source, 0, options, (count,))
        weights = full((options,), 1, FLOAT64)
    weights = cast(checked(weights, weights >= 0, "a chance cannot be {}"), FLOAT64)
    if replace:
        return cast(
            reshape(categorical(source, reshape(weights, (1, options)), count), (count,)), INT64
        )
    # The options race, each at the rate of its weight, and the first to arrive are chosen.
    return slice_axis(ArgSort(0)(_standard_exponential(source, weights) / weights), 0, 0, count)


def outcome_counts(source: RandomSource, trials: int, chances: Value, rows: int) -> Value:
    """Counts the outcomes of some trials, `rows` times over. The last outcome has the chance that
    the others leave."""
    others = cast(slice_axis(chances, 0, 0, -1), FLOAT64)
    total = reduce_sum(others, [0])
    total = checked(total, total <= 1 + 1e-6, "the chances add up to {}, which is more than 1")
    weights = concat([others, maximum(1 - total, 0)], 0)
    drawn = reshape(choices(source, chances.size, rows * trials, weights, True), (rows, trials))
    return Scatter(1, chances.size)(full(drawn.shape, 1, INT64), drawn)
