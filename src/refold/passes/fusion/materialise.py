"""Chooses which values are stored. Every other is computed inside each kernel that reads it."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from refold.ir.contractions import LowRankMatMul
from refold.ir.graph import Graph, Kind, Node, Stage, Value
from refold.ir.indexing import Gather
from refold.ir.masked import Merge
from refold.ir.views import Broadcast, Concat, Reshape, Slice
from refold.ir.windows import Unfold

CHEAP_OPERATIONS = 12  # for each element: about what reading it from memory takes
MOST_REPEATED_OPERATIONS = 24  # for each element, over all of its copies
MOST_COPIES = 6
MOST_OPERATIONS = 160  # inside one stored value, to bound the time that compiling it takes
MOST_RESHAPES = 5  # each can double the size of an index
PACKINGS = 3  # how often a contraction is taken to read an element of its input


@dataclass(frozen=True)
class _Expression:
    """A value, with its producers inlined as far as they are likely to be."""

    leaves: frozenset[Value]
    operations: float = 0  # for each element
    follows_product: bool = False  # it is all that reads a contraction, so can be its epilogue

    def is_cheap(self, value: Value) -> bool:
        read = sum(min(leaf.size, value.size) * leaf.dtype.itemsize for leaf in self.leaves)
        small = self.operations <= CHEAP_OPERATIONS and read <= 1.3 * value.type.nbytes
        return small and not self.follows_product


class _Copy(NamedTuple):
    """One copy of a value's computation."""

    root: Node  # the stored node that it is inside
    path: tuple[Node, ...] = ()  # the views that lead there
    repeats: float = 1  # how often it computes each element
    reshapes: int = 0  # on the path, and between other views


def underlying(value: Value) -> Value:
    """The value whose memory this one can share."""
    while isinstance(value.op, Reshape):
        value = value.node.inputs[0]
    return value


def choose_stored(graph: Graph, inline: bool, into_products: bool, for_memory: bool) -> set[Value]:
    """Without `inline`, only views are left to their readers; without `into_products`, only
    views are left to contractions. With `for_memory`, the largest gradients are computed again by
    each of their few readers, whatever that costs."""
    stored = _required(graph, into_products)
    if not inline:
        stored.update(n.outputs[0] for n in graph.nodes if n.op.kind is Kind.ELEMENTWISE)
    expressions = _expressions(graph, stored, into_products)
    is_product = (node.op.kind is Kind.CONTRACTION for node in graph.nodes)
    products_before = dict(zip(graph.nodes, itertools.accumulate(is_product), strict=True))
    uses: dict[Value, set[_Copy]] = {}
    operations: Counter[Node] = Counter()
    largest = max([x.size for x in stored if x.node.inputs], default=0) if for_memory else math.inf

    def worth_storing(value: Value, copies: set[_Copy]) -> bool:
        if any(operations[use.root] > MOST_OPERATIONS for use in copies):
            return bool(value.node.inputs) and (
                value.op.kind is not Kind.VIEW or any(len(u.path) > MOST_COPIES * 4 for u in copies)
            )
        if value.op.kind is Kind.VIEW:
            return bool(value.node.inputs) and any(use.reshapes > MOST_RESHAPES for use in copies)
        expression, repeats = expressions[value], sum(use.repeats for use in copies)
        is_large = value.size >= largest and value.node.origin.stage is Stage.BACKWARD
        if is_large and repeats <= len(copies) <= MOST_COPIES:
            return False
        if len(copies) > 1 or repeats > 1:
            extra = expression.operations * (repeats - 1)
            affordable = len(copies) <= MOST_COPIES and extra <= MOST_REPEATED_OPERATIONS
            return not (affordable and expression.is_cheap(value))
        if expression.follows_product and isinstance(graph.readers[value][0].op, Concat):
            return True  # as an epilogue, which can write into the concatenation
        # Putting it off keeps its inputs alive, which matters across other heavy work.
        held = sum(x.type.nbytes for x in expression.leaves if x.op.kind is not Kind.PARAMETER)
        distant = products_before[next(iter(copies)).root] > products_before[value.node]
        return distant and held > 1.5 * value.type.nbytes

    for node in reversed(graph.nodes):
        value = node.outputs[0]
        copies = uses.pop(value, set())
        if value not in stored and worth_storing(value, copies):
            stored.add(value)
        if value in stored:
            copies = {_Copy(node, (), PACKINGS if node.op.kind is Kind.CONTRACTION else 1)}
        for use in copies:
            operations[use.root] += max(1, round(_operations_each(node)))
        for position, source in enumerate(node.inputs):
            if source not in stored:
                uses.setdefault(source, set()).update(_through(node, position, copies))
    return stored


