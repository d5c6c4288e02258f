"""`mx.model`: checkpoints, and the estimator that came before `Module`."""

from __future__ import annotations

import logging
from typing import Any, NamedTuple

import numpy as np

from refold.errors import Error
from refold.mx import metric
from refold.mx.callback import BatchEndParam
from refold.mx.formats.files import FileName
from refold.mx.io.arrays import NDArrayIter
from refold.mx.io.wrappers import ResizeIter
from refold.mx.module.base_module import DEFAULT_INITIALIZER
from refold.mx.module.module import Module
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.symbol.checkpoints import Params, load_checkpoint, load_params, save_checkpoint
from refold.mx.symbol.symbol import Symbol

__all__ = ["BatchEndParam", "FeedForward", "load_checkpoint", "load_params", "save_checkpoint"]

_FIT_ONLY = (
    "eval_data",
    "eval_metric",
    "epoch_end_callback",
    "batch_end_callback",
    "kvstore",
    "logger",
    "work_load_list",
    "eval_end_callback",
    "eval_batch_end_callback",
)


class _Copied(NamedTuple):
    """A parameter, as it was when the predictor copied it."""

    name: str
    array: NDArray
    version: int | None  # None if writes to the array cannot be seen

    def is_same_as(self, other: _Copied) -> bool:
        if self.version is None or self.array is not other.array:
            return False
        return self.name == other.name and self.version == other.version


