"""The node that fusion leaves: a region of primitives that runs as one kernel."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from refold.ir.graph import Graph, Kind, Primitive, Value, parameter
from refold.ir.types import TensorType, require


class TiledGroup(NamedTuple):
    """Values that are computed together, a tile at a time. All else in the region is computed
    where it is read.

    Each value can be cut into `rows` equal pieces, of which each needs only the same piece of
    the others. If the first value is a contraction, the others follow it element by element.
    """

    values: tuple[Value, ...]
    rows: int
    is_gradient: bool  # then its sums may be split in whatever way suits this shape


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
        numbers = {node: number for number, node in enumerate(self.body.nodes)}
        tiled_groups = [
            ([numbers[v.node] for v in tiled_group.values], *tiled_group[1:])
            for tiled_group in self.tiled_groups
        ]
        return f"Fused({self.body!r}, {tiled_groups})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the body as flat lists, without the graph that it is a region of."""
        body = self.body
        values = (*body.parameters, *[value for node in body.nodes for value in node.outputs])
        number = {value: position for position, value in enumerate(values)}.__getitem__
        return _restore, (
            [x.type for x in body.parameters],
            [(node.op, list(map(number, node.inputs))) for node in body.nodes],
            list(map(number, body.results)),
            [(list(map(number, members)), *rest) for members, *rest in self.tiled_groups],
            self.overwrites,
        )


def _restore(
    types: list[TensorType],
    nodes: list[tuple[Primitive, list[int]]],
    results: list[int],
    tiled_groups: list[tuple[list[int], int, bool]],
    overwrites: tuple[tuple[int, int], ...],
) -> Fused:
    """Rebuilds a pickled `Fused`, in which values are given by their numbers."""
    values = [parameter("", type) for type in types]

    def pick(numbers: Iterable[int]) -> tuple[Value, ...]:
        return tuple(values[number] for number in numbers)

    for op, inputs in nodes:
        values += op.apply(*pick(inputs))
    body = Graph(pick(range(len(types))), pick(results))
    return Fused(
        body,
        tuple(TiledGroup(pick(x), rows, is_gradient) for x, rows, is_gradient in tiled_groups),
        overwrites,
    )
