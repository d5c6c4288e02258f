"""The changes that the backward pass of an operator written in Python makes to its states."""

from collections.abc import Sequence
from typing import TypeAlias

from refold.ir.dtypes import Array
from refold.ir.graph import Graph
from refold.mx.imperative.tape import Tracked


class Stateful:
    """A primitive whose last inputs are states that its gradient may change."""

    @property
    def state_count(self) -> int:
        raise NotImplementedError

    def take_late_states(self) -> list[Array]:
        """Returns what its gradient left in the states, if that has run since the last call."""
        raise NotImplementedError


# The array of each state of each primitive, or None for a state that is no argument of the graph.
StateArrays: TypeAlias = dict[Stateful, list[Tracked | None]]


class LateStates:
    """Knows which parameters of a forward graph are such states. It keeps no part of the graph."""

    def __init__(self, graph: Graph) -> None:
        position_of = {x: position for position, x in enumerate(graph.parameters)}
        self._users: dict[Stateful, list[int | None]] = {
            node.op: [position_of.get(x) for x in node.inputs[-node.op.state_count :]]
            for node in graph.nodes
            if isinstance(node.op, Stateful) and node.op.state_count
        }

    def bound_to(self, arguments: Sequence[Tracked]) -> StateArrays:
        """Picks each primitive's states from the graph's arguments."""
        if not self._users:
            return {}
        return {
            op: [None if position is None else arguments[position] for position in positions]
            for op, positions in self._users.items()
        }


def write_late_states(arrays: StateArrays) -> None:
    """Stores what a backward pass has just left in the states."""
    for op, states in arrays.items():
        for state, values in zip(states, op.take_late_states(), strict=False):
            if state is not None:
                state.write(values)
