"""The auxiliary states of operators written in Python. Unlike those of BatchNorm, they decide a
training pass's outputs, and a backward pass may change them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from refold.ir.dtypes import Array
from refold.ir.graph import Graph, Value
from refold.mx.ndarray.ndarray import NDArray


class Stateful:
    """A primitive whose last inputs are such states."""

    @property
    def state_count(self) -> int:
        raise NotImplementedError

    def take_late_states(self) -> list[Array]:
        """What its gradient left in them, if that has run since the last call."""
        raise NotImplementedError


class CustomStates:
    """Those of one forward graph. `arrays` are bound to its parameters."""

    def __init__(self, graph: Graph, arrays: Sequence[NDArray]) -> None:
        homes = dict(zip(graph.parameters, arrays, strict=False))
        self._users: list[tuple[Stateful, Sequence[Value]]] = [
            (node.op, node.inputs[-node.op.state_count :])
            for node in graph.nodes
            if isinstance(node.op, Stateful) and node.op.state_count
        ]
        self._homes = {x: homes[x] for _, states in self._users for x in states if x in homes}
        self._before: list[Array] = []

    def before_forward(self) -> None:
        self._before = self._values()

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """For repeating the last forward pass on the states that it saw."""
        now = self._values()
        self._set(self._before)
        try:
            yield
        finally:
            self._set(now)

    def after_backward(self) -> None:
        for op, states in self._users:
            for state, values in zip(states, op.take_late_states(), strict=False):
                if state in self._homes:
                    self._homes[state][...] = values

    def _values(self) -> list[Array]:
        return [array.asnumpy() for array in self._homes.values()]

    def _set(self, values: Sequence[Array]) -> None:
        for array, new in zip(self._homes.values(), values, strict=True):
            array[...] = new
