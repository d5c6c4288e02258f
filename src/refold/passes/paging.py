"""Leaves frozen weights in their files. Reading one is a task, which the planner may repeat."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from refold.ir.contractions import MatMul
from refold.ir.elementwise import cast
from refold.ir.graph import Graph, Node, Stage, Value, origin_scope
from refold.ir.indexing import Gather
from refold.ir.loop import Loop, over_slices
from refold.ir.masked import unmasked
from refold.ir.paging import PageIn, PageRows
from refold.ir.step import Role, Step
from refold.ir.views import Broadcast, Transpose, Widen, broadcast, reshape, transpose
from refold.passes.fusion.materialise import underlying

LARGEST_PANEL = 32 * 2**20
FEWEST_ROWS = 64  # in a panel, and it has a multiple of them


def mark_paged(step: Step) -> Step:
    """Decides that every weight that lies in a file stays there."""
    roles = tuple(Role.PAGED if role is Role.MAPPED else role for role in step.roles)
    return replace(step, roles=roles)


def panel_bytes(step: Step) -> int:
    """Returns how much of a weight to read at once: as much as a typical weight, unless that is
    small. It does not follow from the budget, so a floor found for one holds for another."""
    sizes = sorted(x.type.nbytes for x in step.inputs_with(Role.MAPPED)) or [0]
    return min(max(sizes[len(sizes) * 9 // 10], 2**21), LARGEST_PANEL)


def page_in(step: Step, most_bytes: int) -> Step:
    """Puts a read between each paged weight and its readers."""
    paged = set(step.inputs_with(Role.PAGED))
    copies: dict[Value, Value] = {}

    def resident(x: Value) -> Value:
        if x in paged and x not in copies:
            with origin_scope(x.node.origin._replace(stage=step.graph.readers[x][0].origin.stage)):
                copies[x] = PageIn()(x)
        return copies.get(x, x)

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | Sequence[Value]:
        if isinstance(node.op, Loop):
            at = [n for n in range(len(inputs)) if _passes_through(node, n, paged)]
            given = [
                reshape(underlying(old), old.shape) if n in at else resident(new)
                for n, (old, new) in enumerate(zip(node.inputs, inputs, strict=True))
            ]
            return replace(node.op, paged=tuple(at)).apply(*given)
        inputs = tuple(map(resident, inputs))
        if isinstance(node.op, Gather):
            return _rows_of(node, inputs[1], paged) or node.again(inputs)
        if type(unmasked(node.op)) is MatMul:
            return _in_panels(node, inputs, paged, most_bytes) or node.again(inputs)
        return node.again(inputs)

    if not paged:
        return step
    graph = step.graph.rewrite(visit)
    return replace(step, graph=Graph(graph.parameters, tuple(map(resident, graph.results))))


def _passes_through(node: Node, position: int, paged: set[Value]) -> bool:
    """Whether a loop can hand the input, or a slice, to its body without touching it."""
    assert isinstance(node.op, Loop)
    if node.op.carried or node.op.counter is not None:  # its trips are too short to read on each
        return False
    x, axis = node.inputs[position], node.op.sliced[position]
    return underlying(x) in paged and math.prod(x.shape[: axis or 0]) == 1


class _Matrix(NamedTuple):
    """A paged weight, as a view shows it."""

    weight: Value
    is_transposed: bool


def _matrix_behind(x: Value, paged: set[Value]) -> _Matrix | None:
    """Looks through the transpositions and widenings of x for a paged matrix."""
    is_transposed = False
    while isinstance(x.op, Widen | Transpose):
        is_transposed, x = is_transposed ^ isinstance(x.op, Transpose), x.node.inputs[0]
    if x.rank != 2 or underlying(x) not in paged:
        return None
    return _Matrix(reshape(underlying(x), x.shape), is_transposed)


def _rows_of(node: Node, numbers: Value, paged: set[Value]) -> Value | None:
    """Turns a lookup in a paged table into a read of just those rows."""
    table = _matrix_behind(node.inputs[0], paged)
    takes_rows = isinstance(numbers.op, Broadcast) and numbers.node.inputs[0].shape[1:] == (1,)
    if table is None or table.is_transposed or node.op != Gather(0) or not takes_rows:
        return None
    rows = PageRows()(table.weight, broadcast(numbers.node.inputs[0], (numbers.shape[0], 1)))
    return cast(rows, node.outputs[0].dtype)


def _in_panels(
    node: Node, inputs: Sequence[Value], paged: set[Value], most_bytes: int
) -> Value | None:
    """Turns a product with a large paged weight into a loop over panels of the weight's rows."""
    if (matrix := _matrix_behind(node.inputs[1], paged)) is None:
        return None
    weight, is_transposed = matrix
    if not is_transposed and node.origin.stage is Stage.FORWARD:
        return None  # the rows are the depth, and cutting that would change a forward value's bits
    rows = max(most_bytes * weight.shape[0] // weight.type.nbytes // FEWEST_ROWS, 1) * FEWEST_ROWS
    if weight.type.nbytes <= most_bytes or weight.shape[0] <= rows:
        return None

    def product(a: Value, panel: Value, *mask: Value) -> Value:
        wide = panel if panel.dtype == a.dtype else Widen()(panel)
        return node.op(a, transpose(wide, (1, 0)) if is_transposed else wide, *mask)

    # The weight's rows are the second input's columns, or else its rows.
    axes = list(next(x for x, _ in node.op.axis_maps(node) if x[1] == int(is_transposed)))
    axes[1], given = 0, (inputs[0], weight, *inputs[2:])
    return replace(over_slices(product, given, axes, rows), paged=(1,))(*given)
