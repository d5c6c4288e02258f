"""From a sequence of runs to a schedule with an address for everything."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from math import fsum

from refold.memory.graph import Datum, Vertex
from refold.memory.lifetimes import Allocation, blocks_by_run, loads
from refold.memory.placement import place
from refold.memory.problem import Address, Run, Schedule


def assign_addresses(sequence: Sequence[Vertex], packs: bool) -> Schedule:
    touched = list(blocks_by_run(sequence))
    blocks = list(dict.fromkeys(block for by_value in touched for block in by_value.values()))
    arena = live = max(loads(blocks))
    if packs:
        offsets = place(blocks)
        arena = max((offsets[block] + block.size for block in blocks), default=0)
    else:
        starts = accumulate((block.size for block in blocks), initial=0)
        offsets = dict(zip(blocks, starts, strict=False))

    def locate(values: Iterable[Datum], own: dict[Datum | None, Allocation]) -> tuple[Address, ...]:
        return tuple([Address(v.home, offsets[own[v]] if v.size else 0) for v in values])

    runs = []
    stage = 0
    for node, own in zip(sequence, touched, strict=True):
        stage = max(stage, node.stage)
        if node.task is not None:
            reads, writes = locate(node.arguments, own), locate(node.results, own)
            scratch = offsets[own[None]] if node.scratch else 0
            runs.append(Run(node.task, stage, reads, writes, scratch))
    return Schedule(tuple(runs), arena, live, cost=fsum(node.cost for node in sequence))
