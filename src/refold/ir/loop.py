"""The loop node: one body, run on a slice of its inputs at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from refold.ir.graph import Graph, Kind, Node, Primitive
from refold.ir.types import Array, TensorType, replaced, require


@dataclass(frozen=True)
class Loop(Primitive):
    """Runs `body` `count` times.

    An input with an axis in `sliced` is cut into `count` equal slices along it; one with None is
    seen whole. A result with an axis in `joined` is concatenated along it; one with None is summed.
    """

    kind = Kind.HOST
    body: Graph
    count: int
    sliced: tuple[int | None, ...]
    joined: tuple[int | None, ...]

    def infer(self, *types: TensorType) -> tuple[TensorType, ...]:
        require(self.count > 0, "must run at least once")
        require(len(self.sliced) == len(self.body.parameters), "needs an axis for each input")
        require(len(self.joined) == len(self.body.results), "needs an axis for each result")
        expected = tuple(map(self._whole, [x.type for x in self.body.parameters], self.sliced))
        require(types == expected, f"the body takes slices of {expected}")
        return tuple(map(self._whole, [y.type for y in self.body.results], self.joined))

    def _whole(self, part: TensorType, axis: int | None) -> TensorType:
        if axis is None:
            return part
        require(0 <= axis < part.rank, f"{part} has no axis {axis}")
        return TensorType(replaced(part.shape, axis, part.shape[axis] * self.count), part.dtype)

    def operations(self, node: Node) -> float:
        return self.count * sum(inner.op.operations(inner) for inner in self.body.nodes)

    def iterate(
        self,
        body: Callable[[Sequence[Array]], Sequence[Array]],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
    ) -> None:
        """Fills `outputs`, given a way to run the body."""

        def part(array: Array, axis: int | None, turn: int) -> Array:
            if axis is None:
                return array
            size = array.shape[axis] // self.count
            return array[(*[slice(None)] * axis, slice(turn * size, (turn + 1) * size))]

        for turn in range(self.count):
            results = body(
                [part(x, axis, turn) for x, axis in zip(inputs, self.sliced, strict=True)]
            )
            for output, result, axis in zip(outputs, results, self.joined, strict=True):
                if axis is None and turn:
                    np.add(output, result, out=output)
                else:
                    part(output, axis, turn)[...] = result
