"""Divides regions into loop regions, each of which can be one loop.

A loop ends wherever a value is needed unsliced, such as at the statistics of a batch. A backward
loop computes again, slice by slice, the forward values that never left their own loop.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from refold.ir.elementwise import Pointwise, add
from refold.ir.graph import Graph, Kind, Node, Stage, Value
from refold.ir.reductions import Reduce
from refold.ir.views import Reshape
from refold.passes.fusion.materialise import underlying
from refold.passes.streaming.axes import (
    OperandSlicings,
    Slicing,
    is_always_stored,
    output_slicings,
    propagate,
)
from refold.passes.streaming.regions import Region

MOST_CROSSING = 4  # a loop must save more than a quarter of the largest value that crosses its edge
STATISTIC = 32  # a reduction that shrinks its input this many times is stored, not recomputed


class Part(NamedTuple):
    """A value as a loop sees it: a slice of it or, without a slicing, all of it."""

    value: Value
    slicing: Slicing | None


def input_parts(node: Node, slicings: OperandSlicings) -> list[Part]:
    return list(map(Part, node.inputs, slicings))


@dataclass(eq=False)
class LoopRegion:
    """The nodes of one loop, and the values that cross its edge. The last two are ordered sets."""

    extent: int
    members: dict[Node, OperandSlicings]  # the nodes that run here, and only here
    copies: dict[Part, OperandSlicings] = field(default_factory=dict)  # made here too, to be read
    imports: dict[Part, None] = field(default_factory=dict)
    exports: dict[Value, None] = field(default_factory=dict)

    @cached_property
    def stage(self) -> Stage:
        return min(node.origin.stage for node in self.members)

    def slicing_of(self, export: Value) -> Slicing | None:
        return output_slicings(export.node, self.members[export.node])[export]

    @cached_property
    def work(self) -> list[tuple[Node, OperandSlicings]]:
        """The members and the copies, in the graph's order."""
        copies = [(part.value.node, slicings) for part, slicings in self.copies.items()]
        both = dict.fromkeys([*self.members.items(), *copies])
        return sorted(both, key=lambda item: item[0].serial)

    @cached_property
    def saved_sizes(self) -> list[int]:
        """The bytes of each value that stays in slices, and would otherwise be stored in full."""
        leaving = set(self.exports)  # and what fusion would make part of these in any case
        for node, _ in reversed(self.work):
            if node.outputs[0] in leaving and isinstance(node.op, Pointwise | Reshape):
                leaving.update(node.inputs)
        return [
            y.type.nbytes
            for node, slicings in self.work
            if is_always_stored(node)
            for y, slicing in output_slicings(node, slicings).items()
            if slicing and y not in leaving
        ]

    @property
    def is_worthwhile(self) -> bool:
        crossing = [part.value for part in self.imports if part.slicing]
        crossing += [y for y in self.exports if self.slicing_of(y)]
        largest = max([x.type.nbytes for x in crossing], default=0)
        return MOST_CROSSING * sum(self.saved_sizes) > largest


@dataclass(frozen=True)
class Partition:
    """A graph as loops, and the nodes that stay outside them."""

    graph: Graph
    loops: list[LoopRegion]
    outside: set[Node]


class _LoopKey(NamedTuple):
    """Names a loop. The nodes of a region that have the same level share one."""

    region: Region
    level: int


def partition_graph(graph: Graph, regions: Iterable[Region], pauses: bool) -> Partition:
    """With `pauses`, forward and backward are separate calls, so no loop may span both."""
    region_of = {node: region for region in regions for node in region.sliced_nodes}
    duplicable = _duplicable(graph, region_of)
    loops = _group(graph, region_of, duplicable, pauses)
    # The nodes of a loop that is dropped need values from other loops, which may then save nothing.
    while True:
        unconnected = [LoopRegion(loop.extent, loop.members) for loop in loops]
        partition = _connect(graph, unconnected, region_of, duplicable)
        worthwhile = [loop for loop in partition.loops if loop.is_worthwhile]
        if len(worthwhile) == len(loops):
            return partition
        loops = worthwhile


def _duplicable(graph: Graph, region_of: dict[Node, Region]) -> set[Node]:
    """Finds the nodes that belong to no loop, and are copied into each that needs them: views,
    elementwise work on the arguments alone, and backward's elementwise work on forward values."""
    found: set[Node] = set()
    from_forward = {x.node for x in graph.parameters}
    from_arguments = set(from_forward)
    for node in graph.nodes:
        is_view = node.op.kind is Kind.VIEW
        is_light = is_view or (node.op.kind is Kind.ELEMENTWISE and node in region_of)
        is_derived = is_light and all(x.node in from_forward for x in node.inputs)
        if is_derived or node.origin.stage is Stage.FORWARD:
            from_forward.add(node)
        if is_light and all(x.node in from_arguments for x in node.inputs):
            from_arguments.add(node)
        is_backward = node.origin.stage is Stage.BACKWARD
        if is_view or node in from_arguments or (is_derived and is_backward):
            found.add(node)
    return found


