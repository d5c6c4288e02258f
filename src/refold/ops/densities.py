"""The logarithms of probability densities and masses. A sample must lie in the support."""

import math

from refold.ir.composites import stop_gradient
from refold.ir.elementwise import equal, log, select
from refold.ir.graph import Value
from refold.ir.reductions import reduce_sum
from refold.ir.special import lgamma
from refold.ir.views import broadcast


def _times_log(factor: Value, x: Value) -> Value:
    """Computes factor * log(x), which is 0 where both are 0."""
    return factor * log(select(equal(factor, 0) & equal(x, 0), 1, x))


def uniform(x: Value, low: Value, high: Value) -> Value:
    return broadcast(-log(high - low), x.shape)


def normal(x: Value, mean: Value, deviation: Value) -> Value:
    score = (x - mean) / deviation
    return score * score * -0.5 - log(deviation * math.sqrt(math.tau))


def exponential(x: Value, rate: Value) -> Value:
    return log(rate) - rate * x


def gamma(x: Value, shape: Value, rate: Value) -> Value:
    return shape * log(rate) + _times_log(shape - 1, x) - rate * x - lgamma(shape)


def poisson(x: Value, rate: Value) -> Value:
    x = stop_gradient(x)  # a count
    return _times_log(x, rate) - rate - lgamma(x + 1)


def negative_binomial(x: Value, successes: Value, chance: Value) -> Value:
    """The log probability of `x` failures before that many successes."""
    x = stop_gradient(x)
    log_binomial = lgamma(x + successes) - lgamma(x + 1) - lgamma(successes)
    return log_binomial + successes * log(chance) + _times_log(x, 1 - chance)


def generalized_negative_binomial(x: Value, mean: Value, dispersion: Value) -> Value:
    return negative_binomial(x, 1 / dispersion, 1 / (mean * dispersion + 1))


def dirichlet(x: Value, concentration: Value) -> Value:
    """The log density over the last axis, which stays with size 1."""
    terms = _times_log(concentration - 1, x) - lgamma(concentration)
    return reduce_sum(terms, [-1]) + lgamma(reduce_sum(concentration, [-1]))
