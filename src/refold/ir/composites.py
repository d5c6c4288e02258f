"""Operations that stand for several primitives, but carry a better gradient than those would
give. They are not decomposed until after differentiation."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from refold.ir.dtypes import BOOL, INT32, UINT8, DType, widened
from refold.ir.elementwise import absolute, cast, equal, erf, exp, log, maximum, select, sqrt
from refold.ir.graph import Gradients, Graph, Kind, Node, Primitive, Value, trace
from refold.ir.reductions import (
    Reduce,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_sum,
    sum_products,
)
from refold.ir.types import Axes, TensorType, divisors, require
from refold.ir.views import concat, full, full_like, positions_along, reshape, slice_axis
from refold.ir.windows import LARGE_PICTURE, Col2Im, Unfold, Window

RUNS = range(16, 128)  # how many pixels of a row may share a mean, on the way to a picture's


@dataclass(frozen=True)
class Composite(Primitive):
    """A primitive that `expand` defines in terms of others."""

    kind = Kind.COMPOSITE

    def expand(self, *inputs: Any, **_: Any) -> Value | Sequence[Value]:
        """Builds the outputs from other primitives."""
        raise NotImplementedError

    def infer(self, *types: TensorType) -> tuple[TensorType, ...]:
        return tuple(value.type for value in definition(self, types).results)


@lru_cache(maxsize=512)
def definition(op: Composite, types: tuple[TensorType, ...]) -> Graph:
    """The graph that a composite expands to, for inputs of these types."""
    return trace(op.expand, *types)


def widen(x: Value) -> Value:
    """Casts 16-bit floats to float32, and leaves other types alone."""
    return cast(x, widened(x.dtype))


def gradients_or_zeros(node: Node, arriving: Gradients) -> list[Value]:
    """The gradient of each of a node's outputs, with zeros where none arrives."""
    pairs = zip(arriving, node.outputs, strict=True)
    return [full_like(y, 0) if dy is None else dy for dy, y in pairs]


@dataclass(frozen=True)
class StopGradient(Composite):
    def expand(self, x: Value) -> Value:
        return x


stop_gradient = StopGradient()


@dataclass(frozen=True)
class StraightThroughCast(Composite):
    """A cast whose gradient is the cast back, even from an integer to a float."""

    to: DType

    def expand(self, x: Value) -> Value:
        return cast(x, self.to)

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        return [cast(dy, x.dtype)]


@dataclass(frozen=True)
class Relu(Composite):
    def expand(self, x: Value) -> Value:
        return maximum(x, 0)

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        return [select(y > 0, dy, 0)]


@dataclass(frozen=True)
class Sigmoid(Composite):
    def expand(self, x: Value) -> Value:
        return cast(1 / (1 + exp(-widen(x))), x.dtype)

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        return [dy * (y * (1 - y))]


@dataclass(frozen=True)
class Gelu(Composite):
    def expand(self, x: Value) -> Value:
        return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        density = exp(x * x * -0.5) * (1 / math.sqrt(math.tau))
        return [dy * (erf(x * math.sqrt(0.5)) * 0.5 + 0.5 + x * density)]


@dataclass(frozen=True)
class Split(Composite):
    """Consecutive slices, whose gradient is one concatenation and not a sum of padded pieces."""

    axis: int
    sizes: tuple[int, ...]

    def expand(self, x: Value) -> list[Value]:
        require(sum(self.sizes) == x.shape[self.axis], f"cannot be split into {self.sizes}")
        edges = itertools.accumulate(self.sizes, initial=0)
        return [slice_axis(x, self.axis, start, stop) for start, stop in itertools.pairwise(edges)]

    def pullback(self, node: Node, arriving: Gradients) -> Gradients:
        return [concat(gradients_or_zeros(node, arriving), self.axis)]


@dataclass(frozen=True)
class Softmax(Composite):
    axis: int
    empty_is_zero: bool = False  # a row that is all minus infinity gives zeros, and not NaN

    def expand(self, x: Value) -> Value:
        exponentials, _, share = softmax_parts(widen(x), self.axis, self.empty_is_zero)
        return cast(exponentials * share, x.dtype)

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        dy, y = widen(dy), widen(y)
        return [cast(y * (dy - sum_products(dy, y, [self.axis])), x.dtype)]


def softmax_parts(x: Value, axis: int, empty_is_zero: bool) -> tuple[Value, Value, Value]:
    """Returns exp(x - largest), that largest value, and the reciprocal of the exponentials' sum."""
    largest = reduce_max(x, [axis])
    if empty_is_zero:
        largest = maximum(largest, x.dtype.lowest)
    exponentials = exp(x - largest)
    total = reduce_sum(exponentials, [axis])
    share = select(equal(total, 0), 0, 1 / total) if empty_is_zero else 1 / total
    return exponentials, largest, share


