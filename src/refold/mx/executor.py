"""A graph bound to arrays."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from refold.compiler import plan_step
from refold.compiler.function import Call, CompiledFunction
from refold.compiler.ledger import Ledger
from refold.compiler.padded_calls import PaddedCall, SharedPlans, can_be_shared, padded_step
from refold.errors import Error
from refold.extents.families import Fit, Member
from refold.extents.steps import ForwardProgram, input_reference
from refold.ir.graph import Graph
from refold.ir.random import KEY
from refold.ir.step import Arguments, Results, Step
from refold.ir.types import TensorType
from refold.mx import binding
from refold.mx.binding.custom_states import CustomStates
from refold.mx.binding.taps import tapped
from refold.mx.compat.exceptions import InvalidType, InvalidValue
from refold.mx.compat.messages import listing, require_known
from refold.mx.compat.refusals import Counterpart
from refold.mx.context import Context, device_of
from refold.mx.graph.inference import Inference, infer_all
from refold.mx.graph.labels import label_names
from refold.mx.graph.lowering import learning, lower, reads_head_gradient, usual_step
from refold.mx.graph.nodes import Net, Output, SymbolNode, names_of
from refold.mx.imperative.sparse_rows import (
    NO_ROWS,
    looked_up,
    note_lookups,
    rows_at,
    sparse_lookups,
)
from refold.mx.ndarray.ndarray import NDArray, require_like
from refold.mx.random import next_key
from refold.plan import Plan
from refold.runtime.arena import Arena
from refold.runtime.devices import kernels_for
from refold.runtime.tensors import Storage, Tensor
from refold.settings import Options, current_options

__all__ = ["Executor"]

_T = TypeVar("_T")


class _Mode(NamedTuple):
    """Which of an executor's steps runs."""

    training: bool
    gradients: bool = False
    heads: tuple[int, ...] = ()  # the outputs whose gradient the caller gives
    joint: bool = False
    optimizer: Graph | None = None


_INFERENCE = _Mode(training=False)


class _Definition(NamedTuple):
    forward: Step | Member[ForwardProgram]  # the second if several shapes share it
    requests: Sequence[str]
    mode: _Mode

    def step(self) -> Step:
        forward, mode = self.forward, self.mode
        if isinstance(forward, Member):
            forward = padded_step(forward)
        if not mode.gradients:
            return forward
        return learning(forward, self.requests, mode.heads, mode.joint, mode.optimizer)


class _BoundCall(NamedTuple):
    """A call with its tensors. It stays open, and runs again and again."""

    call: Call
    arguments: Arguments[Tensor]
    results: Results[Tensor]
    further: Sequence[NDArray]  # the optimizer's arrays, or the given gradients of outputs

    def forward(self, update_states: bool = True) -> None:
        self.call.forward(self.arguments, self.results, update_states)

    def backward(self) -> None:
        self.call.backward(self.arguments, self.results)


