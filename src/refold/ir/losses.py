"""Losses. A loss head outputs a prediction, and starts the gradient of a loss never computed."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from refold.ir.composites import Composite, Sigmoid, Softmax, widen
from refold.ir.dtypes import INT32, DType, index_type, widened
from refold.ir.elementwise import cast, equal, exp, log, maximum, not_equal, select, sign
from refold.ir.graph import Gradients, Node, Value
from refold.ir.indexing import gather
from refold.ir.reductions import reduce_max, reduce_mean, reduce_sum
from refold.ir.types import replaced, require
from refold.ir.views import broadcast, full, full_like, positions_along, reshape

# What a gradient is divided by: nothing, the batch size, or the number of elements that count.
Normalization: TypeAlias = Literal["null", "batch", "valid"]


def _count(chosen: Value, dtype: DType) -> Value:
    """Counts the true elements, and gives at least 1."""
    ones = cast(chosen, index_type(chosen.size))
    return cast(maximum(reduce_sum(ones, range(chosen.rank)), 1), dtype)


@dataclass(frozen=True)
class Loss(Composite):
    """Passes on its input, whose sum is the loss.

    The valid elements are those above `threshold`.
    """

    is_loss = True
    scale: float = 1
    normalization: Normalization = "null"
    threshold: float = 0

    def expand(self, x: Value) -> Value:
        return x

    def gradient(self, dy: Value | None, y: Value, x: Value) -> Gradients:
        if self.normalization == "valid":
            share = self.scale / _count(x > self.threshold, widened(x.dtype))
            return [broadcast(cast(share, x.dtype), x.shape)]
        batch = x.shape[0] if self.normalization == "batch" and x.rank else 1
        return [full_like(x, self.scale / max(batch, 1))]


@dataclass(frozen=True)
class Regression(Composite):
    """Squared, absolute or logistic error against labels of the same shape."""

    is_loss = True
    error: Literal["squared", "absolute", "logistic"]
    scale: float = 1

    def expand(self, x: Value, labels: Value) -> Value:
        require(x.type == labels.type, "needs one label for each prediction")
        return Sigmoid()(x) if self.error == "logistic" else x

    def gradient(self, dy: Value | None, y: Value, x: Value, labels: Value) -> Gradients:
        return [(sign(y - labels) if self.error == "absolute" else y - labels) * self.scale, None]


@dataclass(frozen=True)
class Hinge(Composite):
    """The hinge loss, or its square, of scores [rows, classes]: each class against the rest."""

    is_loss = True
    margin: float
    scale: float
    squared: bool

    def expand(self, x: Value, labels: Value) -> Value:
        require(x.rank == 2 and labels.shape == (x.shape[0], 1), "needs one label for each row")
        return x

    def gradient(self, dy: Value | None, y: Value, x: Value, labels: Value) -> Gradients:
        hit = equal(positions_along(1, y.shape, INT32), cast(labels, INT32))
        side = select(hit, 1, full_like(y, -1))
        shortfall = maximum(self.margin - side * y, 0)
        return [(shortfall * 2 if self.squared else sign(shortfall)) * side * -self.scale, None]


@dataclass(frozen=True)
class CrossEntropy(Composite):
    """A softmax over axis 1. The labels are class numbers or, if `soft`, probabilities."""

    is_loss = True
    scale: float = 1
    soft: bool = False
    smoothing: float = 0  # the probability that a label shares out among the other classes
    ignored: int | None = None  # a label that gets no gradient
    uncounted: int | None = None  # if given, the gradient is divided by the count of other labels

    def expand(self, x: Value, labels: Value) -> Value:
        return Softmax(1)(x)

    def gradient(self, dy: Value | None, y: Value, x: Value, labels: Value) -> Gradients:
        if self.soft:
            return [(y - reshape(labels, y.shape)) * self.scale, None]
        shape, classes = replaced(y.shape, 1, 1), y.shape[1]
        fits = labels.size * classes == y.size
        require(fits, f"labels of shape {labels.shape} do not fit {y.shape[0]} rows of scores")
        numbers = index_type(max(classes, abs(self.ignored or 0), abs(self.uncounted or 0)))
        labels, wide = cast(reshape(labels, shape), numbers), widen(y)
        hit = equal(positions_along(1, y.shape, numbers), labels)
        others = full(y.shape, self.smoothing / max(classes - 1, 1), wide.dtype)
        dx = (wide - select(hit, 1 - self.smoothing, others)) * self.scale
        if self.ignored is not None:
            dx = select(equal(labels, self.ignored), 0, dx)
        if self.uncounted is not None:
            dx = dx / _count(not_equal(labels, self.uncounted), dx.dtype)
        return [cast(dx, y.dtype), None]


@dataclass(frozen=True)
class WeightedCrossEntropy(CrossEntropy):
    """A cross-entropy whose gradient is multiplied, element by element, by the one that arrives."""

    is_loss = False

    def gradient(self, dy: Value | None, y: Value, x: Value, labels: Value) -> Gradients:
        dx, _ = super().gradient(dy, y, x, labels)
        if dx is None or dy is None:
            return [None, None]
        return [dx * dy, None]


@dataclass(frozen=True)
class Surrogate(Composite):
    """The value of its first input, and the gradient of its second."""

    def expand(self, value: Value, path: Value) -> Value:
        require(value.type == path.type, "the inputs must have one shape and type")
        return value

    def gradient(self, dy: Value, y: Value, value: Value, path: Value) -> Gradients:
        return [None, dy]


@dataclass(frozen=True)
class LabelLoss(Composite):
    """The cross-entropy of each row of scores with its class number, and the log of the row's sum
    of exponentials, which passes no gradient. With that, backward needs only the scores."""

    smoothing: float = 0  # the probability that is shared among all classes

    def expand(self, x: Value, labels: Value) -> list[Value]:
        wide = widen(x)
        largest = reduce_max(wide, [-1])
        logarithm = log(reduce_sum(exp(wide - largest), [-1]))
        expected = gather(wide, labels, -1)
        if self.smoothing:
            expected = expected * (1 - self.smoothing) + reduce_mean(wide, [-1]) * self.smoothing
        return [cast(logarithm - (expected - largest), x.dtype), logarithm + largest]

    def pullback(self, node: Node, arriving: Gradients) -> Gradients:
        x, labels = node.inputs
        dy = arriving[0]
        if dy is None:
            return [None, None]
        probabilities = exp(widen(x) - node.outputs[1])
        hit = equal(positions_along(x.rank - 1, x.shape, labels.dtype), labels)
        other = self.smoothing / x.shape[-1]
        wanted = select(hit, 1 - self.smoothing + other, full_like(probabilities, other))
        return [cast((probabilities - wanted) * widen(dy), x.dtype), None]
