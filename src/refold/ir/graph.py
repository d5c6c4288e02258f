"""Values, nodes and graphs, and the base class of primitives.

Nothing here changes once built. Calling a primitive makes a node, and a graph is whatever its
results depend on, so dead nodes need no pass.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import cached_property
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, TypeAlias

from refold.ir.dtypes import DType
from refold.ir.types import Axes, Shape, TensorType, TypeMismatch

Operand: TypeAlias = "Value | float"
Gradients: TypeAlias = "Sequence[Value | None]"


class Stage(IntEnum):
    FORWARD = 0
    BACKWARD = 1


class Origin(NamedTuple):
    """Which of the user's nodes a node works for, and in which stage."""

    name: str = ""  # of the user's node
    remat_hint: bool | None = None  # the user's demand that it be recomputed, or that it not be
    stage: Stage = Stage.FORWARD
    recomputed: bool = False  # forward work, copied into the backward stage
    rounds: bool = False  # its products may round their factors, as under autocast


class Kind(Enum):
    """How a primitive runs, which is most of what fusion needs to know."""

    PARAMETER = "parameter"
    CONSTANT = "constant"  # becomes a parameter
    VIEW = "view"  # moves no data: the kernel that reads it follows its index map
    ELEMENTWISE = "elementwise"  # any element can be computed alone, inside the kernel reading it
    LOOP_NEST = "nest"  # needs loops of its own, and is always stored
    CONTRACTION = "contraction"
    ATTENTION = "attention"  # a kernel of its own, which reads only views
    HOST = "host"  # runs in Python, between native kernels
    COMPOSITE = "composite"  # stands for other primitives


class AxisMap(NamedTuple):
    """One axis, as each input and then each output has it. An input with None is the same for
    every slice; an output with None is the sum of what the slices give."""

    axes: tuple[int | None, ...]
    unit: int = 0  # if set, the axis is made of runs this long, which must all be sliced alike


def alike(node: Node, axes: Iterable[int]) -> list[AxisMap]:
    """Maps for axes that every operand has in the same place."""
    return [AxisMap((axis,) * (len(node.inputs) + len(node.outputs))) for axis in axes]


_origin: ContextVar[Origin] = ContextVar("origin", default=Origin())  # noqa: B039 (immutable)
_serials = itertools.count(), itertools.count(2**59)


def current_origin() -> Origin:
    return _origin.get()


@contextmanager
def origin_scope(origin: Origin) -> Iterator[None]:
    """Gives `origin` to the nodes made inside."""
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


@dataclass(frozen=True)
class Primitive:
    """An operation with its attributes. A subclass declares all that passes ask of it."""

    kind: ClassVar[Kind]
    is_loss: ClassVar[bool] = False  # its gradient starts here, whatever arrives from its readers

    @property
    def name(self) -> str:
        return type(self).__name__

    def infer(self, *types: Any, **_: Any) -> TensorType | tuple[TensorType, ...]:
        """The type of each output. Raises TypeMismatch."""
        raise NotImplementedError

    def reference(self, *arrays: Any, **_: Any) -> Any:
        """Computes the outputs in NumPy: an array, or a tuple of them."""
        raise NotImplementedError

    def gradient(self, *values: Any, **_: Any) -> Gradients:
        """Given (dy, y, *inputs), the gradient of each input, or None where it is zero."""
        return [None] * (len(values) - 2)

    def pullback(self, node: Node, arriving: Gradients) -> Gradients:
        """The gradient of each input, given that of each output, with None for zero.

        A primitive with several outputs overrides this instead of `gradient`.
        """
        return self.gradient(arriving[0], node.outputs[0], *node.inputs)

    def simplified(self, *inputs: Any, **_: Any) -> Value | None:
        """Builds the same result more cheaply, or returns None if it cannot."""
        return None

    def permuted(self, order: Axes) -> Primitive | None:
        """The same operation on inputs whose axis `i` is today's axis `order[i]`."""
        return None

    def operations(self, node: Node) -> float:
        """Roughly how many machine operations it takes, apart from its `multiply_adds`."""
        return 0

    def multiply_adds(self, node: Node) -> int:
        """The number of multiply-adds in its matrix products."""
        return 0

    def independent_rows(self, node: Node, position: int) -> int:
        """Into how many equal, contiguous pieces the output and one input can both be cut, so
        that each piece of the output reads only its own piece of that input."""
        return 1

    def axis_maps(self, node: Node) -> Iterable[AxisMap]:
        """The axes along which it can work a slice at a time. No other axis can be sliced."""
        return ()

    def resized(self, node: Node, shape: Shape) -> Primitive:
        """The same operation on slices, such that the output has this shape."""
        return self

    def apply(self, *inputs: Value) -> tuple[Value, ...]:
        """Makes a node on these inputs, and returns all its outputs.

        A call returns only the first.
        """
        try:
            types = self.infer(*[value.type for value in inputs])
        except TypeMismatch as error:
            given = ", ".join(str(value.type) for value in inputs)
            raise TypeMismatch(f"{self.name}({given}): {error}") from None
        return Node(self, inputs, types if isinstance(types, tuple) else (types,)).outputs

    def __call__(self, *inputs: Value) -> Value:
        return self.apply(*inputs)[0]


