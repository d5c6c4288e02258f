"""The node that fusion leaves: a region of primitives that runs as one kernel."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from refold.ir.graph import Graph, Kind, Primitive, Value, parameter
from refold.ir.types import TensorType, require


class LiveRows(NamedTuple):
    """Says that an element of `value` is dead where `mask` is false. `digits` has the stride and
    size of each part of the element's offset that makes up its place in the mask."""

    value: Value
    mask: Value
    digits: tuple[tuple[int, int], ...]


class TiledGroup(NamedTuple):
    """Values that are computed together, a tile at a time. All else in the region is computed
    where it is read.

    Each value can be cut into `rows` equal pieces, of which each needs only the same piece of
    the others. If the first value is a contraction, the others follow it element by element.
    """

    values: tuple[Value, ...]
    rows: int
    is_gradient: bool  # then its sums may be split in whatever way suits this shape
    live: tuple[LiveRows, ...] = ()  # the other rows need not be computed


@dataclass(frozen=True, eq=False, repr=False)
class Fused(Primitive):
    """A region of primitives that runs as one kernel."""

    kind = Kind.LOOP_NEST
    body: Graph
    tiled_groups: tuple[TiledGroup, ...]
    overwrites: tuple[tuple[int, int], ...]  # (output, input) pairs that may share their memory

    __eq__, __hash__ = object.__eq__, object.__hash__

    def infer(self, *types: TensorType) -> tuple[TensorType, ...]:
        require(types == tuple(x.type for x in self.body.parameters), "does not match its body")
        return tuple(y.type for y in self.body.results)

    def __repr__(self) -> str:
        """Gives equal text for regions that can share their code."""
        return f"Fused({self.body!r}, {self._numbered_groups(self._numbers())})"

    def _numbers(self) -> dict[Value, int]:
        body = self.body
        values = (*body.parameters, *[value for node in body.nodes for value in node.outputs])
        return {value: position for position, value in enumerate(values)}

    def _numbered_groups(self, number: dict[Value, int]) -> list[tuple[Any, ...]]:
        return [
            (
                [number[value] for value in values],
                rows,
                is_gradient,
                [(number[value], number[mask], digits) for value, mask, digits in live],
            )
            for values, rows, is_gradient, live in self.tiled_groups
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the body as flat lists, without the graph that it is a region of."""
        body, number = self.body, self._numbers()
        return _restore, (
            [x.type for x in body.parameters],
            [(node.op, [number[x] for x in node.inputs]) for node in body.nodes],
            [number[y] for y in body.results],
            self._numbered_groups(number),
            self.overwrites,
        )


def _restore(
    types: list[TensorType],
    nodes: list[tuple[Primitive, list[int]]],
    results: list[int],
    tiled_groups: list[tuple[Any, ...]],
    overwrites: tuple[tuple[int, int], ...],
) -> Fused:
    """Rebuilds a pickled `Fused`, in which values are given by their numbers."""
    values = [parameter("", type) for type in types]

    def pick(numbers: Iterable[int]) -> tuple[Value, ...]:
        return tuple(values[number] for number in numbers)

    for op, inputs in nodes:
        values += op.apply(*pick(inputs))
    body = Graph(pick(range(len(types))), pick(results))
    groups = []
    for members, rows, is_gradient, live in tiled_groups:
        flags = tuple(LiveRows(values[value], values[mask], digits) for value, mask, digits in live)
        groups.append(TiledGroup(pick(members), rows, is_gradient, flags))
    return Fused(body, tuple(groups), overwrites)
