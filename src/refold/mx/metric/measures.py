"""The built-in metrics."""

import math
from functools import reduce
from typing import Any

import numpy as np

from refold.errors import Error, OutOfRange
from refold.ir.dtypes import Array
from refold.mx.compat.exceptions import InvalidValue
from refold.mx.metric.base import EvalMetric, Names, alias, check_label_shapes, register
from refold.mx.ndarray.ndarray import NDArray


class Pairwise(EvalMetric):
    """Measures each label against its prediction."""

    _default_name: str

    def __init__(
        self,
        name: str | None = None,
        output_names: Names = None,
        label_names: Names = None,
        **settings: Any,
    ) -> None:
        name = name or self._default_name
        super().__init__(name, output_names, label_names, has_global_stats=True, **settings)

    def update(self, labels: Any, preds: Any) -> None:
        for label, pred in zip(*check_label_shapes(labels, preds, wrap=True), strict=True):
            self._add(*self._measure(np.asarray(label), np.asarray(pred)))

    def _measure(self, label: Array, pred: Array) -> tuple[Any, int]:
        """Returns what to add to the sum and to the count."""
        raise NotImplementedError


def classes_of(label: Array, count: int) -> Array:
    if label.size != count:
        raise InvalidValue(f"labels of shape {label.shape} do not match {count} predictions")
    return label.ravel().astype(np.int64)


