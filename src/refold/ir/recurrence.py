"""Builds loops that carry values from trip to trip, and defines their gradient."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import compress
from typing import NamedTuple, TypeAlias

from refold.ir.composites import Composite, widen
from refold.ir.dtypes import INT64
from refold.ir.elementwise import cast, select
from refold.ir.graph import Graph, Node, Origin, Value, current_origin, origin_scope, parameter
from refold.ir.host import HostPrimitive
from refold.ir.loop import Iterations, Loop
from refold.ir.types import TensorType, require
from refold.ir.views import (
    Broadcast,
    Fill,
    Reshape,
    Transpose,
    concat,
    iota,
    reshape,
    slice_axis,
)


class Trip(NamedTuple):
    """What one trip of a loop gives, or all of them together."""

    carried: Sequence[Value]  # for the next trip
    stacked: Sequence[Value] = ()
    summed: Sequence[Value] = ()


# It takes the carried values and the trip's part of each scanned one. Any other value that it uses
# is shared by all trips.
TripFunction: TypeAlias = Callable[[Sequence[Value], Sequence[Value]], Trip]
# The same for slices that keep their first axis. It is also told how many positions they have.
SliceFunction: TypeAlias = Callable[[Sequence[Value], Sequence[Value], int], Trip]


def scan(
    function: TripFunction,
    carried: Sequence[Value],
    scanned: Sequence[Value],
    length: int,
    reverse: bool = False,
    trips: Value | None = None,
) -> Trip:
    """Runs a function at each of `length` positions along the first axis of the scanned values.

    It makes one `Loop`, whose `is_scan` holds. `trips` is one integer: see `Loop.counter`.
    """

    def on_slices(carried: Sequence[Value], slices: Sequence[Value], _: int) -> Trip:
        trip = function(carried, [reshape(x, x.shape[1:]) for x in slices])
        return trip._replace(stacked=[reshape(y, (1, *y.shape)) for y in trip.stacked])

    require(all(x.shape[:1] == (length,) for x in scanned), f"each sequence needs {length} steps")
    return sweep(on_slices, carried, scanned, length, 1, reverse, trips)


def sweep(
    function: SliceFunction,
    carried: Sequence[Value],
    scanned: Sequence[Value],
    length: int,
    size: int,
    reverse: bool = False,
    trips: Value | None = None,
) -> Trip:
    """Runs a function on slices of `size` positions, of which the last may have fewer.

    A scanned value has `length` rows, or else one for each trip. Work that is the same on every
    trip is done once, before the loop.
    """
    runs = [(n, times) for n, times in ((size, length // size), (length % size, 1)) if n and times]
    traces = []
    for rows, _ in runs:
        shapes = [(rows if x.shape[0] == length else 1, *x.shape[1:]) for x in scanned]
        types = map(TensorType, shapes, [x.dtype for x in scanned])
        own = [parameter("", x.type) for x in carried], [parameter("", type) for type in types]
        traces.append((own, function(*own, rows)))
    trip = traces[0][1]
    require([x.type for x in carried] == [y.type for y in trip.carried], "a state changes its type")
    originals = _first_of_each(trip.stacked)
    stored = sorted(set(originals))
    bodies = [
        Graph(
            (*states, *slices),
            (*made.carried, *[made.stacked[at] for at in stored], *map(widen, made.summed)),
        )
        for (states, slices), made in traces
    ]
    if size == 1 and _needs_a_node_for_each_trip(bodies[0]):
        return unrolled(function, carried, scanned, length, reverse, trips)
    if not bodies[0].results:
        return trip

    bodies, scanned = _without_unread(bodies, len(carried), scanned)
    shared = list(dict.fromkeys(x for body in bodies for x in _shared_by_all_trips(body)))
    inputs = [*carried, *scanned, *shared, *([cast(trips, INT64)] if trips else [])]
    loop = Loop(
        tuple(
            Iterations(_closed(body, inputs[len(body.parameters) :]), times)
            for body, (_, times) in zip(bodies, runs, strict=True)
        ),
        sliced=tuple(
            0 if 0 <= at - len(carried) < len(scanned) else None for at in range(len(inputs))
        ),
        joined=(*[None] * len(carried), *[0] * len(stored), *[None] * len(trip.summed)),
        carried=len(carried),
        reverse=reverse,
        counter=len(inputs) - 1 if trips else None,
    )
    outputs = iter(loop.apply(*inputs))
    lasts, stacks = [next(outputs) for _ in carried], {at: next(outputs) for at in stored}
    return Trip(
        lasts,
        [
            reshape(stacks[at], (stacks[at].shape[0], *y.shape[1:]))
            for at, y in zip(originals, trip.stacked, strict=True)
        ],
        [cast(total, y.dtype) for total, y in zip(outputs, trip.summed, strict=True)],
    )


def unrolled(
    function: SliceFunction,
    carried: Sequence[Value],
    scanned: Sequence[Value],
    length: int,
    reverse: bool = False,
    trips: Value | None = None,
) -> Trip:
    """Computes what `sweep` does for slices of one position, with no loop."""
    made = {}
    for at in reversed(range(length)) if reverse else range(length):
        trip = function(carried, [slice_axis(x, 0, at, at + 1) for x in scanned], 1)
        if trips:
            runs = reshape(trips, ()) > at
            trip = Trip(
                [select(runs, new, old) for new, old in zip(trip.carried, carried, strict=True)],
                [select(runs, y, 0) for y in trip.stacked],
                [select(runs, y, 0) for y in trip.summed],
            )
        carried, made[at] = trip.carried, trip
    _, stacked, summed = zip(*[made[at] for at in range(length)], strict=True)
    return Trip(
        carried,
        [concat(pieces, 0) for pieces in zip(*stacked, strict=True)],
        [sum(terms[1:], terms[0]) for terms in zip(*summed, strict=True)],
    )


def without_the_loop(loop: Loop, inputs: Sequence[Value]) -> list[Value]:
    """The outputs of a scan, unrolled."""
    scan = Recurrence.of(loop, inputs)
    sources = scan.sources(loop.body.results, loop.joined)

    def trip(carried: Sequence[Value], slices: Sequence[Value], _: int) -> Trip:
        known = dict(zip((*scan.first, *scan.scanned), (*carried, *slices), strict=True))
        new = dict(
            zip(
                loop.body.results,
                computed_from(loop.body.results, {**known, **scan.shared}),
                strict=True,
            )
        )
        groups = (
            scan.following.values(),
            used_as(Use.STACKED, sources),
            used_as(Use.SUMMED, sources),
        )
        return Trip(*[[new[y] for y in group] for group in groups])

    operands = list(scan.first.values()), list(scan.scanned.values())
    made = by_source(sources, unrolled(trip, *operands, scan.length, scan.reverse, scan.trips))
    return [made[source] for source in sources]


def _needs_a_node_for_each_trip(body: Graph) -> bool:
    """A loss head has a gradient whether or not it is read, and a user's own operator may keep
    anything from its forward pass. A loop can stand for neither."""
    varying = varying_values(body, body.parameters)
    return any(
        node.op.is_loss or (isinstance(node.op, HostPrimitive) and not node.op.repeatable)
        for node in body.nodes
        if node.outputs[0] in varying
    )


def _without_unread(
    bodies: Sequence[Graph], carried: int, scanned: Sequence[Value]
) -> tuple[list[Graph], list[Value]]:
    """Drops the scanned values that no body reads, whose parameters follow the carried ones."""
    is_read = [
        any(body.uses(body.parameters[carried + at]) for body in bodies)
        for at in range(len(scanned))
    ]
    stays = [*[True] * carried, *is_read]
    return (
        [Graph(tuple(compress(body.parameters, stays)), body.results) for body in bodies],
        list(compress(scanned, is_read)),
    )


def _first_of_each(values: Sequence[Value]) -> list[int]:
    """For each value, the position of the first that differs from it only in its later axes."""
    first: dict[tuple[Value, int], int] = {}
    return [first.setdefault((_unreshaped(y), y.shape[0]), at) for at, y in enumerate(values)]


def _unreshaped(value: Value, known: Collection[Value] = ()) -> Value:
    while isinstance(value.op, Reshape) and value not in known:
        value = value.node.inputs[0]
    return value


def varying_values(graph: Graph, sources: Collection[Value]) -> set[Value]:
    """The sources, and the graph's values that depend on one."""
    varying = set(sources)
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    return varying


