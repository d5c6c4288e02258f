"""The loop node: one body, run on a slice of its inputs at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refold.ir.dtypes import INT64, Array
from refold.ir.graph import Graph, Kind, Node, Primitive, Value, trace
from refold.ir.types import TensorType, replaced, require, type_of


class Iterations(NamedTuple):
    """A body of a loop, and how many times it runs."""

    body: Graph
    times: int


class Strips(NamedTuple):
    """Slices that may overlap, and may pass the ends of an axis of `extent` rows.

    That of trip `t` begins at `start + t * step`. Beyond the ends, an input reads as zeros, and a
    result is dropped.
    """

    start: int
    step: int
    extent: int

    def inside(self, trip: int, count: int) -> tuple[slice, slice]:
        """The rows of a strip of `count` that exist: where they lie in the array, and in it."""
        first = self.start + trip * self.step
        low = min(max(first, 0), self.extent)
        high = max(min(first + count, self.extent), low)
        offset = min(max(low - first, 0), count)
        return slice(low, high), slice(offset, offset + high - low)


@dataclass(frozen=True)
class Loop(Primitive):
    """Runs each body so many times. A second body serves a last slice that is shorter.

    An input with an axis in `sliced` is cut into consecutive slices along it; one with None is
    not cut. A result with an axis in `joined` is concatenated along it; one with None is summed.

    The first `carried` inputs and results are neither. One trip's results are the next trip's
    inputs, and the loop gives those of the last trip that ran.

    The input at `counter` holds one int64. Only the first that many slices are then run, or all
    if there are fewer, and joined results are zero beyond them. With `reverse`, the slices that run
    do so from the last to the first.

    With `fills`, each trip gives only some rows of the results, in which all others give zeros. It
    writes those rows in place, and nothing is added.

    With `strips`, there is one body, and each cut operand is [outer, rows, inner]. The body has
    `histories` further parameters and results, which the loop does not show. They start as zeros,
    and pass from each trip to the next.
    """

    kind = Kind.HOST
    iterations: tuple[Iterations, ...]
    sliced: tuple[int | None, ...]
    joined: tuple[int | None, ...]
    paged: tuple[int, ...] = ()  # the inputs that are still in their files
    carried: int = 0
    reverse: bool = False
    counter: int | None = None
    fills: bool = False
    strips: tuple[Strips | None, ...] = ()  # for each input, and then for each result
    histories: int = 0
    overwrites: tuple[tuple[int, int], ...] = ()  # (result, input): it writes only rows done with

    @property
    def slices(self) -> int:
        return sum(times for _, times in self.iterations)

    @property
    def body(self) -> Graph:
        return self.iterations[0].body

    @property
    def is_scan(self) -> bool:
        """Whether each trip takes one position of the first axis, as in a front end's loop."""
        pairs = zip(self.operands(self.body), self.axes, strict=True)
        cuts = {(axis, x.shape[axis]) for x, axis in pairs if axis is not None}
        return len(self.iterations) == 1 and not self.strips and cuts <= {(0, 1)}

    @property
    def axes(self) -> tuple[int | None, ...]:
        return *self.sliced, *self.joined

    def operands(self, body: Graph) -> tuple[Value, ...]:
        """The loop's inputs and then its results, as a body has them."""
        inputs, results = (len(x) - self.histories for x in (body.parameters, body.results))
        return *body.parameters[:inputs], *body.results[:results]

    def multiply_adds(self, node: Node) -> int:
        return sum(n * x.op.multiply_adds(x) for body, n in self.iterations for x in body.nodes)

    def infer(self, *types: TensorType) -> tuple[TensorType, ...]:
        require(min([times for _, times in self.iterations], default=0) > 0, "must run each body")
        axes, carried = self.axes, self.carried
        parts = [[x.type for x in self.operands(body)] for body, _ in self.iterations]
        require(all(len(of_body) == len(axes) for of_body in parts), "needs an axis for each value")
        outer = tuple(map(self._outer_type, axes, zip(*parts, strict=True)))
        if self.strips:
            outer = tuple(
                TensorType(replaced(x.shape, 1, strips.extent), x.dtype) if strips else x
                for x, strips in zip(outer, self.strips, strict=True)
            )
        require(types == outer[: len(self.sliced)], f"takes {outer[: len(self.sliced)]}")
        results = outer[len(self.sliced) :]
        are_whole = {*self.sliced[:carried], *self.joined[:carried]} <= {None}
        require(are_whole and types[:carried] == results[:carried], "cannot carry these values")
        is_counted = self.counter is None or (
            types[self.counter].size,
            types[self.counter].dtype,
        ) == (1, INT64)
        require(is_counted, "its number of trips must be one int64")
        return results

    def _outer_type(self, axis: int | None, parts: tuple[TensorType, ...]) -> TensorType:
        """The type of an operand outside the loop, given its type in each body."""
        if axis is not None:
            require(all(0 <= axis < part.rank for part in parts), f"{parts} has no axis {axis}")
            size = sum(p.shape[axis] * n for p, (_, n) in zip(parts, self.iterations, strict=True))
            parts = tuple(TensorType(replaced(p.shape, axis, size), p.dtype) for p in parts)
        require(len(set(parts)) == 1, "the bodies do not agree")
        return parts[0]

    def iterate(
        self, run: Callable[[Graph, Sequence[Array]], Sequence[Array]], inputs: Sequence[Array]
    ) -> list[Array]:
        """Computes the loop's results in NumPy, with `run` to evaluate a body."""
        if self.strips:
            return self._iterate_strips(run, inputs)
        bodies = [body for body, times in self.iterations for _ in range(times)]
        rests, arguments = list(inputs), []
        for body in bodies:
            arguments.append(list(rests))
            for i, (x, axis) in enumerate(zip(body.parameters, self.sliced, strict=True)):
                if axis is not None:
                    arguments[-1][i], rests[i] = np.split(rests[i], [x.shape[axis]], axis)
        trips = range(self.slices)
        if self.counter is not None:
            trips = trips[: max(int(inputs[self.counter]), 0)]
        carried, made = inputs[: self.carried], {}
        for trip in reversed(trips) if self.reverse else trips:
            made[trip] = run(bodies[trip], [*carried, *arguments[trip][self.carried :]])
            carried = made[trip][: self.carried]
        results = [
            made.get(trip) or [np.zeros(y.shape, y.dtype) for y in body.results]
            for trip, body in enumerate(bodies)
        ]
        columns = list(zip(self.joined, zip(*results, strict=True), strict=True))
        combined = [
            np.asarray(sum(pieces[1:], pieces[0])) if axis is None else np.concatenate(pieces, axis)
            for axis, pieces in columns[self.carried :]
        ]
        return [*carried, *combined]

    def _iterate_strips(
        self, run: Callable[[Graph, Sequence[Array]], Sequence[Array]], inputs: Sequence[Array]
    ) -> list[Array]:
        body, count = self.body, len(inputs)
        results = [np.zeros(y.shape, y.dtype) for y in self.infer(*map(type_of, inputs))]
        histories: Sequence[Array] = [np.zeros(x.shape, x.dtype) for x in body.parameters[count:]]
        for trip in range(self.slices):
            given = list(inputs)
            for at, (x, strips) in enumerate(
                zip(body.parameters, self.strips[:count], strict=False)
            ):
                if strips:
                    in_array, in_strip = strips.inside(trip, x.shape[1])
                    given[at] = np.zeros(x.shape, x.dtype)
                    given[at][:, in_strip] = inputs[at][:, in_array]
            made = run(body, [*given, *histories])
            histories = made[len(results) :]
            for result, y, strips in zip(results, made, self.strips[count:], strict=False):
                if strips:
                    in_array, in_strip = strips.inside(trip, y.shape[1])
                    result[:, in_array] = y[:, in_strip]
                else:
                    result += y
        return results


def over_slices(
    function: Callable[..., Value | Sequence[Value]],
    inputs: Sequence[Value],
    axes: Sequence[int | None],
    size: int,
) -> Loop:
    """The loop that applies a function to slices of that size. `axes` has one for each input, and
    then for each result."""
    sliced = list(zip(inputs, axes, strict=False))
    extent = next(x.shape[axis] for x, axis in sliced if axis is not None)

    def body(size: int) -> Graph:
        shapes = [x.shape if axis is None else replaced(x.shape, axis, size) for x, axis in sliced]
        return trace(function, *map(TensorType, shapes, [x.dtype for x in inputs]))

    runs = (size, extent // size), (extent % size, 1)
    iterations = tuple(Iterations(body(n), times) for n, times in runs if n and times)
    return Loop(iterations, tuple(axes[: len(inputs)]), tuple(axes[len(inputs) :]))
