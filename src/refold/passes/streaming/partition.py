"""Divides regions into loop regions, each of which can be one loop.

A region ends wherever a value is needed whole, such as at the statistics of a batch. A backward
region computes again, slice by slice, the forward values that never left their own region.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from refold.ir.elementwise import Pointwise, add
from refold.ir.graph import Graph, Kind, Node, Stage, Value
from refold.ir.reductions import Reduce
from refold.ir.views import Reshape
from refold.passes.fusion.materialise import underlying
from refold.passes.streaming.axes import (
    OperandSlicings,
    Region,
    Slicing,
    follow,
    is_always_stored,
    sliced_outputs,
)

Part = tuple[Value, Slicing | None]  # a value as a loop sees it: a slice of it, or all


@dataclass(eq=False)
class LoopRegion:
    extent: int
    members: dict[Node, OperandSlicings]  # work that is done here, and only here
    copies: dict[Part, OperandSlicings] = field(
        default_factory=dict
    )  # and work that is also done here
    imports: dict[Part, None] = field(default_factory=dict)
    exports: dict[Value, None] = field(default_factory=dict)

    @cached_property
    def stage(self) -> Stage:
        return min(node.origin.stage for node in self.members)

    def slicing_of(self, export: Value) -> Slicing | None:
        return sliced_outputs(export.node, self.members[export.node])[export]

    @cached_property
    def work(self) -> list[tuple[Node, OperandSlicings]]:
        """In an order that works."""
        both = [*self.members.items(), *[(x.node, how) for (x, _), how in self.copies.items()]]
        return sorted(dict.fromkeys(both), key=lambda item: item[0].serial)

    @cached_property
    def hidden(self) -> list[int]:
        """The bytes of each value that would be stored whole but for this loop."""
        leaving = set(self.exports)  # and what fusion would make part of these in any case
        for node, _ in reversed(self.work):
            if node.outputs[0] in leaving and isinstance(node.op, Pointwise | Reshape):
                leaving.update(node.inputs)
        made = [sliced_outputs(node, how) for node, how in self.work if is_always_stored(node)]
        return [y.type.nbytes for each in made for y in each if each[y] and y not in leaving]

    @property
    def is_worthwhile(self) -> bool:
        crossing = [x for x, how in self.imports if how]
        crossing += [y for y in self.exports if self.slicing_of(y)]
        return 4 * sum(self.hidden) > max([x.type.nbytes for x in crossing], default=0)


@dataclass(frozen=True)
class Partition:
    """A graph as loops, and the nodes that stay outside them."""

    graph: Graph
    regions: list[LoopRegion]
    outside: set[Node]


def partition_graph(graph: Graph, regions: Iterable[Region], pauses: bool) -> Partition:
    region_of = {node: region for region in regions for node in region.sliced_nodes}
    floating = _floating(graph, region_of)
    groups = _group(graph, region_of, floating, pauses)
    # A loop region that is dropped wants values from others, which may then hide nothing.
    while True:
        partition = _connect(
            graph, [LoopRegion(s.extent, s.members) for s in groups], region_of, floating
        )
        worthwhile = [region for region in partition.regions if region.is_worthwhile]
        if len(worthwhile) == len(groups):
            return partition
        groups = worthwhile


def _floating(graph: Graph, region_of: dict[Node, Region]) -> set[Node]:
    """What is done wherever it is needed: views, light work on the arguments alone, and backward's
    light work on forward values."""
    found: set[Node] = set()
    from_forward = {x.node for x in graph.parameters}
    from_arguments = set(from_forward)
    for node in graph.nodes:
        is_view = node.op.kind is Kind.VIEW
        light = is_view or (node.op.kind is Kind.ELEMENTWISE and node in region_of)
        derived = light and all(x.node in from_forward for x in node.inputs)
        if derived or node.origin.stage is Stage.FORWARD:
            from_forward.add(node)
        if light and all(x.node in from_arguments for x in node.inputs):
            from_arguments.add(node)
        if is_view or node in from_arguments or (derived and node.origin.stage is Stage.BACKWARD):
            found.add(node)
    return found


def _group(
    graph: Graph, region_of: dict[Node, Region], floating: set[Node], pauses: bool
) -> list[LoopRegion]:
    """A node's level counts the points before it at which a loop must have finished."""
    levels: dict[Node, int] = {}
    regions: dict[tuple[Region, int], LoopRegion] = {}
    summed_in: dict[Value, tuple[Region, int]] = {}
    region_of, lowest, stage = dict(region_of), 0, Stage.FORWARD
    for node in graph.nodes:
        if node.origin.stage is not stage and pauses:
            stage, lowest = node.origin.stage, max(levels.values(), default=0) + 1
        if node in floating and not any(x.node in levels for x in node.inputs):
            continue  # it needs no loop, so a count of the labels does not cut one in two
        region = region_of.get(node)
        slicings = region.sliced_nodes[node] if region else (None,) * len(node.inputs)
        if shared := _adds_sums_of(node, graph, summed_in):
            # The sum of two sums over the slices is one too.
            (region, levels[node]), slicings = shared, (None, None, None)
            region_of[node] = region
        else:
            levels[node] = lowest
            for x, how in zip(node.inputs, slicings, strict=False):
                if x.node in levels:
                    # A sum over the slices is complete only when its loop has finished.
                    is_ready = x not in summed_in and _is_tight(x, how, region, region_of)
                    waits = x.node in region_of and not is_ready
                    levels[node] = max(levels[node], levels[x.node] + waits)
        if region and node not in floating:
            key = region, levels[node]
            regions.setdefault(key, LoopRegion(region.extent, {})).members[node] = slicings
            summed_in |= {y: key for y, how in sliced_outputs(node, slicings).items() if not how}
    return list(regions.values())


