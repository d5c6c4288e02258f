"""The loop node: one body, run on a slice of its inputs at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refold.ir.dtypes import Array
from refold.ir.graph import Graph, Kind, Primitive, Value, trace
from refold.ir.types import TensorType, replaced, require


class Iterations(NamedTuple):
    """A body of a loop, and how many times it runs."""

    body: Graph
    times: int


@dataclass(frozen=True)
class Loop(Primitive):
    """Runs each body so many times. A second body serves a last slice that is shorter.

    An input with an axis in `sliced` is cut into consecutive slices along it; one with None is
    not cut. A result with an axis in `joined` is concatenated along it; one with None is summed.
    """

    kind = Kind.HOST
    iterations: tuple[Iterations, ...]
    sliced: tuple[int | None, ...]
    joined: tuple[int | None, ...]
    paged: tuple[int, ...] = ()  # the inputs that are still in their files

    @property
    def slices(self) -> int:
        return sum(times for _, times in self.iterations)

    def infer(self, *types: TensorType) -> tuple[TensorType, ...]:
        require(min([times for _, times in self.iterations], default=0) > 0, "must run each body")
        axes = (*self.sliced, *self.joined)
        parts = [[x.type for x in (*body.parameters, *body.results)] for body, _ in self.iterations]
        require(all(len(of_body) == len(axes) for of_body in parts), "needs an axis for each value")
        outer = tuple(map(self._outer_type, axes, zip(*parts, strict=True)))
        require(types == outer[: len(self.sliced)], f"takes {outer[: len(self.sliced)]}")
        return outer[len(self.sliced) :]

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
        rests, results = list(inputs), []
        for body in [body for body, times in self.iterations for _ in range(times)]:
            parts = list(rests)
            for i, (x, axis) in enumerate(zip(body.parameters, self.sliced, strict=True)):
                if axis is not None:
                    parts[i], rests[i] = np.split(rests[i], [x.shape[axis]], axis)
            results.append(run(body, parts))
        return [
            np.asarray(sum(pieces[1:], pieces[0])) if axis is None else np.concatenate(pieces, axis)
            for axis, pieces in zip(self.joined, zip(*results, strict=True), strict=True)
        ]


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
