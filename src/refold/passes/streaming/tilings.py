"""The choices for streaming a step: a few partitions, each at several sizes of slices."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from refold.ir.graph import Kind, Node, Stage
from refold.ir.step import Step
from refold.passes.fusion.materialise import underlying
from refold.passes.streaming.axes import is_always_stored
from refold.passes.streaming.partition import LoopRegion, Partition, partition_graph
from refold.passes.streaming.regions import Region, along_the_batch, around_large_values

TIERS = 4, 16  # a value is large if it is within one of these factors of the largest
FINEST = 8  # halvings of the largest value
LEAST_SAVING = 5  # a partition is offered if it slices a fifth of the stored bytes


class Overhead(NamedTuple):
    """Roughly what streaming adds to a step."""

    multiply_adds: float  # of the products that are repeated
    moved_bytes: float  # of the unsliced operands, which every slice reads or adds to again


@dataclass(frozen=True, eq=False)
class LoopTiling:
    """A partition into loops, with slices of at most `slice_bytes` where that is possible."""

    partition: Partition
    slice_bytes: int

    def slice_size(self, loop: LoopRegion) -> int:
        """Returns how much of the loop's extent one slice takes."""
        slices = max(-(-max(loop.saved_sizes) // self.slice_bytes), 2)
        return -(-loop.extent // slices)

    @property
    def overhead(self) -> Overhead:
        multiply_adds = moved = 0.0
        for loop in self.partition.loops:
            slices = -(-loop.extent // self.slice_size(loop))
            for node, slicings in loop.work:
                if node.op.kind not in (Kind.CONTRACTION, Kind.ATTENTION):
                    continue
                if node not in loop.members:
                    multiply_adds += node.op.multiply_adds(node)
                for x, slicing in zip((*node.inputs, *node.outputs), slicings, strict=True):
                    if slicing is None:
                        passes = 2 if x.node is node else 1  # a sum is both read and written
                        moved += passes * x.type.nbytes * (slices - 1)
        return Overhead(multiply_adds, moved)


def find_tilings(step: Step) -> Iterator[list[LoopTiling]]:
    """Yields, for each distinct partition that saves enough, its tilings from coarse to fine."""
    stored = list(filter(is_always_stored, step.graph.nodes))
    if not stored:
        return
    sizes = [node.outputs[0].type.nbytes for node in stored]
    forward = [node.outputs[0].type.nbytes for node in stored if node.origin.stage is Stage.FORWARD]
    seen: list[list[set[Node]]] = []
    for regions in _region_choices(step, max(sizes)):
        partition = partition_graph(step.graph, regions, pauses=not step.joint)
        members = [set(loop.members) for loop in partition.loops]
        if not members or members in seen:
            continue
        seen.append(members)
        saved = [size for loop in partition.loops for size in loop.saved_sizes]
        slices_the_largest = max(saved) >= max(forward, default=0)
        if slices_the_largest or LEAST_SAVING * sum(saved) >= sum(sizes):
            yield _coarse_to_fine(partition, max(saved))


def lasting_nodes(step: Step) -> set[Node]:
    """The nodes that change a state or write over an argument, which no loop may do."""
    lasting = [*step.results.updates, *[step.graph.results[at] for at in step.replaced]]
    return {underlying(value).node for value in lasting}


def _region_choices(step: Step, largest_bytes: int) -> Iterator[list[Region]]:
    """Yields the region along the batch, and then those round the values of each tier."""
    graph = step.graph
    excluded = lasting_nodes(step)
    yield along_the_batch(graph, step.batch_axes, excluded)
    for tier in TIERS:
        yield around_large_values(graph, largest_bytes // tier, excluded)


def _coarse_to_fine(partition: Partition, largest_bytes: int) -> list[LoopTiling]:
    """Halves the slices again and again, and keeps one tiling for each distinct set of sizes."""
    distinct = {}
    for halvings in range(1, FINEST + 1):
        tiling = LoopTiling(partition, -(-largest_bytes >> halvings))
        distinct[tuple(map(tiling.slice_size, partition.loops))] = tiling
    return list(distinct.values())
