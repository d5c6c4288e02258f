"""Loops that end when a condition fails, and work that is done only if one holds."""

import math
from collections.abc import Callable, Sequence

from refold.ir.dtypes import INT64
from refold.ir.elementwise import cast, select
from refold.ir.graph import Value
from refold.ir.scanning import Trip, TripFunction, scan
from refold.ir.views import full
from refold.ops.shapes import drop_axis, expand_dims


def count_trips(
    holds: Callable[[Sequence[Value], Value], Value],
    following: Callable[[Sequence[Value], Value], Sequence[Value]],
    first: Sequence[Value],
    most: int,
) -> Value:
    """How often `while holds(states): states = following(states)` would run, up to `most` times.
    Both functions are also given the number of the trip.

    Only what the condition depends on is computed. The trips are taken in runs, so that the rest of
    one run is all that is wasted. It repeats the last trip, and so meets no state that is invalid.
    """
    run_length = math.isqrt(most - 1) + 1

    def trip(carried: Sequence[Value], _: Sequence[Value]) -> Trip:
        goes_on, position, *states = carried
        after = following(states, position)
        goes_on = goes_on & (position + 1 < most) & holds(after, position + 1)
        held = [select(goes_on, new, old) for new, old in zip(after, states, strict=True)]
        return Trip([goes_on, position + cast(goes_on, INT64), *held])

    def run(carried: Sequence[Value], _: Sequence[Value]) -> Trip:
        return scan(trip, carried, [], run_length, trips=cast(carried[0], INT64) * run_length)

    start = full((), 0, INT64)
    starts = holds(first, start)
    _, last, *_ = scan(run, [starts, start, *first], [], -(-most // run_length)).carried
    return select(starts, last + 1, 0)


def only_if(
    holds: Value, function: TripFunction, states: Sequence[Value], operands: Sequence[Value]
) -> Trip:
    """Runs a function as a loop of one trip or none. With none, the states stay as they are, and
    the outputs and the gradients of the operands are zeros.

    What it computes from anything but its states and operands is computed in either case.
    """
    trip = scan(function, states, [expand_dims(x, 0) for x in operands], 1, trips=holds)
    return trip._replace(stacked=[drop_axis(y, 0) for y in trip.stacked])
