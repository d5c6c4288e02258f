"""Follows an axis through a graph, to find regions whose slices do not interact."""

import math
from collections import deque
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from refold.ir.elementwise import Pointwise
from refold.ir.graph import Graph, Kind, Node, Stage, Value
from refold.ir.types import Shape, replaced
from refold.ir.views import Reshape

FINE_ENOUGH = 4 * 2**20  # bytes in a slice


class Slicing(NamedTuple):
    """An axis read as [outer, extent, inner], and cut along the middle: a batch may have been
    merged with the heads after it, or with the time steps before it."""

    axis: int
    extent: int
    inner: int = 1

    def part(self, shape: Shape, size: int) -> Shape:
        return replaced(shape, self.axis, shape[self.axis] // self.extent * size)

    def flat(self, shape: Shape) -> tuple[int, int, int]:
        """The whole array as [outer, extent, inner]."""
        inner = self.inner * math.prod(shape[self.axis + 1 :])
        return math.prod(shape) // (self.extent * inner), self.extent, inner


# For a node's inputs and then its outputs. None is an input seen whole, or an output that is a sum.
OperandSlicings = tuple[Slicing | None, ...]


@dataclass(frozen=True, eq=False)
class Region:
    extent: int
    sliced_nodes: dict[Node, OperandSlicings]

    def wanted_by(self, node: Node, x: Value) -> Slicing | None:
        return self.sliced_nodes[node][node.inputs.index(x)] if node in self.sliced_nodes else None


def sliced_outputs(node: Node, slicings: OperandSlicings) -> dict[Value, Slicing | None]:
    return dict(zip(node.outputs, slicings[len(node.inputs) :], strict=True))


def follow(node: Node, slot: int, slicing: Slicing) -> OperandSlicings | None:
    """How a slicing of one operand passes through a node, unless the node needs it whole."""
    operands = (*node.inputs, *node.outputs)
    if not all(value.size for value in operands):
        return None
    if isinstance(node.op, Reshape):
        stride = slicing.flat(operands[slot].shape)[2]
        found = tuple(_at_stride(value.shape, slicing.extent, stride) for value in operands)
        return found if all(found) else None
    for axes, unit in node.op.axis_maps(node):
        if axes[slot] == slicing.axis and unit % (slicing.extent * slicing.inner) == 0:
            # Only the sums of gradients may change their order.
            if None in axes[len(node.inputs) :] and node.origin.stage is Stage.FORWARD:
                return None
            return tuple(None if a is None else slicing._replace(axis=a) for a in axes)
    return None


def _at_stride(shape: Shape, extent: int, stride: int) -> Slicing | None:
    for axis, size in enumerate(shape):
        inner, rest = divmod(stride, math.prod(shape[axis + 1 :]))
        if not rest and size % (extent * inner) == 0:
            return Slicing(axis, extent, inner)
    return None


def is_always_stored(node: Node) -> bool:
    return node.op.kind in (Kind.CONTRACTION, Kind.LOOP_NEST, Kind.ATTENTION)


def _is_large(value: Value, large_bytes: int) -> bool:
    stored = is_always_stored(value.node) and value.node.origin.stage is Stage.FORWARD
    return stored and value.type.nbytes > large_bytes


def whole_step(
    graph: Graph, axes: Iterable[tuple[int, int]], fixed: Container[Node]
) -> list[Region]:
    """The largest region that one of these (parameter, axis) reaches. Given none, it tries the
    first axes of the first parameters, where most graphs have their batch."""
    inputs = [x for x in graph.parameters if graph.readers[x]][:2]
    seeds = [(graph.parameters[position], axis) for position, axis in axes]
    seeds = seeds or [(x, axis) for x in inputs for axis in range(min(x.rank, 2))]
    best = _best_region(graph, [(x, Slicing(at, x.shape[at])) for x, at in seeds], 0, fixed)
    return [best] if best else []


def around_large_values(graph: Graph, large_bytes: int, fixed: Iterable[Node]) -> list[Region]:
    """Regions that make and use values above a size, and are joined to the rest by smaller ones."""
    regions, taken = [], set(fixed)
    large = [node.outputs[0] for node in graph.nodes if _is_large(node.outputs[0], large_bytes)]
    for value in sorted(large, key=lambda value: -value.type.nbytes):
        seeds = [] if value.node in taken else [(value, how) for how in _slicings(value, graph)]
        if best := _best_region(graph, seeds, large_bytes, taken):
            regions.append(best)
            taken.update(best.sliced_nodes)
    return regions


def _slicings(value: Value, graph: Graph) -> list[Slicing]:
    """Its own axes, and those that it is then given: a product's rows may be a batch of tokens."""
    found = [Slicing(axis, size) for axis, size in enumerate(value.shape)]
    while readers := [n for n in graph.readers[value] if isinstance(n.op, Reshape | Pointwise)]:
        node, value = readers[0], readers[0].outputs[0]
        if isinstance(node.op, Reshape):
            ways = [follow(node, 1, Slicing(axis, size)) for axis, size in enumerate(value.shape)]
            return list(dict.fromkeys([*found, *[way[0] for way in ways if way and way[0]]]))
    return found


def _best_region(
    graph: Graph, seeds: list[tuple[Value, Slicing]], large_bytes: int, taken: Container[Node]
) -> Region | None:
    def merit(region: Region) -> tuple[int, int]:
        """The forward bytes that stay in slices, less those that are needed in some other way;
        then, an axis that is long enough."""
        inside, needed = [0], 0
        for node, slicings in region.sliced_nodes.items():
            y, how = node.outputs[0], slicings[len(node.inputs)]
            if how and y.type.nbytes > large_bytes and node.origin.stage is Stage.FORWARD:
                if any(region.wanted_by(reader, y) != how for reader in graph.readers[y]):
                    needed += y.type.nbytes
                elif is_always_stored(node):
                    inside.append(y.type.nbytes)
        return max(sum(inside) - needed // 4, any(inside)), -max(
            max(inside) // region.extent, FINE_ENOUGH
        )

    regions = [
        Region(how.extent, _flood(graph, value, how, large_bytes, taken))
        for value, how in seeds
        if how.extent > 1
    ]
    best = max(regions, key=merit, default=None)
    return best if best and merit(best)[0] else None


def _flood(
    graph: Graph, seed: Value, slicing: Slicing, large_bytes: int, taken: Container[Node]
) -> dict[Node, OperandSlicings]:
    sliced_nodes: dict[Node, OperandSlicings] = {}
    core: set[Node] = set()  # the nodes that touch a large value
    pending, seen = deque([(seed, slicing)]), {seed}
    while pending:
        value, slicing = pending.popleft()
        for node in (value.node, *graph.readers[value]):
            if node in sliced_nodes or node in taken or not node.inputs:
                continue
            operands = (*node.inputs, *node.outputs)
            if (slicings := follow(node, operands.index(value), slicing)) is None:
                continue
            sliced = [(x, how) for x, how in zip(operands, slicings, strict=True) if how]
            if any(x.type.nbytes > large_bytes for x, _ in sliced):
                core.add(node)
            elif node.op.kind in (Kind.CONTRACTION, Kind.ATTENTION):
                continue
            sliced_nodes[node] = slicings
            for x, how in sliced:
                constant = x.op.kind is Kind.VIEW and not x.node.inputs  # ties nothing together
                if x not in seen and not constant:
                    seen.add(x)
                    pending.append((x, how))
    return _between(core, sliced_nodes, graph)


def _between(
    core: set[Node], sliced_nodes: dict[Node, OperandSlicings], graph: Graph
) -> dict[Node, OperandSlicings]:
    """The core, and the small work that lies on paths from it back to it."""
    ordered = sorted(sliced_nodes, key=lambda node: node.serial)
    after, before = set(core), set(core)
    for node in ordered:
        if any(x.node in after for x in node.inputs):
            after.add(node)
    for node in reversed(ordered):
        if any(not before.isdisjoint(graph.readers[y]) for y in node.outputs):
            before.add(node)
    return {node: sliced_nodes[node] for node in ordered if node in after and node in before}
