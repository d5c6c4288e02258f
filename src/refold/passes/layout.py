"""Chooses the order in which each value's axes are stored.

A stored value is always row-major, so a layout is a transposition. Where the machine prefers it,
convolutions are made to give their channels last, with a transposed view that restores the shape.
Every later primitive that can is then moved in front of that view, until the next convolution
reads through it.
"""

import itertools
import math
from dataclasses import replace

from refold.ir.contractions import ConvDataGradient, Convolution, ConvWeightGradient, MatMul
from refold.ir.elementwise import Copy, Pointwise
from refold.ir.graph import Graph, Kind, Node, Value
from refold.ir.types import Axes, Shape, inverse
from refold.ir.views import Broadcast, Reshape, Transpose, move_axis, pad, reshape, transpose
from refold.ir.windows import Col2Im, Unfold
from refold.passes.simplify import simplify
from refold.target import Target

FEW_CHANNELS = 8  # below this, a window's rows are read in one go, and so must be padded in memory
FEW_PIXELS = 100
MOST_DEPTH = 64  # of an expression that is rebuilt in another order


def assign_layouts(graph: Graph, target: Target) -> Graph:
    unbound: dict[Value, int] = {}  # values computed from positions alone, with their depth
    arranged: dict[tuple[Value, Axes], Value] = {}
    results = set(graph.results)

    def arrange(x: Value, order: Axes) -> Value:
        """Transposes `x`, or rebuilds it in that order if it has no layout yet, like a dropout
        mask."""
        if (x, order) not in arranged:
            if unbound.get(x, 0) > 0:
                arranged[x, order] = x.op(*[arrange(value, order) for value in x.node.inputs])
            else:
                arranged[x, order] = transpose(x, order)
        return arranged[x, order]

    def may_replace(node: Node) -> bool:
        """Whether the node gives a result, such as a sum of gradients, that may overwrite an input.

        That stays in its order: it would have to be transposed back at once, so nothing is lost.
        """
        given = any(x.op.kind is Kind.PARAMETER for x in node.inputs)
        return given and isinstance(node.op, Pointwise) and node.outputs[0] in results

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        op = node.op
        if isinstance(op, Convolution):
            return _channels_last(op, *inputs) if target.channels_last(inputs[0].dtype) else None
        if isinstance(op, Transpose):
            return transpose(inputs[0], op.order)
        leader = max(inputs, key=lambda x: (_weight(x, unbound), _is_transposed(x)), default=None)
        if leader is not None and isinstance(leader.op, Transpose) and not may_replace(node):
            order = inverse(leader.op.order)
            if permuted := op.permuted(order):
                return transpose(permuted(*[arrange(x, order) for x in inputs]), leader.op.order)
            return _sink_across_ranks(node, leader.node.inputs[0], order)
        if not inputs or isinstance(op, Broadcast):
            depth = 0
        elif isinstance(op, Pointwise) and all(x in unbound for x in inputs):
            depth = 1 + max(unbound[x] for x in inputs)
        else:
            return None
        if op.kind is Kind.LOOP_NEST or depth > MOST_DEPTH:
            return None
        y = op(*inputs)
        unbound[y] = depth
        return y

    def could_change(node: Node) -> bool:
        reads_transposed = any(map(_is_transposed, node.inputs)) and not isinstance(node.op, MatMul)
        return reads_transposed or isinstance(node.op, Convolution)

    return simplify(graph.rewrite(visit)) if any(map(could_change, graph.nodes)) else graph


def _is_transposed(x: Value) -> bool:
    return isinstance(x.op, Transpose)


def _weight(x: Value, unbound: dict[Value, int]) -> int:
    """How many stored elements lie behind x. The heaviest input sets the layout."""
    while isinstance(x.op, Transpose | Broadcast):
        x = x.node.inputs[0]
    return 0 if x in unbound else x.size


def _channels_last(op: Convolution, a: Value, b: Value) -> Value | None:
    """Rebuilds a convolution with its channels stored last. Returns None if they already are."""
    if op.channels_last:
        return None
    if a.shape[1] < FEW_CHANNELS and not isinstance(op, ConvDataGradient):
        window, none = op.window, (0,) * len(op.window.axes)
        for axis, before, after in zip(window.axes, window.before, window.after, strict=True):
            a = pad(a, axis, before, after)
        op = replace(op, window=replace(window, before=none, after=none))
    if isinstance(op, ConvWeightGradient):
        return op(_stored_channels_last(a), _stored_channels_last(b))
    op = replace(op, direct=a.size < FEW_PIXELS * a.shape[1])  # now, before any slicing
    return move_axis(replace(op, channels_last=True)(_stored_channels_last(a), b), -1, 1)


def _stored_channels_last(x: Value) -> Value:
    """The same value, as a view of a copy with channels last unless it is already stored so."""
    moved = move_axis(x, 1, -1)
    if not _is_transposed(moved) or math.prod(x.shape[2:]) == 1:
        return x
    return move_axis(Copy()(moved), -1, 1)


def _sink_across_ranks(node: Node, stored: Value, order: Axes) -> Value | None:
    """The node's result, given that its input is stored with its axes in `order`."""
    op = node.op
    if isinstance(op, Unfold):
        y = replace(op, window=op.window.permuted(order))(stored)
        return transpose(y, inverse((0, *[axis + 1 for axis in order])))
    if isinstance(op, Col2Im) and order[0] == 0:
        order = tuple(axis - 1 for axis in order[1:])
        shape = tuple(op.shape[axis] for axis in order)
        return transpose(Col2Im(op.window.permuted(order), shape)(stored), inverse(order))
    if isinstance(op, Reshape) and (kept := _reshaped_order(node.inputs[0].shape, op.to, order)):
        return transpose(reshape(stored, [op.to[axis] for axis in kept]), inverse(kept))
    return None


def _reshaped_order(old: Shape, new: Shape, order: Axes) -> Axes | None:
    """The order of the new axes in memory, unless the reshape merges axes that lie apart."""
    shared = sorted({*_prefix_sizes(old)} & {*_prefix_sizes(new)})

    def runs(shape: Shape) -> list[int]:
        """Axes that are split or merged together get one number; leading 1s get 0."""
        return [sum(size < through for size in shared) for through in _prefix_sizes(shape)[1:]]

    old_runs, new_runs = runs(old), runs(new)
    stored = [axis for axis in order if old[axis] > 1]
    sequence = list(dict.fromkeys(old_runs[axis] for axis in stored))
    if stored != [a for run in sequence for a in sorted(stored) if old_runs[a] == run]:
        return None
    return tuple(
        axis for run in (0, *sequence) for axis in range(len(new)) if new_runs[axis] == run
    )


def _prefix_sizes(shape: Shape) -> list[int]:
    return list(itertools.accumulate(shape, lambda a, b: a * b, initial=1))
