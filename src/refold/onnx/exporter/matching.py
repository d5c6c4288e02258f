"""Looking behind a value for the shape of a pattern."""

from typing import Any

from refold.ir.constants import Constant
from refold.ir.dtypes import Array
from refold.ir.elementwise import Elementwise
from refold.ir.graph import Graph, Kind, Value
from refold.ir.types import replaced
from refold.ir.views import Broadcast, Fill, Reshape, full, reshape
from refold.onnx.exporter.writer import Writer
from refold.runtime.reference import evaluate


def operands(w: Writer, value: Value, function: Elementwise) -> tuple[Value, ...]:
    """The inputs of the value's node if that applies `function`, and otherwise an empty tuple."""
    return value.node.inputs if w.maker(value) is function else ()


def behind(w: Writer, value: Value, *views: type) -> Value:
    """The value before any number of such views."""
    while isinstance(w.maker(value), views):
        value = value.node.inputs[0]
    return value


def number(w: Writer, value: Value) -> Any:
    """The number that fills the value, or None."""
    op = w.maker(behind(w, value, Broadcast, Reshape))
    return op.value if isinstance(op, Fill) else None


def unrepeated(w: Writer, value: Value) -> Value:
    """The smallest value that broadcasts to this one."""
    filling = number(w, value)
    return behind(w, value, Broadcast) if filling is None else full((), filling, value.dtype)


def vector(w: Writer, value: Value, axis: int) -> Value | None:
    """The value as a vector, if it varies along no axis but this."""
    if axis >= value.rank:
        return None
    size, small = value.shape[axis], behind(w, value, Broadcast)
    if (filling := number(w, value)) is not None:
        return full((size,), filling, value.dtype)
    if small.shape != replaced((1,) * value.rank, axis, size):
        return None
    return reshape(behind(w, small, Reshape), (size,))


def is_stored(w: Writer, value: Value) -> bool:
    """Whether it is an input or a weight, at most reshaped and repeated."""
    return isinstance(w.maker(behind(w, value, Broadcast, Reshape)), Constant | None)


def computed(w: Writer, value: Value) -> Array | None:
    """Evaluates the value, or returns None if it depends on an input, a weight or a host
    primitive."""
    pending, seen = [value], {value}
    while pending:
        reached = pending.pop()
        op = w.maker(reached)
        if op is None or op.kind is Kind.HOST:
            return None
        pending += [source for source in reached.node.inputs if source not in seen]
        seen.update(reached.node.inputs)
    return evaluate(Graph((), (value,)), [])[0]
