"""A model whose graph depends on the batch, as an unrolled RNN's does on the sequence length."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from refold.errors import Error
from refold.mx.compat.messages import listing
from refold.mx.formats.files import FileName
from refold.mx.module.base_module import BaseModule
from refold.mx.module.module import STEPS, Module, Names
from refold.mx.monitor import Monitor
from refold.mx.name import NameManager
from refold.mx.symbol import checkpoints
from refold.mx.symbol.checkpoints import Params
from refold.mx.symbol.symbol import Symbol


def _of_current(name: str) -> Any:
    """Returns a property that reads an attribute of the current bucket's module."""
    return property(lambda self: getattr(self._curr_module, name))


class BucketingModule(BaseModule):
    """A module for each bucket. `sym_gen(key)` gives a bucket's symbol, data names and label names.
    All buckets share the parameters of the default one, one optimizer and one arena."""

    def __init__(
        self,
        sym_gen: Callable[[Any], tuple[Symbol, Names, Names]],
        default_bucket_key: Any = None,
        logger: Any = logging,
        context: Any = None,
        work_load_list: Any = None,
        fixed_param_names: Names = None,
        state_names: Names = None,
        group2ctxs: Any = None,
        compression_params: Any = None,
    ) -> None:
        super().__init__(logger)
        if default_bucket_key is None:
            raise Error("a BucketingModule needs a default_bucket_key")
        self._sym_gen, self._default_bucket_key = sym_gen, default_bucket_key
        self._settings = (logger, context, work_load_list, fixed_param_names, state_names)
        self._default = self._curr_module = self._generate(default_bucket_key)
        self._buckets = {default_bucket_key: self._default}
        self._monitor: Monitor | None = None

    def _generate(self, key: Any) -> Module:
        with NameManager():  # so that automatic names agree between buckets
            return Module(*self._sym_gen(key), *self._settings)

    symbol, output_names = _of_current("symbol"), _of_current("output_names")
    data_names, data_shapes = _of_current("data_names"), _of_current("data_shapes")
    label_shapes, output_shapes = _of_current("label_shapes"), _of_current("output_shapes")
    plan, _kv_workers = _of_current("plan"), _of_current("_kv_workers")

    def bind(
        self,
        data_shapes: Any,
        label_shapes: Any = None,
        for_training: bool = True,
        inputs_need_grad: bool = False,
        force_rebind: bool = False,
        shared_module: None = None,
        grad_req: Any = "write",
    ) -> None:
        """Binds the default bucket. The others are bound when their first batch comes."""
        if shared_module is not None:
            raise Error("a BucketingModule cannot take a shared_module")
        modes = for_training, inputs_need_grad
        self._default.bind(data_shapes, label_shapes, *modes, force_rebind, grad_req=grad_req)
        if force_rebind or not self.binded:
            self._buckets = {self._default_bucket_key: self._default}
            self._curr_module, self._grad_req = self._default, grad_req
            self.binded, (self.for_training, self.inputs_need_grad) = True, modes
            self.params_initialized = self._default.params_initialized

    def switch_bucket(self, bucket_key: Any, data_shapes: Any, label_shapes: Any = None) -> None:
        self._require()
        if bucket_key not in self._buckets:
            module, default = self._generate(bucket_key), self._default
            known = {*default._param_names, *default._aux_names}
            if extra := [n for n in module._param_names + module._aux_names if n not in known]:
                raise Error(
                    f"bucket {bucket_key!r} has parameters that the default one lacks: "
                    f"{listing(extra)}"
                )
            modes = self.for_training, self.inputs_need_grad
            module.bind(data_shapes, label_shapes, *modes, False, default, self._grad_req)
            if self._monitor is not None:
                module.install_monitor(self._monitor)
            self._buckets[bucket_key] = module
        self._curr_module = module = self._buckets[bucket_key]
        module.params_initialized = self.params_initialized
        if self.optimizer_initialized:
            module.borrow_optimizer(self._default)

    def _module_for(self, batch: Any) -> Module:
        if (key := getattr(batch, "bucket_key", None)) is None:
            raise Error("a batch for a BucketingModule needs a bucket_key")
        self.switch_bucket(key, batch.provide_data, batch.provide_label)
        return self._curr_module

    def install_monitor(self, mon: Monitor) -> None:
        for module in self._buckets.values():
            module.install_monitor(mon)
        self._monitor = mon

    def init_params(self, *args: Any, **kwargs: Any) -> None:
        self._default.init_params(*args, **kwargs)
        self.params_initialized = True

    def set_params(self, *args: Any, **kwargs: Any) -> None:
        self._default.set_params(*args, **kwargs)
        self.params_initialized = True

    def get_params(self) -> tuple[Params, Params]:
        return self._default.get_params()

    def _current_params(self) -> tuple[Params, Params]:
        return self._default._current_params()

    def _end_epoch(self) -> None:
        self._default._end_epoch()

    def init_optimizer(self, *args: Any, **kwargs: Any) -> None:
        self._default.init_optimizer(*args, **kwargs)
        self._curr_module.borrow_optimizer(self._default)
        self.optimizer_initialized = True

    def save_checkpoint(self, prefix: FileName, epoch: int, remove_amp_cast: bool = False) -> None:
        """Saves the parameters, with the symbol of the default bucket."""
        self._default.save_checkpoint(prefix, epoch, remove_amp_cast=remove_amp_cast)

    @staticmethod
    def load(
        prefix: FileName,
        epoch: int,
        sym_gen: Any = None,
        default_bucket_key: Any = None,
        **kwargs: Any,
    ) -> "BucketingModule":
        """Makes a module from a checkpoint's parameters. It still has to be bound."""
        params = checkpoints.load_params(prefix, epoch)
        return BucketingModule.load_dict(None, sym_gen, default_bucket_key, *params, **kwargs)

    @staticmethod
    def load_dict(
        sym_dict: Any = None,
        sym_gen: Any = None,
        default_bucket_key: Any = None,
        arg_params: Any = None,
        aux_params: Any = None,
        **kwargs: Any,
    ) -> "BucketingModule":
        """Makes a module from parameters in memory. `sym_dict` has the symbols of some buckets,
        which replace those of `sym_gen`."""

        def generate(key: Any) -> tuple[Symbol, Names, Names]:
            symbol, data_names, label_names = sym_gen(key)
            return (sym_dict or {}).get(key, symbol), data_names, label_names

        module = BucketingModule(generate, default_bucket_key, **kwargs)
        module._default._loaded = dict(arg_params or {}), dict(aux_params or {})
        module.params_initialized = module._default.params_initialized = True
        return module

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        self._module_for(data_batch).forward(data_batch, is_train)

    def backward(self, out_grads: Any = None) -> None:
        self._curr_module.backward(out_grads)

    def forward_backward(self, data_batch: Any) -> None:
        if self._customised(BucketingModule, "forward", "backward"):
            super().forward_backward(data_batch)
        else:
            self._module_for(data_batch).forward_backward(data_batch)

    def update(self) -> None:
        self._curr_module.update()

    def _learn(self, data_batch: Any) -> None:
        if self._customised(BucketingModule, *STEPS):
            super()._learn(data_batch)
        else:
            self._module_for(data_batch)._learn(data_batch)

    def update_metric(self, eval_metric: Any, labels: Any, pre_sliced: bool = False) -> None:
        self._curr_module.update_metric(eval_metric, labels, pre_sliced)

    def get_outputs(self, merge_multi_context: bool = True) -> list[Any]:
        return self._curr_module.get_outputs(merge_multi_context)

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        return self._curr_module.get_input_grads(merge_multi_context)

    def get_states(self, merge_multi_context: bool = True) -> list[Any]:
        return self._curr_module.get_states(merge_multi_context)

    def set_states(self, states: Sequence[Any] | None = None, value: float | None = None) -> None:
        self._curr_module.set_states(states, value)