def _group(
    graph: Graph, region_of: dict[Node, Region], duplicable: set[Node], pauses: bool
) -> list[LoopRegion]:
    """Puts the nodes of each region into loops, by level.

    A node's level counts the points before it at which some loop must have finished.
    """
    levels: dict[Node, int] = {}
    loops: dict[_LoopKey, LoopRegion] = {}
    summed_in: dict[Value, _LoopKey] = {}
    region_of, lowest, stage = dict(region_of), 0, Stage.FORWARD
    for node in graph.nodes:
        if node.origin.stage is not stage and pauses:
            stage, lowest = node.origin.stage, max(levels.values(), default=0) + 1
        if node in duplicable and not any(x.node in levels for x in node.inputs):
            continue  # it needs no loop, so a count of the labels does not cut one in two
        region = region_of.get(node)
        slicings = region.sliced_nodes[node] if region else (None,) * len(node.inputs)
        if shared := _loop_of_both_terms(node, graph, summed_in):
            # The sum of two sums over the slices is one too.
            region = region_of[node] = shared.region
            levels[node], slicings = shared.level, (None, None, None)
        else:
            levels[node] = lowest
            for part in input_parts(node, slicings):
                if (source := part.value.node) in levels:
                    # A sum over the slices is complete only when its loop has finished.
                    is_ready = part.value not in summed_in and _is_made_in(region, part, region_of)
                    waits = source in region_of and not is_ready
                    levels[node] = max(levels[node], levels[source] + (1 if waits else 0))
        if region and node not in duplicable:
            key = _LoopKey(region, levels[node])
            loops.setdefault(key, LoopRegion(region.extent, {})).members[node] = slicings
            for y, slicing in output_slicings(node, slicings).items():
                if slicing is None:
                    summed_in[y] = key
    return list(loops.values())


def _loop_of_both_terms(
    node: Node, graph: Graph, summed_in: dict[Value, _LoopKey]
) -> _LoopKey | None:
    """If the node adds two sums over the slices of one loop, returns that loop."""
    if node.op != add or any(len(graph.readers[x]) > 1 for x in node.inputs):
        return None
    first, second = (summed_in.get(underlying(x)) for x in node.inputs)
    return first if first == second else None


def _is_made_in(region: Region | None, part: Part, region_of: dict[Node, Region]) -> bool:
    """Whether the region makes the value in just the slices that are wanted of it."""
    value, slicing = part
    if region is None or slicing is None or region_of.get(value.node) is not region:
        return False
    slicings = region.sliced_nodes.get(value.node)
    return slicings is not None and output_slicings(value.node, slicings)[value] == slicing


def _connect(
    graph: Graph, loops: list[LoopRegion], region_of: dict[Node, Region], duplicable: set[Node]
) -> Partition:
    """Fills in what each loop copies, imports and exports."""
    loop_of = {node: loop for loop in loops for node in loop.members}
    outside: set[Node] = set()

    def require_unsliced(values: Iterable[Value]) -> None:
        """Each value is exported by its loop, or else is computed outside all loops."""
        pending = list(values)
        while pending:
            value = pending.pop()
            if value.node in loop_of:
                loop_of[value.node].exports[value] = None
            elif value.node not in outside and value.op.kind is not Kind.PARAMETER:
                outside.add(value.node)
                pending += value.node.inputs

    def slicings_of_copy(part: Part, reader: LoopRegion) -> OperandSlicings | None:
        """Says how the reader can make the part itself. Returns None if it should import it."""
        value, node = part.value, part.value.node
        if node.op.kind is Kind.VIEW:
            if part.slicing is None:
                return (None,) * (len(node.inputs) + 1)
            return propagate(node, len(node.inputs), part.slicing)
        if not _is_made_in(region_of.get(node), part, region_of):
            return None
        if node in duplicable or _is_recomputed(value, loop_of.get(node), reader):
            return region_of[node].sliced_nodes[node]
        return None

    require_unsliced(graph.results)
    require_unsliced(n.outputs[0] for n in graph.nodes if n not in loop_of and n not in duplicable)
    for loop in sorted(loops, key=lambda loop: loop.stage):
        pending = [part for member in loop.members.items() for part in input_parts(*member)]
        while pending:
            part = pending.pop()
            if part.value.node in loop.members or part in loop.copies:
                continue
            if slicings := slicings_of_copy(part, loop):
                loop.copies[part] = slicings
                pending += input_parts(part.value.node, slicings)
            else:
                loop.imports[part] = None
                require_unsliced([part.value])
    return Partition(graph, loops, outside)


def _is_recomputed(value: Value, writer: LoopRegion | None, reader: LoopRegion) -> bool:
    """Whether a backward loop makes this value of a forward loop again, to save storing it."""
    if writer is None or writer.stage >= reader.stage or value in writer.exports:
        return False
    node = value.node
    is_statistic = isinstance(node.op, Reduce) and STATISTIC * value.size <= node.inputs[0].size
    return not is_statistic and node.origin.remat_hint is not False
