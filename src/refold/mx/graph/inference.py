"""Shape and type inference: a worklist that runs the operators' relations until nothing is new."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

from refold.errors import Error
from refold.ir.dtypes import FLOAT32, DType, dtype_of
from refold.ir.graph import Graph, Value
from refold.ir.types import Shape, TensorType
from refold.mx.compat.dtypes import from_code
from refold.mx.compat.messages import listing
from refold.mx.formats.limits import MOST_AXES
from refold.mx.graph.missing import require_operators
from refold.mx.graph.nodes import Net, Output, SymbolNode
from refold.mx.graph.partitions import Switches
from refold.mx.ops.attributes import read
from refold.mx.ops.registry import graph_of
from refold.mx.ops.relations import Sizes, Slot, Slots, open_sizes

_STAND_INS = (720720, 2 * 720720)  # longer than any window, and divisible by 1 to 16


class _Use(NamedTuple):
    """An operator's node, with what is known of its inputs and outputs."""

    node: SymbolNode
    inputs: Slots
    outputs: Slots


class Inference:
    """What is known about every value of a net. What the caller gives for a variable overrides
    what the variable declares."""

    def __init__(self, net: Net) -> None:
        require_operators(net)
        self.net = net
        self.switches = Switches()
        self._worklist = _Worklist()
        self._slots: dict[SymbolNode, list[Slot]] = {}
        self._uses: list[_Use] = []
        for node in net.nodes:
            outputs = [Slot(name, self._worklist.wake) for name in node.output_names]
            self._slots[node] = outputs
            if node.op is not None:
                inputs = [self._slots[source][port] for source, port in node.inputs]
                for slot in (*inputs, *outputs):
                    slot.users.append(len(self._uses))
                self._uses.append(_Use(node, inputs, outputs))

    def slot(self, output: Output) -> Slot:
        return self._slots[output.node][output.port]

    def type_of(self, output: Output) -> TensorType:
        return _type_of(self.slot(output))

    def solve_dtypes(self, given: Mapping[SymbolNode, DType], declared: bool = True) -> None:
        for node in self.net.variables:
            if node in given or declared:
                self._slots[node][0].dtype = given[node] if node in given else _declared_dtype(node)
        for node in self.net.constants:
            assert node.value is not None
            slot = self._slots[node][0]
            slot.shape = node.value.shape
            if node.value.dtype.kind != "f":  # floats take the precision of the data
                slot.dtype = dtype_of(node.value)
        self._worklist.add(range(len(self._uses)))
        self._drain(_relate_dtypes)

    def solve(
        self, shapes: Mapping[SymbolNode, Sizes | None], dtypes: Mapping[SymbolNode, DType]
    ) -> None:
        """Infers both shapes and element types. A type that nothing decides is float32."""
        self.solve_dtypes(dtypes)
        for node in (*self.net.variables, *self.net.nodes):
            for slot in self._slots[node]:
                if slot.dtype is None:
                    slot.learn_dtype(FLOAT32)
                    self._drain(_relate_dtypes)
        for node in self.net.variables:
            given = shapes.get(node)
            self._slots[node][0].shape = _declared_shape(node) if given is None else given
        self._worklist.add(range(len(self._uses)))
        self._drain(_relate_shapes)

    def unknown_shapes(self) -> list[str]:
        """Returns the variables whose shapes are still open or, if there is none, the other
        values."""
        for nodes in (self.net.variables, self.net.nodes):
            if found := [s.name for node in nodes for s in self._slots[node] if not s.complete]:
                return found
        return []

    def _drain(self, relate: Callable[[SymbolNode, Slots, Slots], bool]) -> None:
        """Visits nodes until nothing new is learnt. `relate` returns whether its node is settled,
        with nothing more to learn or teach."""
        settled: set[int] = set()
        while (number := self._worklist.take()) is not None:
            node, inputs, outputs = self._uses[number]
            try:
                if number not in settled and relate(node, inputs, outputs):
                    settled.add(number)
            except Error as error:
                raise node.failure(error) from None


