"""Follows the rows of pictures through a graph, and reduces what they pass through to *maps*.

A map is a value that a sweep makes a strip at a time, and that may be held whole between sweeps.
The light work between maps is not planned: it is built anew for whichever rows a reader wants.
"""

import math
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from refold.ir.contractions import Convolution
from refold.ir.elementwise import Cast, Pointwise
from refold.ir.graph import Graph, Kind, Node, Stage, Value
from refold.ir.indexing import Scatter
from refold.ir.reductions import Reduce
from refold.ir.views import Broadcast, Slice
from refold.ir.windows import Unfold
from refold.passes.streaming.axes import Slicing
from refold.passes.streaming.strips.margins import (
    IN_STEP,
    Passage,
    Reach,
    Rows,
    passage,
    whole_axis,
)

FEWEST_STRIPS = 2  # that a node must allow
STATISTIC = 16  # a reduction that shrinks its input this many times leads out of the picture
WEIGHT_COPIES = 4  # the size of Winograd's transformed filters, over their own
COMPARABLE = 4  # a value is worth holding in place of others that are at most this much smaller


class Cut(NamedTuple):
    """How a value is cut into strips."""

    slicing: Slicing
    rate: Fraction  # its rows for each row of the picture
    picture: int


class Part(NamedTuple):
    """A value as a sweep sees it: in strips or, without a cut, all of it."""

    value: Value
    cut: Cut | None

    @property
    def row_bytes(self) -> int:
        return self.value.type.nbytes // (self.cut.slicing.extent if self.cut else 1)


class Work(NamedTuple):
    """A node on strips. `cut` is that of its passage's `rows`."""

    node: Node
    passage: Passage
    cut: Cut

    def inputs(self) -> Iterator[tuple[Part, Reach]]:
        for x, read in zip(self.node.inputs, self.passage.reads, strict=True):
            if read is None:
                yield Part(x, None), IN_STEP
            else:
                rate = self.cut.rate * read.reach.ratio
                yield Part(x, Cut(read.slicing, rate, self.cut.picture)), read.reach


class Route(NamedTuple):
    """A way from a map, through light work, to another map or to a value that no sweep makes."""

    source: Part
    reaches: tuple[Reach, ...] = ()  # from the reader's end

    def read_by(self, rows: Rows) -> Rows:
        for reach in self.reaches:
            rows = reach.read_by(rows)
        return rows

    def furthest(self, stop: int) -> int:
        for reach in reversed(self.reaches):
            stop = reach.furthest(stop)
        return stop


@dataclass(eq=False)
class Map:
    """A value that sweeps make, or a sum over the picture that one of them takes."""

    work: Work
    is_required: bool  # something outside the sweeps needs it whole
    routes: list[Route] = field(default_factory=list)
    on_routes: list[Work] = field(default_factory=list)

    @cached_property
    def light(self) -> list[Work]:
        """What is computed on its routes."""
        return [work for work in self.on_routes if work.node.op.kind is not Kind.VIEW]

    @cached_property
    def unit(self) -> int:
        """The rows of the picture that its strips must be a multiple of."""
        rates = [work.cut.rate / work.passage.alignment for work in (self.work, *self.on_routes)]
        rates += [route.source.cut.rate for route in self.routes if route.source.cut]
        return math.lcm(*[rate.denominator for rate in rates])

    @cached_property
    def scratch_bytes(self) -> int:
        """Guesses what a product needs for its packed or transformed weights, on every trip."""
        if self.work.node.op.kind is not Kind.CONTRACTION:
            return 0
        whole = [x.value for x in (self.part, *dict(self.work.inputs())) if x.cut is None]
        return WEIGHT_COPIES * sum(x.type.nbytes for x in whole)

    @property
    def value(self) -> Value:
        return self.work.node.outputs[0]

    @property
    def part(self) -> Part:
        return Part(self.value, None if self.work.passage.sums else self.work.cut)

    @property
    def is_heavy(self) -> bool:
        return _is_heavy(self.work.node)

    @property
    def stage(self) -> Stage:
        return self.work.node.origin.stage