def _required(graph: Graph, into_products: bool) -> set[Value]:
    """What must be stored, whatever it costs."""
    stored = {*graph.parameters, *map(underlying, graph.results)}
    computed: dict[Value, Value] = {}  # for each view, what it is a view of
    for node in graph.nodes:
        sources = [computed.get(value, value) for value in node.inputs]
        if node.op.kind is Kind.VIEW:
            computed.update(zip(node.outputs, sources, strict=False))
        elif node.op.kind is not Kind.ELEMENTWISE:
            stored.update(node.outputs)
        if node.op.kind is Kind.HOST:
            stored.update(map(underlying, node.inputs))
        runs_in_library = node.op.kind is Kind.CONTRACTION and not into_products
        if runs_in_library or node.op.kind is Kind.ATTENTION or isinstance(node.op, LowRankMatMul):
            stored.update(source for source in sources if source.op.kind is not Kind.VIEW)
        for source in sources:  # whether to repeat forward work is not ours to decide
            if source.node.origin.stage < node.origin.stage and source.op.kind is not Kind.VIEW:
                stored.add(source)
    return stored


def _expressions(graph: Graph, stored: set[Value], epilogues: bool) -> dict[Value, _Expression]:
    """Estimates, for each value that need not be stored, the work of computing it in a reader."""
    found: dict[Value, _Expression] = {}

    def seen_by(node: Node, value: Value) -> _Expression:
        in_step = isinstance(node.op, Reshape) or not _moves(node)
        alone = len(graph.readers[value]) == 1 and in_step
        if value in stored:
            is_product = epilogues and value.op.kind is Kind.CONTRACTION
            same_stage = value.node.origin.stage is node.origin.stage
            return _Expression(frozenset([value]), 0, is_product and alone and same_stage)
        inner = found[value]
        if alone or (not inner.operations and not inner.follows_product):
            inlined = len(inner.leaves) <= 2 * MOST_COPIES
        else:
            inlined = inner.is_cheap(value) and not isinstance(node.op, Broadcast)
        return inner if inlined else _Expression(frozenset([value]))

    for node in graph.nodes:
        if node.outputs[0] not in stored:
            parts = [seen_by(node, value) for value in dict.fromkeys(node.inputs)]
            found[node.outputs[0]] = _Expression(
                frozenset().union(*[part.leaves for part in parts]),
                _operations_each(node) + sum(part.operations for part in parts),
                # A merge has more live rows than the product, so it cannot be its epilogue.
                any(part.follows_product for part in parts) and not isinstance(node.op, Merge),
            )
    return found


def _moves(node: Node) -> bool:
    """Whether it takes its elements from other offsets of its input."""
    return node.op.kind is Kind.VIEW or isinstance(node.op, Gather)


def _operations_each(node: Node) -> float:
    if node.op.kind is not Kind.ELEMENTWISE:
        return 0
    return node.op.operations(node) / max(node.outputs[0].size, 1)


def _through(node: Node, position: int, copies: set[_Copy]) -> set[_Copy]:
    """The copies of an input that the copies of `node` need."""
    if isinstance(node.op, Reshape):
        old, new = ([n for n in x.shape if n > 1] for x in (*node.inputs, *node.outputs))
        if old == new:
            return copies
        return {use._replace(reshapes=use.reshapes + 1) if use.path else use for use in copies}
    if not _moves(node) or position > 0:
        return copies
    ratio = 1.0
    if isinstance(node.op, Broadcast | Slice | Unfold | Gather):
        ratio = node.outputs[0].size / max(node.inputs[0].size, 1)
    # More than enough to be "too many" is kept, but not all, which could grow without bound.
    some = sorted(copies, key=lambda use: (-use.repeats, use.root.serial))[: MOST_COPIES + 1]
    return {use._replace(path=(*use.path, node), repeats=use.repeats * ratio) for use in some}
