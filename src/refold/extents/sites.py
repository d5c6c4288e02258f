"""The nodes of a graph with an unknown for each axis, as the analysis leaves them for the rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from refold.extents.axes import Axes, Axis
from refold.ir.graph import Graph, Node


@dataclass(slots=True)
class Site:
    """One node. A *slot* is a position among the sizes or the constants of an outline."""

    node: Node
    inputs: Sequence[Axes]
    outputs: Sequence[Axes]
    offset_slots: Sequence[int] = ()
    constant_slot: int | None = None
    body: Piece | None = None


class Piece(NamedTuple):
    """One graph, with a site for each of its nodes."""

    graph: Graph
    parameters: Sequence[Axes]
    sites: Sequence[Site]
    results: Sequence[Axes]


class Derivation(NamedTuple):
    """An axis whose size follows from those of others, as a convolution's output does."""

    axis: Axis
    sources: Axes
    size: Callable[..., int]  # given that of each source


class Selection(NamedTuple):
    """An axis that is a slice of another."""

    axis: Axis
    source: Axis
    start: int
    start_slot: int


@dataclass
class Notes:
    """What the rules note beside their equations."""

    # Only the first factor of these may vary. A later reshape may yet divide them into factors.
    compact: list[Axis] = field(default_factory=list)
    # These only help to choose bounds.
    derivations: list[Derivation] = field(default_factory=list)
    selections: list[Selection] = field(default_factory=list)

    def derive(self, axis: Axis, sources: Axes, size: Callable[..., int]) -> None:
        self.derivations.append(Derivation(axis, sources, size))
