"""Which shapes of sequence get a plan of their own, in a layer that is not hybridized.

A plan of the whole layer is the fastest way to run it, but takes seconds to make. A language model
has one shape, and a loader of sentences a new one for most batches.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from refold.ir.types import Shape
from refold.mx.graph.nodes import Net
from refold.mx.imperative.planned import PlannedNet
from refold.support.recent import Recent

MOST_PLANNED = 8
PATIENCE = 8  # calls of a shape, for each that has a plan already
MUCH_WORK = 2**19  # multiply-adds; pieces of that size would be compiled too


class Lengths:
    """The shapes that one layer has been called with."""

    def __init__(self) -> None:
        self._calls: Counter[Shape] = Counter()
        self._chosen: set[Shape] = set()
        self._nets: Recent[PlannedNet] = Recent(2)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh, and compiles its own."""
        return Lengths, ()

    def earns_a_plan(self, shape: Shape, multiply_adds: int) -> bool:
        """Counts a call, and returns whether it should be planned."""
        if shape not in self._chosen and len(self._chosen) < MOST_PLANNED and all(shape):
            self._calls[shape] += 1
            waits_for = len(self._chosen) + (multiply_adds < MUCH_WORK)
            if self._calls[shape] > PATIENCE * waits_for:
                self._chosen.add(shape)
        return shape in self._chosen

    def planned(self, settings: Hashable, build: Callable[[], Net]) -> PlannedNet:
        def make() -> PlannedNet:
            made = PlannedNet(build())
            made.unused = tuple(range(1, len(made.net.heads)))  # few losses read the last states
            return made

        return self._nets.get(settings, make)
