"""What a front end gives the compiler: a graph, with its parameters and results in named groups."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

from refold.ir.constants import Constant
from refold.ir.graph import Graph, Value
from refold.ir.types import TensorType

_T = TypeVar("_T")
_U = TypeVar("_U")


@dataclass(frozen=True)
class Arguments(Generic[_T]):
    """One item for each tensor that a step takes: its value in the graph, its type, or the tensor.

    Iterating gives the groups in the order below, and each mapping in the order of its keys.
    """

    inputs: Sequence[_T]  # of the forward pass: data, weights and states
    key: _T | None = None  # for random numbers
    seeds: Mapping[int, _T] = field(default_factory=dict)  # by output: its gradient
    accumulators: Mapping[int, _T] = field(default_factory=dict)  # by input: its gradient so far
    optimizer: Sequence[_T] = ()  # its states, then what it only reads, such as the learning rate

    def __iter__(self) -> Iterator[_T]:
        key = () if self.key is None else (self.key,)
        return itertools.chain(
            self.inputs, key, _in_order(self.seeds), _in_order(self.accumulators), self.optimizer
        )

    def map(self, function: Callable[[_T], _U]) -> Arguments[_U]:
        return Arguments(
            tuple(map(function, self.inputs)),
            None if self.key is None else function(self.key),
            _map_values(function, self.seeds),
            _map_values(function, self.accumulators),
            tuple(map(function, self.optimizer)),
        )

    def filled_with(self, items: Iterable[_U]) -> Arguments[_U]:
        """Returns the same groups with other items, which are taken in order."""
        remaining = iter(items)
        return self.map(lambda _: next(remaining))


@dataclass(frozen=True)
class Results(Generic[_T]):
    """One item for each tensor that a step writes. It iterates as `Arguments` does.

    The forward pass makes the first three groups, and the backward pass the others.
    """

    outputs: Sequence[_T]
    states: Mapping[int, _T] = field(default_factory=dict)  # by input, which each replaces
    derived: Sequence[_T] = ()  # see DerivedBuffer
    gradients: Mapping[int, _T] = field(default_factory=dict)  # by input; may replace accumulators
    weights: Mapping[int, _T] = field(default_factory=dict)  # by input, which each replaces
    optimizer: Sequence[_T] = ()  # they replace its states

    def __iter__(self) -> Iterator[_T]:
        return itertools.chain(self.forward, self.backward)

    @property
    def updates(self) -> list[_T]:
        """What the forward pass makes beside its outputs. A replay of it leaves these alone."""
        return [*_in_order(self.states), *self.derived]

    @property
    def forward(self) -> list[_T]:
        return [*self.outputs, *self.updates]

    @property
    def backward(self) -> list[_T]:
        return [*_in_order(self.gradients), *_in_order(self.weights), *self.optimizer]

    def map(self, function: Callable[[_T], _U]) -> Results[_U]:
        return Results(
            tuple(map(function, self.outputs)),
            _map_values(function, self.states),
            tuple(map(function, self.derived)),
            _map_values(function, self.gradients),
            _map_values(function, self.weights),
            tuple(map(function, self.optimizer)),
        )

    def filled_with(self, items: Iterable[_U]) -> Results[_U]:
        """Returns the same groups with other items, which are taken in order."""
        remaining = iter(items)
        return self.map(lambda _: next(remaining))


def _in_order(group: Mapping[int, _T]) -> list[_T]:
    return [group[key] for key in sorted(group)]


def _map_values(function: Callable[[_T], _U], group: Mapping[int, _T]) -> dict[int, _U]:
    return {key: function(group[key]) for key in sorted(group)}


class Role(Enum):
    """What the compiler may assume about an input."""

    INPUT = "input"  # nothing
    CONSTANT = "constant"  # it seldom changes, so a packed copy may be kept
    MAPPED = "mapped"  # it lies in a file, and may be read from there
    PAGED = "paged"  # it is read from its file, so it is not resident


class TensorSlot(NamedTuple):
    """A tensor that the caller provides."""

    name: str
    type: TensorType


class Signature(NamedTuple):
    """All that a caller needs to know about a step, without its graph."""

    arguments: Arguments[TensorSlot]
    results: Results[TensorSlot]  # only the outputs, and the gradients that have no accumulator
    writes: Results[int]  # the home of every result; that of an input is its position
    joint: bool

    @property
    def states(self) -> list[int]:
        """The inputs that the forward pass replaces."""
        return list(self.writes.states)

    @property
    def tensor_count(self) -> int:
        return len([*self.arguments, *self.results])


class DerivedBuffer(NamedTuple):
    """A copy of a parameter that outlasts a call: packed weights, or a state as it was."""

    size: int
    source: int  # the parameter's home
    recipe: str  # equal for equal copies


@dataclass(frozen=True)
class Step:
    """A graph, already differentiated if it trains, and the group of each parameter and result.

    `Step.forward` makes one, and `refold.train.steps` adds a backward pass and an optimizer.
    `arguments` and `results` give the graph's values by group.
    """

    graph: Graph = field(repr=False)
    argument_positions: Arguments[int]  # among the graph's parameters
    result_positions: Results[int]  # among its results
    roles: tuple[Role, ...]  # of each input
    joint: bool = False  # forward and backward run in one call, so both may stream together
    batch_axes: tuple[tuple[int, int], ...] = ()  # a hint: (input, axis) worth slicing

    # Passes add these. The caller provides no tensor for them.
    constants: tuple[Constant, ...] = ()  # the values of the parameters after the arguments
    derived: tuple[DerivedBuffer, ...] = ()  # where the derived results go
    packs: bool = False  # those are packed weights, made only when the weights change

    @classmethod
    def of(cls, arguments: Arguments[Value], results: Results[Value]) -> Step:
        """Returns the step that computes `results` from `arguments`."""
        return cls(
            Graph(tuple(arguments), tuple(results)),
            arguments.filled_with(itertools.count()),
            results.filled_with(itertools.count()),
            (Role.INPUT,) * len(arguments.inputs),
        )

    @classmethod
    def forward(
        cls,
        graph: Graph,
        *,
        weights: Collection[int] = (),
        states: Sequence[int] = (),
        has_key: bool = False,
        batch_axes: Sequence[tuple[int, int]] = (),
    ) -> Step:
        """Returns a forward pass. Inputs are named by their positions.

        The graph's last results are the next value of each of the `states`. With `has_key`, its
        last parameter is the key for random numbers.
        """
        inputs = list(graph.parameters)
        key = inputs.pop() if has_key else None
        count = len(graph.results) - len(states)
        next_states = dict(zip(states, graph.results[count:], strict=True))
        step = cls.of(Arguments(inputs, key), Results(graph.results[:count], next_states))
        step = replace(step, batch_axes=tuple(batch_axes))
        return step.with_role(Role.CONSTANT, set(weights) - set(states))

    # The graph's values, by group

    @cached_property
    def arguments(self) -> Arguments[Value]:
        return self.argument_positions.filled_with(self.graph.parameters)

    @cached_property
    def results(self) -> Results[Value]:
        return self.result_positions.filled_with(self.graph.results)

    @property
    def outputs(self) -> tuple[Value, ...]:
        return tuple(self.results.outputs)

    @property
    def states(self) -> list[int]:
        """The inputs that the forward pass replaces."""
        return list(self.result_positions.states)

    @property
    def has_key(self) -> bool:
        return self.argument_positions.key is not None

    @property
    def constant_parameters(self) -> tuple[Value, ...]:
        return self.graph.parameters[len(self.graph.parameters) - len(self.constants) :]

    @property
    def only_infers(self) -> bool:
        return not (self.results.updates or self.results.backward or self.joint)

    @cached_property
    def replaced(self) -> dict[int, int]:
        """Maps each result that is written over a parameter to that parameter, both by position."""
        arguments, results = self.argument_positions, self.result_positions
        found = {at: arguments.inputs[number] for number, at in results.states.items()}
        for number, accumulator in arguments.accumulators.items():
            found[results.gradients[number]] = accumulator
        found.update((at, arguments.inputs[number]) for number, at in results.weights.items())
        found.update(zip(results.optimizer, arguments.optimizer, strict=False))
        return found

    def inputs_with(self, role: Role) -> list[Value]:
        return [x for x, own in zip(self.arguments.inputs, self.roles, strict=True) if own is role]

    def bytes_with(self, role: Role) -> int:
        return sum(x.type.nbytes for x in self.inputs_with(role))

    # Changed copies

    def with_role(self, role: Role, inputs: Collection[int]) -> Step:
        roles = tuple(role if at in inputs else own for at, own in enumerate(self.roles))
        return replace(self, roles=roles)

    def with_groups(self, arguments: Arguments[Value], results: Results[Value]) -> Step:
        """Returns a step with the same inputs, whose other groups may have changed."""
        return replace(
            self,
            graph=Graph((*arguments, *self.constant_parameters), tuple(results)),
            argument_positions=arguments.filled_with(itertools.count()),
            result_positions=results.filled_with(itertools.count()),
        )

    def with_derived(self, copies: Sequence[Value]) -> Step:
        """Returns a step that also keeps `copies`, each a rearrangement of one parameter."""
        homes = dict(zip(self.graph.parameters, self.parameter_homes, strict=True))

        def describe(copy: Value) -> DerivedBuffer:
            source = copy
            while source not in homes:
                (source,) = source.node.inputs
            return DerivedBuffer(copy.type.nbytes, homes[source], repr(Graph((source,), (copy,))))

        results = replace(self.results, derived=(*self.results.derived, *copies))
        step = self.with_groups(self.arguments, results)
        return replace(step, derived=(*self.derived, *map(describe, copies)))

    # A value's home is the number of the tensor that it lies in, outside the arena. The order is:
    # the arguments, the results that the caller provides, the constants, the derived buffers.

    @cached_property
    def _provided_results(self) -> Results[int]:
        """The positions of the results for which the caller provides a tensor."""
        gradients = self.result_positions.gradients
        written = {number: at for number, at in gradients.items() if at not in self.replaced}
        return Results(self.result_positions.outputs, gradients=written)

    @cached_property
    def parameter_homes(self) -> tuple[int, ...]:
        first = len([*self.argument_positions, *self._provided_results])
        return (*self.argument_positions, *range(first, first + len(self.constants)))

    @cached_property
    def result_homes(self) -> tuple[int, ...]:
        homes = dict(self.replaced)
        first_provided = len([*self.argument_positions])
        homes.update(zip(self._provided_results, itertools.count(first_provided)))
        first_derived = first_provided + len([*self._provided_results]) + len(self.constants)
        homes.update(zip(self.result_positions.derived, itertools.count(first_derived)))
        return tuple(homes[position] for position in self.result_positions)

    @cached_property
    def tensor_bytes(self) -> int:
        """The size of all that is resident outside the arena."""
        results = [y for at, y in enumerate(self.graph.results) if at not in self.replaced]
        total = sum(value.type.nbytes for value in (*self.graph.parameters, *results))
        return total - self.bytes_with(Role.PAGED)

    @property
    def signature(self) -> Signature:
        def slot(value: Value) -> TensorSlot:
            return TensorSlot(value.node.origin.name, value.type)

        return Signature(
            self.arguments.map(slot),
            self._provided_results.map(lambda at: slot(self.graph.results[at])),
            replace(self.result_positions.filled_with(self.result_homes), derived=()),
            self.joint,
        )
