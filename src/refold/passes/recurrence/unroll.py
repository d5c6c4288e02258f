"""Unrolls the scans that are too short to repay a loop."""

from collections.abc import Sequence

from refold.ir.graph import Graph, Node, Value
from refold.ir.loop import Loop
from refold.ir.recurrence import without_the_loop

MOST_UNROLLED = 4  # trips


def unroll_short_scans(graph: Graph) -> Graph:
    def visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if isinstance(op := node.op, Loop) and _is_short(op):
            return without_the_loop(op, inputs)
        return None

    has_any = any(isinstance(node.op, Loop) and _is_short(node.op) for node in graph.nodes)
    return graph.rewrite(visit) if has_any else graph


def _is_short(loop: Loop) -> bool:
    return loop.is_scan and loop.counter is None and loop.slices <= MOST_UNROLLED