class FeedForward:
    """Trains and predicts on NumPy arrays or iterators. Other keywords go to the optimizer."""

    def __init__(
        self,
        symbol: Symbol,
        ctx: Any = None,
        num_epoch: int | None = None,
        epoch_size: int | None = None,
        optimizer: Any = "sgd",
        initializer: Any = DEFAULT_INITIALIZER,
        numpy_batch_size: int = 128,
        arg_params: Params | None = None,
        aux_params: Params | None = None,
        allow_extra_params: bool = False,
        begin_epoch: int = 0,
        **kwargs: Any,
    ) -> None:
        self.symbol, self.ctx, self.numpy_batch_size = symbol, ctx, numpy_batch_size
        self.begin_epoch, self.num_epoch, self.epoch_size = begin_epoch, num_epoch, epoch_size
        self.optimizer, self.initializer, self.kwargs = optimizer, initializer, kwargs
        self.arg_params, self.aux_params = arg_params, aux_params
        self._predictor: Module | None = None
        self._given: list[_Copied] = []  # what the predictor last copied

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_predictor": None, "_given": []}

    @staticmethod
    def load(prefix: FileName, epoch: int, ctx: Any = None, **kwargs: Any) -> FeedForward:
        symbol, arguments, states = load_checkpoint(prefix, epoch)
        return FeedForward(
            symbol, ctx, arg_params=arguments, aux_params=states, begin_epoch=epoch, **kwargs
        )

    def save(
        self, prefix: FileName, epoch: int | None = None, remove_amp_cast: bool = True
    ) -> None:
        if (epoch := self.num_epoch if epoch is None else epoch) is None:
            raise Error("save needs an epoch, since the model has no num_epoch")
        save_checkpoint(
            prefix, epoch, self.symbol, self._trained(), self.aux_params, remove_amp_cast
        )

    @staticmethod
    def create(symbol: Symbol, X: Any, y: Any = None, *args: Any, **kwargs: Any) -> FeedForward:
        """Makes a model and fits it. Takes the keywords of both."""
        for_fit = {key: kwargs.pop(key) for key in _FIT_ONLY if key in kwargs}
        model = FeedForward(symbol, *args, **kwargs)
        model.fit(X, y, **for_fit)
        return model

    def _trained(self) -> Params:
        if self.arg_params is None:
            raise Error("this model has no parameters yet: fit it or load it")
        return self.arg_params

    def _batches(self, X: Any, y: Any = None, training: bool = False) -> Any:
        if not isinstance(X, np.ndarray | NDArray):
            return X
        y = y if y is None or isinstance(y, NDArray) else np.asarray(y)
        y = y.reshape(-1) if y is not None and y.shape[1:] == (1,) else y
        size = min(len(X), self.numpy_batch_size)
        return NDArrayIter(X, y, size, training, "roll_over" if training else "pad")

    def _module(self, batches: Any, logger: Any = None, loads: Any = None) -> Module:
        provided = batches.provide_data, getattr(batches, "provide_label", None) or ()
        data, labels = ([desc[0] for desc in descs] for descs in provided)
        return Module(self.symbol, data, labels, logger or logging, self.ctx, loads)

    def _predicting(self, batches: Any) -> Module:
        """Returns the module that predicts. One is kept, and with it the plans of recent shapes."""
        if self._predictor is None:
            module = self._module(batches)
            module.bind(batches.provide_data, for_training=False)
            self._predictor = module
        arrays = self._trained() | (self.aux_params or {})
        given = [_Copied(name, array, array._version) for name, array in arrays.items()]
        unchanged = len(given) == len(self._given) and all(
            new.is_same_as(old) for new, old in zip(given, self._given, strict=True)
        )
        if not unchanged or not self._predictor.params_initialized:
            self._predictor.set_params(self.arg_params, self.aux_params)
            self._given = given
        return self._predictor

    def predict(
        self, X: Any, num_batch: int | None = None, return_data: bool = False, reset: bool = True
    ) -> Any:
        """Returns the outputs as NumPy arrays, in a list if there are several. With `return_data`,
        the data and the labels follow them."""
        batches = self._batches(X)
        outputs, data, labels = [], [], []
        for results, _, batch in self._predicting(batches).iter_predict(batches, num_batch, reset):
            outputs.append(results)
            if return_data:
                count = len(batch.data[0]) - (batch.pad or 0)
                data.append([array[:count].copy() for array in batch.data])
                labels.append([array[:count].copy() for array in batch.label or ()])
        return (
            (_merged(outputs), _merged(data), _merged(labels)) if return_data else _merged(outputs)
        )

    def score(
        self,
        X: Any,
        eval_metric: Any = "acc",
        num_batch: int | None = None,
        batch_end_callback: Any = None,
        reset: bool = True,
    ) -> Any:
        """Returns the value of the metric, on an iterator with labels."""
        chosen, batches = metric.create(eval_metric), self._batches(X)
        self._predicting(batches).score(batches, chosen, num_batch, batch_end_callback, reset=reset)
        return chosen.get()[1]

    def fit(
        self,
        X: Any,
        y: Any = None,
        eval_data: Any = None,
        eval_metric: Any = "acc",
        epoch_end_callback: Any = None,
        batch_end_callback: Any = None,
        kvstore: Any = "local",
        logger: Any = None,
        work_load_list: Any = None,
        monitor: Any = None,
        eval_end_callback: Any = None,
        eval_batch_end_callback: Any = None,
    ) -> None:
        """Trains the model, starting from any parameters that it has. `eval_data` is an iterator or
        `(X, y)`."""
        batches = self._batches(X, y, training=True)
        if self.epoch_size is not None:
            batches = ResizeIter(batches, self.epoch_size, reset_internal=False)
        if isinstance(eval_data, list | tuple):
            eval_data = self._batches(np.asarray(eval_data[0]), eval_data[1])
        module = self._module(batches, logger, work_load_list)
        batches.reset()
        module.fit(
            batches,
            eval_data,
            eval_metric,
            epoch_end_callback,
            batch_end_callback,
            kvstore,
            self.optimizer,
            self.kwargs,
            eval_end_callback,
            eval_batch_end_callback,
            self.initializer,
            self.arg_params,
            self.aux_params,
            allow_missing=True,
            begin_epoch=self.begin_epoch,
            num_epoch=self.num_epoch,
            monitor=monitor,
        )
        self.arg_params, self.aux_params = module._current_params()


def _merged(batches: list[list[NDArray]]) -> Any:
    columns = [np.concatenate(parts) for parts in zip(*batches, strict=True)]
    return columns[0] if len(columns) == 1 else columns
