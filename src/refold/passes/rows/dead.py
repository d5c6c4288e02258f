"""Follows dead rows from the masked nodes that leave them out, through the work that comes after.

Whatever is computed from a dead element is dead too, so no kernel need compute it.
"""

from collections.abc import Iterable

from refold.ir.attention import Attention, TiledAttention
from refold.ir.contractions import LowRankMatMul
from refold.ir.elementwise import Pointwise
from refold.ir.graph import Graph, Node, Value
from refold.ir.indexing import Gather
from refold.ir.masked import MaskedContraction, Merge
from refold.ir.reductions import Reduce
from refold.ir.views import Broadcast, Concat, Fill, Reshape, Slice, Transpose, Widen
from refold.passes.rows.masks import Flag, carried_axes, flag_of, moved_flag, same_axes

MOST_FLAGS = 3  # that are kept for one value

Flags = tuple[Flag, ...]  # an element is dead unless it has them all

# Each element that these give reads its inputs at the same place on the axes that they carry.
_STRICT = Broadcast | Transpose | Widen | Slice | Reduce | Gather | LowRankMatMul


def live_rows(graph: Graph) -> dict[Value, Flags]:
    """Maps each value that has dead elements to the flags of its live ones."""
    live: dict[Value, Flags] = {}
    for node in graph.nodes:
        op, y = node.op, node.outputs[0]
        if isinstance(op, TiledAttention) and op.skips_rows:
            queries, keys = node.inputs[-2:]
            live[y] = _flags(queries, y, {0: 0, 2: 1})
            if not isinstance(op, Attention):
                live.update((x, _flags(keys, x, {0: 0, 3: 1})) for x in node.outputs[1:])
        elif isinstance(op, Merge) or (isinstance(op, MaskedContraction) and not op.depth):
            live[y] = _flags(node.inputs[-1], y, same_axes(range(y.rank)))
        elif any(x in live for x in node.inputs) and (found := _inherited(node, live)):
            live[y] = found
    return live


def _flags(mask: Value, y: Value, axes: dict[int, int]) -> Flags:
    """The flag of `y` that a mask stands for, given where its axes lie in `y`."""
    flag = _behind(mask)
    return _present([flag and moved_flag(flag, mask.shape, y.shape, axes)])


def _behind(mask: Value) -> Flag | None:
    """The flag for the array that a mask is a view of."""
    if isinstance(mask.op, Reshape):
        return _behind(mask.node.inputs[0])
    if isinstance(mask.op, Broadcast | Transpose):
        flag = _behind(mask.node.inputs[0])
        return flag and _carried(flag, mask.node, 0)
    return None if isinstance(mask.op, Fill) else flag_of(mask)


def _carried(flag: Flag, node: Node, position: int) -> Flag | None:
    if isinstance(node.op, Pointwise | Reshape):
        return flag
    shapes = node.inputs[position].shape, node.outputs[0].shape
    return moved_flag(flag, *shapes, carried_axes(node, position))


def _inherited(node: Node, live: dict[Value, Flags]) -> Flags:
    if not isinstance(node.op, Pointwise | Reshape | Concat | _STRICT):
        return ()
    latest_first = sorted(enumerate(node.inputs), key=lambda pair: -pair[1].node.serial)
    each = [_present(_carried(f, node, at) for f in live.get(x, ())) for at, x in latest_first]
    if isinstance(node.op, Concat):
        return tuple(flag for flag in each[0] if all(flag in others for others in each))
    return _present(flag for flags in each for flag in flags)[:MOST_FLAGS]


def _present(flags: Iterable[Flag | None]) -> Flags:
    return tuple(dict.fromkeys(filter(None, flags)))
