"""Builds a padded graph, node by node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from refold.extents.padding import Padding
from refold.extents.rules.table import rule_of
from refold.extents.sites import Piece, Site
from refold.extents.values import Builder, Padded, Variable
from refold.ir.composites import StopGradient
from refold.ir.graph import Graph, Value, origin_scope, parameter
from refold.ir.types import TensorType


class Padder(Builder):
    """`value_of` gives the value of each variable in the graph that is being built."""

    def __init__(self, padding: Padding, value_of: Callable[[Variable], Value]) -> None:
        super().__init__(padding.bounds, padding.variables, value_of)
        self._padding = padding

    def inline(
        self,
        piece: Piece,
        arguments: Sequence[Value],
        learning: Sequence[bool],
        keeps_origins: bool = False,
    ) -> list[Value]:
        """Does as `Graph.inline`, on padded arguments. The `learning` ones need a gradient."""
        graph = piece.graph
        given = map(Padded, arguments, piece.parameters, learning)
        new = dict(zip(graph.parameters, given, strict=True))
        for site in piece.sites:
            node = site.node
            inputs = [new[x] for x in node.inputs]
            with origin_scope(node.origin) if keeps_origins else nullcontext():
                made = self._padded(site, inputs)
            learns = any(x.learns for x in inputs) and not isinstance(node.op, StopGradient)
            for old, y, axes in zip(node.outputs, made, site.outputs, strict=True):
                assert y.type == TensorType(self.bounds.shape(axes), old.dtype), node
                new[old] = Padded(y, axes, learns and y.dtype.kind == "f")
                self.note(y, axes)
        return [new[y].value for y in graph.results]

    def _padded(self, site: Site, inputs: Sequence[Padded]) -> Sequence[Value]:
        has_slots = site.offset_slots or site.constant_slot is not None or site.body
        if not has_slots and not any(self.bounds.vary(*x) for x in (*site.inputs, *site.outputs)):
            return site.node.again(x.value for x in inputs)
        made = rule_of(site.node.op).pad(site.node.op, site, self, *inputs)
        return [made] if isinstance(made, Value) else made

    def body(self, piece: Piece, learning: Sequence[bool]) -> tuple[Graph, list[Value]]:
        """Pads the graph inside a primitive. That gains parameters, whose values are returned."""
        further: dict[Variable, Value] = {}

        def value_of(variable: Variable) -> Value:
            if variable not in further:
                further[variable] = parameter(variable.kind, self._padding.type_of(variable))
            return further[variable]

        parameters = [
            parameter(x.node.origin.name, TensorType(self.bounds.shape(axes), x.dtype))
            for x, axes in zip(piece.graph.parameters, piece.parameters, strict=True)
        ]
        results = Padder(self._padding, value_of).inline(piece, parameters, learning)
        graph = Graph((*parameters, *further.values()), tuple(results))
        return graph, list(map(self._value_of, further))


def variable_parameters(padding: Padding) -> dict[Variable, Value]:
    """Returns a new parameter for each variable."""
    early, late = padding.groups
    return {x: parameter(x.kind, padding.type_of(x)) for x in (*early, *late)}