def _shared_by_all_trips(body: Graph) -> list[Value]:
    """The values that a body reads, and that depend on none of its parameters.

    It looks behind those that only rearrange another, which cost a body nothing to repeat.
    """
    varying = varying_values(body, body.parameters)
    inside = [node for node in body.nodes if node.outputs[0] in varying]
    found = []
    for x in (*[x for node in inside for x in node.inputs], *body.results):
        while x not in varying and isinstance(x.op, Broadcast | Reshape | Transpose):
            x = x.node.inputs[0]
        if x not in varying and not isinstance(x.op, Fill):
            found.append(x)
    return found


def _closed(body: Graph, shared: Sequence[Value]) -> Graph:
    """The body, with a further parameter for each value that it shares."""
    further = [parameter(x.node.origin.name, x.type) for x in shared]
    known = dict(zip((*body.parameters, *shared), (*body.parameters, *further), strict=True))
    return Graph((*body.parameters, *further), tuple(_rebuilt(body.results, known)))


def _rebuilt(
    values: Sequence[Value], known: Mapping[Value, Value], under: Origin | None = None
) -> list[Value]:
    """Computes values again, with each key of `known` replaced by its value.

    The new nodes have the origins of the old or, but for their names, the origin `under`.
    """
    new = dict(known)
    for node in Graph(tuple(known), tuple(values)).nodes:
        origin = under._replace(name=node.origin.name or under.name) if under else node.origin
        with origin_scope(origin):
            for old, made in zip(
                node.outputs, node.again(new[x] for x in node.inputs), strict=True
            ):
                new.setdefault(old, made)
    return [new[value] for value in values]


