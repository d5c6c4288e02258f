"""`gluon.loss`: losses as blocks. Most give one number for each sample.

`weight` scales a whole loss, and a call's `sample_weight` is broadcast against its elements. Under
`set_np`, the few that MXNet 2 reduces differently follow it.
"""

import math
import numbers
from typing import Any

from refold.mx.compat.exceptions import FailedCheck, InvalidValue
from refold.mx.compat.messages import require_one_of
from refold.mx.gluon.block import HybridBlock
from refold.mx.util import is_np_array

__all__ = [
    "CTCLoss",
    "CosineEmbeddingLoss",
    "HingeLoss",
    "HuberLoss",
    "KLDivLoss",
    "L1Loss",
    "L2Loss",
    "LogisticLoss",
    "Loss",
    "PoissonNLLLoss",
    "SDMLLoss",
    "SigmoidBCELoss",
    "SigmoidBinaryCrossEntropyLoss",
    "SoftmaxCELoss",
    "SoftmaxCrossEntropyLoss",
    "SquaredHingeLoss",
    "TripletLoss",
]

_TINY = 1e-12  # keeps logarithms and quotients finite


def _apply_weighting(F: Any, loss: Any, weight: Any = None, sample_weight: Any = None) -> Any:
    if not isinstance(weight, numbers.Real | None):
        raise FailedCheck(f"the weight of a loss must be a number, not {type(weight).__name__}")
    weighted = loss if sample_weight is None else F.broadcast_mul(loss, sample_weight)
    return weighted if weight is None else weighted * weight


def _reshape_like(F: Any, x: Any, y: Any) -> Any:
    return F.reshape_like(x, y)


def _softplus(F: Any, x: Any) -> Any:
    return F.Activation(x, act_type="softrelu")


def _logistic(F: Any, score: Any, chance: Any) -> Any:
    """Returns the cross entropy of the score's sigmoid, in a form that cannot overflow."""
    return F.relu(score) - score * chance + _softplus(F, -F.abs(score))


class Loss(HybridBlock):
    def __init__(self, weight: float | None, batch_axis: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._weight, self._batch_axis = weight, batch_axis

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_axis={self._batch_axis}, w={self._weight})"

    def _per_sample(self, F: Any, loss: Any, sample_weight: Any) -> Any:
        weighted = _apply_weighting(F, loss, self._weight, sample_weight)
        return F.mean(weighted, axis=self._batch_axis, exclude=True)


