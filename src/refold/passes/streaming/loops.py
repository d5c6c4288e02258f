"""Turns parts of a graph into loops over slices, so that their values never exist whole."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from refold.ir.elementwise import cast
from refold.ir.graph import Graph, Kind, Node, Origin, Stage, Value, parameter, working_for
from refold.ir.loop import Loop, Turns
from refold.ir.types import INT64, TensorType, index_type, widened
from refold.ir.views import Iota, iota, reshape
from refold.passes.simplify import simplify
from refold.passes.streaming.axes import Slicing, around_large_values, is_always_stored, whole_step
from refold.passes.streaming.partition import Division, Part, Stretch, divide

TIERS = 4, 16  # a value is large if it is within one of these factors of the largest
FINEST = 8  # halvings of the largest value


@dataclass(frozen=True, eq=False)
class Streaming:
    """One way to stream a graph: its loops, with slices of at most `slice_bytes` if possible."""

    division: Division
    slice_bytes: int

    def slice_size(self, stretch: Stretch) -> int:
        slices = max(-(-max(stretch.hidden) // self.slice_bytes), 2)
        return -(-stretch.extent // slices)

    @property
    def sizes(self) -> list[int]:
        return [self.slice_size(stretch) for stretch in self.division.stretches]

    @cached_property
    def overheads(self) -> tuple[float, float]:
        """Roughly, the multiply-adds that are repeated, and the bytes moved again by each slice."""
        multiply_adds = moved = 0.0
        for stretch, size in zip(self.division.stretches, self.sizes, strict=True):
            for node, passage in stretch.work:
                if node.op.kind is Kind.CONTRACTION:
                    multiply_adds += node.op.operations(node) * (node not in stretch.members)
                    operands = zip((*node.inputs, *node.outputs), passage, (1, 1, 2), strict=True)
                    whole = sum(x.type.nbytes * visits for x, how, visits in operands if not how)
                    moved += whole * (-(-stretch.extent // size) - 1)
        return multiply_adds, moved

    def stream(self, graph: Graph) -> Graph:
        """`graph` is the one that was divided."""
        units = _in_order(self.division)
        forward = set()  # a loop that begins in the forward stage draws all it reads into it
        for unit in reversed(units):
            if unit in forward or _stage(unit) is Stage.FORWARD:
                forward.update([unit, *units[unit]])
        made = {value: value for value in graph.parameters}
        for unit in units:
            stage = Stage.FORWARD if unit in forward else Stage.BACKWARD
            if isinstance(unit, Node):
                with working_for(unit.origin._replace(stage=stage)):
                    outputs = unit.again([made[x] for x in unit.inputs])
                made.update(zip(unit.outputs, outputs, strict=True))
            else:
                largest = max(unit.members, key=lambda node: node.outputs[0].size)
                with working_for(Origin(largest.origin.name, stage=stage)):
                    made.update(_loop(unit, self.slice_size(unit), made))
        return simplify(Graph(graph.parameters, tuple(made[value] for value in graph.results)))


def ways_to_stream(graph: Graph, fixed: set[Node], pauses: bool) -> Iterator[list[Streaming]]:
    """For each way to divide the graph that hides enough, its slicings from coarse to fine.
    The `fixed` nodes stay outside any loop."""
    stored = [node.outputs[0].type.nbytes for node in graph.nodes if is_always_stored(node)]
    seen: list[list[set[Node]]] = [[]]
    for tier in (None, *TIERS) if stored else ():
        regions = (
            around_large_values(graph, max(stored) // tier, fixed)
            if tier
            else whole_step(graph, fixed)
        )
        division = divide(graph, regions, pauses)
        hidden = [size for stretch in division.stretches for size in stretch.hidden]
        if (members := [set(stretch.members) for stretch in division.stretches]) in seen:
            continue
        seen.append(members)
        if 5 * sum(hidden) >= sum(stored) or max(hidden) == max(stored):
            ladder = [Streaming(division, -(-max(hidden) >> n)) for n in range(1, FINEST + 1)]
            yield list({tuple(streaming.sizes): streaming for streaming in ladder}.values())


def _stage(unit: Node | Stretch) -> Stage:
    return unit.origin.stage if isinstance(unit, Node) else unit.stage


def _in_order(division: Division) -> dict[Node | Stretch, set[Node | Stretch]]:
    """Nodes and loops, each with those it reads, in an order as near the graph's as works."""
    unit_of: dict[Node, Node | Stretch] = {node: node for node in division.outside}
    unit_of.update((node, stretch) for stretch in division.stretches for node in stretch.members)
    place = {unit_of[n]: number for number, n in enumerate(division.graph.nodes) if n in unit_of}
    sources, readers = {}, {unit: list[Node | Stretch]() for unit in place}
    for unit in place:
        inputs = unit.inputs if isinstance(unit, Node) else [value for value, _ in unit.imports]
        sources[unit] = {unit_of[x.node] for x in inputs if x.node in unit_of}
        for source in sources[unit]:
            readers[source].append(unit)
    waiting = {unit: len(found) for unit, found in sources.items()}
    ready = sorted((place[unit], unit) for unit in place if not waiting[unit])
    ordered = {}
    while ready:
        _, unit = heapq.heappop(ready)
        ordered[unit] = sources[unit]
        for reader in readers[unit]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, (place[reader], reader))
    return ordered


