"""One symbol bound at one set of input shapes, on arrays that it shares with other bindings."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from refold.errors import BudgetError, Error
from refold.mx import binding
from refold.mx.compat.messages import listing, require_known
from refold.mx.executor import Executor, copy_into
from refold.mx.graph.inference import Inference
from refold.mx.graph.labels import label_position
from refold.mx.graph.nodes import Net, Output, SymbolNode, names_of
from refold.mx.io.batches import DataDesc
from refold.mx.module import budget
from refold.mx.module.batch_split import BatchSplit, Cut
from refold.mx.module.replicas import Replica, Replicas, add_into
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.optimizer.compiled import CompiledUpdate
from refold.plan import Plan


@dataclass(frozen=True, eq=False)
class Roles:
    """What each argument of a net is for."""

    net: Net
    parameters: Sequence[str]
    labels: Collection[str]
    carried: Collection[str]  # inputs that keep their value from batch to batch, in any bucket
    requests: Mapping[str, str]  # for those that get a gradient
    loads: Sequence[float]  # each context's share of a batch


def _with_variable_labels(net: Net) -> Net:
    """Returns a copy of the net in which the labels of loss heads are variables, whose shapes can
    be inferred."""
    twin = net.copy({})
    for node in twin.nodes:
        if (at := label_position(node)) is not None and node.inputs[at].node.op is not None:
            label = Output(SymbolNode(None, f"label of {node.name}", {}))
            node.inputs = (*node.inputs[:at], label, *node.inputs[at + 1 :])
    return Net(twin.heads)


def _bound(roles: Roles, inference: Inference, store: Replica) -> Executor:
    net, parameters = inference.net, set(roles.parameters)

    def array(node: SymbolNode, group: dict[str, NDArray]) -> NDArray:
        type = inference.type_of(Output(node))
        if node.name in parameters or group is store.states:
            return store.kept(group, node.name, type)
        # A module's data must outlast another's forward pass, for its own backward.
        owner = None if node.name in roles.carried else roles
        return store.buffer((owner, node.name, group is store.gradients), type)

    def gradients() -> list[NDArray | None]:
        wanted = roles.requests
        found = [array(n, store.gradients) if n.name in wanted else None for n in net.arguments]
        return binding.with_sparse_marked(net, found)

    bound = binding.Bound(
        [array(node, store.arguments) for node in net.arguments],
        gradients,
        [roles.requests.get(node.name, "null") for node in net.arguments],
        [array(node, store.states) for node in net.states],
    )
    outputs = [store.buffer(i, inference.type_of(head)) for i, head in enumerate(net.heads)]
    return Executor(
        inference, bound, store.context, store.options, store.arena, outputs, store.plans
    )


class ExecutorGroup:
    """An executor for each context that has a share of the batch. They run one after another."""

    def __init__(
        self,
        roles: Roles,
        replicas: Replicas,
        data: Sequence[DataDesc],
        labels: Sequence[DataDesc],
        splits: bool = True,
    ) -> None:
        self.data_shapes, self.label_shapes = list(data), list(labels)
        self.missing_labels = [n for n in roles.labels if all(n != desc.name for desc in labels)]
        net = _with_variable_labels(roles.net) if self.missing_labels else roles.net
        self._net, self._requests, self.replicas = net, roles.requests, replicas
        self.division = division = BatchSplit(net, [*data, *labels], roles.loads if splits else [1])
        self.batch_size = division.batch_size
        parameters = set(roles.parameters)
        self.param_names = [name for name in names_of(net.arguments) if name in parameters]
        self.learning = [name for name in self.param_names if name in roles.requests]
        self._cuts = {desc.name: division.of_input(desc) for desc in (*data, *labels)}
        self._stores = [replicas.stores[number] for number in division.rows]
        self.execs: list[Executor] = []
        for store, inference in zip(self._stores, division.inferences, strict=True):
            replicas.furnish(store)
            self.execs.append(_bound(roles, inference, store))
        self.executor = self.execs[0]
        self.sparse_names = names_of(self.executor._lookups)  # their gradients are row-sparse
        self._devices = self._device_budget(gradients=bool(roles.requests))  # for what ran last

    @property
    def param_arrays(self) -> list[list[NDArray]]:
        return [[executor.arg_dict[name] for executor in self.execs] for name in self.param_names]

    @property
    def grad_arrays(self) -> list[list[NDArray | None]]:
        return [[executor.grad_dict[name] for executor in self.execs] for name in self.param_names]

    @property
    def aux_arrays(self) -> list[list[NDArray]]:
        return [list(parts) for parts in zip(*[e.aux_arrays for e in self.execs], strict=True)]

    # Memory

    @cached_property
    def _bytes(self) -> tuple[int, int]:
        """The bytes of the weights, and the bytes of their gradients."""
        arrays = self.replicas.first.arguments
        sizes = {name: arrays[name]._type.nbytes for name in self.param_names}
        return sum(sizes.values()), sum(sizes[name] for name in self.learning)

    def _device_budget(
        self, gradients: bool, update: CompiledUpdate | None = None
    ) -> list[budget.DeviceBudget]:
        """Returns the budget of each device. With an `update`, the first executor has its state,
        and reads the carrier's gradients."""
        weights, gradient_bytes = self._bytes
        devices: dict[int | None, dict[Executor, int]] = {}
        for executor, store in zip(self.execs, self._stores, strict=True):
            own = gradient_bytes if gradients else 0
            own += update.state_bytes if update and executor is self.executor else 0
            devices.setdefault(store.context._gpu, {})[executor] = weights + own
        device_budget = []
        for counted in devices.values():
            twice = weights * (len(counted) - 1)
            if update and self.executor in counted and self._carrier is not self.executor:
                twice += gradient_bytes
            device_budget.append(budget.DeviceBudget(counted, sum(counted.values()) - twice))
        return device_budget

    def _each(
        self,
        action: Callable[[Executor], object],
        gradients: bool = True,
        update: CompiledUpdate | None = None,
    ) -> None:
        if len(self.execs) == 1:
            action(self.executor)
            return
        devices = self._device_budget(gradients, update)
        budget.within(self.replicas.first.options.memory, devices, action)
        self._devices = devices

    @property
    def is_crowded(self) -> bool:
        """Returns whether the contexts divide one CPU budget into shares that may be too small. The
        optimizer is not yet known, so this allows for Adam's states."""
        memory = self.replicas.first.options.memory
        on_cpus = all(store.context._gpu is None for store in self._stores)
        if len(self.execs) == 1 or not on_cpus or not isinstance(memory, int):
            return False
        try:
            budget.within(memory - 2 * self._bytes[1], self._devices, Executor._usual_plan)
        except BudgetError:
            return True
        return False

    @property
    def plan(self) -> Plan:
        """Returns the plan of the device that needs the most memory."""
        if len(self.execs) == 1:
            return self.executor.plan
        budget.within(self.replicas.first.options.memory, self._devices, lambda each: each.plan)
        return max(
            (device_budget.plan() for device_budget in self._devices),
            key=lambda plan: plan.peak_bytes,
        )

    # Inputs and outputs

    def _cut_of(self, name: str) -> Cut:
        if name not in self._cuts:
            node = next(node for node in self._net.arguments if node.name == name)
            self._cuts[name] = self.division.of_value(Output(node))
        return self._cuts[name]

    @cached_property
    def output_cuts(self) -> list[Cut]:
        return [self.division.of_value(head) for head in self._net.heads]

    def load(self, arrays: Mapping[str, Any], what: str) -> None:
        """Copies arrays into the executors. Each is one array, or a list with a part for each
        context."""
        parts = {}
        for name, given in arrays.items():
            found = given if isinstance(given, list) else [given]
            parts[name] = self._parts(self._cut_of(name), *found) if len(found) == 1 else found
            if len(parts[name]) != len(self.execs):
                raise Error(
                    f"{what} {name!r} has {len(found)} parts for {len(self.execs)} contexts"
                )
        for number, executor in enumerate(self.execs):
            copy_into(executor.arg_dict, {name: x[number] for name, x in parts.items()}, what)

    def _parts(self, cut: Cut, array: Any) -> list[Any]:
        """Splits an array among the executors. If it cannot be split, each gets all of it, and may
        refuse it."""
        return cut.split(array) if cut.fits(array) else [array] * len(self.execs)

    def outputs(self, merged: bool) -> list[Any]:
        parts = [list(arrays) for arrays in zip(*[e.outputs for e in self.execs], strict=True)]
        return list(map(Cut.joined, self.output_cuts, parts)) if merged else parts

    def arguments(self, names: Sequence[str], merged: bool) -> list[Any]:
        parts = [[executor.arg_dict[name] for executor in self.execs] for name in names]
        return list(map(Cut.joined, map(self._cut_of, names), parts)) if merged else parts

    def input_gradient(self, name: str, merged: bool) -> Any:
        parts: list[Any] = [executor.grad_dict[name] for executor in self.execs]
        if not merged:
            return parts
        if parts[0] is None or self._cuts[name].axis is not None:
            return None if parts[0] is None else self._cuts[name].joined(parts)
        return sum((part.as_in_context(parts[0].context) for part in parts[1:]), parts[0])

    def update_metric(self, metric: Any, labels: Mapping[str, Any], names: Sequence[str]) -> None:
        """Updates the metric context by context, so that a flattened output's rows are in the order
        of its labels."""
        cuts = [self._cuts.get(n) or self.division.of_input(DataDesc(n, ())) for n in labels]
        if not all(map(Cut.fits, cuts, labels.values())):
            metric.update_dict(dict(labels), dict(zip(names, self.outputs(True), strict=True)))
            return
        parts = dict(zip(labels, map(Cut.split, cuts, labels.values()), strict=True))
        for number, executor in enumerate(self.execs):
            outputs = dict(zip(names, executor.outputs, strict=True))
            metric.update_dict({name: x[number] for name, x in parts.items()}, outputs)

    # Running

    def forward(self, training: bool) -> None:
        self._each(lambda executor: executor.forward(training), training and bool(self._requests))
        if training:
            self._note_training()

    def backward(self, out_grads: Any) -> None:
        heads = dict(zip(self.execs, self._head_gradients(out_grads), strict=True))
        self._each(lambda executor: executor.backward(heads[executor]))
        self._settle_idle_contexts()

    def _head_gradients(self, out_grads: Any) -> list[Any]:
        """Returns the gradients of the outputs, for each executor."""
        if out_grads is None or len(self.execs) == 1:
            return [out_grads] * len(self.execs)
        names = self._net.output_names
        if isinstance(out_grads, Mapping):
            require_known(out_grads, names, "output")
            out_grads = [out_grads.get(name) for name in names]
        given = out_grads if isinstance(out_grads, list | tuple) else [out_grads]
        if len(given) > len(names):
            raise Error(f"out_grads has {len(given)} arrays for the outputs {listing(names)}")
        parts = list(map(self._parts, self.output_cuts, given))
        return [[head[number] for head in parts] for number in range(len(self.execs))]

    def forward_backward(self) -> None:
        self._each(Executor.forward_backward)
        self._note_training()
        self._settle_idle_contexts()

    def _settle_idle_contexts(self) -> None:
        """Clears the gradients of the contexts that sat this batch out, since the next update may
        come through a binding that uses them."""
        idle = [store for store in self.replicas.stores if store not in self._stores]
        self._empty(idle, {name for name in self.learning if self._requests[name] == "add"})

    def _empty(self, stores: Sequence[Replica], counted: Collection[str]) -> None:
        """Zeroes the stores' gradients, after adding those that are `counted` to the first
        context's."""
        for store in stores:
            for name in store.gradients.keys() & self.learning:
                if name in counted:
                    add_into(_gradient(self.executor, name), store.gradients[name])
                store.gradients[name][...] = 0

    def _note_training(self) -> None:
        for store in self._stores:
            store.trained = True

    def summed_gradients(self) -> dict[str, NDArray]:
        """Moves the other contexts' gradients into the first one's, which keeps their sum."""
        self._empty(self.replicas.stores[1:], set(self.learning))
        return {name: _gradient(self.executor, name) for name in self.learning}

    @cached_property
    def _carrier(self) -> Executor:
        """The executor whose arrays hold the sum of the other contexts' gradients, on the first
        context's device."""
        home = self._stores[0].context._gpu
        pairs = list(zip(self.execs, self._stores, strict=True))[1:]
        return next((e for e, store in pairs if store.context._gpu == home), self.executor)

    def ready_to_train(self, update: CompiledUpdate) -> None:
        """Compiles what `train` will run. Raises BudgetError."""

        def ready(executor: Executor) -> None:
            executor._ready_to_train(update.graph if executor is self.executor else None)

        self._each(ready, update=update)

    def train(self, update: CompiledUpdate, arrays: Sequence[NDArray]) -> None:
        """Takes one training step. The first context goes last, and its step adds the others'
        gradients and updates."""
        others = sorted(self.execs[1:], key=lambda executor: executor is not self._carrier)
        terms = [_gradient(self._carrier, name) for name in update.names] if others else []
        for executor in others:
            executor.forward_backward()
        for executor in others:
            for name, term in zip(update.names, terms, strict=True):
                if executor is not others[0]:
                    add_into(term, _gradient(executor, name))
                elif executor is not self._carrier:
                    term[...] = _gradient(executor, name)
        self._note_training()
        try:
            self.executor._train(update.graph, [*arrays, *terms])
        finally:  # Ctrl-C may come just after the update
            self.replicas.spread_weights()
            self._empty(self.replicas.stores[1:], ())


def _gradient(executor: Executor, name: str) -> NDArray:
    gradient = executor.grad_dict[name]
    assert gradient is not None
    return gradient
