"""The handler that saves the weights and the optimizer's states, and resumes from them."""

import re
from pathlib import Path
from typing import Any

from refold.mx.compat.exceptions import FailedCheck, InvalidValue
from refold.mx.formats.files import FileName, as_path
from refold.mx.gluon.contrib.estimator.events import Counting, is_due
from refold.mx.gluon.contrib.estimator.metrics import Record


class CheckpointHandler(Counting):
    """Writes `<model_prefix>-epoch<E>batch<B>.params` and `.states`, and keeps the last
    `max_checkpoints`. With `save_best`, `<model_prefix>-best` has the best `monitor`."""

    def __init__(
        self,
        model_dir: FileName,
        model_prefix: str = "model",
        monitor: Any = None,
        verbose: int = 0,
        save_best: bool = False,
        mode: str = "auto",
        epoch_period: int | None = 1,
        batch_period: int | None = None,
        max_checkpoints: int = 5,
        resume_from_checkpoint: bool = False,
    ) -> None:
        self._record = Record(monitor, mode) if save_best else None
        self.model_dir, self.model_prefix, self.verbose = model_dir, model_prefix, verbose
        self.epoch_period, self.batch_period, self.monitor = epoch_period, batch_period, monitor
        self.max_checkpoints, self.resume_from_checkpoint = max_checkpoints, resume_from_checkpoint
        self.saved_checkpoints: list[str] = []
        self._earlier = 0, 0  # the epochs and batches of the run that it resumes
        as_path(model_dir).mkdir(parents=True, exist_ok=True)

    def _files(self, name: str) -> tuple[Path, Path]:
        return Path(self.model_dir, f"{name}.params"), Path(self.model_dir, f"{name}.states")

    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        super().train_begin(estimator)
        if self._record:
            self._record.restart()
        if self.resume_from_checkpoint:
            self._resume(estimator)

    def _after_batch(self, estimator: Any, done: int) -> None:
        if done == 1 and (graph := getattr(estimator.net, "_cached_graph", None)):
            graph[1].save(Path(self.model_dir, f"{self.model_prefix}-symbol.json"))
        if is_due(done, self.batch_period):
            self._save(estimator)

    def _after_epoch(self, estimator: Any, done: int) -> None:
        if is_due(done, self.epoch_period):
            self._save(estimator)

    def _save(self, estimator: Any) -> None:
        epoch, batch = self._earlier[0] + self.current_epoch, self._earlier[1] + self.current_batch
        name = f"{self.model_prefix}-epoch{epoch}batch{batch}"
        self._write(estimator, name)
        self.saved_checkpoints = [*(old for old in self.saved_checkpoints if old != name), name]
        while len(self.saved_checkpoints) > self.max_checkpoints:
            for path in self._files(self.saved_checkpoints.pop(0)):
                path.unlink(missing_ok=True)
        if self._record and self._record.is_beaten():
            self._write(estimator, f"{self.model_prefix}-best")

    def _write(self, estimator: Any, name: str) -> None:
        weights, states = self._files(name)
        estimator.net.save_parameters(str(weights))
        estimator.trainer.save_states(str(states))
        if self.verbose > 0:
            estimator.logger.info(f"[Epoch {self.current_epoch}] Saved {weights}")

    def _resume(self, estimator: Any) -> None:
        by_epoch = bool(estimator.max_epoch)
        if (bool(self.epoch_period), bool(self.batch_period)) != (by_epoch, not by_epoch):
            raise FailedCheck(
                "to resume, set only epoch_period if fit is given epochs, and only batch_period "
                "if it is given batches"
            )
        pattern = re.compile(re.escape(self.model_prefix) + r"-epoch(\d+)batch(\d+)")
        names = (pattern.fullmatch(path.stem) for path in as_path(self.model_dir).glob("*.params"))
        found = sorted((int(name[1]), int(name[2]), name[0]) for name in names if name)
        self.saved_checkpoints = [name for *_, name in found]
        if not found:
            estimator.logger.info(f"{self.model_dir} has no checkpoint, so training starts afresh")
            return
        epoch, batch, name = found[-1]
        limit, done = ("max_epoch", epoch + 1) if by_epoch else ("max_batch", batch + 1)
        if (left := getattr(estimator, limit) - done) < 1:
            raise InvalidValue(f"{name} has already had all the training that fit was asked for")
        setattr(estimator, limit, left)
        self._earlier = epoch + 1, batch + (not by_epoch)
        weights, states = self._files(name)
        estimator.net.load_parameters(str(weights), ctx=estimator.context)
        estimator.trainer.load_states(str(states))
        estimator.logger.info(f"Resuming from {name}, with {left} to go")
