"""Takes a mask, a bias or a dropout apart into small arrays and a function of their elements."""

from collections.abc import Callable, Mapping, Sequence

from refold.ir.composites import StopGradient
from refold.ir.elementwise import Cast, Elementwise
from refold.ir.graph import Value, parameter
from refold.ir.index import Variable
from refold.ir.types import Shape, TensorType
from refold.ir.views import (
    Broadcast,
    Fill,
    Iota,
    Reshape,
    Slice,
    Transpose,
    View,
    full,
    iota,
    reshape,
    slice_axis,
)

MOST_OPERATIONS = 96  # that are done again for each head and each layer

Path = tuple[Callable[[Value], Value], ...]  # what is done to a value on its way, last first


class Terms:
    """Collects the terms of one attention.

    `current` maps the old graph's values to the new ones.
    """

    def __init__(self, shape: Shape, current: Mapping[Value, Value]) -> None:
        self.parameters: dict[Value, Value] = {}  # the scalar that stands for each term
        self._shape, self._current = shape, current
        self._scalars: dict[tuple[Value, Path], Value] = {}

    def scalar(self, value: Value, path: Path = ()) -> Value:
        """The scalar that stands for an element of `value`, which has one for each query and
        key."""
        if (value, path) not in self._scalars:
            self._scalars[value, path] = self._traced(value, path)
        return self._scalars[value, path]

    def _traced(self, value: Value, path: Path) -> Value:
        """Follows a value back through views and cheap arithmetic, and makes a term of what is
        left."""
        op, inputs = value.op, value.node.inputs
        if isinstance(op, Fill):
            return full((), op.value, value.dtype)
        if isinstance(op, Broadcast | Reshape | Slice | Transpose | StopGradient):
            return self.scalar(inputs[0], (*path, op))
        term = self._current.get(value, value)
        for step in reversed(path):
            term = step(term)
        term = _compact(reshape(term, self._shape))
        if min(term.shape[2:]) > 1 and len(self._scalars) < MOST_OPERATIONS:
            if isinstance(op, Elementwise | Cast):
                return op(*[self.scalar(x, path) for x in inputs])
            if isinstance(op, Iota) and value.dtype.kind in "iu" and value.shape[-1] < value.size:
                *rows, width = value.shape
                starts = iota((*rows, 1), value.dtype) * width
                return self.scalar(starts + iota((width,), value.dtype), path)
        return self.parameters.setdefault(term, parameter("term", TensorType((), term.dtype)))


def _compact(x: Value) -> Value:
    """Shrinks to size 1 each axis along which the value only repeats."""
    varying = _varying_axes(x)
    shape = [size if axis in varying else 1 for axis, size in enumerate(x.shape)]
    source = x
    while isinstance(source.op, Reshape | Broadcast):
        source = source.node.inputs[0]
    if source.size == TensorType(tuple(shape), x.dtype).size:
        return reshape(source, shape)
    for axis, size in enumerate(shape):
        x = slice_axis(x, axis, 0, size)
    return x


def _varying_axes(x: Value) -> Sequence[int]:
    axes = [Variable(f"axis{axis}", size) for axis, size in enumerate(x.shape)]
    position = tuple(axis.index for axis in axes)
    guards = []
    while isinstance(x.op, View | StopGradient):
        source = x.node.inputs[0]
        if isinstance(x.op, View):
            access = x.op.source(position, source.shape)
            position = access.position
            guards += [guard.at for guard in access.guards]
        x = source
    used = {variable for index in (*position, *guards) for variable in index.variables}
    return [number for number, axis in enumerate(axes) if axis in used]