def _adds_sums_of(
    node: Node, graph: Graph, summed_in: dict[Value, tuple[Region, int]]
) -> tuple[Region, int] | None:
    """The loop region that makes both terms of an addition, each as a sum over its slices."""
    if node.op != add or any(len(graph.readers[x]) > 1 for x in node.inputs):
        return None
    first, second = (summed_in.get(underlying(x)) for x in node.inputs)
    return first if first == second else None


def _is_tight(
    x: Value, how: Slicing | None, region: Region | None, region_of: dict[Node, Region]
) -> bool:
    """Whether x is made in `region` in just the slices that are wanted of it."""
    made = region.sliced_nodes.get(x.node) if region and region_of.get(x.node) is region else None
    return made is not None and how is not None and sliced_outputs(x.node, made)[x] == how


def _connect(
    graph: Graph, regions: list[LoopRegion], region_of: dict[Node, Region], floating: set[Node]
) -> Partition:
    """Finds what each loop region copies, imports and exports."""
    home = {node: region for region in regions for node in region.members}
    outside: set[Node] = set()

    def want_whole(values: Iterable[Value]) -> None:
        pending = list(values)
        while pending:
            value = pending.pop()
            if value.node in home:
                home[value.node].exports[value] = None
            elif value.node not in outside and value.op.kind is not Kind.PARAMETER:
                outside.add(value.node)
                pending += value.node.inputs

    def copy_of(value: Value, how: Slicing | None, into: LoopRegion) -> OperandSlicings | None:
        node = value.node
        if node.op.kind is Kind.VIEW:
            return follow(node, len(node.inputs), how) if how else (None,) * (len(node.inputs) + 1)
        if not _is_tight(value, how, region_of.get(node), region_of):
            return None
        statistic = isinstance(node.op, Reduce) and 32 * value.size <= node.inputs[0].size
        repeats = node in home and home[node].stage < into.stage and value not in home[node].exports
        if node in floating or (repeats and not statistic and node.origin.remat_hint is not False):
            return region_of[node].sliced_nodes[node]
        return None

    want_whole(graph.results)
    want_whole(n.outputs[0] for n in graph.nodes if n not in home and n not in floating)
    for region in sorted(regions, key=lambda region: region.stage):
        pending = [p for n, how in region.members.items() for p in zip(n.inputs, how, strict=False)]
        while pending:
            value, how = part = pending.pop()
            if value.node in region.members or part in region.copies:
                continue
            if slicings := copy_of(value, how, region):
                region.copies[part] = slicings
                pending += zip(value.node.inputs, slicings, strict=False)
            else:
                region.imports[part] = None
                want_whole([value])
    return Partition(graph, regions, outside)