class _Worklist:
    """A first-in, first-out queue of node numbers, which holds each at most once."""

    def __init__(self) -> None:
        self._queue: deque[int] = deque()
        self._queued: set[int] = set()

    def add(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            if number not in self._queued:
                self._queued.add(number)
                self._queue.append(number)

    def wake(self, slot: Slot) -> None:
        self.add(slot.users)

    def take(self) -> int | None:
        if not self._queue:
            return None
        self._queued.remove(self._queue[0])
        return self._queue.popleft()


def infer_all(
    net: Net, shapes: Mapping[SymbolNode, Sizes | None], dtypes: Mapping[SymbolNode, DType]
) -> Inference:
    """Infers the type of every value, or raises an error that names those left open."""
    inference = Inference(net)
    inference.solve(shapes, dtypes)
    if unknown := inference.unknown_shapes():
        raise Error(f"cannot infer the shape of {listing(unknown)}; give the inputs' shapes")
    return inference


def infer_from(net: Net, types: Mapping[SymbolNode, TensorType]) -> Inference:
    shapes = {node: type.shape for node, type in types.items()}
    return infer_all(net, shapes, {node: type.dtype for node, type in types.items()})


def checked_graph(node: SymbolNode, types: Sequence[TensorType]) -> Graph:
    """Returns the graph of one unconnected node on inputs of these types, which its relations
    accept."""
    assert node.op is not None
    names = node.op.inputs or [f"input {number}" for number in range(len(types))]
    inputs = [Slot(name, lambda slot: None) for name in names[: len(types)]]
    outputs = [Slot(name, lambda slot: None) for name in node.output_names]
    for slot, type in zip(inputs, types, strict=True):
        slot.shape, slot.dtype = type.shape, type.dtype
    node.op.dtypes(node.settings, inputs, outputs)
    node.op.shapes(node.settings, inputs, outputs)
    return _lowered(node, inputs)


def _relate_dtypes(node: SymbolNode, inputs: Slots, outputs: Slots) -> bool:
    assert node.op is not None
    node.op.dtypes(node.settings, inputs, outputs)
    return all(slot.dtype is not None for slot in (*inputs, *outputs))


def _relate_shapes(node: SymbolNode, inputs: Slots, outputs: Slots) -> bool:
    assert node.op is not None
    node.op.shapes(node.settings, inputs, outputs)
    if node.op.inferred_shape:
        return False
    if not all(slot.complete for slot in inputs):
        if node.op.probed and all(slot.shape is not None for slot in inputs):
            _probe(node, inputs, outputs)
        return False
    for slot, value in zip(outputs, _lowered(node, inputs).results, strict=True):
        slot.learn_shape(value.shape)
    return True


def _probe(node: SymbolNode, inputs: Slots, outputs: Slots) -> None:
    """Learns the sizes that come out the same whichever stand-in fills the unknown ones."""

    def results(stand_in: int) -> Sequence[Value]:
        shapes = [tuple(stand_in if n is None else n for n in s.shape or ()) for s in inputs]
        types = map(TensorType, shapes, [cast(DType, slot.dtype) for slot in inputs])
        return graph_of(node.op, node.settings, tuple(types)).results

    try:
        first, second = map(results, _STAND_INS)
    except Error:  # the unknown sizes are not free; the real ones are checked when they come
        return
    for slot, one, other in zip(outputs, first, second, strict=True):
        pairs = zip(one.shape, other.shape, strict=True)
        slot.learn_shape(tuple(a if a == b else None for a, b in pairs))


def _lowered(node: SymbolNode, inputs: Slots) -> Graph:
    try:
        return graph_of(node.op, node.settings, tuple(map(_type_of, inputs)))
    except Error as error:
        given = ", ".join(f"{slot.name!r} is {slot.shape}" for slot in inputs[:4])
        raise Error(f"{error} ({given})" if given else str(error)) from None


def _type_of(slot: Slot) -> TensorType:
    return TensorType(cast(Shape, slot.shape), cast(DType, slot.dtype))


def _declared_shape(node: SymbolNode) -> Sizes | None:
    text = node.attrs.get("__shape__", "None")
    if (shape := read(Shape | None, text, f"the shape of {node.name!r}")) is None:
        return None
    if len(shape) > MOST_AXES:
        raise node.failure(f"has {len(shape)} dimensions, and the limit is {MOST_AXES}")
    return open_sizes(shape)


def _declared_dtype(node: SymbolNode) -> DType | None:
    if (text := node.attrs.get("__dtype__", "-1")) == "-1":
        return None
    return from_code(read(int, text, f"the dtype of {node.name!r}"))
