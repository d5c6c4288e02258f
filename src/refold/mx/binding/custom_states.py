"""The auxiliary states of operators written in Python. Unlike those of BatchNorm, they decide a
training pass's outputs, and a backward pass may change them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from refold.ir.dtypes import Array
from refold.ir.graph import Graph
from refold.mx.imperative.late_states import LateStates, write_late_states
from refold.mx.ndarray.ndarray import NDArray


class CustomStates:
    """Manages the states of one forward graph. `arrays` are bound to its parameters."""

    def __init__(self, graph: Graph, arrays: Sequence[NDArray]) -> None:
        self._arrays = LateStates(graph).bound_to([array._tracked for array in arrays])
        self._states = [x for states in self._arrays.values() for x in states if x is not None]
        self._before: list[Array] = []

    def before_forward(self) -> None:
        self._before = self._values()

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Restores the states that the last forward pass saw, for a block that repeats that
        pass."""
        now = self._values()
        self._set(self._before)
        try:
            yield
        finally:
            self._set(now)

    def after_backward(self) -> None:
        write_late_states(self._arrays)

    def _values(self) -> list[Array]:
        return [np.array(state.memory) for state in self._states]

    def _set(self, values: Sequence[Array]) -> None:
        for state, new in zip(self._states, values, strict=True):
            state.write(new)
