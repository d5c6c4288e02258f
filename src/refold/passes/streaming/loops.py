"""Turns parts of a graph into loops over slices, so that their values never exist whole."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from refold.ir.dtypes import INT64, index_type, widened
from refold.ir.elementwise import cast
from refold.ir.graph import Graph, Kind, Node, Origin, Stage, Value, origin_scope, parameter
from refold.ir.loop import Iterations, Loop
from refold.ir.step import Step
from refold.ir.types import TensorType
from refold.ir.views import Iota, iota, reshape
from refold.passes.fusion.materialise import underlying
from refold.passes.simplify import simplify
from refold.passes.streaming.axes import (
    Slicing,
    around_large_values,
    is_always_stored,
    sliced_outputs,
    whole_step,
)
from refold.passes.streaming.partition import LoopRegion, Part, Partition, partition_graph

TIERS = 4, 16  # a value is large if it is within one of these factors of the largest
FINEST = 8  # halvings of the largest value


@dataclass(frozen=True, eq=False)
class Streaming:
    """One way to stream a graph: its loops, with slices of at most `slice_bytes` if possible."""

    partition: Partition
    slice_bytes: int

    def slice_size(self, region: LoopRegion) -> int:
        slices = max(-(-max(region.hidden) // self.slice_bytes), 2)
        return -(-region.extent // slices)

    @property
    def sizes(self) -> list[int]:
        return [self.slice_size(region) for region in self.partition.regions]

    @cached_property
    def overheads(self) -> tuple[float, float]:
        """Roughly, the multiply-adds that are repeated, and the bytes moved again by each slice."""
        multiply_adds = moved = 0.0
        for region, size in zip(self.partition.regions, self.sizes, strict=True):
            for node, slicings in region.work:
                if node.op.kind in (Kind.CONTRACTION, Kind.ATTENTION):
                    multiply_adds += node.op.multiply_adds(node) * (node not in region.members)
                    operands = zip((*node.inputs, *node.outputs), slicings, strict=True)
                    whole = [x for x, how in operands if not how]
                    each = sum(x.type.nbytes * (2 if x.node is node else 1) for x in whole)
                    moved += each * (-(-region.extent // size) - 1)
        return multiply_adds, moved

    def stream(self, graph: Graph) -> Graph:
        """`graph` is the one that was partitioned."""
        units = _in_order(self.partition)
        forward = set()  # a loop that begins in the forward stage draws all it reads into it
        for unit in reversed(units):
            if unit in forward or _stage(unit) is Stage.FORWARD:
                forward.update([unit, *units[unit]])
        made = {value: value for value in graph.parameters}
        for unit in units:
            stage = Stage.FORWARD if unit in forward else Stage.BACKWARD
            if isinstance(unit, Node):
                with origin_scope(unit.origin._replace(stage=stage)):
                    outputs = unit.again([made[x] for x in unit.inputs])
                made.update(zip(unit.outputs, outputs, strict=True))
            else:
                largest = max(unit.members, key=lambda node: node.outputs[0].size)
                with origin_scope(Origin(largest.origin.name, stage=stage)):
                    made.update(_loop(unit, self.slice_size(unit), made))
        return simplify(Graph(graph.parameters, tuple(made[value] for value in graph.results)))


def ways_to_stream(step: Step) -> Iterator[list[Streaming]]:
    """For each partition of the graph that hides enough, its tile sizes from coarse to fine."""
    graph = step.graph
    # What changes state stays outside any loop.
    lasting = [*step.results.updates, *[graph.results[at] for at in step.replaced]]
    fixed = {underlying(value).node for value in lasting}
    makers = list(filter(is_always_stored, graph.nodes))
    stored = [node.outputs[0].type.nbytes for node in makers]
    forward = [node.outputs[0].type.nbytes for node in makers if node.origin.stage is Stage.FORWARD]
    seen: list[list[set[Node]]] = [[]]
    for tier in (None, *TIERS) if stored else ():
        regions = (
            around_large_values(graph, max(stored) // tier, fixed)
            if tier
            else whole_step(graph, step.batch_axes, fixed)
        )
        partition = partition_graph(graph, regions, pauses=not step.joint)
        hidden = [size for region in partition.regions for size in region.hidden]
        if (members := [set(region.members) for region in partition.regions]) in seen:
            continue
        seen.append(members)
        if 5 * sum(hidden) >= sum(stored) or max(hidden) >= max(forward, default=0):
            sizes = [Streaming(partition, -(-max(hidden) >> n)) for n in range(1, FINEST + 1)]
            yield list({tuple(streaming.sizes): streaming for streaming in sizes}.values())


def _stage(unit: Node | LoopRegion) -> Stage:
    return unit.origin.stage if isinstance(unit, Node) else unit.stage


def _in_order(partition: Partition) -> dict[Node | LoopRegion, set[Node | LoopRegion]]:
    """Nodes and loops, each with those it reads, in an order as near the graph's as works."""
    unit_of: dict[Node, Node | LoopRegion] = {node: node for node in partition.outside}
    unit_of.update((node, region) for region in partition.regions for node in region.members)
    place = {unit_of[n]: number for number, n in enumerate(partition.graph.nodes) if n in unit_of}
    sources, readers = {}, {unit: list[Node | LoopRegion]() for unit in place}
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


