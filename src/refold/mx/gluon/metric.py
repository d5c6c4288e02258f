"""`gluon.metric`: MXNet 2's metrics.

Those that it did not change are the classes of `mx.metric`. The others weigh every sample alike,
where `mx.metric` averages the values of batches.
"""

import math
from typing import Any

import numpy as np

from refold.ir.dtypes import Array
from refold.mx import metric as classic
from refold.mx.compat.exceptions import InvalidValue
from refold.mx.compat.messages import require_one_of
from refold.mx.metric import (
    PCC,
    Accuracy,
    CompositeEvalMetric,
    CustomMetric,
    EvalMetric,
    Loss,
    TopKAccuracy,
    alias,
    check_label_shapes,
    register,
)
from refold.mx.metric.base import Names
from refold.mx.metric.measures import Pairwise, Pooled, classes_of, likelihoods

__all__ = [
    "F1",
    "MAE",
    "MCC",
    "MSE",
    "PCC",
    "RMSE",
    "Accuracy",
    "BinaryAccuracy",
    "CompositeEvalMetric",
    "CrossEntropy",
    "CustomMetric",
    "EvalMetric",
    "Fbeta",
    "Loss",
    "MeanCosineSimilarity",
    "MeanPairwiseDistance",
    "PearsonCorrelation",
    "Perplexity",
    "TopKAccuracy",
    "alias",
    "check_label_shapes",
    "create",
    "register",
]


def _rows(label: Array, pred: Array) -> tuple[Array, Array]:
    """Returns both in float64, with a row for each sample."""
    if label.size != pred.size or len(label) != len(pred):
        raise InvalidValue(f"labels of shape {label.shape} do not match {pred.shape}")
    return label.reshape(len(label), -1).astype(float), pred.reshape(len(pred), -1).astype(float)


class MAE(Pairwise):
    """The mean absolute error."""

    _default_name = "mae"

    def _measure(self, label: Array, pred: Array) -> tuple[Any, int]:
        return np.abs(np.subtract(*_rows(label, pred))).mean(axis=1).sum(), len(label)


class MSE(Pairwise):
    """The mean squared error."""

    _default_name = "mse"

    def _measure(self, label: Array, pred: Array) -> tuple[Any, int]:
        return np.square(np.subtract(*_rows(label, pred))).mean(axis=1).sum(), len(label)


class RMSE(MSE):
    """The root of the mean squared error."""

    _default_name = "rmse"

    def _summary(self, total: Any, count: int) -> Any:
        return math.sqrt(total / count)


class MeanPairwiseDistance(Pairwise):
    """The mean distance between each label and its prediction, in the `p`-norm."""

    def __init__(
        self, name: str = "mpd", output_names: Names = None, label_names: Names = None, p: float = 2
    ) -> None:
        super().__init__(name, output_names, label_names, p=p)
        self.p = p

    def _measure(self, label: Array, pred: Array) -> tuple[Any, int]:
        return np.linalg.norm(np.subtract(*_rows(label, pred)), self.p, axis=1).sum(), len(label)


