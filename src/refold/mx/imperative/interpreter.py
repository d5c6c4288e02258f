"""Runs a graph in NumPy, again and again.

`runtime.reference` defines the answers and spares no time. This settles beforehand all that the
graph alone decides, so that a small operator costs little more than its calls of NumPy.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from refold.ir.composites import Composite, definition
from refold.ir.contractions import MatMul
from refold.ir.dtypes import BFLOAT16, FLOAT32, FLOAT64, Array
from refold.ir.elementwise import Elementwise, add, divide, multiply, select
from refold.ir.fused import Fused
from refold.ir.graph import Graph, Node, Value
from refold.ir.loop import Loop
from refold.ir.reductions import Reduce
from refold.ir.types import Axes
from refold.ir.views import Broadcast, Fill


class _Call(NamedTuple):
    """One call of NumPy. Arrays are named by their slots in a list."""

    function: Callable[..., Any]
    inputs: Sequence[int]
    outputs: Sequence[int]
    node: Node


class Interpreter:
    """`nodes` are those that it computes, and `is_new` says of each result whether it shares
    memory with no other array."""

    def __init__(self, graph: Graph) -> None:
        count = len(graph.parameters)
        self._slots: list[Any] = [None] * count  # only constants are filled in
        self._calls: list[_Call] = []
        self._allocated: set[int] = set()  # the slots whose calls never give a view
        self._unrepeated: dict[int, int] = {}  # for a broadcast, the slot of what it repeats
        self._results = self._add_graph(graph, range(count))
        del self._slots[:count]

        # Backwards, to drop the broadcasts that nothing reads and to free each array after its use.
        needed, viewed = set(self._results), set[int]()
        steps, nodes = [], []
        for function, inputs, outputs, node in reversed(self._calls):
            if needed.isdisjoint(outputs):
                continue
            steps.append((function, _fetcher(inputs), outputs, set(inputs) - needed))
            nodes.append(node)
            needed.update(inputs)
            if outputs[0] not in self._allocated:
                viewed.update(inputs)
        self._steps, self.nodes = steps[::-1], nodes[::-1]
        alone = self._allocated - viewed
        self.is_new = [at in alone and self._results.count(at) == 1 for at in self._results]

    @np.errstate(all="ignore")
    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        """Returns the results. Those that are not new may be read-only, or views of arguments."""
        slots = [*arguments, *self._slots]
        for function, fetch, outputs, spent in self._steps:
            made = function(*fetch(slots))
            if type(made) is np.ndarray:
                slots[outputs[0]] = made
            elif isinstance(made, tuple | list):
                slots[outputs[0] : outputs[-1] + 1] = made
            else:
                slots[outputs[0]] = np.asarray(made)
            for at in spent:
                slots[at] = None
        return [slots[at] for at in self._results]

    def _add_graph(self, graph: Graph, arguments: Sequence[int]) -> list[int]:
        slots = dict(zip(graph.parameters, arguments, strict=True))
        for node in graph.nodes:
            outputs = self._add_node(node, [slots[x] for x in node.inputs])
            slots.update(zip(node.outputs, outputs, strict=True))
        return [slots[y] for y in graph.results]

    def _add_node(self, node: Node, inputs: list[int]) -> Sequence[int]:
        op = node.op
        if isinstance(op, Composite):
            return self._add_graph(definition(op, tuple(x.type for x in node.inputs)), inputs)
        if isinstance(op, Fused):
            return self._add_graph(op.body, inputs)
        if isinstance(op, Fill):
            inputs = [len(self._slots)]
            self._slots.append(np.asarray(op.value))
        outputs = range(len(self._slots), len(self._slots) + len(node.outputs))
        self._slots += [None] * len(outputs)
        if isinstance(op, Fill | Broadcast):
            self._unrepeated[outputs[0]] = inputs[0]
            function: Any = partial(np.broadcast_to, shape=node.outputs[0].shape)
        elif isinstance(op, Loop):
            function = partial(_iterate, op)
        elif function := _quicker(node):
            self._allocated.update(outputs)
            # NumPy broadcasts by itself, as long as one operand has the full shape.
            if isinstance(op, Elementwise) and any(at not in self._unrepeated for at in inputs):
                inputs = [self._unrepeated.get(at, at) for at in inputs]
        self._calls.append(_Call(function or op.reference, inputs, outputs, node))
        return outputs


interpreter_of = lru_cache(maxsize=1024)(Interpreter)


def _iterate(loop: Loop, *inputs: Array) -> list[Array]:
    return loop.iterate(lambda body, given: interpreter_of(body)(given), inputs)


def _fetcher(inputs: Sequence[int]) -> Callable[[list[Any]], Any]:
    """Like `itemgetter`, but it gives a sequence for one slot or none too."""
    if len(inputs) > 1:
        return itemgetter(*inputs)
    return itemgetter(slice(inputs[0], inputs[0] + 1) if inputs else slice(0))


def _quicker(node: Node) -> Callable[..., Any] | None:
    """Returns a function that makes a new array in less time than the primitive's reference."""
    op = node.op
    if not node.inputs or (dtype := node.inputs[-1].dtype) == BFLOAT16:
        return None
    is_native = dtype in (FLOAT32, FLOAT64)
    if isinstance(op, Elementwise):
        if op == select:
            return _kept_or_zero if _is_all_zero_bits(node.inputs[2]) else np.where
        if op == divide and is_native:
            return np.divide
        if isinstance(op.numpy, np.ufunc) and op.numpy is not np.float_power:
            return op.numpy
    if type(op) is MatMul and is_native:
        return np.matmul  # which sums in the type itself, as kernels do
    if isinstance(op, Reduce) and is_native and len(node.inputs) == 1:
        # As in the reference, sums and products are rounded only once.
        wide = np.float64 if op.combine in (add, multiply) else None
        ufunc = getattr(np, op.combine.function)
        return partial(_reduce, ufunc, op.axes, wide, op.identity(dtype))
    return None


def _is_all_zero_bits(x: Value) -> bool:
    return isinstance(x.op, Fill) and not any(x.op.bits)


def _kept_or_zero(keeps: Array, x: Array, zero: Array) -> Array:
    """`np.where` takes a branch for each element. Multiplying the bits takes none."""
    if keeps.shape != x.shape:
        return np.where(keeps, x, zero)
    return np.asarray(x.view(f"u{x.itemsize}") * keeps).view(x.dtype)


def _reduce(ufunc: np.ufunc, axes: Axes, wide: Any, identity: float, x: Array) -> Array:
    return np.asarray(ufunc.reduce(x, axes, wide, keepdims=True, initial=identity), x.dtype)
