"""The handler that writes the log."""

import math
import time
from typing import Any

from refold.mx.compat.exceptions import InvalidValue
from refold.mx.gluon.contrib.estimator import events
from refold.mx.gluon.contrib.estimator.metrics import described, flattened


class LoggingHandler(
    events.TrainBegin,
    events.TrainEnd,
    events.EpochBegin,
    events.EpochEnd,
    events.BatchBegin,
    events.BatchEnd,
):
    """Logs the metrics after each epoch, and every `log_interval` batches if that is a number."""

    def __init__(
        self, log_interval: int | str = "epoch", metrics: Any = None, priority: float = math.inf
    ) -> None:
        if log_interval != "epoch" and not (isinstance(log_interval, int) and log_interval > 0):
            raise InvalidValue(
                f"log_interval is 'epoch' or a number of batches, not {log_interval!r}"
            )
        self.log_interval, self.metrics, self.priority = log_interval, flattened(metrics), priority
        self.current_epoch = self.batch_index = self.processed_samples = 0
        self._began: dict[str, float] = {}
        self._unlogged = 0.0

    def _start(self, what: str) -> None:
        self._began[what] = time.perf_counter()

    def _since(self, what: str) -> float:
        return time.perf_counter() - self._began[what]

    def _log(self, estimator: Any, words: str) -> None:
        estimator.logger.info(f"{words} {described(self.metrics)}".rstrip(", "))

    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self.current_epoch = self.batch_index = self.processed_samples = 0
        self._start("training")
        trainer, epochs = estimator.trainer, estimator.max_epoch
        estimator.logger.info(
            f"Training for {f'{epochs} epochs' if epochs else f'{estimator.max_batch} batches'} "
            f"with {type(trainer.optimizer).__name__}, from learning rate {trainer.learning_rate:g}"
        )

    def train_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self._log(
            estimator, f"Trained {self.current_epoch} epochs in {self._since('training'):.0f}s,"
        )

    def epoch_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self._start("epoch")

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self._log(
            estimator, f"[Epoch {self.current_epoch}] Finished in {self._since('epoch'):.3f}s,"
        )
        self.current_epoch, self.batch_index = self.current_epoch + 1, 0

    def batch_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self._start("batch")

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(self.log_interval, int):
            self.processed_samples += len(kwargs["batch"][0])
            self._unlogged += self._since("batch")
            if self.batch_index % self.log_interval == 0:
                place = f"[Epoch {self.current_epoch}][Batch {self.batch_index}]"
                spent = f"[Samples {self.processed_samples}] time/interval: {self._unlogged:.3f}s"
                self._log(estimator, place + spent)  # in MXNet's layout, which tools parse
                self._unlogged = 0
        self.batch_index += 1