@dataclass(frozen=True)
class LogSoftmax(Composite):
    axis: int

    def expand(self, x: Value) -> Value:
        shifted = widen(x) - reduce_max(widen(x), [self.axis])
        return cast(shifted - log(reduce_sum(exp(shifted), [self.axis])), x.dtype)

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        return [cast(widen(dy) - exp(widen(y)) * reduce_sum(widen(dy), [self.axis]), x.dtype)]


@dataclass(frozen=True)
class EuclideanNorm(Composite):
    """The square root of the sum of squares.

    Where squares would overflow or vanish, it first scales by a power of two, which is exact.
    """

    axes: Axes

    def expand(self, x: Value) -> Value:
        wide = widen(x)
        largest = reduce_max(absolute(wide), self.axes)
        _, span = math.frexp(wide.dtype.highest)  # the largest exponent
        safe, shift = 2.0 ** (span * 5 // 16), 2.0 ** (span * 11 // 16)
        scale = select(largest < 1 / safe, shift, full_like(largest, 1))
        scale = select(largest > safe, 1 / shift, scale)
        scaled = wide * scale
        return cast(sqrt(reduce_sum(scaled * scaled, self.axes)) / scale, x.dtype)

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        return [dy * (x / y)]


@dataclass(frozen=True)
class Normalize(Composite):
    """Batch, layer and instance normalisation: (x - mean) / deviation * gamma + beta over `axes`.

    `gamma` and `beta` have x's rank and broadcast against it. The outputs are the result and
    three statistics that pass no gradient: the mean, the biased variance and 1 / deviation,
    which keep x's rank and are at least 32 bits wide.

    On padded axes it takes two more inputs: which elements are valid, and how many of those each
    statistic covers. The others must be zero, in x and in the result's gradient.
    """

    axes: Axes
    epsilon: float

    def expand(self, x: Value, gamma: Value, beta: Value, *padding: Value) -> list[Value]:
        wide = widen(x)
        mean, variance = self._padded_moments(wide, *padding) if padding else self._moments(wide)
        scale = 1 / sqrt(variance + self.epsilon)
        gamma, beta = cast(gamma, wide.dtype), cast(beta, wide.dtype)
        if self._constant_over_axes(gamma):
            y = (wide - mean) * (scale * gamma) + beta
        else:
            y = (wide - mean) * scale * gamma + beta
        return [cast(y, x.dtype), mean, variance, scale]

    def _constant_over_axes(self, gamma: Value) -> bool:
        return all(gamma.shape[axis] == 1 for axis in self.axes)

    def _moments(self, x: Value) -> tuple[Value, Value]:
        """The mean and the biased variance."""
        pixels = [axis for axis in self.axes if axis and x.shape[axis] > 1]
        is_large = x.rank > 2 and math.prod(x.shape[axis] for axis in pixels) >= LARGE_PICTURE
        if is_large and x.size:
            width = x.shape[pixels[-1]]
            run = max([n for n in divisors(width) if n in RUNS], default=width)
            if RUNS.start <= run < LARGE_PICTURE:
                return self._moments_by_runs(x, pixels[-1], run)
        # A small value stays in the cache for a second pass.
        if is_large or 0 not in self.axes or x.size <= 2**16:
            mean = reduce_mean(x, self.axes)
            return mean, reduce_mean((x - mean) * (x - mean), self.axes)
        # One pass over the batch. Measuring from the mean of a few samples, and not from zero,
        # keeps the two terms of the variance from cancelling when the mean is large.
        sample = x
        for axis in self.axes:
            step = max(x.shape[axis] // round(64 ** (1 / len(self.axes))), 1)
            sample = slice_axis(sample, axis, step // 2, None, step)
        sample = reduce_mean(sample, self.axes)
        offsets = x - sample
        drift = reduce_mean(offsets, self.axes)
        return sample + drift, maximum(reduce_mean(offsets * offsets, self.axes) - drift * drift, 0)

    def _moments_by_runs(self, x: Value, axis: int, run: int) -> tuple[Value, Value]:
        """One pass, in which no row waits for another. Each run of pixels has its own mean and
        variance. The whole variance is the mean of those, plus the variance of the means."""
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        runs = reshape(x, (*before, x.shape[axis] // run, run, *after))
        means = reduce_mean(runs, [axis + 1])
        within = reduce_mean((runs - means) * (runs - means), [axis + 1])
        means, within = (reshape(v, (*before, runs.shape[axis], *after)) for v in (means, within))
        mean = reduce_mean(means, self.axes)
        return mean, reduce_mean(within + (means - mean) * (means - mean), self.axes)

    def _padded_moments(self, x: Value, valid: Value, count: Value) -> tuple[Value, Value]:
        mean = reduce_sum(x, self.axes) / count
        return mean, reduce_sum(select(valid, (x - mean) * (x - mean), 0), self.axes) / count

    def pullback(self, node: Node, arriving: Gradients) -> Gradients:
        dy, unlearnt = arriving[0], [None] * len(node.inputs)
        return unlearnt if dy is None else [*self._gradients(node, dy), *unlearnt[3:]]

    def _gradients(self, node: Node, dy: Value) -> list[Value]:
        x, gamma, beta, *padding = node.inputs
        _, mean, _, scale = node.outputs
        dy, centred = widen(dy), widen(x) - mean
        share = 1 / padding[1] if padding else mean.size / max(x.size, 1)
        if self._constant_over_axes(gamma) and self._constant_over_axes(beta):
            total, moment = reduce_sum(dy, self.axes), sum_products(dy, centred, self.axes)
            slope = moment * scale * scale * share
            dx = (dy - total * share - centred * slope) * (scale * cast(gamma, dy.dtype))
            return [cast(dx, x.dtype), summed_to(moment * scale, gamma), summed_to(total, beta)]
        scaled, unit = dy * cast(gamma, dy.dtype), centred * scale
        total, moment = reduce_sum(scaled, self.axes), sum_products(scaled, unit, self.axes)
        dx = (scaled - total * share - unit * (moment * share)) * scale
        return [cast(dx, x.dtype), summed_to(dy * unit, gamma), summed_to(dy, beta)]


def summed_to(x: Value, like: Value) -> Value:
    """Sums the gradient of a broadcast of `like` down to the shape and type of `like`."""
    shape = (1,) * (x.rank - like.rank) + like.shape
    axes = [axis for axis in range(x.rank) if shape[axis] != x.shape[axis]]
    return cast(reshape(reduce_sum(x, axes), like.shape), like.dtype)


@dataclass(frozen=True)
class MaxPool(Composite):
    """The largest of each window, and the first tap that holds it, which gets all the gradient.

    No tap holds a NaN, and padding holds minus infinity, unless it is `always_found`: then the
    last NaN wins, and padding never does.
    """

    window: Window
    always_found: bool = False

    def expand(self, x: Value) -> list[Value]:
        taps = Unfold(self.window, Reduce(maximum, ()).identity(x.dtype))(x)
        largest = reduce_max(taps, [0])
        numbers = positions_along(0, taps.shape, INT32)
        ranks = select(equal(taps, largest), numbers, self.window.taps)
        if self.always_found:
            is_real = Unfold(self.window, False)(full(x.shape, True, BOOL))
            ranks = select(equal(taps, taps), ranks, -1 - numbers)
            first = reduce_min(select(is_real, ranks, self.window.taps), [0])
            winner = select(first < 0, -1 - first, first)
        else:
            winner = reduce_min(ranks, [0])
        compact = cast(winner, UINT8 if self.window.taps <= UINT8.highest else INT32)
        return [reshape(value, taps.shape[1:]) for value in (largest, compact)]

    def pullback(self, node: Node, arriving: Gradients) -> Gradients:
        dy, winner = arriving[0], node.outputs[1]
        if dy is None:
            return [None]
        numbers = positions_along(0, (self.window.taps, *dy.shape), winner.dtype)
        return [Col2Im(self.window, node.inputs[0].shape)(select(equal(numbers, winner), dy, 0))]


def sum_pool(x: Value, window: Window) -> Value:
    return reshape(reduce_sum(Unfold(window)(x), [0]), window.slide(x.shape))


@dataclass(frozen=True)
class WithGradient(Composite):
    """Passes its first `count` inputs on, with a gradient that the user wrote.

    The inputs are those values, then the values to differentiate by, then the saved values.
    `backward` takes the outputs' gradients and the saved values, and gives the gradients of the
    middle group.
    """

    count: int
    backward: Graph

    def expand(self, *inputs: Value) -> Sequence[Value]:
        return inputs[: self.count]

    def pullback(self, node: Node, arriving: Gradients) -> Gradients:
        seeds = gradients_or_zeros(node, arriving)
        saved = node.inputs[self.count + len(self.backward.results) :]
        return [*[None] * self.count, *self.backward.inline([*seeds, *saved]), *[None] * len(saved)]
