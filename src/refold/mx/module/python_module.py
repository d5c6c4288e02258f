"""Modules written in Python, with no symbol. They serve as links of a `SequentialModule`."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from refold.mx.compat.exceptions import FailedCheck, Unimplemented
from refold.mx.io.batches import described
from refold.mx.module.base_module import BaseModule
from refold.mx.ndarray.creation import array
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.symbol.checkpoints import Params


class PythonModule(BaseModule):
    """A module with no parameters. A subclass writes `_compute_output_shapes`, `forward`,
    `get_outputs` and, to train, `backward` and `get_input_grads`."""

    def __init__(
        self,
        data_names: Sequence[str],
        label_names: Sequence[str] | None,
        output_names: Sequence[str],
        logger: Any = logging,
    ) -> None:
        super().__init__(logger)
        self._data_names, self._label_names = list(data_names), list(label_names or ())
        self._output_names = output_names
        self._data_shapes: Any = None
        self._label_shapes: Any = None
        self._output_shapes: Any = None

    data_names = property(lambda self: self._data_names)
    output_names = property(lambda self: self._output_names)
    data_shapes = property(lambda self: self._data_shapes)
    label_shapes = property(lambda self: self._label_shapes)
    output_shapes = property(lambda self: self._output_shapes)

    def bind(
        self,
        data_shapes: Any,
        label_shapes: Any = None,
        for_training: bool = True,
        inputs_need_grad: bool = False,
        force_rebind: bool = False,
        shared_module: Any = None,
        grad_req: Any = "write",
    ) -> None:
        if grad_req != "write":
            raise FailedCheck(f"a PythonModule can only write its gradients, not {grad_req!r}")
        data, labels = described(data_shapes), described(label_shapes)
        label_names = self._label_names if labels else []
        for descs, names in ((data, self._data_names), (labels, label_names)):
            if (given := [desc.name for desc in descs]) != names:
                raise FailedCheck(f"this module takes {names}, not {given}")
        self._data_shapes, self._label_shapes = data, labels or None
        self._output_shapes = self._compute_output_shapes()
        self.binded, self.for_training, self.inputs_need_grad = True, for_training, inputs_need_grad

    def _compute_output_shapes(self) -> list[tuple[str, Any]]:
        raise NotImplementedError

    def init_params(self, *args: Any, **kwargs: Any) -> None:
        self.params_initialized = True

    def get_params(self) -> tuple[Params, Params]:
        return {}, {}

    def init_optimizer(self, *args: Any, **kwargs: Any) -> None:
        self.optimizer_initialized = True

    def install_monitor(self, mon: Any) -> None:
        """Does nothing, since the module has no inner values to show."""

    def update(self) -> None:
        """Does nothing, since the module has no parameters."""

    def update_metric(self, eval_metric: Any, labels: Any, pre_sliced: bool = False) -> None:
        if self._label_shapes is not None:
            eval_metric.update(labels, self.get_outputs())


class PythonLossModule(PythonModule):
    """Passes its scores on. Their gradient is `grad_func(scores, labels)`."""

    def __init__(
        self,
        name: str = "pyloss",
        data_names: Sequence[str] = ("data",),
        label_names: Sequence[str] = ("softmax_label",),
        logger: Any = logging,
        grad_func: Callable[[NDArray, NDArray], Any] | None = None,
    ) -> None:
        if len(data_names) != 1 or len(label_names) != 1:
            raise FailedCheck("a PythonLossModule takes one array of data and one of labels")
        super().__init__(data_names, label_names, [f"{name}_output"], logger)
        self._name, self._grad_func = name, grad_func
        self._scores: Any = None
        self._labels: Any = None
        self._scores_grad: Any = None

    def _compute_output_shapes(self) -> list[tuple[str, Any]]:
        return [(self._output_names[0], self._data_shapes[0].shape)]

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        self._scores = data_batch.data[0]
        if self.for_training if is_train is None else is_train:
            self._labels = data_batch.label[0]

    def get_outputs(self, merge_multi_context: bool = True) -> list[NDArray]:
        return [self._scores]

    def backward(self, out_grads: Any = None) -> None:
        if out_grads is not None or not self.for_training:
            raise FailedCheck("a loss module must be bound for training, and takes no out_grads")
        self._backward_impl()

    def _backward_impl(self) -> None:
        """A subclass may set `_scores_grad` here, in place of a `grad_func`."""
        if self._grad_func is None:
            raise Unimplemented("this PythonLossModule needs a grad_func")
        gradient = self._grad_func(self._scores, self._labels)
        self._scores_grad = gradient if isinstance(gradient, NDArray) else array(gradient)

    def get_input_grads(self, merge_multi_context: bool = True) -> list[NDArray]:
        return [self._scores_grad]
