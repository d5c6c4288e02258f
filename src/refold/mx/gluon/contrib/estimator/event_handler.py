"""The handlers that update, measure, validate and stop, and MXNet's place for all the others."""

from collections.abc import Callable
from typing import Any

from refold.mx.gluon.contrib.estimator.checkpoints import CheckpointHandler
from refold.mx.gluon.contrib.estimator.events import (
    BatchBegin,
    BatchEnd,
    Counting,
    EpochBegin,
    EpochEnd,
    EventHandler,
    TrainBegin,
    TrainEnd,
    is_due,
)
from refold.mx.gluon.contrib.estimator.metrics import Record, flattened
from refold.mx.gluon.contrib.estimator.progress import LoggingHandler
from refold.mx.metric import Loss

__all__ = [
    "BatchBegin",
    "BatchEnd",
    "CheckpointHandler",
    "EarlyStoppingHandler",
    "EpochBegin",
    "EpochEnd",
    "EventHandler",
    "GradientUpdateHandler",
    "LoggingHandler",
    "MetricHandler",
    "StoppingHandler",
    "TrainBegin",
    "TrainEnd",
    "ValidationHandler",
]


class GradientUpdateHandler(BatchEnd):
    """Takes the trainer's step. A subclass can change the gradients first, or skip a step."""

    def __init__(self, priority: float = -2000) -> None:
        self.priority = priority

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        losses = kwargs["loss"] if isinstance(kwargs["loss"], list) else [kwargs["loss"]]
        estimator.trainer.step(sum(map(len, losses)))


class MetricHandler(EpochBegin, BatchEnd):
    def __init__(self, metrics: Any, priority: float = -1000) -> None:
        self.metrics, self.priority = flattened(metrics), priority

    def epoch_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        for metric in self.metrics:
            metric.reset()

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        for metric in self.metrics:
            metric.update(kwargs["label"], kwargs["loss" if isinstance(metric, Loss) else "pred"])


class ValidationHandler(Counting):
    """Calls `eval_fn`, which is usually the estimator's `evaluate`, at the given periods."""

    def __init__(
        self,
        val_data: Any,
        eval_fn: Callable[..., Any],
        epoch_period: int | None = 1,
        batch_period: int | None = None,
        priority: float = -1000,
        event_handlers: Any = None,
    ) -> None:
        self.val_data, self.eval_fn, self.event_handlers = val_data, eval_fn, event_handlers
        self.epoch_period, self.batch_period, self.priority = epoch_period, batch_period, priority

    def _after_batch(self, estimator: Any, done: int) -> None:
        if is_due(done, self.batch_period):
            self._validate(estimator.batch_axis)

    def _after_epoch(self, estimator: Any, done: int) -> None:
        if is_due(done, self.epoch_period):
            self._validate(estimator.batch_axis)

    def _validate(self, axis: int) -> None:
        self.eval_fn(val_data=self.val_data, batch_axis=axis, event_handlers=self.event_handlers)


class StoppingHandler(Counting):
    """Stops at the estimator's limits."""

    def __init__(self, max_epoch: int | None = None, max_batch: int | None = None) -> None:
        self.max_epoch, self.max_batch, self.stop_training = max_epoch, max_batch, False

    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        super().train_begin(estimator)
        self.max_epoch, self.max_batch = estimator.max_epoch, estimator.max_batch
        self.stop_training = False

    def _after_batch(self, estimator: Any, done: int) -> bool:
        self.stop_training |= done == self.max_batch
        return self.stop_training

    def _after_epoch(self, estimator: Any, done: int) -> bool:
        self.stop_training |= done == self.max_epoch
        return self.stop_training


class EarlyStoppingHandler(Counting):
    """Stops once `monitor` has gone `patience` epochs without improving by over `min_delta`."""

    def __init__(
        self,
        monitor: Any,
        min_delta: float = 0,
        patience: int = 0,
        mode: str = "auto",
        baseline: float | None = None,
    ) -> None:
        self._record, self.monitor = Record(monitor, mode), monitor
        self.min_delta, self.patience, self.baseline = min_delta, patience, baseline
        self.wait, self.stopped_epoch, self.stop_training = 0, 0, False

    @property
    def best(self) -> float:
        return self._record.best

    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        super().train_begin(estimator)
        self._record.restart(self.baseline)
        self.wait, self.stopped_epoch, self.stop_training = 0, 0, False

    def _after_epoch(self, estimator: Any, done: int) -> bool:
        if (improved := self._record.is_beaten(self.min_delta)) is not None:
            self.wait = 0 if improved else self.wait + 1
            if not improved and self.wait >= self.patience:
                self.stopped_epoch, self.stop_training = self.current_epoch, True
                estimator.logger.info(f"Stopping, since {self.monitor.name} no longer improves")
        return self.stop_training