class MeanCosineSimilarity(Pairwise):
    """The mean cosine between labels and predictions, along their last axis."""

    def __init__(
        self,
        name: str = "cos_sim",
        output_names: Names = None,
        label_names: Names = None,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(name, output_names, label_names, eps=eps)
        self.eps = eps

    def _measure(self, label: Array, pred: Array) -> tuple[Any, int]:
        a, b = _rows(*[x.reshape(-1, x.shape[-1]) for x in (label, pred)])
        lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
        return ((a * b).sum(axis=1) / np.maximum(lengths, self.eps)).sum(), len(a)


class BinaryAccuracy(Pairwise):
    """How often a score lies above `threshold` exactly if its label is 1."""

    def __init__(
        self,
        name: str = "binary_accuracy",
        output_names: Names = None,
        label_names: Names = None,
        threshold: Any = 0.5,
    ) -> None:
        super().__init__(name, output_names, label_names, threshold=threshold)
        self.threshold = threshold

    def _measure(self, label: Array, pred: Array) -> tuple[Any, int]:
        guesses = (pred > np.asarray(self.threshold)).ravel()
        return int((guesses == classes_of(label, pred.size)).sum()), pred.size


def _binary_guesses(label: Array, pred: Array, threshold: Any) -> tuple[Array, Array]:
    """Returns a column of labels and one of guesses. A prediction is one score, or two."""
    if label.max(initial=0) > 1:
        raise InvalidValue(f"a label of two classes cannot be {label.max()}")
    scores = pred[..., 1] if pred.shape != label.shape and pred.shape[-1] == 2 else pred
    return classes_of(label, scores.size)[:, None] == 1, (scores > threshold).reshape(-1, 1)


class Fbeta(Pooled):
    """The harmonic mean of precision and recall, in which recall counts `beta` times as much.
    `average` is "micro" over all decisions, "macro" over the classes, or None for each class."""

    def __init__(
        self,
        name: str = "fbeta",
        output_names: Names = None,
        label_names: Names = None,
        class_type: str = "binary",
        beta: float = 1,
        threshold: Any = 0.5,
        average: str | None = "micro",
    ) -> None:
        super().__init__(name, output_names, label_names, "micro")
        kinds = "binary", "multiclass", "multilabel"
        require_one_of(class_type, kinds, "class_type", InvalidValue)
        self._kwargs = {"class_type": class_type, "threshold": threshold, "average": average}
        self.beta = beta

    def _sums(self, label: Array, pred: Array) -> Array:
        """Returns, for each class, its hits and how often it is the label and is guessed."""
        kind, threshold = self._kwargs["class_type"], np.asarray(self._kwargs["threshold"])
        count = pred.shape[-1]
        if kind == "binary":
            truth, guess = _binary_guesses(label, pred, threshold)
        elif kind == "multilabel":
            check_label_shapes(label, pred, shape=True)
            truth, guess = (x.reshape(-1, count) for x in (label == 1, pred > threshold))
        elif label.max(initial=0) >= count:
            raise InvalidValue(f"label {label.max()} is out of range for {count} classes")
        else:
            best = pred.argmax(-1).ravel()
            truth, guess = (
                x[:, None] == np.arange(count) for x in (classes_of(label, best.size), best)
            )
        return np.array([x.sum(axis=0) for x in (truth & guess, truth, guess)], float)

    def _score(self, *sums: Any) -> Any:
        average, weight = self._kwargs["average"], self.beta**2
        hits, labels, guesses = map(np.sum, sums) if average == "micro" else sums
        scores = (1 + weight) * hits / np.maximum(weight * labels + guesses, 1e-12)
        return scores.mean() if average in ("micro", "macro") else scores


class F1(Fbeta):
    def __init__(
        self,
        name: str = "f1",
        output_names: Names = None,
        label_names: Names = None,
        class_type: str = "binary",
        threshold: Any = 0.5,
        average: str | None = "micro",
    ) -> None:
        super().__init__(name, output_names, label_names, class_type, 1, threshold, average)


class MCC(classic.MCC):
    """Matthews' correlation coefficient for two classes, over all updates."""

    def __init__(
        self, name: str = "mcc", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(name, output_names, label_names, "micro")
        self._kwargs = {}

    def _sums(self, label: Array, pred: Array) -> Array:
        truth, guess = _binary_guesses(label, pred, 0.5)
        return np.bincount((2 * truth + guess).ravel(), minlength=4).astype(float)


class PearsonCorrelation(classic.PearsonCorrelation):
    """The correlation of labels and predictions, over all updates."""

    def __init__(
        self, name: str = "pearsonr", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(name, output_names, label_names, "micro")
        self._kwargs = {}


class CrossEntropy(Pairwise):
    """The mean of -log(probability of the label), over the labels other than `ignore_label`."""

    _default_name = "cross-entropy"

    def __init__(
        self,
        eps: float = 1e-12,
        ignore_label: int | None = None,
        axis: int = -1,
        from_logits: bool = False,
        name: str | None = None,
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        own = {"eps": eps, "ignore_label": ignore_label, "axis": axis, "from_logits": from_logits}
        super().__init__(name, output_names, label_names, **own)
        self.eps, self.ignore_label, self.axis, self.from_logits = (
            eps,
            ignore_label,
            axis,
            from_logits,
        )

    def _measure(self, label: Array, pred: Array) -> tuple[Any, int]:
        if self.from_logits:
            pred = np.exp(pred - np.logaddexp.reduce(pred, self.axis, keepdims=True))
        nearest = label.clip(0, pred.shape[self.axis] - 1)  # as MXNet reads them, with `pick`
        counted = likelihoods(nearest, pred, self.axis)[label.ravel() != self.ignore_label]
        return -np.log(np.maximum(counted, self.eps)).sum(), counted.size


class Perplexity(CrossEntropy):
    """The exponential of the cross entropy."""

    _default_name = "perplexity"

    def _summary(self, total: Any, count: int) -> Any:
        return math.exp(total / count)


_OWN = {
    name.lower(): kind
    for name in __all__
    if isinstance(kind := globals().get(name), type) and kind.__module__ == __name__
}
_OWN |= {"ce": CrossEntropy, "pearsonr": PearsonCorrelation}


def create(metric: Any, *args: Any, **kwargs: Any) -> EvalMetric:
    """Like `mx.metric.create`, but a name means this module's metric."""
    if isinstance(metric, list | tuple):
        return CompositeEvalMetric([create(member, *args, **kwargs) for member in metric])
    if isinstance(metric, str) and metric.lower() in _OWN:
        made: EvalMetric = _OWN[metric.lower()](*args, **kwargs)
        return made
    return classic.create(metric, *args, **kwargs)
