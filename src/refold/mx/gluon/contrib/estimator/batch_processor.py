"""What an estimator does with one batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

from refold.mx import autograd
from refold.mx.gluon.utils import split_and_load


class Results(NamedTuple):
    """What one batch gave. Each list has an item for each context."""

    data: list[Any]
    labels: list[Any]
    predictions: list[Any]
    losses: list[Any]


class BatchProcessor:
    """Runs the network and the loss on one batch.

    Subclass it for batches that are not (data, label).
    """

    def _get_data_and_label(self, batch: Any, ctx: Any, batch_axis: int = 0) -> tuple[Any, Any]:
        return split_and_load(batch[0], ctx, batch_axis), split_and_load(batch[1], ctx, batch_axis)

    def evaluate_batch(self, estimator: Any, val_batch: Any, batch_axis: int = 0) -> Results:
        shares = self._get_data_and_label(val_batch, estimator.context, batch_axis)
        return _results(estimator.val_net, estimator.val_loss, *shares)

    def fit_batch(self, estimator: Any, train_batch: Any, batch_axis: int = 0) -> Results:
        shares = self._get_data_and_label(train_batch, estimator.context, batch_axis)
        with autograd.record():
            results = _results(estimator.net, estimator.loss, *shares)
        autograd.backward(results.losses)
        return results


def _results(net: Callable[..., Any], loss: Callable[..., Any], data: Any, labels: Any) -> Results:
    predictions = list(map(net, data))
    return Results(data, labels, predictions, list(map(loss, predictions, labels)))