def _is_heavy(node: Node) -> bool:
    return node.op.kind is Kind.CONTRACTION or isinstance(node.op, Reduce | Scatter)


def viewed(value: Value) -> list[Value]:
    """The stored or computed values behind a chain of views."""
    if value.op.kind is not Kind.VIEW:
        return [value]
    return [source for x in value.node.inputs for source in viewed(x)]


class Pictures:
    """A graph as maps, and the nodes that stay outside all sweeps."""

    def __init__(self, graph: Graph, excluded: Container[Node]) -> None:
        self.graph, self._excluded = graph, excluded
        self._from_arguments, self._statistics = _from_arguments(graph), _statistics(graph)
        self._works: dict[Node, Work] = {}
        self._makers: dict[Part, Work | None] = {}
        for picture, node in enumerate(_windows(graph)):
            if node not in self._works:
                self._spread(node, picture)
        self.outside: set[Node] = set()
        self.maps: dict[Value, Map] = {}  # in the graph's order
        self._routes: dict[Part, dict[Route, None]] = {}
        self._light: dict[Part, dict[Work, None]] = {}
        self._choose_maps(*self._follow_demand())

    def maker(self, part: Part) -> Work | None:
        """How a sweep makes those strips. Returns None if it must be given the whole value."""
        if part not in self._makers:
            node, cut = part.value.node, part.cut
            work = self._works.get(node)
            if cut is None or work is None or work.passage.sums or work.cut != cut:
                work = None
                is_free = node.op.kind is Kind.VIEW or node in self._from_arguments
                if cut and is_free and (found := passage(node, len(node.inputs), cut.slicing)):
                    work = Work(node, found, cut)
            self._makers[part] = work
        return self._makers[part]

    def map_of(self, part: Part) -> Map | None:
        found = self.maps.get(part.value)
        return found if found and part.cut and found.part == part else None

    def _spread(self, seed: Node, picture: int) -> None:
        """Spreads the rows that a window slides along, to writers and readers."""
        assert isinstance(seed.op, Convolution | Unfold)
        first = whole_axis(seed.inputs[0], seed.op.window.axes[0])
        pending = deque([(seed, 0, Cut(first, Fraction(1), picture))])
        while pending:
            node, operand, cut = pending.popleft()
            is_free = node in self._from_arguments or not node.inputs
            if node in self._works or node in self._excluded or (is_free and node is not seed):
                continue
            if (found := passage(node, operand, cut.slicing)) is None:
                continue
            read = (*found.reads, None)[operand]
            rate = cut.rate / read.reach.ratio if read else cut.rate
            if (rate / found.alignment).denominator * FEWEST_STRIPS > first.extent:
                continue
            work = self._works[node] = Work(node, found, Cut(found.rows, rate, picture))
            made = Part(node.outputs[0], None if found.sums else work.cut)
            for x, own in (*[part for part, _ in work.inputs()], made):
                if own is None or (x is not made.value and x.node in self._from_arguments):
                    continue
                pending.append((x.node, len(x.node.inputs), own))
                if x not in self._statistics:  # what leads back to the picture is found from there
                    pending += [(n, n.inputs.index(x), own) for n in self.graph.readers[x]]

    def _follow_demand(self) -> tuple[set[Value], set[Node]]:
        """Finds the values that sweeps must give whole, and the nodes that they run."""
        required, used, results = set(), set(), set(self.graph.results)
        pending, seen = [Part(y, None) for y in results], set()
        while pending:
            if (part := pending.pop()) in seen or part.value.op.kind is Kind.PARAMETER:
                continue
            seen.add(part)
            value, node = part.value, part.value.node
            if (work := self.maker(part)) is None:
                work = self._works.get(node)
                if work and node.op.kind is Kind.VIEW:  # a result is written as it is shown
                    is_shown = value in results and value.size <= node.inputs[0].size
                    work = work if is_shown else None
                if work is None:
                    self.outside.add(node)
                    pending += [Part(x, None) for x in node.inputs]
                    continue
                required.add(value)
            if work is self._works.get(node):
                used.add(node)
            pending += [x for x, _ in work.inputs()]
        return required, used

    def _choose_maps(self, required: set[Value], used: set[Node]) -> None:
        for node in filter(used.__contains__, self.graph.nodes):
            work, value = self._works[node], node.outputs[0]
            routes, light = self._behind(work)
            if value in required or _is_heavy(node) or self._is_worth_holding(node, routes):
                self.maps[value] = Map(work, value in required, list(routes), list(light))
            else:
                self._note_light(work, routes, light)

    def _is_worth_holding(self, node: Node, routes: dict[Route, None]) -> bool:
        """Whether a light value takes less memory than the maps that it is made from."""
        value = node.outputs[0]
        sources = {found for route in routes if (found := self.map_of(route.source))}
        large = [x for x in sources if COMPARABLE * x.value.size >= value.size]
        if not large or value.size > max(x.value.size for x in large):
            return False
        if all(x.stage < node.origin.stage for x in large):
            return False  # it is not wanted until the gradient arrives
        if isinstance(node.op, Slice | Cast):
            return all(value.type.nbytes < x.value.type.nbytes for x in large)
        return isinstance(node.op, Pointwise) and len(large) > 1

    def _behind(self, work: Work) -> tuple[dict[Route, None], dict[Work, None]]:
        """The routes from a node to its sources, and the light work on them."""
        routes: dict[Route, None] = {}
        light: dict[Work, None] = {}
        for part, reach in work.inputs():
            if part.cut is None:
                routes.update({Route(Part(x, None)): None for x in viewed(part.value)})
                continue
            if part not in self._routes:
                if self.map_of(part) is None and (maker := self.maker(part)):
                    self._note_light(maker, *self._behind(maker))
                else:
                    self._routes[part], self._light[part] = {Route(part): None}, {}
            light |= self._light[part]
            for source, reaches in self._routes[part]:
                is_moved = source.cut and reach != IN_STEP
                routes[Route(source, (reach, *reaches) if is_moved else reaches)] = None
        return routes, light

    def _note_light(self, work: Work, routes: dict[Route, None], light: dict[Work, None]) -> None:
        part = Part(work.node.outputs[0], work.cut)
        self._routes[part] = routes
        self._light[part] = light | {work: None}


