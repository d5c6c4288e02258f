"""The loop over epochs and batches. All else is done by its handlers."""

import copy
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

from refold.mx import metric
from refold.mx.compat.exceptions import FailedCheck, InvalidValue
from refold.mx.context import Context, cpu, gpu, num_gpus
from refold.mx.gluon.contrib.estimator import event_handler as handlers
from refold.mx.gluon.contrib.estimator.batch_processor import BatchProcessor
from refold.mx.gluon.contrib.estimator.metrics import flattened
from refold.mx.gluon.data import DataLoader
from refold.mx.gluon.loss import Loss, SoftmaxCrossEntropyLoss
from refold.mx.gluon.trainer import Trainer

_LISTENERS = {
    "train_begin": handlers.TrainBegin,
    "epoch_begin": handlers.EpochBegin,
    "batch_begin": handlers.BatchBegin,
    "batch_end": handlers.BatchEnd,
    "epoch_end": handlers.EpochEnd,
    "train_end": handlers.TrainEnd,
}


def _checked(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise InvalidValue(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def _listed(name: str, given: Any, kind: type) -> list[Any]:
    if given is None:
        return []
    values = given if isinstance(given, list | tuple) else [given]
    return [_checked(name, value, kind) for value in values]


class Estimator:
    """Trains `net`. Without metrics it measures the loss, and for a softmax loss the accuracy."""

    def __init__(
        self,
        net: Any,
        loss: Any,
        train_metrics: Any = None,
        val_metrics: Any = None,
        initializer: Any = None,
        trainer: Any = None,
        context: Any = None,
        val_net: Any = None,
        val_loss: Any = None,
        batch_processor: Any = None,
        device: Any = None,
    ) -> None:
        context = context or device
        self.net, self.val_net = net, net if val_net is None else val_net
        self.loss = _checked("loss", loss, Loss)
        self.val_loss = loss if val_loss is None else _checked("val_loss", val_loss, Loss)
        self.train_metrics = flattened(train_metrics) or self._usual_metrics()
        self.val_metrics = flattened(val_metrics) or copy.deepcopy(self.train_metrics)
        for stage, metrics in (("training", self.train_metrics), ("validation", self.val_metrics)):
            for each in metrics:
                each.name = f"{stage} {each.name.removeprefix('training ')}"
        self.context = _listed("context", context, Context) or [gpu() if num_gpus() else cpu()]
        for place in self.context:
            if place.device_type == "gpu" and place.device_id >= num_gpus():
                raise FailedCheck(f"there is no {place}: this machine has {num_gpus()} GPUs")
        self.batch_processor = batch_processor or BatchProcessor()
        for name in ("fit_batch", "evaluate_batch"):
            if not callable(getattr(self.batch_processor, name, None)):
                raise InvalidValue(f"a batch_processor needs a method {name}")
        self.logger = logging.Logger("Estimator", logging.INFO)
        self.logger.addHandler(logging.StreamHandler(sys.stdout))
        self._initialize(initializer)
        if trainer is None:
            warnings.warn("with no trainer, SGD is used at a learning rate of 0.001", stacklevel=2)
            trainer = Trainer(net.collect_params(), "sgd", {"learning_rate": 0.001})
        self.trainer = _checked("trainer", trainer, Trainer)

    def _usual_metrics(self) -> list[Any]:
        loss = metric.Loss(self.loss.name.rstrip("0123456789"))
        return (
            [metric.Accuracy(), loss] if isinstance(self.loss, SoftmaxCrossEntropyLoss) else [loss]
        )

    def _initialize(self, initializer: Any) -> None:
        try:
            for parameter in self.net.collect_params().values():
                parameter.list_ctx()
        except RuntimeError:
            if initializer is None:
                self.net.initialize(ctx=self.context)
            else:
                self.net.initialize(initializer, ctx=self.context)
        else:
            if initializer is not None:
                warnings.warn("the net has its weights, so initializer is not used", stacklevel=3)

    def fit(
        self,
        train_data: Any,
        val_data: Any = None,
        epochs: int | None = None,
        event_handlers: Any = None,
        batches: int | None = None,
        batch_axis: int = 0,
    ) -> None:
        """Trains for so many `epochs` or so many `batches`, and validates after each epoch."""
        _checked("train_data", train_data, DataLoader)
        if bool(epochs) == bool(batches) or (epochs or batches or 0) < 0:
            raise InvalidValue("fit needs a positive number of either epochs or batches")
        self.max_epoch, self.max_batch, self.batch_axis = epochs, batches, batch_axis
        usual: list[Any] = [handlers.GradientUpdateHandler()]
        if val_data is not None:
            usual.append(handlers.ValidationHandler(val_data, self.evaluate))
        team = self._team(event_handlers, self.train_metrics, usual)
        team.append(handlers.StoppingHandler())  # last, since resuming lowers the limits
        self._tell(team, "train_begin")
        while not self._epoch(team, train_data, self.batch_processor.fit_batch, batch_axis):
            if batches and not len(train_data):
                raise InvalidValue("train_data gives no batch")
        self._tell(team, "train_end")

    def evaluate(self, val_data: Any, batch_axis: int = 0, event_handlers: Any = None) -> None:
        """Evaluates the network, and leaves the results in `val_metrics`."""
        _checked("val_data", val_data, DataLoader)
        for each in self.val_metrics:
            each.reset()
        team = self._team(event_handlers, self.val_metrics, [])
        self._epoch(team, val_data, self.batch_processor.evaluate_batch, batch_axis)

    def _team(self, given: Any, metrics: list[Any], usual: list[Any]) -> list[Any]:
        """Returns the user's handlers, and each default handler whose class is not among them."""
        team = _listed("an event handler", given, handlers.EventHandler)
        for handler in team:
            for each in _listed_metrics(handler):
                if not any(each is known for known in (*self.train_metrics, *self.val_metrics)):
                    raise InvalidValue(
                        f"{type(handler).__name__} has the metric {each.name!r}, which is not "
                        "among the estimator's train_metrics and val_metrics"
                    )
        usual = [handlers.MetricHandler(metrics), *usual, handlers.LoggingHandler(metrics=metrics)]
        team += [each for each in usual if not any(isinstance(own, type(each)) for own in team)]
        return sorted(team, key=lambda handler: handler.priority)

    def _tell(self, team: list[Any], event: str, **facts: Any) -> bool:
        """Sends an event to the handlers, and returns whether any of them asks to stop."""
        listeners = [handler for handler in team if isinstance(handler, _LISTENERS[event])]
        answers = [getattr(handler, event)(self, **facts) for handler in listeners]
        return any(answers)

    def _epoch(self, team: list[Any], loader: Any, process: Callable[..., Any], axis: int) -> bool:
        self._tell(team, "epoch_begin")
        for batch in loader:
            self._tell(team, "batch_begin", batch=batch)
            _, label, pred, loss = process(self, batch, axis)
            if self._tell(team, "batch_end", batch=batch, pred=pred, label=label, loss=loss):
                break
        return self._tell(team, "epoch_end")


def _listed_metrics(handler: Any) -> list[Any]:
    values = [value for name, value in vars(handler).items() if "metric" in name]
    parts = [part for value in values for part in (value if isinstance(value, list) else [value])]
    return [part for part in parts if isinstance(part, metric.EvalMetric)]
