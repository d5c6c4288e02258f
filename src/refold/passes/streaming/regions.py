"""Follows an axis through a graph, to find regions whose slices do not interact."""

from collections import deque
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from refold.ir.elementwise import Pointwise
from refold.ir.graph import Graph, Kind, Node, Stage, Value
from refold.ir.views import Reshape
from refold.passes.streaming.axes import OperandSlicings, Slicing, is_always_stored, propagate

FINE_ENOUGH = 4 * 2**20  # bytes in a slice, below which a longer axis is no better

# A value that leaves a region is stored in full, as it would be without streaming. It undoes only
# part of the saving, so its bytes count for a quarter.
ESCAPE_DISCOUNT = 4


@dataclass(frozen=True, eq=False)
class Region:
    """Nodes that can all work on slices of one axis, which has the length `extent`."""

    extent: int
    sliced_nodes: dict[Node, OperandSlicings]

    def slicing_read_by(self, node: Node, x: Value) -> Slicing | None:
        return self.sliced_nodes[node][node.inputs.index(x)] if node in self.sliced_nodes else None


class _Seed(NamedTuple):
    """A sliced value, from which a region grows."""

    value: Value
    slicing: Slicing


class _Score(NamedTuple):
    """How good a region is. More is better, and the first field counts first."""

    bytes_saved: int
    minus_slice_bytes: int  # of its largest value, at the finest slices


def along_the_batch(
    graph: Graph, batch_axes: Iterable[tuple[int, int]], excluded: Container[Node]
) -> list[Region]:
    """Returns the best region, if any, that grows from one of the (parameter, axis) pairs.

    Given none, it tries the first axes of the first parameters, where most graphs have their batch.
    """
    axes = [(graph.parameters[position], axis) for position, axis in batch_axes]
    if not axes:
        inputs = [x for x in graph.parameters if graph.readers[x]][:2]
        axes = [(x, axis) for x in inputs for axis in range(min(x.rank, 2))]
    seeds = [_Seed(x, Slicing(axis, x.shape[axis])) for x, axis in axes]
    best = _best_region(graph, seeds, 0, excluded)
    return [best] if best else []


def around_large_values(graph: Graph, large_bytes: int, excluded: Iterable[Node]) -> list[Region]:
    """Returns regions that make and use the values above a size, and that only smaller values join
    to the rest of the graph. The largest value chooses first."""
    regions, taken = [], set(excluded)
    large = [
        node.outputs[0]
        for node in graph.nodes
        if is_always_stored(node) and _is_large_and_forward(node, large_bytes)
    ]
    for value in sorted(large, key=lambda value: -value.type.nbytes):
        if value.node in taken:
            continue
        seeds = [_Seed(value, slicing) for slicing in _possible_slicings(value, graph)]
        if best := _best_region(graph, seeds, large_bytes, taken):
            regions.append(best)
            taken.update(best.sliced_nodes)
    return regions


def _is_large_and_forward(node: Node, large_bytes: int) -> bool:
    return node.origin.stage is Stage.FORWARD and node.outputs[0].type.nbytes > large_bytes


def _possible_slicings(value: Value, graph: Graph) -> list[Slicing]:
    """Lists the value's own axes, and those that the next reshape gives it: the rows of a product
    may turn out to be a batch of tokens."""
    found = [Slicing(axis, size) for axis, size in enumerate(value.shape)]
    while readers := [n for n in graph.readers[value] if isinstance(n.op, Reshape | Pointwise)]:
        node, value = readers[0], readers[0].outputs[0]
        if isinstance(node.op, Reshape):
            for axis, size in enumerate(value.shape):
                before, _ = propagate(node, 1, Slicing(axis, size)) or (None, None)
                if before and before not in found:
                    found.append(before)
            break
    return found


def _best_region(
    graph: Graph, seeds: list[_Seed], large_bytes: int, excluded: Container[Node]
) -> Region | None:
    """Grows a region from each seed, and returns the best, unless it saves nothing."""
    regions = [_grow(graph, x, large_bytes, excluded) for x in seeds if x.slicing.extent > 1]
    best = max(regions, key=lambda region: _score(graph, region, large_bytes), default=None)
    return best if best and _score(graph, best, large_bytes).bytes_saved else None


def _score(graph: Graph, region: Region, large_bytes: int) -> _Score:
    """Weighs the large forward values that stay in slices against those that escape."""
    staying, escaping = [], 0
    for node, slicings in region.sliced_nodes.items():
        y, slicing = node.outputs[0], slicings[len(node.inputs)]
        if slicing and _is_large_and_forward(node, large_bytes):
            if any(region.slicing_read_by(reader, y) != slicing for reader in graph.readers[y]):
                escaping += y.type.nbytes
            elif is_always_stored(node):
                staying.append(y.type.nbytes)
    if not staying:
        return _Score(0, -FINE_ENOUGH)
    bytes_saved = max(sum(staying) - escaping // ESCAPE_DISCOUNT, 1)  # it still beats no region
    return _Score(bytes_saved, -max(max(staying) // region.extent, FINE_ENOUGH))


def _grow(graph: Graph, seed: _Seed, large_bytes: int, excluded: Container[Node]) -> Region:
    """Spreads the slicing breadth first, to writers and readers. It stops at a node that cannot be
    sliced, and at a product of small values, which slicing would only slow down."""
    sliced_nodes: dict[Node, OperandSlicings] = {}
    core: set[Node] = set()  # the nodes that touch a large value
    pending, seen = deque([seed]), {seed.value}
    while pending:
        value, slicing = pending.popleft()
        for node in (value.node, *graph.readers[value]):
            if node in sliced_nodes or node in excluded or not node.inputs:
                continue
            operands = (*node.inputs, *node.outputs)
            if (slicings := propagate(node, operands.index(value), slicing)) is None:
                continue
            sliced = [_Seed(x, own) for x, own in zip(operands, slicings, strict=True) if own]
            if any(x.value.type.nbytes > large_bytes for x in sliced):
                core.add(node)
            elif node.op.kind in (Kind.CONTRACTION, Kind.ATTENTION):
                continue
            sliced_nodes[node] = slicings
            for x in sliced:
                is_constant = x.value.op.kind is Kind.VIEW and not x.value.node.inputs
                if x.value not in seen and not is_constant:  # which ties no readers together
                    seen.add(x.value)
                    pending.append(x)
    return Region(seed.slicing.extent, _trimmed_to(core, sliced_nodes, graph))


def _trimmed_to(
    core: set[Node], sliced_nodes: dict[Node, OperandSlicings], graph: Graph
) -> dict[Node, OperandSlicings]:
    """Keeps the core, and the small work that lies on a path from the core back to it."""
    ordered = sorted(sliced_nodes, key=lambda node: node.serial)
    after, before = set(core), set(core)
    for node in ordered:
        if any(x.node in after for x in node.inputs):
            after.add(node)
    for node in reversed(ordered):
        if any(not before.isdisjoint(graph.readers[y]) for y in node.outputs):
            before.add(node)
    return {node: sliced_nodes[node] for node in ordered if node in after and node in before}
