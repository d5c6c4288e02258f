"""A scan as its gradient and the passes see it: something that can be run for any of its values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from refold.ir.composites import Composite
from refold.ir.elementwise import select
from refold.ir.graph import Graph, Node, Value, current_origin, parameter
from refold.ir.loop import Loop
from refold.ir.scanning import Trip, rebuilt, scan, unreshaped, unrolled
from refold.ir.types import TensorType
from refold.ir.views import iota, reshape


def computed_from(values: Sequence[Value], known: Mapping[Value, Value]) -> list[Value]:
    """Computes values again in the current stage, with each key of `known` replaced."""
    return rebuilt(values, known, current_origin())


class Use(Enum):
    """How a value of a loop's body becomes one outside."""

    LAST = "last"  # a carried value, after the last trip
    STACKED = "stacked"  # with a new first axis, for the trips
    SUMMED = "summed"


class Source(NamedTuple):
    """Something that a loop can give."""

    use: Use
    value: Value  # of the body


def _used_as(use: Use, sources: Iterable[Source]) -> list[Value]:
    return list(dict.fromkeys(source.value for source in sources if source.use is use))


def by_use(made: Mapping[Source, Value], sources: Collection[Source]) -> Trip:
    """Groups the values of these sources as a loop does."""
    return Trip(*[[made[Source(use, x)] for x in _used_as(use, sources)] for use in Use])


def by_source(sources: Collection[Source], trip: Trip) -> dict[Source, Value]:
    """The inverse of `by_use`."""
    return {
        Source(use, x): y
        for use, group in zip(Use, trip, strict=True)
        for x, y in zip(_used_as(use, sources), group, strict=True)
    }


@dataclass(frozen=True)
class Recurrence:
    """A scan, taken apart so that it can be run for any values of its body.

    The keys of the mappings are values of the body. Those that are scanned or shared need not be
    parameters: the body then reads them instead of computing them.
    """

    following: Mapping[Value, Value]  # each carried value's successor, in the body
    first: Mapping[Value, Value]  # each carried value before the first trip
    scanned: Mapping[Value, Value]
    shared: Mapping[Value, Value]
    length: int
    reverse: bool
    trips: Value | None

    @classmethod
    def of(cls, loop: Loop, inputs: Sequence[Value]) -> Recurrence:
        carried, scanned, shared = _by_role(loop.body.parameters, inputs, loop.sliced, loop.carried)
        following = dict(zip(carried, loop.body.results, strict=False))
        trips = None if loop.counter is None else inputs[loop.counter]
        return cls(following, carried, scanned, shared, loop.slices, loop.reverse, trips)

    @property
    def lasts(self) -> list[Source]:
        return [Source(Use.LAST, x) for x in self.first]

    def sources(self, results: Sequence[Value], axes: Sequence[int | None]) -> list[Source]:
        """Says what becomes of a body's results, given the axis that each is joined on, if any."""
        others = list(zip(results, axes, strict=True))[len(self.first) :]
        return [
            *self.lasts,
            *[Source(Use.SUMMED if axis is None else Use.STACKED, y) for y, axis in others],
        ]

    def graph(self, values: Collection[Value]) -> Graph:
        """The part of the body that some values need, on this trip or through earlier ones."""
        given, results = (*self.first, *self.scanned, *self.shared), dict.fromkeys(values)
        while True:
            graph = Graph(given, tuple(results))
            read = [y for x, y in self.following.items() if graph.uses(x)]
            if results.keys() >= set(read):
                return graph
            results.update(dict.fromkeys(read))

    def only_for(self, values: Collection[Value]) -> Recurrence:
        """The same, with only the carried values that these need."""
        graph = self.graph(values)
        first = {x: y for x, y in self.first.items() if graph.uses(x)}
        return replace(self, first=first, following={x: self.following[x] for x in first})

    def stack_at_hand(self, value: Value) -> Value | None:
        """A value on all trips, if it is only a scanned one in another shape."""
        if (source := unreshaped(value, self.scanned)) not in self.scanned:
            return None
        return reshape(self.scanned[source], (self.length, *value.shape))

    def without_idle_trips(self, stack: Value) -> Value:
        """Puts zeros in the rows of the trips that do not run."""
        if self.trips is None:
            return stack
        positions = iota((self.length, *[1] * (stack.rank - 1)), self.trips.dtype)
        return select(positions < self.trips, stack, 0)

    def run(
        self,
        sources: Collection[Source],
        improve: Callable[[Graph, Collection[Value]], Graph] = lambda body, shared: body,
    ) -> dict[Source, Value]:
        """Makes a loop that computes only what these sources need.

        `improve` may rewrite its body, and is told which parameters of that are shared.
        """
        at_hand = {
            source: self.without_idle_trips(stack)
            for source in sources
            if source.use is Use.STACKED and (stack := self.stack_at_hand(source.value))
        }
        sources = [source for source in sources if source not in at_hand]
        first = self.only_for([source.value for source in sources]).first
        sources = [*[Source(Use.LAST, x) for x in first], *sources]
        own = {x: parameter("", x.type) for x in (*first, *self.scanned, *self.shared)}
        results = [self.following[x] if use is Use.LAST else x for use, x in sources]
        body = Graph(tuple(own.values()), tuple(computed_from(results, own)))
        body = improve(body, [own[x] for x in self.shared])

        def trip(carried: Sequence[Value], slices: Sequence[Value]) -> Trip:
            slices = [reshape(part, x.shape) for part, x in zip(slices, self.scanned, strict=True)]
            known = zip(body.parameters, (*carried, *slices, *self.shared.values()), strict=True)
            made = rebuilt(body.results, dict(known))
            return by_use(dict(zip(sources, made, strict=True)), sources)

        operands = list(first.values()), list(self.scanned.values())
        ran = scan(trip, *operands, self.length, self.reverse, self.trips)
        return at_hand | by_source(sources, ran)


