"""The moments of training. A handler inherits from each that it wants to hear of, and those of a
lower `priority` hear first. A true answer at the end of a batch ends the epoch, and one at the end
of an epoch ends training."""

from typing import Any


class EventHandler:
    priority: float = 0


class TrainBegin(EventHandler):
    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> Any:
        pass


class TrainEnd(EventHandler):
    def train_end(self, estimator: Any, *args: Any, **kwargs: Any) -> Any:
        pass


class EpochBegin(EventHandler):
    def epoch_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> Any:
        pass


class EpochEnd(EventHandler):
    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> Any:
        return False


class BatchBegin(EventHandler):
    def batch_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> Any:
        pass


class BatchEnd(EventHandler):
    """A handler of the end of a batch. It is given the `batch`, and lists of each context's `pred`,
    `label` and `loss`."""

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> Any:
        return False


class Counting(TrainBegin, BatchEnd, EpochEnd):
    """Counts the batches and the epochs of one call of `fit`."""

    current_batch = current_epoch = 0

    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self.current_batch = self.current_epoch = 0

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> Any:
        answer = self._after_batch(estimator, self.current_batch + 1)
        self.current_batch += 1
        return answer

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> Any:
        answer = self._after_epoch(estimator, self.current_epoch + 1)
        self.current_epoch += 1
        return answer

    def _after_batch(self, estimator: Any, done: int) -> Any:
        return False

    def _after_epoch(self, estimator: Any, done: int) -> Any:
        return False


def is_due(done: int, period: int | None) -> bool:
    return bool(period and done % period == 0)
