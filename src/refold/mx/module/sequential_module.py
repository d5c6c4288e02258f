"""Modules in a chain, each of which takes the outputs of the one before."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

from refold.errors import Error
from refold.mx.io.batches import DataBatch, DataDesc
from refold.mx.module.base_module import DEFAULT_INITIALIZER, BaseModule
from refold.mx.module.replicas import HALF_UPDATED
from refold.mx.monitor import Monitor
from refold.mx.symbol.checkpoints import Params
from refold.runtime.collectives import Workers
from refold.runtime.frame import interrupts_deferred


class _Link(NamedTuple):
    module: Any
    takes_labels: bool
    renames_inputs: bool


def _of_link(position: int, name: str) -> Any:
    """Returns a property that reads an attribute of the module at `position`."""
    return property(lambda self: getattr(self._modules[position], name))


class SequentialModule(BaseModule):
    """A chain of modules. Each module is planned alone, so a memory budget holds for each and not
    for their sum."""

    def __init__(self, logger: Any = logging) -> None:
        super().__init__(logger)
        self._links: list[_Link] = []
        self._torn = False  # an update reached only some of the modules

    def add(self, module: BaseModule, take_labels: bool = False, auto_wiring: bool = False) -> Self:
        """Appends a module. With `auto_wiring`, the outputs before it are its data, whatever their
        names."""
        self._links.append(_Link(module, take_labels, auto_wiring))
        self.binded = self.params_initialized = self.optimizer_initialized = False
        return self

    @property
    def _modules(self) -> list[Any]:
        if not self._links:
            raise Error("this SequentialModule is empty; add a module first")
        return [link.module for link in self._links]

    data_names, data_shapes = _of_link(0, "data_names"), _of_link(0, "data_shapes")
    output_names, output_shapes = _of_link(-1, "output_names"), _of_link(-1, "output_shapes")
    get_input_grads, get_outputs = _of_link(0, "get_input_grads"), _of_link(-1, "get_outputs")

    @property
    def label_shapes(self) -> list[DataDesc] | None:
        return next((link.module.label_shapes for link in self._links if link.takes_labels), None)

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
        if shared_module is not None:
            raise Error("a SequentialModule cannot take a shared_module")
        first = self._modules[0]
        for module, takes_labels, renames_inputs in self._links:
            if renames_inputs:
                if len(names := module.data_names) != len(data_shapes):
                    raise Error(f"{len(data_shapes)} arrays cannot be wired to the data {names}")
                data_shapes = [(n, desc[1]) for n, desc in zip(names, data_shapes, strict=True)]
            module.bind(
                data_shapes,
                label_shapes if takes_labels else None,
                for_training,
                inputs_need_grad or (for_training and module is not first),
                force_rebind,
                grad_req=grad_req,
            )
            data_shapes = module.output_shapes
        self.binded, self.inputs_need_grad = True, first.inputs_need_grad
        self.for_training = first.for_training

    def install_monitor(self, mon: Monitor) -> None:
        for module in self._modules:
            module.install_monitor(mon)

    def init_params(
        self,
        initializer: Any = DEFAULT_INITIALIZER,
        arg_params: Mapping[str, Any] | None = None,
        aux_params: Mapping[str, Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._require()
        owned: set[str] = set()
        for module in self._modules:
            module.init_params(initializer, arg_params, aux_params, *args, **kwargs)
            names = {name for group in module._current_params() for name in group}
            if shared := names & owned:
                raise Error(f"two of the modules have a parameter named {min(shared)!r}")
            owned |= names
        self.params_initialized, self._torn = True, False

    def get_params(self) -> tuple[Params, Params]:
        if self._torn:
            raise Error(HALF_UPDATED)
        arguments: Params = {}
        states: Params = {}
        for more_arguments, more_states in (module.get_params() for module in self._modules):
            arguments |= more_arguments
            states |= more_states
        return arguments, states

    def init_optimizer(self, *args: Any, **kwargs: Any) -> None:
        for module in self._modules:
            module.init_optimizer(*args, **kwargs)
        self.optimizer_initialized = True

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        data, labels = data_batch.data, getattr(data_batch, "label", None)
        for module, takes_labels, _ in self._links:
            module.forward(DataBatch(data, labels if takes_labels else None), is_train)
            data = module.get_outputs()

    def backward(self, out_grads: Any = None) -> None:
        first, *others = self._modules
        for module in reversed(others):
            module.backward(out_grads)
            out_grads = module.get_input_grads()
        first.backward(out_grads)

    def update(self) -> None:
        first, *others = self._modules
        # Ctrl-C must not come between the modules, but it must end a wait for other workers.
        with nullcontext() if self._kv_workers else interrupts_deferred():
            first.update()
            try:
                for module in others:
                    module.update()
            except Error:
                self._torn = self._kv_workers is not None
                raise

    @property
    def _kv_workers(self) -> Workers | None:
        return next(filter(None, (getattr(m, "_kv_workers", None) for m in self._modules)), None)

    def _end_epoch(self) -> None:
        for module in self._modules:
            module._end_epoch()

    def update_metric(self, eval_metric: Any, labels: Any, pre_sliced: bool = False) -> None:
        for link in self._links:
            if link.takes_labels:
                link.module.update_metric(eval_metric, labels)
