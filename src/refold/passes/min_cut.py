"""Chooses which forward values backward reads, and which it computes again in passing.

Only what is nearly free to repeat is considered: elementwise work on a single large value. Among
those choices, a minimum cut finds the fewest bytes to keep. Anything costlier is left to the
planner, which repeats whole kernels and knows their cost.
"""

import math
from collections.abc import Container, Sequence

from refold.ir.dtypes import BOOL, UINT8
from refold.ir.elementwise import Elementwise, not_equal, select, shift_right
from refold.ir.graph import Graph, Kind, Node, Stage, Value, origin_scope
from refold.ir.reductions import reduce_sum
from refold.ir.types import Shape
from refold.ir.views import Broadcast, Fill, broadcast, full, iota, reshape
from refold.memory import cheapest_cut


def rematerialise(graph: Graph) -> Graph:
    """Returns `graph` itself if backward already reads the least."""
    if not graph.nodes or graph.nodes[-1].origin.stage is Stage.FORWARD:
        return graph
    hoisted, masks = _hoist_masks(graph)
    stored, needed = _choose(hoisted)
    repeated = [
        v for v in _ancestors(needed, stored) - stored - masks if v.op.kind is not Kind.VIEW
    ]
    if not repeated and not any(value in masks or _can_pack(value) for value in stored):
        return graph

    made: dict[Value, Value] = {value: value for value in hoisted.parameters}
    packed: dict[Value, Value] = {}
    again: dict[Value, Value] = {}  # what backward reads for each forward value

    def recover(value: Value) -> Value:
        missing = _ancestors([value], stored, done=again)
        for old in sorted(missing, key=lambda value: value.node.serial):
            repeats = old not in masks and old not in stored and old.op.kind is not Kind.VIEW
            with origin_scope(old.node.origin._replace(stage=Stage.BACKWARD, recomputed=repeats)):
                if old in stored:
                    again[old] = _unpack(packed[old], old.shape) if old in packed else made[old]
                else:
                    again[old] = old.op(*[again[x] for x in old.node.inputs])
        return again[value]

    def visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if node.origin.stage is Stage.BACKWARD:
            pairs = zip(node.inputs, inputs, strict=True)
            return node.again([recover(old) if _is_forward(old) else x for old, x in pairs])
        outputs = node.again(inputs)
        made.update(zip(node.outputs, outputs, strict=True))
        if node.outputs[0] in stored and _can_pack(outputs[0]):
            packed[node.outputs[0]] = _pack(outputs[0])
        return outputs

    return hoisted.rewrite(visit)


def _is_forward(value: Value) -> bool:
    return value.node.origin.stage is Stage.FORWARD


def _ancestors(
    values: Sequence[Value], stored: set[Value], done: Container[Value] = ()
) -> set[Value]:
    """Returns the values and their ancestors, as far back as the stored ones."""
    found, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) not in found and value not in done:
            found.add(value)
            if value not in stored:
                pending += value.node.inputs
    return found


def _hoist_masks(graph: Graph) -> tuple[Graph, set[Value]]:
    """Moves backward's tests of a forward value, such as ReLU's, to the forward stage, where the
    cut may keep the answer in place of the value."""
    tests: dict[Node, list[Node]] = {}  # by the node whose first output they test
    for test in graph.nodes:
        if test.origin.stage is Stage.BACKWARD and isinstance(test.op, Elementwise):
            if not test.op.compares:
                continue
            for x in dict.fromkeys(test.inputs):
                others = [other.op for other in test.inputs if other is not x]
                is_tested = _is_forward(x) and x is x.node.outputs[0] and bool(others)
                if is_tested and x.op.kind is not Kind.PARAMETER and isinstance(others[0], Fill):
                    tests.setdefault(x.node, []).append(test)
    early: dict[Node, Value] = {}

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | Sequence[Value]:
        if node in early:
            return early[node]
        outputs = node.again(inputs)
        for test in tests.get(node, ()):
            operands = [outputs[0] if x is node.outputs[0] else x.op() for x in test.inputs]
            early[test] = test.op(*operands)
        return outputs

    return graph.rewrite(visit) if tests else graph, set(early.values())


def _choose(graph: Graph) -> tuple[set[Value], list[Value]]:
    """Returns the values to store, and the forward values that backward reads."""
    values = [*graph.parameters, *[v for n in graph.nodes for v in n.outputs if _is_forward(v)]]
    number = {value: position for position, value in enumerate(values)}
    needed = [v for v in values if any(r.origin.stage is Stage.BACKWARD for r in graph.readers[v])]
    free = {*graph.parameters, *graph.results}
    never = 1 + sum(value.type.nbytes for value in values)
    repeatable = _repeatable(graph, values)

    def cost(value: Value) -> int:
        if value in free:
            return 0
        if value in repeatable and (value.op.kind is Kind.VIEW or value.node.origin.remat_hint):
            return never
        return value.type.nbytes // (8 if _can_pack(value) else 1)

    chosen = cheapest_cut(
        [cost(value) for value in values],
        [[number[x] for x in value.node.inputs] for value in values],
        [value in repeatable for value in values],
        [number[value] for value in needed],
    )
    return {values[position] for position in chosen}, needed


def _repeatable(graph: Graph, values: list[Value]) -> set[Value]:
    """Finds the values that are nearly free to compute again, or that the user wants recomputed."""
    repeated_by_view: set[Value] = set()  # small beside its readers, so not worth the trouble
    for value in reversed(values):
        if isinstance(value.op, Broadcast) or (
            value.op.kind is Kind.VIEW and value in repeated_by_view
        ):
            repeated_by_view.update(value.node.inputs)

    found: set[Value] = set()
    sources: dict[Value, set[Value]] = {}  # the large values that repeating it would read
    for value in values:
        kind, remat_hint = value.op.kind, value.node.origin.remat_hint
        behind = set().union(*[sources[x] for x in value.node.inputs])
        if isinstance(value.op, Broadcast) and value.size >= 4 * value.node.inputs[0].size:
            behind = set()
        is_free = len(behind) <= 1 and value not in repeated_by_view and remat_hint is not False
        if kind is Kind.VIEW or (kind is Kind.ELEMENTWISE and (is_free or remat_hint)):
            found.add(value)
        sources[value] = behind if value in found and len(behind) <= 1 else {value}
    return found


# A byte holds one column of eight consecutive rows, so vectors still run along the rows.


def _can_pack(value: Value) -> bool:
    rows = value.size // max(value.shape[-1], 1) if value.rank else 1
    return value.dtype == BOOL and value.op.kind is not Kind.VIEW and rows > 0 and rows % 8 == 0


def _bits(shape: Shape) -> tuple[Shape, Value]:
    """Returns the mask's shape in groups of eight rows, and the bit for each row of a group."""
    grouped = (math.prod(shape[:-1]) // 8, 8, shape[-1])
    return grouped, broadcast(shift_right(full((8, 1), 128, UINT8), iota((8, 1), UINT8)), grouped)


def _pack(mask: Value) -> Value:
    grouped, bits = _bits(mask.shape)
    return reduce_sum(select(reshape(mask, grouped), bits, 0), [1])


def _unpack(packed: Value, shape: Shape) -> Value:
    return reshape(not_equal(packed & _bits(shape)[1], 0), shape)
