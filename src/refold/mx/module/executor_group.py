"""One symbol bound at one set of input shapes, on arrays that it shares with other bindings."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from refold.errors import Error
from refold.ir.types import TensorType
from refold.mx import binding
from refold.mx.context import Context
from refold.mx.executor import Executor, Workspace, reused
from refold.mx.inference import Inference, infer_all
from refold.mx.io.batches import DataDesc
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.nodes import Net, Node, Output, names_of
from refold.settings import current_options


class Store:
    """What the bindings of a model share, whatever their shapes or buckets."""

    def __init__(self, context: Context) -> None:
        self.context, self.options, self.workspace = context, current_options(), Workspace(context)
        self.arguments: dict[str, NDArray] = {}
        self.states: dict[str, NDArray] = {}
        self.gradients: dict[str, NDArray] = {}
        self._buffers: dict[object, NDArray] = {}

    def kept(self, group: dict[str, NDArray], name: str, type: TensorType) -> NDArray:
        """The one array of that name in `group`."""
        if name not in group:
            group[name] = NDArray._zeros(type, self.context)
        if (held := group[name]._type) != type:
            raise Error(f"parameter {name!r} is {held}, but these inputs need it to be {type}")
        return group[name]

    def buffer(self, role: object, type: TensorType) -> NDArray:
        """An input or an output. Those of one role overlap, since one binding runs at a time."""
        largest = self._buffers.get((role, type.dtype))
        if largest is None or largest.size < type.size:
            largest = self._buffers[role, type.dtype] = NDArray._zeros(type, self.context)
        return reused(largest, type)


@dataclass(frozen=True, eq=False)
class Roles:
    """What each argument of a net is for."""

    net: Net
    parameters: Sequence[str]
    labels: Collection[str]
    carried: Collection[str]  # inputs that keep their value from batch to batch, in any bucket
    requests: Mapping[str, str]  # for those that get a gradient


def _label_position(node: Node) -> int | None:
    """Where a loss head takes its label. Its output never depends on it."""
    is_head = node.op is not None and node.op.name.endswith("Output") and "label" in node.op.inputs
    return node.op.inputs.index("label") if node.op and is_head else None


def label_names(net: Net) -> list[str]:
    """The arguments that are labels by their name or their use."""
    read = {n.inputs[at].node for n in net.nodes if (at := _label_position(n)) is not None}
    return [node.name for node in net.arguments if node in read or node.name.endswith("label")]


def _with_plain_labels(net: Net) -> Net:
    """A copy in which the labels of loss heads are variables, whose shapes can be inferred."""
    twin = net.copy({})
    for node in twin.nodes:
        if (at := _label_position(node)) is not None and node.inputs[at].node.op is not None:
            label = Output(Node(None, f"label of {node.name}", {}))
            node.inputs = (*node.inputs[:at], label, *node.inputs[at + 1 :])
    return Net(twin.heads)


def _inferred(net: Net, inputs: Sequence[DataDesc]) -> Inference:
    used = [desc for desc in inputs if desc.name in names_of(net.arguments)]
    shapes = binding.given_shapes(net, (), {desc.name: desc.shape for desc in used})
    return infer_all(net, shapes, binding.given_dtypes(net, (), {d.name: d.dtype for d in used}))


class ExecutorGroup:
    """MXNet has an executor for each device, and lists of arrays to match. Here there is one."""

    def __init__(
        self, roles: Roles, store: Store, data: Sequence[DataDesc], labels: Sequence[DataDesc]
    ) -> None:
        self.data_shapes, self.label_shapes = list(data), list(labels)
        self.missing_labels = [n for n in roles.labels if all(n != desc.name for desc in labels)]
        net = _with_plain_labels(roles.net) if self.missing_labels else roles.net
        inference = _inferred(net, [*data, *labels])
        parameters = set(roles.parameters)
        self.param_names = [name for name in names_of(net.arguments) if name in parameters]

        def array(node: Node, group: dict[str, NDArray]) -> NDArray:
            type = inference.type_of(Output(node))
            if node.name in parameters or group is store.states:
                return store.kept(group, node.name, type)
            # A module's data must outlast another's forward pass, for its own backward.
            owner = None if node.name in roles.carried else roles
            return store.buffer((owner, node.name, group is store.gradients), type)

        def gradients() -> list[NDArray | None]:
            wanted = roles.requests
            return [array(n, store.gradients) if n.name in wanted else None for n in net.arguments]

        bound = binding.Bound(
            [array(node, store.arguments) for node in net.arguments],
            gradients,
            [roles.requests.get(node.name, "null") for node in net.arguments],
            [array(node, store.states) for node in net.states],
        )
        outputs = [store.buffer(i, inference.type_of(head)) for i, head in enumerate(net.heads)]
        self.executor = Executor(
            inference, bound, store.context, store.options, store.workspace, outputs
        )
        self.execs = [self.executor]
        self.learning = [name for name in self.param_names if name in roles.requests]

    @cached_property
    def batch_size(self) -> int:
        first = self.data_shapes[0]
        return int(first.shape[max(DataDesc.get_batch_axis(first.layout), 0)])

    @property
    def param_arrays(self) -> list[list[NDArray]]:
        return [[self.executor.arg_dict[name]] for name in self.param_names]

    @property
    def grad_arrays(self) -> list[list[NDArray | None]]:
        return [[self.executor.grad_dict[name]] for name in self.param_names]

    @property
    def aux_arrays(self) -> list[list[NDArray]]:
        return [[array] for array in self.executor.aux_arrays]
