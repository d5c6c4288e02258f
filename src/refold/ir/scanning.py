"""Builds loops that carry values from trip to trip, out of a function for one trip."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple, TypeAlias

from refold.ir.composites import stop_gradient, widen
from refold.ir.dtypes import INT64
from refold.ir.elementwise import cast, select
from refold.ir.graph import Graph, Origin, Primitive, Value, current_origin, origin_scope, parameter
from refold.ir.host import HostPrimitive
from refold.ir.loop import Iterations, Loop
from refold.ir.types import TensorType, replaced, require
from refold.ir.views import Broadcast, Fill, Reshape, Transpose, concat, full, reshape, slice_axis


class Trip(NamedTuple):
    """What one trip of a loop gives, or all of them together."""

    carried: Sequence[Value]  # for the next trip
    stacked: Sequence[Value] = ()
    summed: Sequence[Value] = ()


# It takes the carried values and the trip's part of each scanned one. Any other value that it uses
# is shared by all trips.
TripFunction: TypeAlias = Callable[[Sequence[Value], Sequence[Value]], Trip]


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

    def on_slices(carried: Sequence[Value], slices: Sequence[Value]) -> Trip:
        trip = function(carried, [reshape(x, x.shape[1:]) for x in slices])
        return trip._replace(stacked=[reshape(y, (1, *y.shape)) for y in trip.stacked])

    require(all(x.shape[:1] == (length,) for x in scanned), f"each sequence needs {length} steps")
    start = _serial_now()
    stretch = Stretch.of(on_slices, carried, scanned, [1] * len(scanned), length)
    made = range(start, _serial_now())
    nodes = Graph(stretch.parameters, tuple(y for group in stretch.trip for y in group)).nodes
    if any(_is_needed_for_each_trip(node.op) for node in nodes if node.serial in made):
        return unrolled(on_slices, carried, scanned, length, reverse, trips)
    return loop_over([stretch], carried, scanned, reverse, trips)


def _serial_now() -> int:
    return full((), 0, INT64).node.serial


def _is_needed_for_each_trip(op: Primitive) -> bool:
    """A loss head has a gradient whether or not it is given one, and a user's own operator may keep
    anything from its forward pass. One node in a loop can stand for neither."""
    return op.is_loss or (isinstance(op, HostPrimitive) and not op.repeatable)


class Stretch(NamedTuple):
    """Consecutive trips that have the same body."""

    parameters: tuple[Value, ...]  # the carried values, and then the slices
    trip: Trip
    times: int

    @classmethod
    def of(
        cls,
        function: TripFunction,
        carried: Sequence[Value],
        scanned: Sequence[Value],
        rows: Sequence[int],
        times: int,
    ) -> Stretch:
        """Traces a function on so many rows of each scanned value. It is given them with their
        first axis, and its stacked results are joined on theirs."""
        name = current_origin().name
        states = [parameter(name, x.type) for x in carried]
        slices = [
            parameter(name, TensorType(replaced(x.shape, 0, count), x.dtype))
            for x, count in zip(scanned, rows, strict=True)
        ]
        trip = function(states, slices)
        for x, y in zip(carried, trip.carried, strict=True):
            require(x.type == y.type, f"a step takes a state of {x.type}, but gives {y.type}")
        return cls((*states, *slices), trip, times)


def loop_over(
    stretches: Sequence[Stretch],
    carried: Sequence[Value],
    scanned: Sequence[Value],
    reverse: bool,
    trips: Value | None,
) -> Trip:
    """Makes a loop with a body for each stretch. Work that is the same on every trip is done once,
    before the loop, and stacked results that are equal are stored once."""
    trip = stretches[0].trip
    if not any(trip):
        return trip
    originals = _first_equal(zip(*[each.trip.stacked for each in stretches], strict=True))
    stored = sorted(set(originals))
    bodies = [
        Graph(
            given, (*made.carried, *[made.stacked[at] for at in stored], *map(widen, made.summed))
        )
        for given, made, _ in stretches
    ]
    bodies, scanned = _without_unread(bodies, len(carried), scanned)
    shared = list(dict.fromkeys(x for body in bodies for x in _shared_by_all_trips(body)))
    if trips:
        shared.append(cast(trips, INT64))
    inputs = *carried, *scanned, *shared
    loop = Loop(
        tuple(
            Iterations(_closed(body, shared), each.times)
            for body, each in zip(bodies, stretches, strict=True)
        ),
        sliced=_axes(len(carried), len(scanned), len(shared)),
        joined=_axes(len(carried), len(stored), len(trip.summed)),
        carried=len(carried),
        reverse=reverse,
        counter=len(inputs) - 1 if trips else None,
    )
    outputs = iter(loop.apply(*inputs))
    lasts, stacks = [next(outputs) for _ in carried], {at: next(outputs) for at in stored}
    return Trip(
        lasts,
        [
            reshape(stacks[at], replaced(y.shape, 0, stacks[at].shape[0]))
            for at, y in zip(originals, trip.stacked, strict=True)
        ],
        [cast(total, y.dtype) for total, y in zip(outputs, trip.summed, strict=True)],
    )


def unrolled(
    function: TripFunction,
    carried: Sequence[Value],
    scanned: Sequence[Value],
    length: int,
    reverse: bool = False,
    trips: Value | None = None,
) -> Trip:
    """Computes a scan with no loop. The function takes and gives slices of one row."""
    made = {}
    for at in reversed(range(length)) if reverse else range(length):
        given = carried, [slice_axis(x, 0, at, at + 1) for x in scanned]
        if not trips:
            trip = function(*given)
        else:
            # A trip that does not run must pass back no gradient, not even a loss head's or a NaN.
            runs = cast(reshape(trips, ()), INT64) > at
            trip = function(*[[select(runs, x, stop_gradient(x)) for x in xs] for xs in given])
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


def _axes(carried: int, sliced: int, others: int) -> tuple[int | None, ...]:
    return *[None] * carried, *[0] * sliced, *[None] * others


def _first_equal(results: Iterable[Sequence[Value]]) -> list[int]:
    """Given each stacked result in every body, finds the first that has the same rows in all."""
    first: dict[object, int] = {}
    return [
        first.setdefault(tuple((unreshaped(y), y.shape[0]) for y in values), at)
        for at, values in enumerate(results)
    ]


def unreshaped(value: Value, known: Collection[Value] = ()) -> Value:
    """Looks behind reshapes, but not behind a value that is `known`."""
    while isinstance(value.op, Reshape) and value not in known:
        value = value.node.inputs[0]
    return value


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
    return Graph((*body.parameters, *further), tuple(rebuilt(body.results, known)))


def rebuilt(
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
