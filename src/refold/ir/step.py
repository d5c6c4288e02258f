"""What a front end gives the compiler."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from refold.ir.constants import Constant
from refold.ir.graph import Graph, Value
from refold.ir.types import TensorType


class Role(Enum):
    """What a step does with a parameter."""

    INPUT = "input"  # reads it
    CONSTANT = "constant"  # reads it, and may keep a packed copy, since it seldom changes
    MAPPED = "mapped"  # reads it, and may choose to read it from the file that it lies in
    PAGED = "paged"  # has chosen to, so it is not resident
    STATE = "state"  # replaces it
    OUTPUT_GRADIENT = "output gradient"  # reads it, in the backward pass alone
    ACCUMULATOR = "accumulator"  # adds a gradient to it


class TensorSlot(NamedTuple):
    """A tensor that the caller provides."""

    name: str
    type: TensorType


class Signature(NamedTuple):
    """All that a caller needs of a step. Tensors are numbered: the arguments, then the results."""

    arguments: tuple[TensorSlot, ...]
    results: tuple[TensorSlot, ...]  # those that replace no argument
    forward_writes: tuple[int, ...]
    backward_writes: tuple[int, ...]
    joint: bool


class DerivedBuffer(NamedTuple):
    """A copy of a parameter that outlasts a call: packed weights, or a state as it was."""

    size: int
    source: int  # the parameter's home
    recipe: str  # equal for equal copies


@dataclass(frozen=True)
class Step:
    """A graph, already differentiated if it trains, and what becomes of each end of it.

    `Step.forward` makes one, and `refold.train.steps` adds a backward pass and an optimizer.
    The results are the outputs, then the updates that the forward pass makes, then whatever the
    backward pass makes.
    """

    graph: Graph = field(repr=False)
    roles: tuple[Role, ...]  # of each parameter
    replaces: tuple[int | None, ...]  # for each result, the parameter that it is written over
    output_count: int
    update_count: int = 0
    joint: bool = False  # forward and backward run in one call, so both may stream together
    batch_axes: tuple[tuple[int, int], ...] = ()  # a hint: (parameter, axis) worth slicing

    # Passes add these. The caller provides no tensor for them.
    constants: tuple[Constant, ...] = ()  # the values of the last parameters
    derived: tuple[DerivedBuffer, ...] = ()  # where the last updates go
    packs: bool = False  # the updates are packed weights, made only when those change

    @classmethod
    def forward(
        cls,
        graph: Graph,
        *,
        weights: Collection[int] = (),
        states: Sequence[int] = (),
        batch_axes: Sequence[tuple[int, int]] = (),
    ) -> Step:
        """Parameters are given by position. The last results are the next value of each state."""
        roles = dict.fromkeys(weights, Role.CONSTANT) | dict.fromkeys(states, Role.STATE)
        outputs = len(graph.results) - len(states)
        return cls(
            graph,
            tuple(roles.get(position, Role.INPUT) for position in range(len(graph.parameters))),
            (*[None] * outputs, *states),
            outputs,
            len(states),
            batch_axes=tuple(batch_axes),
        )

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.graph.results[: self.output_count]

    @property
    def updates(self) -> range:
        """Positions among the results."""
        return range(self.output_count, self.output_count + self.update_count)

    @property
    def replaced(self) -> dict[int, int]:
        """For each result that is written over a parameter, that parameter; both by position."""
        return {result: x for result, x in enumerate(self.replaces) if x is not None}

    @property
    def only_infers(self) -> bool:
        return self.output_count == len(self.graph.results) and not self.joint

    # A value's home is the number of the tensor that it lies in, outside the arena. The caller's
    # come first, as in the signature; then the constants; then the derived buffers.

    @cached_property
    def parameter_homes(self) -> tuple[int, ...]:
        given = len(self.roles) - len(self.constants)
        results = self.replaces.count(None) - len(self.derived)
        return (*range(given), *range(given + results, len(self.roles) + results))

    @cached_property
    def result_homes(self) -> tuple[int, ...]:
        derived = self.updates[self.update_count - len(self.derived) :]
        first = itertools.count(len(self.roles) - len(self.constants))
        last = itertools.count(len(self.roles) + self.replaces.count(None) - len(derived))
        return tuple(
            next(last if position in derived else first) if replaced is None else replaced
            for position, replaced in enumerate(self.replaces)
        )

    @cached_property
    def _residents(self) -> dict[int, Value]:
        """A value at each home."""
        values = (*self.graph.results, *self.graph.parameters)
        return dict(zip((*self.result_homes, *self.parameter_homes), values, strict=True))

    @cached_property
    def tensor_bytes(self) -> int:
        """Of all that lies outside the arena."""
        return sum(x.type.nbytes for x in self._residents.values()) - self.bytes_with(Role.PAGED)

    def with_role(self, role: Role) -> list[Value]:
        return [x for x, own in zip(self.graph.parameters, self.roles, strict=True) if own is role]

    def bytes_with(self, role: Role) -> int:
        return sum(x.type.nbytes for x in self.with_role(role))

    @property
    def signature(self) -> Signature:
        count = len(self._residents) - len(self.constants) - len(self.derived)
        values = [self._residents[home] for home in range(count)]
        slots = tuple(TensorSlot(value.node.origin.name, value.type) for value in values)
        given, stop = len(self.roles) - len(self.constants), self.updates.stop
        forward = tuple(home for home in self.result_homes[:stop] if home < count)
        return Signature(
            slots[:given], slots[given:], forward, self.result_homes[stop:], self.joint
        )

    def deriving(self, graph: Graph, copies: Sequence[Value]) -> Step:
        """This step with another graph, which also keeps rearranged copies of some parameters."""
        homes = dict(zip(graph.parameters, self.parameter_homes, strict=True))

        def describe(copy: Value) -> DerivedBuffer:
            source = copy
            while source not in homes:
                (source,) = source.node.inputs
            return DerivedBuffer(copy.type.nbytes, homes[source], repr(Graph((source,), (copy,))))

        at = self.updates.stop
        return replace(
            self,
            graph=Graph(graph.parameters, (*graph.results[:at], *copies, *graph.results[at:])),
            replaces=(*self.replaces[:at], *[None] * len(copies), *self.replaces[at:]),
            update_count=self.update_count + len(copies),
            derived=(*self.derived, *map(describe, copies)),
        )