def _loop(stretch: Stretch, size: int, made: dict[Value, Value]) -> dict[Value, Value]:
    """The stretch's exports. Every sliced array enters or leaves as [outer, extent, inner]."""
    inputs = [reshape(made[x], how.flat(x.shape)) if how else made[x] for x, how in stretch.imports]
    sliced = [1 if how else None for _, how in stretch.imports]
    if _counts(stretch):
        inputs, sliced = (
            [*inputs, iota((1, stretch.extent, 1), index_type(stretch.extent))],
            [*sliced, 1],
        )
    joined = tuple(1 if stretch.members[y.node][-1] else None for y in stretch.exports)
    whole, rest = divmod(stretch.extent, size)
    turns = [Turns(_body(stretch, n), times) for n, times in ((size, whole), (rest, 1)) if n]
    outputs = Loop(tuple(turns), tuple(sliced), joined).apply(*inputs)
    pairs = zip(stretch.exports, outputs, strict=True)
    return {old: cast(reshape(new, old.shape), old.dtype) for old, new in pairs}


def _counts(stretch: Stretch) -> bool:
    """Whether it must be told which slice it is on."""
    return any(isinstance(value.op, Iota) and how for value, how in stretch.copies)


def _body(stretch: Stretch, size: int) -> Graph:
    def boundary(value: Value, how: Slicing | None) -> TensorType:
        outer, _, inner = how.flat(value.shape) if how else (0, 0, 0)
        return TensorType((outer, size, inner), value.dtype) if how else value.type

    parameters = [parameter(x.node.origin.name, boundary(x, how)) for x, how in stretch.imports]
    numbers = parameter("slice", TensorType((1, size, 1), index_type(stretch.extent)))
    made: dict[Part, Value] = {}
    with working_for(Origin()):
        for (x, how), given in zip(stretch.imports, parameters, strict=True):
            made[x, how] = reshape(given, how.part(x.shape, size)) if how else given
    for node, (*passage, how) in stretch.work:
        y, forward = node.outputs[0], node.origin.stage is Stage.FORWARD
        again = forward and node not in stretch.members and node.op.kind is not Kind.VIEW
        shape = how.part(y.shape, size) if how else y.shape
        with working_for(node.origin._replace(recomputed=again)):
            if how and isinstance(node.op, Iota):
                made[y, how] = reshape(_positions(y, how, numbers), shape)
            else:
                inputs = [made[part] for part in zip(node.inputs, passage, strict=True)]
                made[y, how] = node.op.resized(node, shape)(*inputs)
    results = []
    for y in stretch.exports:
        how = stretch.members[y.node][-1]
        with working_for(y.node.origin):
            part = reshape(made[y, how], boundary(y, how).shape)
            results.append(part if how else cast(part, widened(y.dtype)))
    return simplify(Graph((*parameters, *[numbers] * _counts(stretch)), tuple(results)))


def _positions(whole: Value, how: Slicing, numbers: Value) -> Value:
    """A slice of an iota, so that its random numbers are those of the whole."""
    outer, extent, inner = how.flat(whole.shape)
    dtype = whole.dtype if whole.dtype.kind in "iu" else INT64
    rows = iota((outer, 1, 1), dtype) * extent + cast(numbers, dtype)
    return cast(rows * inner + iota((1, 1, inner), dtype), whole.dtype)
