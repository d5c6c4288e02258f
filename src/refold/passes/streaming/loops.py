"""The streaming pass, which replaces each loop region of a graph with a loop node."""

import heapq

from refold.ir.dtypes import INT64, index_type, widened
from refold.ir.elementwise import cast
from refold.ir.graph import Graph, Kind, Node, Origin, Stage, Value, origin_scope, parameter
from refold.ir.loop import Iterations, Loop
from refold.ir.types import TensorType
from refold.ir.views import Iota, iota, reshape
from refold.passes.simplify import simplify
from refold.passes.streaming.axes import Slicing, output_slicings
from refold.passes.streaming.partition import LoopRegion, Part, Partition, input_parts
from refold.passes.streaming.tilings import LoopTiling

SLICED_AXIS = 1  # a sliced array enters or leaves a loop as [outer, extent, inner]

_Unit = Node | LoopRegion  # what becomes one node of the new graph


def stream(graph: Graph, tiling: LoopTiling) -> Graph:
    """`graph` must be the one that the tiling was found for."""
    sources = _in_order(tiling.partition)
    forward: set[_Unit] = set()  # a loop that begins in the forward stage draws in all it reads
    for unit in reversed(sources):
        if unit in forward or _stage(unit) is Stage.FORWARD:
            forward.update([unit, *sources[unit]])
    made = {value: value for value in graph.parameters}
    for unit in sources:
        stage = Stage.FORWARD if unit in forward else Stage.BACKWARD
        if isinstance(unit, Node):
            with origin_scope(unit.origin._replace(stage=stage)):
                outputs = unit.again([made[x] for x in unit.inputs])
            made.update(zip(unit.outputs, outputs, strict=True))
        else:
            largest = max(unit.members, key=lambda node: node.outputs[0].size)
            with origin_scope(Origin(largest.origin.name, stage=stage)):
                made.update(_build_loop(unit, tiling.slice_size(unit), made))
    return simplify(Graph(graph.parameters, tuple(made[value] for value in graph.results)))


def _stage(unit: _Unit) -> Stage:
    return unit.origin.stage if isinstance(unit, Node) else unit.stage


def _in_order(partition: Partition) -> dict[_Unit, set[_Unit]]:
    """Maps each unit to those that it reads, in a topological order near to the graph's own."""
    unit_of: dict[Node, _Unit] = {node: node for node in partition.outside}
    unit_of.update((node, loop) for loop in partition.loops for node in loop.members)
    place = {unit_of[n]: number for number, n in enumerate(partition.graph.nodes) if n in unit_of}
    sources, readers = {}, {unit: list[_Unit]() for unit in place}
    for unit in place:
        inputs = unit.inputs if isinstance(unit, Node) else [part.value for part in unit.imports]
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


def _build_loop(loop: LoopRegion, size: int, made: dict[Value, Value]) -> dict[Value, Value]:
    """Returns the new value of each export. `made` has the new value of each import."""
    inputs = [
        reshape(made[x], slicing.flat_shape(x.shape)) if slicing else made[x]
        for x, slicing in loop.imports
    ]
    sliced = [SLICED_AXIS if part.slicing else None for part in loop.imports]
    if _needs_indices(loop):
        inputs.append(iota((1, loop.extent, 1), index_type(loop.extent)))
        sliced.append(SLICED_AXIS)
    joined = [SLICED_AXIS if loop.slicing_of(y) else None for y in loop.exports]
    full_slices, remainder = divmod(loop.extent, size)
    iterations = [Iterations(_build_body(loop, size), full_slices)]
    if remainder:
        iterations.append(Iterations(_build_body(loop, remainder), 1))
    outputs = Loop(tuple(iterations), tuple(sliced), tuple(joined)).apply(*inputs)
    pairs = zip(loop.exports, outputs, strict=True)
    return {old: cast(reshape(new, old.shape), old.dtype) for old, new in pairs}


def _needs_indices(loop: LoopRegion) -> bool:
    """Whether the body slices an iota, and so must be told which indices its slice covers."""
    return any(isinstance(part.value.op, Iota) and part.slicing for part in loop.copies)


def _build_body(loop: LoopRegion, size: int) -> Graph:
    """Returns the graph that works on one slice of that size."""
    parameters = [
        parameter(part.value.node.origin.name, _type_at_the_edge(part, size))
        for part in loop.imports
    ]
    indices = parameter("slice", TensorType((1, size, 1), index_type(loop.extent)))
    made: dict[Part, Value] = {}
    with origin_scope(Origin()):
        for part, given in zip(loop.imports, parameters, strict=True):
            x, slicing = part
            made[part] = reshape(given, slicing.slice_shape(x.shape, size)) if slicing else given
    for node, slicings in loop.work:
        outputs = [Part(*output) for output in output_slicings(node, slicings).items()]
        y, slicing = outputs[0]
        is_recomputed = node.origin.stage < loop.stage and node.op.kind is not Kind.VIEW
        shape = slicing.slice_shape(y.shape, size) if slicing else y.shape
        with origin_scope(node.origin._replace(recomputed=is_recomputed)):
            if slicing and isinstance(node.op, Iota):
                made[outputs[0]] = reshape(slice_of_iota(y, slicing, indices), shape)
            else:
                inputs = [made[part] for part in input_parts(node, slicings)]
                made.update(zip(outputs, node.op.resized(node, shape).apply(*inputs), strict=True))
    results = []
    for y in loop.exports:
        part = Part(y, loop.slicing_of(y))
        with origin_scope(y.node.origin):
            result = reshape(made[part], _type_at_the_edge(part, size).shape)
            results.append(result if part.slicing else cast(result, widened(y.dtype)))
    if _needs_indices(loop):
        parameters.append(indices)
    return simplify(Graph(tuple(parameters), tuple(results)))


def _type_at_the_edge(part: Part, size: int) -> TensorType:
    """Returns the type in which an import or an export passes between the loop and its body."""
    if part.slicing is None:
        return part.value.type
    outer, _, inner = part.slicing.flat_shape(part.value.shape)
    return TensorType((outer, size, inner), part.value.dtype)


def slice_of_iota(unsliced: Value, slicing: Slicing, indices: Value) -> Value:
    """Counts as the unsliced iota does, so that a slice draws the same random numbers."""
    outer, extent, inner = slicing.flat_shape(unsliced.shape)
    dtype = unsliced.dtype if unsliced.dtype.kind in "iu" else INT64
    rows = iota((outer, 1, 1), dtype) * extent + cast(indices, dtype)
    return cast(rows * inner + iota((1, 1, inner), dtype), unsliced.dtype)