@register
@alias("acc")
class Accuracy(Pairwise):
    """How often the prediction is the label. Predictions are scores along `axis`, or class numbers
    if they have the labels' shape."""

    def __init__(
        self,
        axis: int = 1,
        name: str = "accuracy",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        super().__init__(name, output_names, label_names, axis=axis)
        self.axis = axis

    def _measure(self, label: Array, pred: Array) -> tuple[Any, int]:
        best = pred if pred.shape == label.shape else pred.argmax(self.axis)
        return int((best.ravel().astype(np.int64) == classes_of(label, best.size)).sum()), best.size


@register
@alias("top_k_accuracy", "top_k_acc")
class TopKAccuracy(Pairwise):
    """How often the label is among the `top_k` highest scores."""

    def __init__(
        self,
        top_k: int = 1,
        name: str = "top_k_accuracy",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        super().__init__(name, output_names, label_names, top_k=top_k)
        self.top_k, self.name = top_k, f"{name}_{top_k}"

    def _measure(self, label: Array, pred: Array) -> tuple[Any, int]:
        if pred.ndim != 2:
            raise InvalidValue(f"{self.name} needs scores of 2 dimensions, not {pred.shape}")
        k = min(self.top_k, pred.shape[1])
        best = np.argpartition(pred, -k)[:, -k:]
        return int((best == classes_of(label, len(pred))[:, None]).sum()), len(pred)


class Pooled(Pairwise):
    """A function of some sums. "macro" averages it over updates, and "micro" pools the sums."""

    def __init__(
        self,
        name: str | None = None,
        output_names: Names = None,
        label_names: Names = None,
        average: str = "macro",
    ) -> None:
        super().__init__(name, output_names, label_names, average=average)
        self.average = average

    def reset(self) -> None:
        super().reset()
        self._local: Any = 0
        self._global: Any = 0

    def reset_local(self) -> None:
        super().reset_local()
        self._local = 0

    def update(self, labels: Any, preds: Any) -> None:
        pairs = zip(*check_label_shapes(labels, preds, wrap=True), strict=True)
        arrays = [(np.asarray(label), np.asarray(pred)) for label, pred in pairs]
        sums: Any = reduce(self._pool, [self._sums(*pair) for pair in arrays], 0)
        if self.average == "macro":
            self._add(self._score(*sums), 1)
            return
        self._add(0, self._instances([label for label, _ in arrays]))
        self._local, self._global = self._pool(self._local, sums), self._pool(self._global, sums)
        self.sum_metric = self._score(*self._local) * self.num_inst
        self.global_sum_metric = self._score(*self._global) * self.global_num_inst

    def _pool(self, sums: Any, more: Array) -> Any:
        return sums + more

    def _instances(self, labels: list[Array]) -> int:
        return sum(label.size for label in labels)

    def _sums(self, label: Array, pred: Array) -> Array:
        """Returns the counts of one batch: by default the confusion of two classes, indexed by 2 *
        label + prediction."""
        truth, guess = classes_of(label, len(pred)), pred.argmax(1)
        if len(np.unique(truth)) > 2:
            raise Error(f"{self.name} is defined for two classes only")
        return np.bincount(2 * (truth == 1) + (guess == 1), minlength=4).astype(float)

    def _score(self, *sums: float) -> float:
        raise NotImplementedError


@register
class F1(Pooled):
    """The harmonic mean of precision and recall, for two classes."""

    _default_name = "f1"

    def _score(self, *sums: float) -> float:
        _, false_alarms, misses, hits = sums
        return 2 * hits / (2 * hits + false_alarms + misses) if hits else 0.0


@register
class MCC(Pooled):
    """Matthews' correlation coefficient, for two classes."""

    _default_name = "mcc"

    def _score(self, *sums: float) -> float:
        tn, fp, fn, tp = sums
        margins = tp + fp, tp + fn, tn + fp, tn + fn
        return (tp * tn - fp * fn) / math.sqrt(math.prod(filter(None, margins)))


@register
class PCC(Pooled):
    """Matthews' correlation coefficient for any number of classes, over all updates."""

    def __init__(
        self,
        name: str = "pcc",
        output_names: Names = None,
        label_names: Names = None,
        has_global_stats: bool = True,
    ) -> None:
        super().__init__(name, output_names, label_names, average="micro")
        self._kwargs, self._has_global_stats = {}, has_global_stats

    def _sums(self, label: Array, pred: Array) -> Array:
        """Returns how often each class is the label, is predicted, and is both."""
        guess = classes_of(pred if pred.shape == label.shape else pred.argmax(1), label.size)
        truth = classes_of(label, label.size)
        if min(truth.min(initial=0), guess.min(initial=0)) < 0:
            raise InvalidValue(f"{self.name} needs classes from 0 up")
        count = 1 + max(truth.max(initial=0), guess.max(initial=0))
        kinds = truth, guess, truth[truth == guess]
        return np.array([np.bincount(classes, minlength=count) for classes in kinds], float)

    def _pool(self, sums: Any, more: Array) -> Any:
        fewer, most = sorted([sums + np.zeros((3, 1)), more], key=np.size)
        return most + np.pad(fewer, [(0, 0), (0, most.shape[1] - fewer.shape[1])])

    def _instances(self, labels: list[Array]) -> int:
        return 1

    def _score(self, *sums: Any) -> float:
        truth, guess, both = sums
        n = truth.sum()
        spread = (n * n - truth @ truth) * (n * n - guess @ guess)
        return float((n * both.sum() - truth @ guess) / math.sqrt(spread) if spread else math.nan)


@register
@alias("pearsonr")
class PearsonCorrelation(Pooled):
    _default_name = "pearsonr"

    def _sums(self, label: Array, pred: Array) -> Array:
        check_label_shapes(label, pred, shape=True)
        x, y = label.ravel().astype(float), pred.ravel().astype(float)
        means = np.array([x.sum(), y.sum()]) / max(x.size, 1)
        x, y = x - means[0], y - means[1]  # squares about 0 would cancel if a mean is large
        return np.array([x.size, *means, x @ x, y @ y, x @ y])

    def _pool(self, sums: Any, more: Array) -> Any:
        """Merges the counts, means and centred products of two samples."""
        before = sums + np.zeros_like(more)
        count = before[0] + more[0]
        share = more[0] / max(count, 1)
        dx, dy = gaps = more[1:3] - before[1:3]
        between = np.array([dx * dx, dy * dy, dx * dy]) * (before[0] * share)
        return np.array([count, *(before[1:3] + gaps * share), *(before[3:] + more[3:] + between)])

    def _score(self, *sums: float) -> float:
        xx, yy, xy = sums[3:]
        return xy / math.sqrt(xx * yy) if xx * yy > 0 else math.nan


def likelihoods(label: Array, pred: Array, axis: int) -> Array:
    """Returns the score of each label's class. A negative label counts from the end."""
    scores = np.moveaxis(pred, axis, -1).reshape(-1, pred.shape[axis])
    classes, count = classes_of(label, len(scores)), scores.shape[1]
    if (outside := classes[(classes < -count) | (classes >= count)]).size:
        raise OutOfRange(f"label {outside[0]} is out of range for {count} classes")
    return np.asarray(scores[np.arange(len(scores)), classes], float)


@register
class Perplexity(Pairwise):
    """The exponential of the mean cross entropy, over the labels other than `ignore_label`."""

    def __init__(
        self,
        ignore_label: int | None,
        axis: int = -1,
        name: str = "perplexity",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        super().__init__(name, output_names, label_names, ignore_label=ignore_label, axis=axis)
        self.ignore_label, self.axis = ignore_label, axis

    def _measure(self, label: Array, pred: Array) -> tuple[Any, int]:
        nearest = label.clip(0, pred.shape[self.axis] - 1)  # as MXNet reads them, with `pick`
        counted = likelihoods(nearest, pred, self.axis)[label.ravel() != self.ignore_label]
        return -np.log(np.maximum(counted, 1e-10)).sum(), counted.size

    def _summary(self, total: Any, count: int) -> Any:
        return math.exp(total / count)


@register
@alias("ce")
class CrossEntropy(Pairwise):
    """The mean of -log(probability of the label + `eps`)."""

    _default_name = "cross-entropy"

    def __init__(
        self,
        eps: float = 1e-12,
        name: str | None = None,
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        super().__init__(name, output_names, label_names, eps=eps)
        self.eps = eps

    def _measure(self, label: Array, pred: Array) -> tuple[Any, int]:
        return -np.log(likelihoods(label, pred, 1) + self.eps).sum(), label.size


@register
@alias("nll_loss")
class NegativeLogLikelihood(CrossEntropy):
    _default_name = "nll-loss"


def _errors(label: Array, pred: Array) -> Array:
    columns = [x.reshape(-1, 1) if x.ndim == 1 else x for x in (label, pred)]
    try:
        return np.asarray(np.subtract(*columns, dtype=float))
    except ValueError:
        raise InvalidValue(f"labels of shape {label.shape} do not match {pred.shape}") from None


@register
class MAE(Pairwise):
    """The mean absolute error of each batch, averaged."""

    _default_name = "mae"

    def _measure(self, label: Array, pred: Array) -> tuple[Any, int]:
        return np.abs(_errors(label, pred)).mean(), 1


@register
class MSE(Pairwise):
    """The mean squared error of each batch, averaged."""

    _default_name = "mse"

    def _measure(self, label: Array, pred: Array) -> tuple[Any, int]:
        return np.square(_errors(label, pred)).mean(), 1


@register
class RMSE(Pairwise):
    """The root mean squared error of each batch, averaged."""

    _default_name = "rmse"

    def _measure(self, label: Array, pred: Array) -> tuple[Any, int]:
        return np.sqrt(np.square(_errors(label, pred)).mean()), 1


@register
@alias("torch", "caffe")
class Loss(Pairwise):
    """The mean of the outputs, for a network that computes its own loss."""

    _default_name = "loss"

    def update(self, labels: Any, preds: Any) -> None:
        for pred in [preds] if isinstance(preds, NDArray) else preds:
            self._add(np.sum(np.asarray(pred), dtype=float), pred.size)