class Executor(Counterpart):
    """Runs a symbol on its bound arrays. `Symbol.bind` and `Symbol.simple_bind` make one.

    Each kind of step is compiled when it first runs, and they all share one arena.
    """

    def __init__(
        self,
        inference: Inference,
        bound: binding.Bound,
        context: Context,
        options: Options | None = None,
        arena: Arena | None = None,
        outputs: Sequence[NDArray] = (),
        shared: SharedPlans | None = None,
    ) -> None:
        net = inference.net
        self.arg_arrays = list(bound.arguments)
        self.aux_arrays = list(bound.states)
        self.outputs = list(outputs) or [
            NDArray._zeros(inference.type_of(head), context) for head in net.heads
        ]
        self._inference, self._net, self._bound, self._context = inference, net, bound, context
        self._options = options or current_options()
        self._own_outputs = tuple(self.outputs)  # a script may change the list
        self._learns = any(request != "null" for request in bound.requests)
        self._arena = arena or Arena(device_of(context))
        self._forward_steps: dict[bool, Step] = {}
        self._custom_states: dict[bool, CustomStates] = {}  # of each of those
        self._function = CompiledFunction[_Definition]()
        self._shared = shared  # with the module's other shapes and buckets
        self._programs: dict[bool, ForwardProgram] = {}  # of the forward steps that may use those
        # The arrays are bound for good, so a size is for each step alone, as its plan counts it.
        self._ledger = Ledger(self._arena.device, only_arena=self._arena)
        self._calls: dict[_Mode, _BoundCall] = {}
        self._heads: dict[int, NDArray] = {}  # what the last backward was given
        self._training: bool | None = None  # the mode of the last forward
        self._versions: list[int] = []  # of `_read_again`, as the last pass left them
        self._last: Call | None = None
        self._monitor: Callable[[bytes, NDArray], object] | None = None
        self._monitors_all = False

    @cached_property
    def grad_arrays(self) -> list[NDArray | None]:
        return list(self._bound.gradients)

    @cached_property
    def arg_dict(self) -> dict[str, NDArray]:
        return _by_name(names_of(self._net.arguments), self.arg_arrays)

    @cached_property
    def grad_dict(self) -> dict[str, NDArray | None]:
        return _by_name(names_of(self._net.arguments), self.grad_arrays)

    @cached_property
    def aux_dict(self) -> dict[str, NDArray]:
        return _by_name(names_of(self._net.states), self.aux_arrays)

    @cached_property
    def output_dict(self) -> dict[str, NDArray]:
        return _by_name(self._net.output_names, self.outputs)

    @property
    def plan(self) -> Plan:
        """The plan of what ran last. Before any run, that of forward then backward, or of
        inference if no gradient is asked for."""
        return self._first_plan if self._last is None else self._last.plan

    @cached_property
    def _first_plan(self) -> Plan:
        return self._usual_plan()

    def _usual_plan(self) -> Plan:
        step = usual_step(self._inference, self._bound.requests, context=self._context)
        return plan_step(step, self._options, kernels_for(self._context._gpu, self._options))

    def forward(self, is_train: bool = False, **kwargs: Any) -> list[NDArray]:
        """Copies any arguments given by name into the bound arrays, and computes `outputs`."""
        if kwargs:
            copy_into(self.arg_dict, kwargs, "argument")
        mode = self._mode(training=True) if is_train else _INFERENCE
        self._begin(mode, fresh=True).forward()
        self._note_versions()
        self._report()
        return self.outputs

    def backward(self, out_grads: Any = None, is_train: bool = True) -> None:
        """Computes the gradients of the last `forward`, in the mode that it ran in.

        `out_grads` is an array, a list or a dict by output name. Without it, the gradient of
        every output is 1. A loss head needs none.
        """
        if self._training is None:
            raise Error("backward needs a forward pass before it")
        if not self._learns:
            return
        self._require_unchanged()
        self._heads = self._head_gradients(out_grads, self._training)
        bound_call = self._begin(self._mode(self._training), fresh=False)
        try:
            if not bound_call.call.holds_forward:  # a Custom operator needs its states as they were
                with self._last_states.rewound():
                    bound_call.forward(update_states=False)
            with self._noting_lookups():
                bound_call.backward()
        finally:
            self._last_states.after_backward()
            self._note_versions()
        self._report_gradients()

    @cached_property
    def _read_again(self) -> list[tuple[str, Storage]]:
        """The arguments that backward may recompute values from. A script may set a label later."""
        labels = set(label_names(self._net))
        pairs = zip(names_of(self._net.arguments), self._bound.arguments, strict=True)
        return [(name, array._storage) for name, array in pairs if name not in labels]

    def _note_versions(self) -> None:
        if self._learns:
            self._versions = [storage.version for _, storage in self._read_again]

    def _require_unchanged(self) -> None:
        for (name, storage), version in zip(self._read_again, self._versions, strict=False):
            if storage.version != version:
                raise Error(
                    f"argument {name!r} has changed since the forward pass, and backward needs it "
                    "as it was; call forward again"
                )

    def forward_backward(self, out_grads: Any = None, **kwargs: Any) -> list[NDArray]:
        """A training `forward` and its `backward` as one step, which can need less memory."""
        if not self._learns:
            return self.forward(True, **kwargs)
        if kwargs:
            copy_into(self.arg_dict, kwargs, "argument")
        self._heads = self._head_gradients(out_grads, training=True)
        with self._noting_lookups():
            self._run_whole(self._begin(self._mode(training=True, joint=True), fresh=True))
        self._note_versions()
        self._report()
        self._report_gradients()
        return self.outputs

    @cached_property
    def _lookups(self) -> dict[SymbolNode, list[Output]]:
        """The indices of each sparse embedding that learns, by its weight."""
        requests = dict(zip(self._net.arguments, self._bound.requests, strict=True))
        found = sparse_lookups(self._net)
        return {table: indices for table, indices in found.items() if requests[table] != "null"}

    @contextmanager
    def _noting_lookups(self) -> Iterator[None]:
        """Goes round a backward pass, and tells its row-sparse gradients their rows."""
        sparse = []
        for table, indices in self._lookups.items():
            at = self._net.arguments.index(table)
            if (gradient := self._bound.gradients[at]) is not None and gradient._is_row_sparse:
                adds = self._bound.requests[at] == "add"
                earlier = looked_up(gradient._storage) if adds else NO_ROWS
                sparse.append((gradient, indices, earlier))
        yield
        values = self._indices() if sparse else {}
        for gradient, indices, earlier in sparse:
            rows = [rows_at(values[x]._array, len(gradient)) for x in indices]
            note_lookups(gradient._storage, earlier, *rows)

    def _indices(self) -> dict[Output, NDArray]:
        """Returns what the sparse embeddings looked up in the last forward pass."""
        values = dict(zip(map(Output, self._net.arguments), self._bound.arguments, strict=True))
        if any(x not in values for indices in self._lookups.values() for x in indices):
            observer = self._index_observer
            self._replay(observer, _Mode(bool(self._training)))
            values |= zip(observer._net.heads, observer.outputs, strict=True)
        return values

    @cached_property
    def _index_observer(self) -> Executor:
        indices = [x for found in self._lookups.values() for x in found]
        observer = self._observing(Net(indices))
        if observer._forward_step(training=True).has_key:
            # Random numbers follow a node's place in the graph, so they need the whole net.
            return self._observing(Net([*self._net.heads, *indices]))
        return observer

    def _ready_to_train(self, optimizer: Graph | None) -> None:
        """Compiles what `_train` will run, or else `forward_backward`. Raises BudgetError."""
        self._new_call(self._mode(training=True, joint=True, optimizer=optimizer)).compile()

    def _train(self, optimizer: Graph, arrays: Sequence[NDArray]) -> None:
        """Forward, backward and update as one step. `arrays` are the optimizer's own."""
        mode = self._mode(training=True, joint=True, optimizer=optimizer)
        bound_call = self._begin(mode, fresh=True, arrays=arrays)
        self._training = None  # the weights of this forward pass are gone, so it has no backward
        self._run_whole(bound_call)

    def _run_whole(self, bound_call: _BoundCall) -> None:
        try:
            bound_call.call.run(bound_call.arguments, bound_call.results)
        finally:
            self._last_states.after_backward()

    def _mode(self, training: bool, joint: bool = False, optimizer: Graph | None = None) -> _Mode:
        """Expects the heads of the last backward, so that a training loop never replays."""
        heads = () if optimizer else tuple(self._heads)
        return _Mode(training, self._learns, heads, joint, optimizer)

    def _begin(self, mode: _Mode, fresh: bool, arrays: Sequence[NDArray] = ()) -> _BoundCall:
        """A `fresh` run is a new step, and any other continues the last one."""
        if fresh and (known := self._calls.get(mode)) and self._is_outgrown(known.call, mode):
            self._calls.pop(mode).call.close()
        bound_call = self._bound_call(mode, tuple(self._heads.values()) if mode.heads else arrays)
        self._last = bound_call.call
        if fresh:
            self._arena.holder = None  # its key and states are about to change
            self._training = mode.training
            self._last_states = self._custom_states[mode.training]
            self._last_states.before_forward()
            if self._is_random(mode):
                self._key[:] = next_key()
        return bound_call

    def _bound_call(self, mode: _Mode, further: Sequence[NDArray]) -> _BoundCall:
        known = self._calls.get(mode)
        if known and not any(map(operator.is_not, further, known.further)):
            return known
        call, bound = known.call if known else self._new_call(mode), self._bound
        call.compile()  # which may refuse, before anything has changed

        def gradients(inputs: Iterable[int]) -> dict[int, NDArray]:
            return {at: array for at in inputs if (array := bound.gradients[at]) is not None}

        arguments = Arguments(
            [*bound.arguments, *bound.states],
            key=self._key if self._is_random(mode) else None,
            seeds=dict(zip(mode.heads, further, strict=False)),
            accumulators=gradients(call.signature.arguments.accumulators),
            optimizer=further if mode.optimizer else (),
        )
        results = Results(self._own_outputs, gradients=gradients(call.signature.results.gradients))
        self._calls[mode] = _BoundCall(call, arguments.map(_tensor), results.map(_tensor), further)
        return self._calls[mode]

    def _new_call(self, mode: _Mode) -> Call:
        definition = _Definition(self._forward_step(mode.training), self._bound.requests, mode)

        def padded(fit: Fit[ForwardProgram]) -> PaddedCall | None:
            updated = map(input_reference, fit.member.program.wanted if mode.optimizer else ())
            if self._shared is None or not fit.member.padded_references.isdisjoint(updated):
                return None
            key = fit.member, tuple(definition.requests), mode
            variant = self._shared.function.variant(key, lambda: _Definition(*key))
            return PaddedCall(variant, self._options, self._ledger, fit)

        program = self._programs.get(mode.training)
        if self._shared and program and (call := self._shared.call(program, padded)):
            return call
        return Call(self._function.variant(mode, lambda: definition), self._options, self._ledger)

    def _is_outgrown(self, call: Call, mode: _Mode) -> bool:
        """Whether it is padded, and a plan with less padding has come since."""
        if self._shared is None or not isinstance(call, PaddedCall):
            return False
        return self._shared.first_choice(self._programs[mode.training]) is not call.member

    def _is_random(self, mode: _Mode) -> bool:
        return self._forward_step(mode.training).has_key

    @cached_property
    def _key(self) -> NDArray:
        return NDArray._zeros(KEY, self._context)

    def _forward_step(self, training: bool) -> Step:
        if training not in self._forward_steps:
            step = self._forward_steps[training] = lower(self._inference, training, self._context)
            arrays = self._bound.arguments + self._bound.states
            self._custom_states[training] = CustomStates(step.graph, arrays)
            if self._shared and can_be_shared(step):
                build = partial(lower, self._inference, training, self._context)
                wanted = [at for at, x in enumerate(self._bound.requests) if x != "null"]
                on_a_gpu = self._context._gpu is not None
                self._programs[training] = ForwardProgram.of(step, build, {}, wanted, on_a_gpu)
        return self._forward_steps[training]

    def _head_gradients(self, out_grads: Any, training: bool) -> dict[int, NDArray]:
        """Those that matter, by the position of their output."""
        if out_grads is None:
            return {}
        names = self._output_names
        if isinstance(out_grads, Mapping):
            require_known(out_grads, names, "output")
            out_grads = [out_grads.get(name) for name in names]
        given = dict(enumerate(out_grads if isinstance(out_grads, list | tuple) else [out_grads]))
        if len(given) > len(names):
            raise Error(f"out_grads has {len(given)} arrays for the outputs {listing(names)}")
        heads = {}
        for position, value in enumerate(self._forward_step(training).outputs):
            head, output = given.get(position), self._own_outputs[position]
            if not reads_head_gradient(value) or (head is None and value.dtype.kind != "f"):
                continue
            what = f"the gradient of output {names[position]!r}"
            if not isinstance(head, NDArray):
                raise InvalidType(f"{what} must be an NDArray, not {type(head).__name__}")
            require_like(output, head.shape, what)
            # An output may serve as its own gradient, which the step must not then overwrite.
            shareable = head._suits(self._context) and head._storage not in self._written
            if not shareable or head.dtype != output.dtype:
                head = NDArray._holding(head._array, self._context, output.dtype)
            heads[position] = head
        return heads

    @cached_property
    def _output_names(self) -> list[str]:
        return self._net.output_names

    @cached_property
    def _written(self) -> set[Storage]:
        arrays = (*self._own_outputs, *self._bound.wanted, *self._bound.states)
        return {array._storage for array in arrays}

    def set_monitor_callback(
        self, callback: Callable[[bytes, NDArray], object] | None, monitor_all: bool = False
    ) -> None:
        """Calls back with the name and value of every operator's outputs after a forward pass, and
        of its inputs' gradients after a backward pass. `monitor_all` adds the inputs themselves.
        They are computed again for the purpose, outside the memory budget. Names are bytes."""
        self._monitor, self._monitors_all = callback, monitor_all

    def _report(self) -> None:
        if self._monitor is None:
            return
        self._replay(self._observer, _Mode(bool(self._training)))
        values = dict(zip(self._observer._net.heads, self._observer.outputs, strict=True))
        for node in (node for node in self._net.nodes if node.op):
            read = zip(node.read_names, node.inputs, strict=True)
            for name, source in read if self._monitors_all else ():
                if source.node.op is None:
                    self._monitor(source.node.name.encode(), values[source].copy())
                self._monitor(name.encode(), values[source].copy())
            for name, output in zip(node.output_names, node.outputs, strict=True):
                self._monitor(name.encode(), values[output].copy())

    def _report_gradients(self) -> None:
        if self._monitor is None:
            return
        observer, gradients = self._gradient_observer
        observer._heads = self._heads
        self._replay(observer, observer._mode(bool(self._training))).backward()
        for tap, gradient in gradients.items():
            self._monitor(tap.name.encode(), gradient.copy())

    def _replay(self, observer: Executor, mode: _Mode) -> _BoundCall:
        """Has an observer repeat the last forward pass."""
        observer._key[:] = self._key
        bound_call = observer._begin(mode, fresh=False)
        with self._last_states.rewound():
            bound_call.forward(update_states=False)
        return bound_call

    @cached_property
    def _observer(self) -> Executor:
        """Has every value of the graph as an output, and reads the same arrays."""
        return self._observing(Net(output for node in self._net.nodes for output in node.outputs))

    @cached_property
    def _gradient_observer(self) -> tuple[Executor, dict[SymbolNode, NDArray]]:
        requests = zip(self._net.arguments, self._bound.requests, strict=True)
        net, taps = tapped(self._inference, [node for node, asked in requests if asked != "null"])
        gradients = {tap: NDArray._zeros(type, self._context) for tap, type in taps.items()}
        return self._observing(net, gradients), gradients

    def _observing(self, net: Net, taps: Mapping[SymbolNode, NDArray] = {}) -> Executor:
        """For a net of the same variables, and taps with the arrays for their gradients."""
        arrays = dict(zip(self._net.arguments, self._bound.arguments, strict=True))
        arrays |= zip(self._net.states, self._bound.states, strict=True)
        arrays |= {tap: gradient.copy() for tap, gradient in taps.items()}
        bound = binding.Bound(
            [arrays[node] for node in net.arguments],
            lambda: [taps.get(node) for node in net.arguments],
            ["write" if node in taps else "null" for node in net.arguments],
            [arrays[node] for node in net.states],
        )
        inference = binding.checked(net, bound, self._context)
        return Executor(inference, bound, self._context, replace(self._options, memory="keep"))

    def debug_str(self) -> str:
        """The kernels of `plan` in order, and then its memory in the words that tools look for."""
        plan = self.plan
        kernels = [f"kernel {i}: {', '.join(step.nodes)}" for i, step in enumerate(plan.steps)]
        lines = [
            f"outputs: {', '.join(self._output_names)}",
            *kernels,
            str(plan),
            f"Total {plan.arena_bytes >> 20} MB allocated",
            "Total 0 TempSpace resource requested",
        ]
        return "\n".join(lines) + "\n"

    def copy_params_from(
        self,
        arg_params: Mapping[str, Any],
        aux_params: Mapping[str, Any] | None = None,
        allow_extra_params: bool = False,
    ) -> None:
        """Copies values into the bound arguments and auxiliary states of the same names."""
        for targets, given, what in (
            (self.arg_dict, arg_params, "argument"),
            (self.aux_dict, aux_params or {}, "auxiliary state"),
        ):
            used = {n: v for n, v in given.items() if n in targets or not allow_extra_params}
            copy_into(targets, used, what)

    def reshape(
        self, partial_shaping: bool = False, allow_up_sizing: bool = False, **kwargs: Any
    ) -> Executor:
        """A new executor for other input shapes, on the same memory wherever that is enough.

        `partial_shaping` lets arrays that are not named change shape, and `allow_up_sizing` lets
        an array grow, into new memory.
        """
        net, old = self._net, self._bound
        dtypes = {node: self._inference.type_of(Output(node)).dtype for node in net.variables}
        inference = infer_all(net, binding.given_shapes(net, (), kwargs), dtypes)

        def resized(node: SymbolNode, array: NDArray) -> NDArray:
            type = inference.type_of(Output(node))
            if type.shape == array.shape:
                return array
            change = f"{node.name!r} would go from shape {array.shape} to {type.shape}"
            if not partial_shaping and node.name not in kwargs:
                raise Error(f"{change}; if that is meant, pass partial_shaping=True")
            if type.size > array.size and not allow_up_sizing:
                raise Error(f"{change}; to allocate a larger array, pass allow_up_sizing=True")
            return reused(array, type)

        pairs = zip(net.arguments, old.gradients, strict=True)
        arguments = list(map(resized, net.arguments, old.arguments))
        gradients = [None if array is None else resized(node, array) for node, array in pairs]
        bound = binding.Bound(
            arguments,
            lambda: gradients,
            old.requests,
            list(map(resized, net.states, old.states)),
        )
        outputs = list(map(reused, self._own_outputs, map(inference.type_of, net.heads)))
        return Executor(inference, bound, self._context, self._options, self._arena, outputs)


def _tensor(array: NDArray) -> Tensor:
    return array._tensor


def reused(array: NDArray, type: TensorType) -> NDArray:
    """The start of `array` under another shape, or new zeros if it is too small."""
    if type.size > array.size:
        return NDArray._zeros(type, array.context)
    return array._view(array._array.reshape(-1)[: type.size].reshape(type.shape))


def _by_name(names: Sequence[str], items: Sequence[_T]) -> dict[str, _T]:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidValue(
            f"more than one array is named {listing(repeated)}; use the list of arrays"
        )
    return dict(zip(names, items, strict=True))


def copy_into(targets: Mapping[str, NDArray], given: Mapping[str, Any], what: str) -> None:
    """Checks every name and shape before it writes anything."""
    if not given.keys() <= targets.keys():
        require_known(given, targets, what)
    for name, value in given.items():
        if not isinstance(value, NDArray | np.ndarray):
            raise InvalidValue(f"{what} {name!r} must be an array, not {type(value).__name__}")
        require_like(targets[name], value.shape, f"{what} {name!r}")
    for name, value in given.items():
        targets[name][...] = value
