"""What an estimator does with one batch."""

from collections.abc import Callable
from typing import Any

from refold.mx import autograd
from refold.mx.gluon.utils import split_and_load

Results = tuple[list[Any], list[Any], list[Any], list[Any]]


class BatchProcessor:
    """Runs the network and the loss on one batch. Both methods give the data, labels, predictions
    and losses, as lists with one for each context. Subclass it for batches that are not (data,
    label)."""

    def _get_data_and_label(self, batch: Any, ctx: Any, batch_axis: int = 0) -> tuple[Any, Any]:
        return split_and_load(batch[0], ctx, batch_axis), split_and_load(batch[1], ctx, batch_axis)

    def evaluate_batch(self, estimator: Any, val_batch: Any, batch_axis: int = 0) -> Results:
        shares = self._get_data_and_label(val_batch, estimator.context, batch_axis)
        return _results(estimator.val_net, estimator.val_loss, *shares)

    def fit_batch(self, estimator: Any, train_batch: Any, batch_axis: int = 0) -> Results:
        shares = self._get_data_and_label(train_batch, estimator.context, batch_axis)
        with autograd.record():
            results = _results(estimator.net, estimator.loss, *shares)
        autograd.backward(results[-1])
        return results


def _results(net: Callable[..., Any], loss: Callable[..., Any], data: Any, labels: Any) -> Results:
    predictions = list(map(net, data))
    return data, labels, predictions, list(map(loss, predictions, labels))