def computed_from(values: Sequence[Value], known: Mapping[Value, Value]) -> list[Value]:
    """Computes values again in the current stage, with each key of `known` replaced."""
    return _rebuilt(values, known, current_origin())


class Use(Enum):
    """How a value of a loop's body becomes one outside."""

    LAST = "last"  # a carried value, after the last trip
    STACKED = "stacked"  # with a new first axis, for the trips
    SUMMED = "summed"


class Source(NamedTuple):
    """Something that a loop can give."""

    use: Use
    value: Value  # of the body


def used_as(use: Use, sources: Iterable[Source]) -> list[Value]:
    return list(dict.fromkeys(source.value for source in sources if source.use is use))


def by_source(sources: Collection[Source], trip: Trip) -> dict[Source, Value]:
    """Names the results of a loop, each group of which is in the order of `used_as`."""
    return {
        Source(use, x): y
        for use, group in zip(Use, trip, strict=True)
        for x, y in zip(used_as(use, sources), group, strict=True)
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

    def sources(self, results: Sequence[Value], axes: Sequence[int | None]) -> list[Source]:
        """Says what becomes of a body's results, given the axis that each is joined on, if any."""
        others = list(zip(results, axes, strict=True))[len(self.first) :]
        return [
            *[Source(Use.LAST, x) for x in self.first],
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
        if (source := _unreshaped(value, self.scanned)) not in self.scanned:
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
        scanned, shared = self.scanned, self.shared
        sources = [*[Source(Use.LAST, x) for x in first], *sources]
        groups = [self.following[x] for x in first], *[used_as(u, sources) for u in list(Use)[1:]]
        own = {x: parameter("", x.type) for x in (*first, *scanned, *shared)}
        results = computed_from([y for group in groups for y in group], own)
        body = improve(Graph(tuple(own.values()), tuple(results)), [own[x] for x in shared])

        def trip(carried: Sequence[Value], slices: Sequence[Value]) -> Trip:
            slices = [reshape(part, x.shape) for part, x in zip(slices, scanned, strict=True)]
            known = zip(body.parameters, (*carried, *slices, *shared.values()), strict=True)
            made = iter(_rebuilt(body.results, dict(known)))
            return Trip(*[[next(made) for _ in group] for group in groups])

        operands = list(first.values()), list(scanned.values())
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
