"""Chooses the values of a scan's body that its gradient reads rather than computes again."""

from collections.abc import Iterable

from refold.ir.composites import Composite, definition
from refold.ir.graph import Graph, Kind, Node, Value
from refold.ir.views import Concat
from refold.memory import cheapest_cut


def costly_values(body: Graph, carried: int, gradients: Iterable[Graph]) -> list[Value]:
    """The fewest bytes from which, with the body's parameters, elementwise work gives the next
    carried values and all that the gradients read. For an LSTM, those are its four gates."""
    values = [*body.parameters, *[y for node in body.nodes for y in node.outputs]]
    number = {value: position for position, value in enumerate(values)}
    read = list(body.results[:carried])
    for gradient in gradients:
        own = [node for node in gradient.nodes if node.outputs[0] not in number]
        read += [*gradient.results, *[x for node in own for x in node.inputs]]
    given = set(body.parameters)
    chosen = cheapest_cut(
        [0 if value in given else value.type.nbytes for value in values],
        [[number[x] for x in value.node.inputs] for value in values],
        [_is_cheap(value.node) for value in values],
        {number[x] for x in read if x in number},
    )
    return [values[at] for at in sorted(chosen) if values[at] not in given]


def _is_cheap(node: Node) -> bool:
    if isinstance(node.op, Composite) and node.op.kind is Kind.COMPOSITE:
        expansion = definition(node.op, tuple(x.type for x in node.inputs))
        return all(map(_is_cheap, expansion.nodes))
    return node.op.kind in (Kind.VIEW, Kind.ELEMENTWISE) or isinstance(node.op, Concat)
