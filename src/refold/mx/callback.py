"""What `fit` can call after a batch, with a `BatchEndParam`, or after an epoch.

Log lines have MXNet's layout, because tools parse them.
"""

import logging
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from refold.mx.formats.files import FileName
from refold.mx.symbol.checkpoints import save_checkpoint

__all__ = [
    "LogValidationMetricsCallback",
    "ProgressBar",
    "Speedometer",
    "do_checkpoint",
    "log_train_metric",
    "module_checkpoint",
]


class BatchEndParam(NamedTuple):
    epoch: int
    nbatch: int
    eval_metric: Any
    locals: dict[str, Any] | None


def every(period: int, save: Callable[..., None]) -> Callable[..., None]:
    """Returns an epoch callback that calls `save` with the number of epochs done, and its own
    arguments."""

    def callback(epoch: int, *model: Any) -> None:
        if (epoch + 1) % max(int(period), 1) == 0:
            save(epoch + 1, *model)

    return callback


def do_checkpoint(prefix: FileName, period: int = 1) -> Callable[..., None]:
    """Saves the model every `period` epochs."""
    return every(period, lambda epoch, *model: save_checkpoint(prefix, epoch, *model))


def module_checkpoint(
    mod: Any, prefix: FileName, period: int = 1, save_optimizer_states: bool = False
) -> Callable[..., None]:
    """Like `do_checkpoint`, through the module, which can save the optimizer's states too."""
    return every(
        period, lambda epoch, *_: mod.save_checkpoint(prefix, epoch, save_optimizer_states)
    )


def _values(param: BatchEndParam, reset: bool = False) -> list[tuple[str, Any]]:
    if param.eval_metric is None:
        return []
    values = list(param.eval_metric.get_name_value())
    if reset:
        param.eval_metric.reset_local()
    return values


def log_train_metric(period: int, auto_reset: bool = False) -> Callable[[BatchEndParam], None]:
    """Logs the metric every `period` batches."""

    def callback(param: BatchEndParam) -> None:
        if param.nbatch % period == 0:
            for pair in _values(param, auto_reset):
                logging.info("Iter[%d] Batch[%d] Train-%s=%f", param.epoch, param.nbatch, *pair)

    return callback


class Speedometer:
    """Logs the samples per second, and the metric, every `frequent` batches."""

    def __init__(self, batch_size: int, frequent: int = 50, auto_reset: bool = True) -> None:
        self.batch_size, self.frequent, self.auto_reset = batch_size, frequent, auto_reset
        self.last_count, self.tic = math.inf, 0.0

    def __call__(self, param: BatchEndParam) -> None:
        count, now = param.nbatch, time.perf_counter()
        new_epoch, self.last_count = count <= self.last_count, count
        if new_epoch:
            self.tic = now
        elif count % self.frequent == 0:
            speed = self.frequent * self.batch_size / max(now - self.tic, 1e-9)
            first = count - self.frequent if self.auto_reset else 0
            values = "".join(f"\t{n}={value:f}" for n, value in _values(param, self.auto_reset))
            line = "Epoch[%d] Batch [%d-%d]\tSpeed: %.2f samples/sec%s"
            logging.info(line, param.epoch, first, count, speed, values)
            self.tic = now


class ProgressBar:
    """Logs how many of `total` batches are done."""

    def __init__(self, total: int, length: int = 80) -> None:
        self.total, self.bar_len = total, length

    def __call__(self, param: BatchEndParam) -> None:
        done = param.nbatch / self.total
        bar = ("=" * round(self.bar_len * done)).ljust(self.bar_len, "-")
        logging.info("[%s] %d%%\r", bar, math.ceil(100 * done))


class LogValidationMetricsCallback:
    def __call__(self, param: BatchEndParam) -> None:
        for name, value in _values(param):
            logging.info("Epoch[%d] Validation-%s=%f", param.epoch, name, value)
