"""A symbol with its parameters and its optimizer."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

from refold.errors import Error
from refold.mx import binding
from refold.mx import initializer as initializers
from refold.mx.compat.messages import listing, require_known
from refold.mx.context import usable
from refold.mx.executor import copy_into
from refold.mx.formats.files import FileName, together
from refold.mx.graph.labels import label_names as labels_of
from refold.mx.io.batches import DataDesc, described
from refold.mx.module.base_module import DEFAULT_INITIALIZER, DEFAULT_OPTIMIZER_PARAMS, BaseModule
from refold.mx.module.batch_split import checked_loads, rejoined
from refold.mx.module.executor_group import ExecutorGroup, Roles
from refold.mx.module.learner import Learner
from refold.mx.module.replicas import Replica, Replicas
from refold.mx.monitor import Monitor
from refold.mx.optimizer import Optimizer, Updater
from refold.mx.optimizer.traced import is_compilable
from refold.mx.symbol import checkpoints
from refold.mx.symbol.checkpoints import Params
from refold.mx.symbol.symbol import Symbol
from refold.plan import Plan
from refold.runtime.collectives import Workers
from refold.support.recent import Recent

Names = Sequence[str] | None
STEPS = ("forward", "backward", "forward_backward", "update")


class Module(BaseModule):
    """A symbol with its parameters and its optimizer. Every argument that is not data, a label or a
    state is a parameter.

    Given several contexts, it splits each batch among them in proportion to `work_load_list`.
    """

    def __init__(
        self,
        symbol: Symbol,
        data_names: Names = ("data",),
        label_names: Names = ("softmax_label",),
        logger: Any = logging,
        context: Any = None,
        work_load_list: Any = None,
        fixed_param_names: Names = None,
        state_names: Names = None,
        group2ctxs: Any = None,
        compression_params: Any = None,
    ) -> None:
        super().__init__(logger)
        if not isinstance(symbol, Symbol):
            raise Error(f"a Module needs a Symbol, not {type(symbol).__name__}")
        self._symbol = symbol
        self._context = list(context) if isinstance(context, list | tuple) else [context]
        if not self._context:
            raise Error("a Module needs at least one context")
        self._loads = checked_loads(work_load_list, len(self._context))
        self._data_names, self._label_names, self._state_names, self._fixed_param_names = (
            [names] if isinstance(names, str) else list(names or ())
            for names in (data_names, label_names, state_names, fixed_param_names)
        )
        arguments = symbol.list_arguments()
        inputs = [*self._data_names, *self._state_names]
        require_known([*inputs, *self._fixed_param_names], arguments, "argument")
        labels = {*self._label_names, *labels_of(symbol._net)}
        self._labels = [name for name in arguments if name in labels and name not in inputs]
        self._param_names = [name for name in arguments if name not in (*inputs, *self._labels)]
        self._aux_names, self._output_names = symbol.list_auxiliary_states(), symbol.list_outputs()
        self._loaded: tuple[Params, Params] | None = None  # from a checkpoint, until it is bound
        self._loaded_states: str | None = None
        self._monitor: Monitor | None = None
        self._bound_labels: Sequence[DataDesc] = ()  # the last that had shapes

    @classmethod
    def load(
        cls, prefix: FileName, epoch: int, load_optimizer_states: bool = False, **kwargs: Any
    ) -> Self:
        """Makes a module from a checkpoint. It still has to be bound."""
        symbol, arguments, states = checkpoints.load_checkpoint(prefix, epoch)
        module = cls(symbol=symbol, **kwargs)
        module._loaded, module.params_initialized = (arguments, states), True
        if load_optimizer_states:
            module._loaded_states = checkpoints.epoch_file(prefix, epoch, "states")
        return module

    def save_checkpoint(
        self,
        prefix: FileName,
        epoch: int,
        save_optimizer_states: bool = False,
        remove_amp_cast: bool = True,
    ) -> None:
        parameters = self._current_params()
        with together():
            if save_optimizer_states:  # first, so that an epoch with parameters has all its files
                self.save_optimizer_states(checkpoints.epoch_file(prefix, epoch, "states"))
            checkpoints.save_checkpoint(prefix, epoch, self._symbol, *parameters, remove_amp_cast)

    # Names and shapes

    @property
    def data_names(self) -> list[str]:
        return self._data_names

    @property
    def label_names(self) -> list[str]:
        return self._label_names

    @property
    def output_names(self) -> list[str]:
        return self._output_names

    @property
    def data_shapes(self) -> list[DataDesc]:
        return self._exec_group.data_shapes

    @property
    def label_shapes(self) -> list[DataDesc] | None:
        return self._exec_group.label_shapes or None

    @property
    def output_shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        group = self._exec_group
        outputs = zip(self._output_names, group.output_cuts, group.executor.outputs, strict=True)
        return [(name, cut.joined_shape(array.shape)) for name, cut, array in outputs]

    # MXNet's tutorials read these, though they are private.
    _data_shapes = property(lambda self: self.data_shapes if self.binded else None)
    _label_shapes = property(lambda self: self.label_shapes if self.binded else None)
    _arg_params = property(lambda self: self._current_params()[0])
    _aux_params = property(lambda self: self._current_params()[1])

    # Binding

    @property
    def plan(self) -> Plan:
        """The plan of what ran last at the current shapes, as `Executor.plan`. Its bytes are
        those of all the contexts on one device, and of the fullest device if there are several."""
        return self._exec_group.plan

    @property
    def _store(self) -> Replica:
        return self._replicas.first

    @property
    def _exec_group(self) -> ExecutorGroup:
        self._require()
        return self._group

    def bind(
        self,
        data_shapes: Any,
        label_shapes: Any = None,
        for_training: bool = True,
        inputs_need_grad: bool = False,
        force_rebind: bool = False,
        shared_module: Module | None = None,
        grad_req: binding.Requests = "write",
    ) -> None:
        """Allocates the parameters, or takes those of `shared_module` and shares its arena.
        `refold.options` is read here."""
        if self.binded and not force_rebind:
            self.logger.warning(
                "this module is already bound; pass force_rebind=True to bind again"
            )
            return
        if shared_module is not None:
            shared_module._require()
            replicas = shared_module._replicas
        else:
            replicas = Replicas([usable(context) for context in self._context])
            if self.binded and self.params_initialized:
                replicas.take_over(self._replicas)
        requests = self._requests(grad_req, inputs_need_grad) if for_training else {}
        loads = self._loads if len(self._loads) <= len(replicas.stores) else [1.0]
        roles = Roles(
            self._symbol._net, self._param_names, self._labels, self._state_names, requests, loads
        )
        self._switch(roles, replicas, Recent(), described(data_shapes), described(label_shapes))
        self.binded, self.for_training, self.inputs_need_grad = True, for_training, inputs_need_grad
        if shared_module is not None:
            self.params_initialized = shared_module.params_initialized
            if shared_module.optimizer_initialized:
                self.borrow_optimizer(shared_module)
        elif self._loaded is not None:
            (arguments, states), self._loaded = self._loaded, None
            self.params_initialized = False
            self.set_params(arguments, states)

    def _requests(self, grad_req: binding.Requests, inputs_need_grad: bool) -> dict[str, str]:
        arguments = self._symbol.list_arguments()
        if isinstance(grad_req, Mapping):
            grad_req = {**dict.fromkeys(arguments, "write"), **grad_req}
        requests = zip(arguments, binding.requests_for(self._symbol._net, grad_req), strict=True)
        wanted = {*self._param_names, *self._data_names * inputs_need_grad}
        wanted -= set(self._fixed_param_names)
        return {name: request for name, request in requests if name in wanted and request != "null"}

    def reshape(self, data_shapes: Any, label_shapes: Any = None) -> None:
        """Binds the module for other shapes, as `forward` does by itself. The plans of the last few
        shapes are kept."""
        self._require()
        self._switch(
            self._roles,
            self._replicas,
            self._groups,
            described(data_shapes),
            described(label_shapes),
        )

    def _switch(
        self,
        roles: Roles,
        replicas: Replicas,
        groups: Recent[ExecutorGroup],
        data: list[DataDesc],
        labels: list[DataDesc],
    ) -> None:
        """Switches to the binding for these shapes. Nothing changes if the shapes are refused."""
        if sorted(names := [desc.name for desc in data]) != sorted(self._data_names):
            raise Error(
                f"the data are named {listing(names)}, "
                f"but data_names has {listing(self._data_names)}"
            )
        key = tuple((desc.name, desc.shape, desc.dtype) for desc in (*data, *labels))
        self._group = groups.get(key, lambda: self._new_group(roles, replicas, data, labels))
        self._roles: Roles = roles
        self._replicas: Replicas = replicas
        self._groups: Recent[ExecutorGroup] = groups
        if self._monitor is not None:
            self.install_monitor(self._monitor)
        if labels:
            self._bound_labels = labels

    def _new_group(
        self, roles: Roles, replicas: Replicas, data: list[DataDesc], labels: list[DataDesc]
    ) -> ExecutorGroup:
        group = ExecutorGroup(roles, replicas, data, labels)
        obstacle = group.division.obstacle
        if group.is_crowded:  # on CPUs, splitting gains nothing that is worth a refusal
            group = ExecutorGroup(roles, replicas, data, labels, splits=False)
            obstacle = "the memory budget is too small to divide"
        if obstacle:
            self.logger.warning("the batch runs whole on the first context, since %s", obstacle)
        return group

    def install_monitor(self, mon: Monitor) -> None:
        for executor in self._exec_group.execs:
            mon.install(executor)
        self._monitor = mon

    # Parameters

    def _current_params(self) -> tuple[Params, Params]:
        if self._loaded is not None:
            return self._loaded
        self._require(parameters=True)
        self._replicas.require_consistent()
        (arguments, states), means = self._arrays(), self._replicas.mean_states()
        return arguments, {name: means[name] for name in states}

    def _end_epoch(self) -> None:
        self._replicas.unify_states()

    def _arrays(self) -> tuple[Params, Params]:
        arguments, states = self._store.arguments, self._store.states
        return (
            {name: arguments[name] for name in self._param_names if name in arguments},
            {name: states[name] for name in self._aux_names if name in states},
        )

    def get_params(self) -> tuple[Params, Params]:
        """Returns copies of the arguments, and of the auxiliary states averaged over the
        contexts."""
        arguments, states = (
            {n: a.copy() for n, a in group.items()} for group in self._current_params()
        )
        return arguments, states

    def init_params(
        self,
        initializer: Any = DEFAULT_INITIALIZER,
        arg_params: Mapping[str, Any] | None = None,
        aux_params: Mapping[str, Any] | None = None,
        allow_missing: bool = False,
        force_init: bool = False,
        allow_extra: bool = False,
    ) -> None:
        """Takes the values given, and the rest from `initializer`. Names that the symbol lacks,
        such as those of a head that was cut off, are ignored."""
        if self.params_initialized and not force_init:
            warnings.warn(
                "the parameters are already set; pass force_init=True to replace them", stacklevel=2
            )
            return
        self._require()
        arguments, states = self._arrays()
        targets, offered = arguments | states, {**(arg_params or {}), **(aux_params or {})}
        for group, given in ((arguments, arg_params), (states, aux_params)):
            missing = [name for name in group if name not in offered]
            if missing and not allow_missing and (given is not None or initializer is None):
                raise Error(
                    f"no value is given for {listing(missing)}; "
                    "if that is meant, pass allow_missing=True"
                )
        self._replicas.unify_states()
        copy_into(targets, {n: v for n, v in offered.items() if n in targets}, "parameter")
        if initializer is not None:
            fill = initializers.create(initializer) if isinstance(initializer, str) else initializer
            attrs = self._symbol.attr_dict()
            for name in (*sorted(arguments), *sorted(states)):
                if name not in offered:
                    fill(initializers.InitDesc(name, attrs.get(name)), targets[name])
        self._replicas.spread()
        self._replicas.broadcast = False
        self._replicas.half_updated &= initializer is None and not targets.keys() <= offered.keys()
        self.params_initialized = True

    def set_params(
        self,
        arg_params: Mapping[str, Any] | None,
        aux_params: Mapping[str, Any] | None,
        allow_missing: bool = False,
        force_init: bool = True,
        allow_extra: bool = False,
    ) -> None:
        """Sets the parameters to the given values. With `allow_missing`, a misspelt name would pass
        unseen, so it needs `allow_extra`."""
        if allow_missing and not allow_extra:
            require_known(
                [*(arg_params or ()), *(aux_params or ())], self._symbol.list_inputs(), "parameter"
            )
        super().set_params(arg_params, aux_params, allow_missing, force_init, allow_extra)

    # The optimizer

    def init_optimizer(
        self,
        kvstore: Any = "local",
        optimizer: Optimizer | str = "sgd",
        optimizer_params: Any = DEFAULT_OPTIMIZER_PARAMS,
        force_init: bool = False,
    ) -> None:
        """Sets up the optimizer. An optimizer given by name averages over the batches of all
        workers, and follows the symbol's `lr_mult` and `wd_mult`. A distributed `kvstore` gives all
        the parameters of worker 0."""
        self._require(parameters=True)
        if self.optimizer_initialized and not force_init:
            self.logger.warning(
                "this module already has an optimizer; pass force_init=True to replace it"
            )
            return
        self._learner = Learner(self._symbol, self._group, kvstore, optimizer, optimizer_params)
        if self._loaded_states is not None:
            self._learner.updater._load(self._loaded_states)
        self.optimizer_initialized, self._loaded_states = True, None

    def borrow_optimizer(self, shared_module: Module) -> None:
        shared_module._require(optimizer=True)
        self._learner, self.optimizer_initialized = shared_module._learner, True

    @property
    def _updater(self) -> Updater:
        self._require(optimizer=True)
        return self._learner.updater

    @property
    def _kv_workers(self) -> Workers | None:
        return self._learner.workers if self.optimizer_initialized else None

    @property
    def _optimizer(self) -> Optimizer:
        return self._updater.optimizer

    def save_optimizer_states(self, fname: FileName) -> None:
        self._require(optimizer=True)
        self._replicas.require_consistent()
        self._updater._save(fname)

    def load_optimizer_states(self, fname: FileName) -> None:
        self._updater._load(fname)

    # Running

    def _feed(self, batch: Any, to_learn: bool = False) -> ExecutorGroup:
        """Copies a batch into the binding for its shapes."""
        self._require(parameters=True)
        if isinstance(batch, list):  # a batch for each context
            data = rejoined([part.data for part in batch], self._group.data_shapes)
            labels = rejoined([part.label or () for part in batch], self._bound_labels)
        else:
            data, labels = list(batch.data), list(getattr(batch, "label", None) or ())
        data_shapes = _fitted(self._group.data_shapes, data, "data")
        known = self._bound_labels or [DataDesc(name, ()) for name in self._label_names]
        used = labels[: len(known)] if self._bound_labels or (to_learn and self._labels) else []
        label_shapes = _fitted(known, used, "label") if used else []
        if data_shapes != self._group.data_shapes or (
            used and label_shapes != self._group.label_shapes
        ):
            self.reshape(data_shapes, label_shapes)
        if to_learn:
            self._require_labels()
        arrays = self._group.executor.arg_dict
        pairs = zip(data_shapes + label_shapes, data + used, strict=True)
        self._group.load({desc.name: x for desc, x in pairs if desc.name in arrays}, "input")
        return self._group

    def _require_labels(self) -> None:
        if not self.for_training:
            raise Error("this module was bound with for_training=False, so it has no gradients")
        if missing := self._group.missing_labels:
            given = listing([desc.name for desc in self._group.label_shapes])
            raise Error(
                f"training needs the label {listing(missing)}, but the labels bound are {given}"
            )

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        """Runs the forward pass. The batch may have any shapes that the parameters allow, and needs
        no label."""
        training = self.for_training if is_train is None else is_train
        self._feed(data_batch).forward(training)

    def backward(self, out_grads: Any = None) -> None:
        self._require(parameters=True)
        self._require_labels()
        self._group.backward(out_grads)

    def forward_backward(self, data_batch: Any) -> None:
        """Runs one joint step, which can need less memory than `forward` and then `backward`."""
        if self._customised(Module, "forward", "backward"):
            super().forward_backward(data_batch)
        else:
            self._feed(data_batch, to_learn=True).forward_backward()

    def update(self) -> None:
        self._require(parameters=True, optimizer=True)
        self._learner.update(self._group)

    def _learn(self, data_batch: Any) -> None:
        requests = self._roles.requests
        only_writes = set(requests.values()) == {"write"} and not self.inputs_need_grad
        watched = self._monitor is not None or self._customised(Module, *STEPS)
        is_dense = not self._group.sparse_names
        if only_writes and is_dense and not watched and is_compilable(optimizer := self._optimizer):
            self._learner.train(self._feed(data_batch, to_learn=True), optimizer)
        else:
            super()._learn(data_batch)

    def update_metric(self, eval_metric: Any, labels: Any, pre_sliced: bool = False) -> None:
        names = [desc.name for desc in self._bound_labels] or self._label_names or self._labels
        if pre_sliced:  # a list of labels for each context
            labels = rejoined(labels, self._bound_labels)
        given = dict(zip(names or map(str, range(len(labels or ()))), labels or (), strict=False))
        self._exec_group.update_metric(eval_metric, given, self._output_names)

    def get_outputs(self, merge_multi_context: bool = True) -> list[Any]:
        """Returns the outputs, which the next `forward` overwrites."""
        return self._exec_group.outputs(merge_multi_context)

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        if not self.inputs_need_grad:
            raise Error("to get the gradients of the inputs, bind with inputs_need_grad=True")
        group = self._exec_group
        return [group.input_gradient(desc.name, merge_multi_context) for desc in group.data_shapes]

    def get_states(self, merge_multi_context: bool = True) -> list[Any]:
        return self._exec_group.arguments(self._state_names, merge_multi_context)

    def set_states(self, states: Sequence[Any] | None = None, value: float | None = None) -> None:
        """Fills the inputs in `state_names` with one value, or from what `get_states` gives."""
        if (states is None) == (value is None):
            raise Error("set_states takes either states or value")
        if states is not None and len(states) != len(self._state_names):
            raise Error(f"got {len(states)} states for {listing(self._state_names)}")
        if states is not None:
            self._exec_group.load(dict(zip(self._state_names, states, strict=True)), "state")
            return
        for parts in self.get_states(merge_multi_context=False):
            for array in parts:
                array[...] = value


def _fitted(descs: Sequence[DataDesc], arrays: Sequence[Any], what: str) -> list[DataDesc]:
    """Returns the descriptions, with the shapes of these arrays."""
    if len(arrays) != len(descs) or not all(hasattr(array, "shape") for array in arrays):
        raise Error(
            f"the {what} of a batch must be one array each for {listing([d.name for d in descs])}"
        )
    pairs = zip(descs, arrays, strict=True)
    return [DataDesc(desc.name, array.shape, desc.dtype, desc.layout) for desc, array in pairs]