def _by_role(
    inside: Sequence[Value], outside: Sequence[Value], axes: Sequence[int | None], carried: int
) -> tuple[dict[Value, Value], dict[Value, Value], dict[Value, Value]]:
    """Pairs values in a loop with their operands: the carried, the sliced, and the others."""
    pairs = list(zip(inside, outside, axes, strict=True))
    return (
        {x: y for x, y, _ in pairs[:carried]},
        {x: y for x, y, axis in pairs[carried:] if axis is not None},
        {x: y for x, y, axis in pairs[carried:] if axis is None},
    )


@dataclass(frozen=True)
class LoopGradient(Composite):
    """The gradients of a scan's `wanted` inputs, given its inputs and then the gradients of its
    `seeded` outputs. Both list the same carried values first.

    `trip` gives the same for one trip, and is made of the values of the loop's own body. So a pass
    can choose which of those the forward loop keeps.
    """

    loop: Loop
    trip: Graph
    wanted: tuple[int, ...]
    seeded: tuple[int, ...]

    def infer(self, *types: TensorType) -> tuple[TensorType, ...]:
        return tuple(types[at] for at in self.wanted)

    def multiply_adds(self, node: Node) -> int:
        return self.loop.slices * sum(x.op.multiply_adds(x) for x in self.trip.nodes)

    def recurrences(self, inputs: Sequence[Value]) -> tuple[Recurrence, Recurrence]:
        """The loop, and the one that goes back through it. The second is yet to be given the
        first's carried values, as scanned ones."""
        count = len(self.loop.sliced)
        forward = Recurrence.of(self.loop, inputs[:count])
        axes = [self.loop.joined[at] for at in self.seeded]
        carried = sum(at < self.loop.carried for at in self.seeded)
        first, scanned, shared = _by_role(
            self.trip.parameters[count:], inputs[count:], axes, carried
        )
        return forward, replace(
            forward,
            following=dict(zip(first, self.trip.results, strict=False)),
            first=first,
            scanned={**forward.scanned, **scanned},
            shared={**forward.shared, **shared},
            reverse=not forward.reverse,
        )

    def sources(self, backward: Recurrence) -> list[Source]:
        """Where each output comes from."""
        axes = [self.loop.sliced[at] for at in self.wanted]
        return backward.sources(self.trip.results, axes)

    def expand(self, *inputs: Value) -> list[Value]:
        forward, backward = self.recurrences(inputs)
        history = forward.run([Source(Use.STACKED, x) for x in forward.first])
        stacks = {source.value: stack for source, stack in history.items()}
        sources = self.sources(backward)
        made = replace(backward, scanned={**backward.scanned, **stacks}).run(sources)
        return [
            reshape(made[x], inputs[at].shape) for x, at in zip(sources, self.wanted, strict=True)
        ]


def without_the_loop(loop: Loop, inputs: Sequence[Value]) -> list[Value]:
    """The outputs of a scan, unrolled."""
    parts = Recurrence.of(loop, inputs)
    sources = parts.sources(loop.body.results, loop.joined)

    def trip(carried: Sequence[Value], slices: Sequence[Value]) -> Trip:
        known = dict(zip((*parts.first, *parts.scanned), (*carried, *slices), strict=True))
        results = computed_from(loop.body.results, {**known, **parts.shared})
        return by_use(dict(zip(sources, results, strict=True)), sources)

    operands = list(parts.first.values()), list(parts.scanned.values())
    made = by_source(sources, unrolled(trip, *operands, parts.length, parts.reverse, parts.trips))
    return [made[source] for source in sources]