def _loop(region: LoopRegion, size: int, made: dict[Value, Value]) -> dict[Value, Value]:
    """The loop region's exports. Every sliced array enters or leaves as [outer, extent, inner]."""
    inputs = [reshape(made[x], how.flat(x.shape)) if how else made[x] for x, how in region.imports]
    sliced = [1 if how else None for _, how in region.imports]
    if _counts(region):
        inputs, sliced = (
            [*inputs, iota((1, region.extent, 1), index_type(region.extent))],
            [*sliced, 1],
        )
    joined = tuple(1 if region.slicing_of(y) else None for y in region.exports)
    whole, rest = divmod(region.extent, size)
    iterations = [
        Iterations(_body(region, n), times) for n, times in ((size, whole), (rest, 1)) if n
    ]
    outputs = Loop(tuple(iterations), tuple(sliced), joined).apply(*inputs)
    pairs = zip(region.exports, outputs, strict=True)
    return {old: cast(reshape(new, old.shape), old.dtype) for old, new in pairs}


def _counts(region: LoopRegion) -> bool:
    """Whether it must be told which slice it is on."""
    return any(isinstance(value.op, Iota) and how for value, how in region.copies)


def _body(region: LoopRegion, size: int) -> Graph:
    def boundary(value: Value, how: Slicing | None) -> TensorType:
        outer, _, inner = how.flat(value.shape) if how else (0, 0, 0)
        return TensorType((outer, size, inner), value.dtype) if how else value.type

    parameters = [parameter(x.node.origin.name, boundary(x, how)) for x, how in region.imports]
    numbers = parameter("slice", TensorType((1, size, 1), index_type(region.extent)))
    made: dict[Part, Value] = {}
    with origin_scope(Origin()):
        for (x, how), given in zip(region.imports, parameters, strict=True):
            made[x, how] = reshape(given, how.part(x.shape, size)) if how else given
    for node, slicings in region.work:
        parts = sliced_outputs(node, slicings).items()
        (y, how), *_ = parts
        again = node.origin.stage < region.stage and node.op.kind is not Kind.VIEW
        shape = how.part(y.shape, size) if how else y.shape
        with origin_scope(node.origin._replace(recomputed=again)):
            if how and isinstance(node.op, Iota):
                made[y, how] = reshape(_positions(y, how, numbers), shape)
            else:
                inputs = [made[part] for part in zip(node.inputs, slicings, strict=False)]
                made.update(zip(parts, node.op.resized(node, shape).apply(*inputs), strict=True))
    results = []
    for y in region.exports:
        how = region.slicing_of(y)
        with origin_scope(y.node.origin):
            part = reshape(made[y, how], boundary(y, how).shape)
            results.append(part if how else cast(part, widened(y.dtype)))
    return simplify(Graph((*parameters, *[numbers] * _counts(region)), tuple(results)))


def _positions(whole: Value, how: Slicing, numbers: Value) -> Value:
    """A slice of an iota, so that its random numbers are those of the whole."""
    outer, extent, inner = how.flat(whole.shape)
    dtype = whole.dtype if whole.dtype.kind in "iu" else INT64
    rows = iota((outer, 1, 1), dtype) * extent + cast(numbers, dtype)
    return cast(rows * inner + iota((1, 1, inner), dtype), whole.dtype)