class Node:
    """A primitive applied to input values."""

    __slots__ = ("inputs", "op", "origin", "outputs", "serial")

    def __init__(
        self, op: Primitive, inputs: tuple[Value, ...], types: Iterable[TensorType]
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.origin = _origin.get()
        self.serial = next(_serials[self.origin.stage])  # ascends by stage, and then by time
        self.outputs = tuple([Value(self, type) for type in types])

    def again(self, inputs: Iterable[Value]) -> tuple[Value, ...]:
        """Makes a node of the same operation on other inputs of the same types."""
        return Node(self.op, tuple(inputs), [value.type for value in self.outputs]).outputs

    def __repr__(self) -> str:
        return f"<{self.op.name} for {self.origin.name!r}>"


# Filled by the elementwise family, which cannot be imported from here.
OPERATORS: dict[str, Callable[..., Value]] = {}


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda a, b: OPERATORS[name](b, a) if reflected else OPERATORS[name](a, b)


class Value:
    """One output of a node. Arithmetic on values builds nodes; `==` is identity."""

    __slots__ = ("node", "op", "shape", "size", "type")  # some for speed alone
    __array_ufunc__ = None  # so that `numpy_scalar * value` comes to us

    def __init__(self, node: Node, type: TensorType) -> None:
        self.node, self.op = node, node.op
        self.type, self.shape, self.size = type, type.shape, type.size

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"<{self.type} from {self.op.name}>"

    def __neg__(self) -> Value:
        return OPERATORS["negative"](self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __and__, __or__, __xor__ = _operator("bit_and"), _operator("bit_or"), _operator("bit_xor")
    __rshift__ = _operator("shift_right")


@dataclass(frozen=True)
class Parameter(Primitive):
    kind = Kind.PARAMETER
    label: str
    type: TensorType

    def infer(self) -> TensorType:
        return self.type


def parameter(name: str, type: TensorType) -> Value:
    with origin_scope(Origin(name)):
        return Parameter(name, type)()


Visitor: TypeAlias = Callable[[Node, tuple[Value, ...]], "Value | Sequence[Value] | None"]


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """The nodes that compute `results` from `parameters`.

    If the parameters are themselves computed, it is a region of a larger graph.
    """

    parameters: tuple[Value, ...]
    results: tuple[Value, ...]

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes that the results depend on, parameters aside, by stage and then in the order
        made."""
        given = set(self.parameters)
        reached = set()
        pending = list(self.results)
        while pending:
            value = pending.pop()
            if value not in given and value.node not in reached:
                reached.add(value.node)
                pending += value.node.inputs
        return tuple(sorted(reached, key=attrgetter("serial")))

    @cached_property
    def readers(self) -> dict[Value, list[Node]]:
        """For each value, the nodes that read it, in order and once each."""
        found: dict[Value, list[Node]] = {value: [] for value in self.parameters}
        for node in self.nodes:
            for value in node.outputs:
                found[value] = []
            for value in node.inputs:
                if not (readers := found[value]) or readers[-1] is not node:
                    readers.append(node)
        return found

    def uses(self, value: Value) -> bool:
        """Whether a node reads the value, or it is a result."""
        return bool(self.readers[value]) or value in self._results

    def has_one_use(self, value: Value) -> bool:
        """Whether exactly one node reads the value, and it is not a result."""
        return len(self.readers[value]) == 1 and value not in self._results

    @cached_property
    def _results(self) -> frozenset[Value]:
        return frozenset(self.results)

    def rewrite(self, visit: Visitor) -> Graph:
        """Rebuilds each node in order. `visit` is given the old node and its new inputs, and
        returns new outputs of the same types, or None for the same operation on those inputs."""
        new = {value: value for value in self.parameters}
        with origin_scope(_origin.get()):
            for node in self.nodes:
                inputs = tuple([new[value] for value in node.inputs])
                _origin.set(node.origin)
                outputs = visit(node, inputs) or node.again(inputs)
                if isinstance(outputs, Value):
                    outputs = (outputs,)
                for old, value in zip(node.outputs, outputs, strict=True):
                    new[old] = value
        return Graph(self.parameters, tuple(new[value] for value in self.results))

    def inline(self, arguments: Sequence[Value]) -> list[Value]:
        """Copies the graph onto these arguments, under the current origin, and returns its
        results."""
        new = dict(zip(self.parameters, arguments, strict=True))
        for node in self.nodes:
            new.update(zip(node.outputs, node.again(new[x] for x in node.inputs), strict=True))
        return [new[value] for value in self.results]

    def text(self, origins: bool = True) -> str:
        """Prints a line for each node. Without `origins`, equal computations give equal text."""
        note = _describe if origins else lambda origin: ""
        names = {value: f"%{number}" for number, value in enumerate(self.parameters)}
        lines = [f"{names[p]}: {p.type}{note(p.node.origin)}" for p in self.parameters]
        for node in self.nodes:
            for value in node.outputs:
                names[value] = f"%{len(names)}"
            outputs = ", ".join(f"{names[value]}: {value.type}" for value in node.outputs)
            inputs = "".join(f" {names[value]}" for value in node.inputs)
            lines.append(f"{outputs} = {node.op!r}{inputs}{note(node.origin)}")
        return "\n".join([*lines, "return " + ", ".join(names[value] for value in self.results)])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it as flat lists, since a chain of nodes is far deeper than Python's stack."""
        values = (*self.parameters, *[value for node in self.nodes for value in node.outputs])
        number = {value: position for position, value in enumerate(values)}
        given: list[_Pickled] = [
            (Parameter(x.node.origin.name, x.type), x.node.origin, [], [x.type])
            for x in self.parameters
        ]
        made = [
            (node.op, node.origin, [number[x] for x in node.inputs], [y.type for y in node.outputs])
            for node in self.nodes
        ]
        return _restore, ([*given, *made], len(self.parameters), [number[y] for y in self.results])

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return "{" + self.text(origins=False).replace("\n", "; ") + "}"


_Pickled = tuple[Primitive, Origin, list[int], list[TensorType]]  # a node


def _restore(nodes: list[_Pickled], parameters: int, results: list[int]) -> Graph:
    """Rebuilds a pickled graph, in which values are given by their numbers."""
    values: list[Value] = []
    for op, origin, inputs, types in nodes:
        with origin_scope(origin):
            values += Node(op, tuple([values[number] for number in inputs]), types).outputs
    return Graph(tuple(values[:parameters]), tuple([values[number] for number in results]))


def _describe(origin: Origin) -> str:
    notes = [repr(origin.name)] if origin.name else []
    if origin.stage is Stage.BACKWARD:
        notes.append("recomputed" if origin.recomputed else "backward")
    if origin.rounds:
        notes.append("rounds")
    if origin.remat_hint is not None:
        notes.append(f"mirror={origin.remat_hint}")
    return "  # " + " ".join(notes) if notes else ""


def trace(function: Callable[..., Value | Sequence[Value]], *types: TensorType) -> Graph:
    """The graph of `function` on parameters of the given types."""
    parameters = tuple(parameter(f"x{number}", type) for number, type in enumerate(types))
    results = function(*parameters)
    return Graph(parameters, (results,) if isinstance(results, Value) else tuple(results))
