"""The loops that train, score and predict, on top of the few steps that each module provides."""

import logging
import time
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np

from refold.errors import Error
from refold.mx import metric
from refold.mx.callback import BatchEndParam
from refold.mx.formats.files import FileName
from refold.mx.initializer import Uniform
from refold.mx.io.batches import DataBatch
from refold.mx.ndarray.creation import concatenate
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.symbol.checkpoints import Params, read_params, write_params
from refold.runtime.collectives import Workers

DEFAULT_INITIALIZER = Uniform(0.01)
DEFAULT_OPTIMIZER_PARAMS = (("learning_rate", 0.01),)


def _call_all(callbacks: Any, *args: Any) -> None:
    for callback in callbacks if isinstance(callbacks, list | tuple) else filter(None, [callbacks]):
        callback(*args)


class BaseModule:
    """A model that goes through `bind`, `init_params` and, to train, `init_optimizer`."""

    # A subclass provides these.
    bind: Any
    init_params: Any
    init_optimizer: Any
    install_monitor: Any
    forward: Any
    backward: Any
    update: Any
    update_metric: Any
    get_outputs: Any
    get_params: Any

    def __init__(self, logger: Any = logging) -> None:
        self.logger = logger
        self.binded = self.params_initialized = self.optimizer_initialized = False
        self.for_training = self.inputs_need_grad = False
        self._symbol: Any = None

    @property
    def symbol(self) -> Any:
        return self._symbol

    def _require(self, parameters: bool = False, optimizer: bool = False) -> None:
        for missing, call in (
            (not self.binded, "bind"),
            (parameters and not self.params_initialized, "init_params or set_params"),
            (optimizer and not self.optimizer_initialized, "init_optimizer"),
        ):
            if missing:
                raise Error(f"this module is not ready: call {call} first")

    def _customised(self, owner: type, *methods: str) -> bool:
        """Returns whether a subclass or the instance replaces any of the methods that `owner`
        has."""
        found = ((getattr(self, name), getattr(owner, name)) for name in methods)
        return any(getattr(mine, "__func__", None) is not theirs for mine, theirs in found)

    def prepare(self, data_batch: Any, sparse_row_id_fn: Any = None) -> None:
        """A hook that is called with each batch before the batch is used."""

    def forward_backward(self, data_batch: Any) -> None:
        self.forward(data_batch, is_train=True)
        self.backward()

    def _learn(self, data_batch: Any) -> None:
        """Takes one step of `fit`."""
        self.forward_backward(data_batch)
        self.update()

    @property
    def _kv_workers(self) -> Workers | None:
        """The workers that the module trains with, if its kvstore is distributed."""
        return None

    def _end_epoch(self) -> None:
        """Ends an epoch. A module with several contexts averages their auxiliary states here."""

    def _update_metric_with(self, eval_metric: Any, batch: Any) -> None:
        if isinstance(batch, list):
            self.update_metric(eval_metric, [part.label for part in batch], pre_sliced=True)
        else:
            self.update_metric(eval_metric, batch.label)

    def _current_params(self) -> tuple[Params, Params]:
        """Like `get_params`, but without a copy, for a caller that will not keep the arrays."""
        arguments, states = self.get_params()
        return arguments, states

    def set_params(
        self,
        arg_params: Mapping[str, Any] | None,
        aux_params: Mapping[str, Any] | None,
        allow_missing: bool = False,
        force_init: bool = True,
        allow_extra: bool = False,
    ) -> None:
        self.init_params(
            initializer=None,
            arg_params=arg_params,
            aux_params=aux_params,
            allow_missing=allow_missing,
            force_init=force_init,
            allow_extra=allow_extra,
        )

    def save_params(self, fname: FileName) -> None:
        write_params(fname, *self._current_params())

    def load_params(self, fname: FileName) -> None:
        self.set_params(*read_params(fname))

    def _evaluated(
        self, eval_data: Any, num_batch: int | None, reset: bool
    ) -> Iterator[tuple[int, Any]]:
        """Yields each batch and its number, once its outputs are ready."""
        self._require(parameters=True)
        if reset:
            eval_data.reset()
        for nbatch, batch in enumerate(islice(eval_data, num_batch)):
            self.prepare(batch)
            self.forward(batch, is_train=False)
            yield nbatch, batch

    def score(
        self,
        eval_data: Any,
        eval_metric: Any,
        num_batch: int | None = None,
        batch_end_callback: Any = None,
        score_end_callback: Any = None,
        reset: bool = True,
        epoch: int = 0,
        sparse_row_id_fn: Any = None,
    ) -> list[tuple[str, Any]]:
        """Returns the metric's names and values. Samples that pad the last batch count too."""
        eval_metric = metric.create(eval_metric)
        eval_metric.reset()
        nbatch = -1
        for nbatch, eval_batch in self._evaluated(eval_data, num_batch, reset):
            self._update_metric_with(eval_metric, eval_batch)
            _call_all(batch_end_callback, BatchEndParam(epoch, nbatch, eval_metric, locals()))
        _call_all(score_end_callback, BatchEndParam(epoch, nbatch + 1, eval_metric, locals()))
        return list(eval_metric.get_name_value())

    def iter_predict(
        self,
        eval_data: Any,
        num_batch: int | None = None,
        reset: bool = True,
        sparse_row_id_fn: Any = None,
    ) -> Iterator[tuple[list[NDArray], int, Any]]:
        """Yields, for each batch, its outputs without the padding, its number, and the batch
        itself."""
        for nbatch, batch in self._evaluated(eval_data, num_batch, reset):
            pad = getattr(batch, "pad", None) or 0
            yield [out[: len(out) - pad].copy() for out in self.get_outputs()], nbatch, batch

    def predict(
        self,
        eval_data: Any,
        num_batch: int | None = None,
        merge_batches: bool = True,
        reset: bool = True,
        always_output_list: bool = False,
        sparse_row_id_fn: Any = None,
    ) -> Any:
        """Returns the outputs for an iterator, or the first output for one array."""
        if isinstance(eval_data, NDArray | np.ndarray):
            self.forward(DataBatch([eval_data]), is_train=False)
            return self.get_outputs()[0].copy()
        batches = [outputs for outputs, _, _ in self.iter_predict(eval_data, num_batch, reset)]
        if not merge_batches or not batches:
            return batches
        merged = [concatenate(parts) for parts in zip(*batches, strict=True)]
        return merged[0] if len(merged) == 1 and not always_output_list else merged

    def fit(
        self,
        train_data: Any,
        eval_data: Any = None,
        eval_metric: Any = "acc",
        epoch_end_callback: Any = None,
        batch_end_callback: Any = None,
        kvstore: Any = "local",
        optimizer: Any = "sgd",
        optimizer_params: Any = DEFAULT_OPTIMIZER_PARAMS,
        eval_end_callback: Any = None,
        eval_batch_end_callback: Any = None,
        initializer: Any = DEFAULT_INITIALIZER,
        arg_params: Mapping[str, Any] | None = None,
        aux_params: Mapping[str, Any] | None = None,
        allow_missing: bool = False,
        force_rebind: bool = False,
        force_init: bool = False,
        begin_epoch: int = 0,
        num_epoch: int | None = None,
        validation_metric: Any = None,
        monitor: Any = None,
        sparse_row_id_fn: Any = None,
    ) -> None:
        """Trains from `begin_epoch` up to `num_epoch`, first doing any set-up that is still due."""
        if num_epoch is None:
            raise Error("fit needs num_epoch")
        eval_metric = metric.create(eval_metric)
        if force_rebind or not self.binded:
            shapes = train_data.provide_data, getattr(train_data, "provide_label", None)
            self.bind(*shapes, for_training=True, force_rebind=force_rebind)
        if monitor is not None:
            self.install_monitor(monitor)
        if force_init or not self.params_initialized or arg_params is not None:
            self.init_params(
                initializer=initializer,
                arg_params=arg_params,
                aux_params=aux_params,
                allow_missing=allow_missing,
                force_init=force_init,
            )
        if not self.optimizer_initialized:
            self.init_optimizer(
                kvstore=kvstore, optimizer=optimizer, optimizer_params=optimizer_params
            )

        for epoch in range(begin_epoch, num_epoch):
            started = time.perf_counter()
            for name, value in self._train_epoch(
                epoch, train_data, eval_metric, batch_end_callback, monitor
            ):
                self.logger.info("Epoch[%d] Train-%s=%f", epoch, name, value)
            self.logger.info("Epoch[%d] Time cost=%.3f", epoch, time.perf_counter() - started)
            self._end_epoch()
            _call_all(epoch_end_callback, epoch, self.symbol, *self._current_params())
            if eval_data is not None:
                callbacks = eval_batch_end_callback, eval_end_callback
                chosen = eval_metric if validation_metric is None else validation_metric
                for name, value in self.score(eval_data, chosen, None, *callbacks, epoch=epoch):
                    self.logger.info("Epoch[%d] Validation-%s=%f", epoch, name, value)
            train_data.reset()

    def _common_batches(self, train_data: Any, epoch: int) -> Iterator[Any]:
        """Yields an epoch's batches. Every worker must take every step, so the epoch ends when any
        runs out."""
        if (workers := self._kv_workers) is None:
            yield from train_data
            return
        for count, batch in enumerate(chain(train_data, [None])):
            supplied = workers.meet(f"starting batch {count} of epoch {epoch}", batch is not None)
            if all(supplied):
                yield batch
                continue
            if batch is not None:
                short = supplied.index(False)
                if not count:
                    raise Error(f"train_data gave worker {short} no batch in epoch {epoch}")
                line = "Epoch[%d] ends after %d batches, since worker %d has no more"
                self.logger.warning(line, epoch, count, short)
            return

    def _train_epoch(
        self,
        epoch: int,
        train_data: Any,
        eval_metric: metric.EvalMetric,
        callbacks: Any,
        monitor: Any,
    ) -> list[tuple[str, Any]]:
        eval_metric.reset()
        values = None
        for nbatch, data_batch in enumerate(self._common_batches(train_data, epoch)):
            self.prepare(data_batch)
            if monitor is not None:
                monitor.tic()
            self._learn(data_batch)
            self._update_metric_with(eval_metric, data_batch)
            if monitor is not None:
                monitor.toc_print()
            values = eval_metric.get_global_name_value()  # before a callback can reset it
            _call_all(callbacks, BatchEndParam(epoch, nbatch, eval_metric, locals()))
        if values is None:
            raise Error(f"train_data gave no batch in epoch {epoch}; does it need a reset()?")
        return values