def _windows(graph: Graph) -> list[Node]:
    """The forward nodes that slide a window, those with the most rows first."""
    rows = {
        node: node.inputs[0].shape[node.op.window.axes[0]]
        for node in graph.nodes
        if isinstance(node.op, Convolution | Unfold) and node.origin.stage is Stage.FORWARD
        if node.op.window.axes and viewed(node.inputs[0])
    }
    return sorted(rows, key=lambda node: (isinstance(node.op, Unfold), -rows[node]))


def _from_arguments(graph: Graph) -> set[Node]:
    """Finds the light work on the arguments alone. It ties no readers together, since each can
    have its own copy."""
    found: set[Node] = set()
    for node in graph.nodes:
        is_light = node.op.kind is Kind.VIEW or isinstance(node.op, Pointwise)
        if is_light and all(x.node in found or x.op.kind is Kind.PARAMETER for x in node.inputs):
            found.add(node)
    return found


def _statistics(graph: Graph) -> set[Value]:
    """Finds the partial sums, and what follows from them before it is repeated again."""
    found = set()
    for node in graph.nodes:
        y = node.outputs[0]
        if isinstance(node.op, Reduce):
            terms = min([x.size for x in (node.inputs[0], *viewed(node.inputs[0]))])
            if STATISTIC * y.size <= terms:
                found.add(y)
        is_light = node.op.kind in (Kind.VIEW, Kind.ELEMENTWISE)
        if is_light and not isinstance(node.op, Broadcast) and not found.isdisjoint(node.inputs):
            found.add(y)
    return found
