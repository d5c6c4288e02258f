"""Finds the equations between a program's sizes, and solves them for other sizes of its form.

Another call is never tried on the padded graph to see whether it works. Its own graph has the same
form, and sizes that solve the equations. By the rules, the padded graph then computes the same.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

from refold.extents.axes import Axes, Axis, equate, fix
from refold.extents.rules.table import rule_of
from refold.extents.rules.views import MOST_PIECES
from refold.extents.sites import Notes, Piece, Site
from refold.ir.dtypes import Array
from refold.ir.graph import Graph


class Sizing(Enum):
    """What a front end knows about the shape of an input."""

    WEIGHT = "weight"  # it must not be padded
    DATA = "data"  # the caller passed it, so its next may well have another length
    UNKNOWN = "unknown"


class _Product(NamedTuple):
    """A size, in terms of the factors that are not fixed."""

    coefficient: int
    factors: tuple[Axis, ...]


class Analysis:
    """A front end adds its inputs and graphs in the order of its outline, and then calls `finish`.

    It names their values by *references*, and the graphs by numbers, both of its own choosing.
    """

    def __init__(self) -> None:
        self.axes: dict[int, Axes] = {}  # by reference
        self.pieces: dict[int, Piece] = {}  # by number
        self.inputs: list[tuple[Axes, Sizing]] = []
        self.notes = Notes()
        self.constant_sites: list[Site] = []  # by slot
        self.offset_slots: list[int] = []
        self.first_slots: dict[Axis, int] = {}  # the slot that gives each factor that is not fixed
        self.pause: tuple[float, float] = math.inf, math.inf  # the slots of each kind before it
        self._slots: list[Axis | None] = []  # None for an offset
        self._solution: list[tuple[Axis, _Product]] = []

    # Describing the program

    def add_input(self, reference: int, shape: Sequence[int], sizing: Sizing) -> None:
        self.axes[reference] = axes = self._new_axes(shape)
        self.inputs.append((axes, sizing))
        if sizing is Sizing.WEIGHT:
            fix(axes)

    def add_graph(
        self, number: int, graph: Graph, arguments: Sequence[int], results: Sequence[int]
    ) -> None:
        """The graph may have further results, which get no reference."""
        self.pieces[number] = piece = self._piece(graph)
        for reference, axes in zip(arguments, piece.parameters, strict=True):
            equate(self.axes[reference], axes)
        self.axes.update(zip(results, piece.results, strict=False))

    def add_alike(self, reference: int, model: int) -> None:
        """Says that a value has the shape of another, as its gradient does."""
        equate(self.axes.setdefault(reference, self.axes[model]), self.axes[model])

    def add_pause(self) -> None:
        """Says that what has been added so far must run before the rest is known."""
        self.pause = len(self._slots), len(self.constant_sites)

    def _new_axes(self, shape: Sequence[int]) -> Axes:
        axes = [Axis(size) for size in shape]
        self._slots += axes
        return axes

    def _piece(self, graph: Graph) -> Piece:
        axes = {x: self._new_axes(x.shape) for x in graph.parameters}
        sites = []
        for node in graph.nodes:
            op, rule = node.op, rule_of(node.op)
            axes.update({y: self._new_axes(y.shape) for y in node.outputs})
            site = Site(node, [axes[x] for x in node.inputs], [axes[y] for y in node.outputs])
            if offsets := rule.offsets(op):
                site.offset_slots = range(len(self._slots), len(self._slots) + len(offsets))
                self.offset_slots += site.offset_slots
                self._slots += [None] * len(offsets)
            if rule.constant(op) is not None:
                site.constant_slot = len(self.constant_sites)
                self.constant_sites.append(site)
            if body := rule.body(op):
                site.body = self._piece(body)
            rule.relate(op, site, self.notes)
            sites.append(site)
        parameters, results = [axes[x] for x in graph.parameters], [axes[y] for y in graph.results]
        return Piece(graph, parameters, sites, results)

    # Solving

    def finish(self) -> None:
        self._fix_what_is_looped_over()
        for axis in self.notes.compact:
            fix(axis.factors()[1:])
        if self.pause[0] < len(self._slots):
            self._solve_up_to(int(self.pause[0]))
        self._solve_up_to(len(self._slots))
        numbers: dict[_Product | None, int] = {None: 0}
        products = [_product(axis) if axis else None for axis in self._slots]
        kinds = [numbers.setdefault(product, len(numbers)) for product in products]
        self._kinds, self._products = np.array(kinds, np.intp), [x for x in numbers if x]
        self._slots = []

    def _fix_what_is_looped_over(self) -> None:
        starts = defaultdict[tuple[Axis, ...], set[int]](set)
        for selection in self.notes.selections:
            starts[tuple(selection.source.factors())].add(selection.start)
        for factors, found in starts.items():
            if len(found) > MOST_PIECES:
                fix(factors)

    def _solve_up_to(self, end: int) -> None:
        """Finds a slot for each factor in which it is the only one that is not known yet."""
        waiting: dict[_Product, int] = {}
        for slot, axis in enumerate(self._slots[:end]):
            if axis and (product := _product(axis)).factors:
                waiting.setdefault(product, slot)
        while waiting:
            before = len(waiting)
            for product, slot in list(waiting.items()):
                unknown = [x for x in product.factors if x not in self.first_slots]
                if len(unknown) == 1:
                    others = tuple([x for x in product.factors if x is not unknown[0]])
                    self._solution.append((unknown[0], product._replace(factors=others)))
                    self.first_slots[unknown[0]] = slot
                if len(unknown) <= 1:
                    del waiting[product]
            if len(waiting) == before:
                fix(
                    [x for product in waiting for x in product.factors if x not in self.first_slots]
                )
                return

    def solve(self, sizes: Array) -> dict[Axis, int] | None:
        """Returns the size of each factor that is not fixed, or None if these sizes break an
        equation. They may stop at the pause."""
        found: dict[Axis, int] = {}

        def value(product: _Product) -> int:
            return product.coefficient * math.prod([found.get(x, 0) for x in product.factors])

        for factor, divisor in self._solution:
            if (slot := self.first_slots[factor]) < len(sizes):
                found[factor] = int(sizes[slot]) // value(divisor)
                if not found[factor]:
                    return None
        kinds = self._kinds[: len(sizes)]
        expected = np.array([0, *map(value, self._products)])[kinds]
        return found if ((expected == sizes) | (kinds == 0)).all() else None


def _product(axis: Axis) -> _Product:
    free = tuple([x for x in axis.factors() if not x.is_fixed])
    return _Product(axis.size // math.prod([x.size for x in free]), free)
