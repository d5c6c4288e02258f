"""Leaves frozen weights in their files. Reading one is a task, which the planner may repeat."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from refold.ir.contractions import MatMul, swap_last
from refold.ir.graph import Graph, Node, Stage, Value, origin_scope
from refold.ir.grouped import GroupedMatMul
from refold.ir.indexing import Gather
from refold.ir.loop import Loop, over_slices
from refold.ir.masked import unmasked
from refold.ir.paging import PageGroups, PageIn, PageRows
from refold.ir.step import Role, Step
from refold.ir.types import divisors
from refold.ir.views import Broadcast, Decode, Transpose, broadcast, pad, reshape, slice_axis
from refold.passes.fusion.materialise import underlying

LARGEST_PANEL = 32 * 2**20
FEWEST_ROWS = 64  # in a panel, and it has a multiple of them
GROUPS_BYTES = 8 * 2**20  # of experts that are read together, and are then still in the cache
AHEAD_BYTES = 16 * 2**20  # how far the disk is asked to keep ahead of the experts in use


def mark_paged(step: Step) -> Step:
    """Decides that every weight that lies in a file stays there."""
    roles = tuple(Role.PAGED if role is Role.MAPPED else role for role in step.roles)
    return replace(step, roles=roles)


def panel_bytes(step: Step) -> int:
    """Returns how much of a weight to read at once: as much as a typical weight, unless that is
    small. It does not follow from the budget, so a floor found for one holds for another."""
    weights = [*step.inputs_with(Role.MAPPED), *step.inputs_with(Role.PAGED)]
    sizes = sorted(x.type.nbytes for x in weights) or [0]
    return min(max(sizes[len(sizes) * 9 // 10], 2**21), LARGEST_PANEL)


def page_in(step: Step, most_bytes: int, threads: int) -> Step:
    """Puts a read between each paged weight and its readers."""
    paged = set(step.inputs_with(Role.PAGED))
    copies: dict[Value, Value] = {}

    def resident(x: Value) -> Value:
        if x in paged and x not in copies:
            with origin_scope(x.node.origin._replace(stage=step.graph.readers[x][0].origin.stage)):
                copies[x] = PageIn(threads=threads)(x)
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
            return _rows_of(node, *inputs) or node.again(inputs)
        if type(unmasked(node.op)) is MatMul:
            return _in_panels(node, inputs, most_bytes) or node.again(inputs)
        if isinstance(node.op, GroupedMatMul):
            return _by_groups(node, inputs, threads) or node.again(inputs)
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
    if node.op.strips and node.op.strips[position]:  # it may have to copy the slice
        return False
    return underlying(x) in paged and math.prod(x.shape[: axis or 0]) == 1


class _Weight(NamedTuple):
    """A paged weight, as a view shows it. Its parts can all be cut along their first axis."""

    parts: tuple[Value, ...]
    paged: tuple[int, ...]  # the parts that are still in their files
    decode: Decode | None
    is_transposed: bool  # on its last two axes

    @property
    def length(self) -> int:
        """The size of the first axis."""
        return self.parts[0].shape[0]

    @property
    def nbytes(self) -> int:
        return sum(self.parts[at].type.nbytes for at in self.paged)

    def shown(self, parts: Sequence[Value]) -> Value:
        """The same view of some rows of the parts."""
        x = self.decode(*parts) if self.decode else parts[0]
        return swap_last(x) if self.is_transposed else x


def _weight_behind(x: Value, rank: int) -> _Weight | None:
    """Looks through the transpositions and the decoding of x for a weight that is paged in."""
    swap, is_transposed = Transpose((*range(rank - 2), rank - 1, rank - 2)), False
    while x.op == swap:
        is_transposed, x = not is_transposed, x.node.inputs[0]
    decode = x.op if isinstance(x.op, Decode) else None
    parts = list(x.node.inputs if decode else [x])
    paged = tuple(at for at, part in enumerate(parts) if isinstance(underlying(part).op, PageIn))
    if x.rank != rank or 0 not in paged:
        return None
    for at in paged:
        parts[at] = reshape(underlying(parts[at]).node.inputs[0], parts[at].shape)
    return _Weight(tuple(parts), paged, decode, is_transposed)


def _rows_of(node: Node, table: Value, numbers: Value) -> Value | None:
    """Turns a lookup in a paged table into a read of just those rows."""
    weight = _weight_behind(table, 2)
    takes_rows = isinstance(numbers.op, Broadcast) and numbers.node.inputs[0].shape[1:] == (1,)
    if weight is None or weight.is_transposed or node.op != Gather(0) or not takes_rows:
        return None
    numbers = broadcast(numbers.node.inputs[0], (numbers.shape[0], 1))

    def rows(at: int, part: Value) -> Value:
        if at in weight.paged:
            return PageRows()(part, numbers)
        return node.op(part, broadcast(numbers, (numbers.size, part.shape[1])))

    return weight.shown([rows(*pair) for pair in enumerate(weight.parts)])


def _in_panels(node: Node, inputs: Sequence[Value], most_bytes: int) -> Value | None:
    """Turns a product with a large paged weight into a loop over panels of the weight's rows."""
    if (weight := _weight_behind(inputs[1], 2)) is None:
        return None
    if not weight.is_transposed and node.origin.stage is Stage.FORWARD:
        return None  # the rows are the depth, and cutting that would change a forward value's bits
    rows = max(most_bytes * weight.length // weight.nbytes // FEWEST_ROWS, 1) * FEWEST_ROWS
    if weight.nbytes <= most_bytes or weight.length <= rows:
        return None
    count = len(weight.parts)

    def product(a: Value, *rest: Value) -> Value:
        return node.op(a, weight.shown(rest[:count]), *rest[count:])

    # The weight's rows are the second input's columns, or else its rows.
    left, _, *others = next(x for x, _ in node.op.axis_maps(node) if x[1] == weight.is_transposed)
    given, axes = (inputs[0], *weight.parts, *inputs[2:]), (left, *[0] * count, *others)
    loop = over_slices(product, given, axes, rows)
    return replace(loop, paged=tuple(1 + at for at in weight.paged))(*given)


def _by_groups(node: Node, inputs: Sequence[Value], threads: int) -> Value | None:
    """Turns a grouped product with a paged stack into a loop over a few matrices at a time, which
    reads only those that have rows."""
    assert isinstance(node.op, GroupedMatMul)
    a, stack, starts, stops = inputs
    if (weight := _weight_behind(stack, 3)) is None:
        return None
    each = weight.nbytes // weight.length
    size = max(n for n in divisors(weight.length) if n == 1 or n * each <= GROUPS_BYTES)
    ahead = min(max(AHEAD_BYTES // each, size), weight.length)
    chosen, multiply = starts < stops, replace(node.op, turns=weight.length // size)
    coming = slice_axis(pad(chosen, 0, 0, ahead), 0, ahead, None)

    def product(a: Value, starts: Value, stops: Value, *rest: Value) -> Value:
        flags, parts = rest[:2], list(rest[2:])
        for at in weight.paged:
            parts[at] = PageGroups(ahead, threads=threads)(parts[at], *flags)
        return multiply(a, weight.shown(parts), starts, stops)

    given = a, starts, stops, chosen, coming, *weight.parts
    loop = over_slices(product, given, (None, *[0] * (len(given) - 1), None), size)
    return replace(loop, fills=True)(*given)
