"""Walks a graph from its results, so that only what a rule asks for is ever translated."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refold.ir.constants import Constant
from refold.ir.dtypes import INT64, Array, DType, dtype_of
from refold.ir.graph import Graph, Node, Value, origin_scope
from refold.onnx.exporter.builder import GraphBuilder, Operation, ValueInfo
from refold.onnx.exporter.support import NoKernel, require_kernel

# An operand is a value, the name of a tensor, a constant, or a list of int64 such as a shape.
Operand: TypeAlias = Value | str | Array | list[int]
# For each output, a rule gives a tensor that it wrote, a constant, or an equivalent value.
Result: TypeAlias = Value | str | Array
Rule: TypeAlias = Callable[["Writer", Node], Result | Sequence[Result] | None]


class Refusal(NamedTuple):
    """Why a node has no translation."""

    primitive: str
    dtype: DType | None  # if that is the cause


class Writer:
    """Applies to each node the first of `rules` that gives something other than None, and whose
    operators have kernels for their types."""

    def __init__(self, graph: Graph, weights: Mapping[Value, Array], rules: Sequence[Rule]) -> None:
        self.built = GraphBuilder()
        self.refused: dict[Node, Refusal] = {}  # for nodes of the graph
        self._graph, self._weights, self._rules = graph, weights, rules
        self._given = set(graph.parameters)
        self._names: dict[Value, str] = {}
        self._constants: dict[Constant, str] = {}
        self._pending: list[tuple[int, Node]] = []  # a heap, the latest node first
        self._roots: dict[Node, Node] = {}  # for each node reached, the graph's node behind it
        self._own = set(graph.nodes)
        self._node: Node  # the one being translated
        self._block: list[Operation] = []  # what has been written for it

    def write(self, parameter_names: Sequence[str], result_names: Sequence[str]) -> GraphBuilder:
        """Translates the graph, with these names for its parameters and results."""
        built, graph = self.built, self._graph
        self._names.update(
            zip(graph.parameters, map(built.names.claim, parameter_names), strict=True)
        )
        blocks: list[list[Operation]] = []
        for result, name in zip(graph.results, map(built.names.claim, result_names), strict=True):
            self._node, self._block = result.node, []
            self._deliver(result, name)
            built.outputs.append(ValueInfo(name, result.shape, result.dtype))
            blocks.append(self._block)
        while self._pending:
            self._node, self._block = heapq.heappop(self._pending)[1], []
            with origin_scope(self._node.origin):
                self._translate(self._node)
            blocks.append(self._block)
        built.operations = [operation for block in reversed(blocks) for operation in block]
        read = {name for operation in built.operations for name in operation.inputs}
        for value in graph.parameters:
            if (name := self._names[value]) in read:
                if (weight := self.known(value)) is not None:
                    built.constants[name] = weight
                else:
                    built.inputs.append(ValueInfo(name, value.shape, value.dtype))
        return built

    # For rules

    def emit(self, type: str, *operands: Operand, **attributes: Any) -> str:
        """Writes an ONNX operator, and returns the name of its output. Raises NoKernel."""
        return self.emit_several(1, type, *operands, **attributes)[0]

    def emit_several(
        self, count: int, type: str, *operands: Operand, **attributes: Any
    ) -> tuple[str, ...]:
        typed = operands[1:] if type == "Where" else operands  # its condition is always bool
        data = [x for x in typed if isinstance(x, Value | np.ndarray)]
        if data:
            require_kernel(type, dtype_of(data[0]))
        inputs = tuple(map(self._tensor, operands))
        outputs = tuple(self._new_name(type) for _ in range(count))
        self._append(type, inputs, outputs, attributes)
        return outputs

    def maker(self, value: Value) -> Any:
        """The primitive behind a value, or None for an input, which no rule may look behind."""
        return None if value in self._given else value.op

    def known(self, value: Value) -> Array | None:
        """The contents of a value that is a weight or a constant, and otherwise None."""
        op = self.maker(value)
        return op.reference() if isinstance(op, Constant) else self._weights.get(value)

    def is_private(self, value: Value) -> bool:
        """Whether it has one reader, which can compute it in passing without doubling work."""
        return len(self._graph.readers.get(value, ())) <= 1 and value not in self._names

    def is_wanted(self, value: Value) -> bool:
        """Whether the translation so far reads the value."""
        return value in self._names

    # The walk

    def _translate(self, node: Node) -> None:
        lacking = None
        for rule in self._rules:
            try:
                given = rule(self, node)
            except NoKernel as lack:
                given, lacking = None, lack.dtype
                self._block.clear()
            if given is not None:
                results = [given] if isinstance(given, Value | str | np.ndarray) else given
                for output, result in zip(node.outputs, results, strict=False):
                    if output in self._names:
                        self._deliver(result, self._names[output])
                return
        self.refused[self._roots[node]] = Refusal(node.op.name, lacking)
        for value in node.inputs:  # what is behind it may be refused too
            self._tensor(value)

    def _deliver(self, result: Result, name: str) -> None:
        """Makes the tensor `name` hold `result`."""
        if isinstance(result, np.ndarray):
            self.built.constants[name] = result
        elif isinstance(result, str):
            self._block[:] = [
                operation._replace(
                    outputs=tuple(name if o == result else o for o in operation.outputs)
                )
                for operation in self._block
            ]
        elif result in self._names or isinstance(result.op, Constant):
            self._append("Identity", (self._tensor(result),), (name,), {})
        else:
            self._want(result, name)

    def _tensor(self, operand: Operand) -> str:
        """The name of an operand's tensor. A value that has none yet is queued for translation."""
        if isinstance(operand, str):
            return operand
        if not isinstance(operand, Value):
            array = np.array(operand, INT64) if isinstance(operand, list) else operand
            name = self._new_name("constant")
            self.built.constants[name] = array
            return name
        if isinstance(op := self.maker(operand), Constant):  # stored once, however often it is read
            if op not in self._constants:
                self._constants[op] = self._tensor(op.reference())
            return self._constants[op]
        if operand not in self._names:
            origin = operand.node.origin.name
            self._want(operand, self.built.names.claim(f"{origin}/{operand.op.name}"))
        return self._names[operand]

    def _want(self, value: Value, name: str) -> None:
        """Gives a value its tensor's name, and queues its node for translation."""
        self._names[value] = name
        node = value.node
        if node not in self._roots:
            self._roots[node] = node if node in self._own else self._roots[self._node]
            heapq.heappush(self._pending, (-node.serial, node))

    def _new_name(self, hint: str) -> str:
        return self.built.names.claim(f"{self._node.origin.name}/{hint}")

    def _append(
        self, type: str, inputs: tuple[str, ...], outputs: tuple[str, ...], attributes: Any
    ) -> None:
        dtype, origin = self._node.outputs[0].dtype, self._node.origin.name
        self._block.append(Operation(type, inputs, outputs, attributes, dtype, origin))