class _Elementwise(Loss):
    """The mean of what `_between` makes of each prediction and its label."""

    def _between(self, F: Any, pred: Any, label: Any) -> Any:
        raise NotImplementedError

    def hybrid_forward(self, F: Any, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        losses = self._between(F, pred, _reshape_like(F, label, pred))
        return self._per_sample(F, losses, sample_weight)


class L2Loss(_Elementwise):
    """Half the squared error."""

    def __init__(self, weight: float | None = 1.0, batch_axis: int = 0, **kwargs: Any) -> None:
        super().__init__(weight, batch_axis, **kwargs)

    def _between(self, F: Any, pred: Any, label: Any) -> Any:
        return F.square(label - pred) * 0.5


class L1Loss(_Elementwise):
    def __init__(self, weight: float | None = None, batch_axis: int = 0, **kwargs: Any) -> None:
        super().__init__(weight, batch_axis, **kwargs)

    def _between(self, F: Any, pred: Any, label: Any) -> Any:
        return F.abs(label - pred)


class HuberLoss(_Elementwise):
    """Quadratic for errors up to `rho`, and linear beyond."""

    def __init__(
        self, rho: float = 1, weight: float | None = None, batch_axis: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._rho = rho

    def _between(self, F: Any, pred: Any, label: Any) -> Any:
        error, rho = F.abs(label - pred), self._rho
        return F.where(error > rho, error - rho / 2, F.square(error) * (0.5 / rho))


class _WithMargin(Loss):
    def __init__(
        self, margin: float = 1, weight: float | None = None, batch_axis: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._margin = margin


class HingeLoss(_WithMargin, _Elementwise):
    """The hinge loss, for labels of -1 and 1."""

    def _between(self, F: Any, pred: Any, label: Any) -> Any:
        return F.relu(self._margin - pred * label)


class SquaredHingeLoss(HingeLoss):
    def _between(self, F: Any, pred: Any, label: Any) -> Any:
        return F.square(super()._between(F, pred, label))


class TripletLoss(_WithMargin):
    """Penalises a `positive` that is not nearer than `negative` by `margin`, in squared
    distance."""

    def hybrid_forward(
        self, F: Any, pred: Any, positive: Any, negative: Any, sample_weight: Any = None
    ) -> Any:
        near, far = (F.square(_reshape_like(F, x, pred) - pred) for x in (positive, negative))
        lead = F.sum(near - far, axis=self._batch_axis, exclude=True)
        return _apply_weighting(F, F.relu(lead + self._margin), self._weight, sample_weight)


class LogisticLoss(_Elementwise):
    """The logistic loss. Labels are "signed", -1 and 1, or "binary", 0 and 1."""

    def __init__(
        self,
        weight: float | None = None,
        batch_axis: int = 0,
        label_format: str = "signed",
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        formats = "signed", "binary"
        require_one_of(label_format, formats, "label_format", InvalidValue)
        self._label_format = label_format

    def _between(self, F: Any, pred: Any, label: Any) -> Any:
        return _logistic(F, pred, (label + 1) / 2 if self._label_format == "signed" else label)


class SigmoidBinaryCrossEntropyLoss(Loss):
    """Binary cross entropy. It takes scores or, with `from_sigmoid`, probabilities. `pos_weight`
    scales the part that is due to positive labels."""

    def __init__(
        self,
        from_sigmoid: bool = False,
        weight: float | None = None,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._from_sigmoid = from_sigmoid

    def hybrid_forward(
        self, F: Any, pred: Any, label: Any, sample_weight: Any = None, pos_weight: Any = None
    ) -> Any:
        label = _reshape_like(F, label, pred)
        positive = label if pos_weight is None else F.broadcast_mul(label, pos_weight)
        if self._from_sigmoid:
            losses = -(F.log(pred + _TINY) * positive + F.log(1 - pred + _TINY) * (1 - label))
        elif pos_weight is None:
            losses = _logistic(F, pred, label)
        else:
            surprise = _softplus(F, -F.abs(pred)) + F.relu(-pred)  # at a positive label
            losses = pred * (1 - label) + (1 - label + positive) * surprise
        return self._per_sample(F, losses, sample_weight)


class SoftmaxCrossEntropyLoss(Loss):
    """The cross entropy of a softmax. Labels are classes or, without `sparse_label`, distributions.
    With `from_logits`, the predictions are logarithms of probabilities already."""

    def __init__(
        self,
        axis: int = -1,
        sparse_label: bool = True,
        from_logits: bool = False,
        weight: float | None = None,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._axis, self._sparse_label, self._from_logits = axis, sparse_label, from_logits

    def hybrid_forward(self, F: Any, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        logs = pred if self._from_logits else F.log_softmax(pred, axis=self._axis)
        if self._sparse_label:
            scored = F.pick(logs, label, axis=self._axis, keepdims=True)
        else:
            scored = F.sum(logs * _reshape_like(F, label, logs), axis=self._axis, keepdims=True)
        return self._per_sample(F, -scored, sample_weight)


SigmoidBCELoss, SoftmaxCELoss = SigmoidBinaryCrossEntropyLoss, SoftmaxCrossEntropyLoss


class KLDivLoss(Loss):
    """The divergence of each sample's labels, which are probabilities, from its predictions."""

    def __init__(
        self,
        from_logits: bool = True,
        axis: int = -1,
        weight: float | None = None,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._from_logits, self._axis = from_logits, axis

    def hybrid_forward(self, F: Any, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        logs = pred if self._from_logits else F.log_softmax(pred, axis=self._axis)
        terms = label * (F.log(label + _TINY) - logs)
        if is_np_array():
            return self._per_sample(F, terms, sample_weight)
        weighted = _apply_weighting(F, terms, self._weight, sample_weight)
        return F.sum(weighted, axis=self._batch_axis, exclude=True)


class CTCLoss(Loss):
    """Connectionist temporal classification. The last class is the blank, and -1 pads labels."""

    def __init__(
        self,
        layout: str = "NTC",
        label_layout: str = "NT",
        weight: float | None = None,
        **kwargs: Any,
    ) -> None:
        require_one_of(layout, ("NTC", "TNC"), "layout", FailedCheck)
        require_one_of(label_layout, ("NT", "TN"), "label_layout", FailedCheck)
        self._layout, self._label_layout = layout, label_layout
        super().__init__(weight, label_layout.index("N"), **kwargs)

    def hybrid_forward(
        self,
        F: Any,
        pred: Any,
        label: Any,
        pred_lengths: Any = None,
        label_lengths: Any = None,
        sample_weight: Any = None,
    ) -> Any:
        losses = F.CTCLoss(
            data=pred if self._layout == "TNC" else F.swapaxes(pred, 0, 1),
            label=label if self._label_layout == "NT" else F.swapaxes(label, 0, 1),
            data_lengths=pred_lengths,
            label_lengths=label_lengths,
            use_data_lengths=pred_lengths is not None,
            use_label_lengths=label_lengths is not None,
            blank_label="last",
        )
        return _apply_weighting(F, losses, self._weight, sample_weight)


class PoissonNLLLoss(Loss):
    """The Poisson negative log likelihood, as one mean over the batch. With `from_logits`,
    predictions are logarithms of rates. `compute_full` adds Stirling's estimate of the term that no
    prediction changes."""

    def __init__(
        self,
        weight: float | None = None,
        from_logits: bool = True,
        batch_axis: int = 0,
        compute_full: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._from_logits, self._compute_full = from_logits, compute_full

    def hybrid_forward(
        self, F: Any, pred: Any, target: Any, sample_weight: Any = None, epsilon: float = 1e-8
    ) -> Any:
        counts = _reshape_like(F, target, pred)
        rate, log = (F.exp(pred), pred) if self._from_logits else (pred, F.log(pred + epsilon))
        losses = rate - counts * log
        if self._compute_full:
            n = F.maximum(counts, 1)  # a count of 0 would give NaN, even times 0
            losses = losses + (n * F.log(n) - n + F.log(n * math.tau) / 2) * (counts > 1)
        if is_np_array():
            return self._per_sample(F, losses, sample_weight)
        return F.mean(_apply_weighting(F, losses, self._weight, sample_weight))


class CosineEmbeddingLoss(Loss):
    """A loss that drives a pair's cosine to 1 for the label 1, and to at most `margin` for the
    label -1."""

    def __init__(
        self, weight: float | None = None, batch_axis: int = 0, margin: float = 0, **kwargs: Any
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._margin = margin

    def hybrid_forward(
        self, F: Any, input1: Any, input2: Any, label: Any, sample_weight: Any = None
    ) -> Any:
        first = _reshape_like(F, input1, input2)
        lengths = F.maximum(F.norm(first, axis=-1) * F.norm(input2, axis=-1), _TINY)
        cosine = (F.sum(first * input2, axis=-1) / lengths).reshape((-1, 1))
        label = label.reshape((-1, 1))
        losses = (1 - cosine) * (label == 1) + F.relu(cosine - self._margin) * (label == -1)
        if is_np_array():
            return self._per_sample(F, losses, sample_weight)
        return _apply_weighting(F, losses, self._weight, sample_weight)


class SDMLLoss(Loss):
    """Smoothed deep metric learning: each row of `x1` should lie nearest to the same row of `x2`.
    The other rows share `smoothing_parameter` of the label."""

    def __init__(
        self,
        smoothing_parameter: float = 0.3,
        weight: float | None = 1.0,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self.kl_loss, self.smoothing_parameter = KLDivLoss(), smoothing_parameter

    def hybrid_forward(self, F: Any, x1: Any, x2: Any) -> Any:
        gaps = F.broadcast_sub(F.expand_dims(x1, 1), F.expand_dims(x2, 0))
        logs = F.log_softmax(-F.sum(F.square(gaps), axis=2), axis=1)
        own = F.diag(F.diag(F.ones_like(logs)))
        others = F.broadcast_div(1 - own, F.sum(1 - own, axis=1, keepdims=True))
        smoothing = self.smoothing_parameter
        return self.kl_loss(logs, own * (1 - smoothing) + others * smoothing)
