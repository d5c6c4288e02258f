"""Rewrites two products round a softmax as one primitive, whatever masks and scales lie between."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from refold.ir import elementwise as ew
from refold.ir.attention import SHORTEST, Attention, swap_heads
from refold.ir.composites import Softmax
from refold.ir.contractions import MatMul, swap_last
from refold.ir.dtypes import DType, widened
from refold.ir.graph import Graph, Node, Value, parameter
from refold.ir.types import TensorType
from refold.ir.views import Broadcast, Fill, Reshape, reshape
from refold.passes.attention.terms import Terms
from refold.passes.simplify import simplify

LONGEST_CHAIN = 24

Chain = list[Value]  # each an input of the next, and of nothing else


class _Found(NamedTuple):
    """One attention in the graph: the values that lie between its two products."""

    scores: Chain  # from the first product to the softmax's input
    weights: Chain  # from the softmax to the second product's input


def recognise_attention(graph: Graph) -> Graph:
    found = {node: match for node in graph.nodes if (match := _match(node, graph))}
    if not found:
        return graph
    current: dict[Value, Value] = {}

    def visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if node in found:
            made = [reshape(_attention(found[node], inputs[1], current), node.outputs[0].shape)]
        else:
            made = [*node.again(inputs)]
        current.update(zip(node.outputs, made, strict=True))
        return made

    return simplify(graph.rewrite(visit))


def _match(node: Node, graph: Graph) -> _Found | None:
    """The attention whose second product is this node, if there is one."""
    if not isinstance(node.op, MatMul) or not node.outputs[0].size:
        return None
    pair, dtype = node.inputs[0].shape[-2:], node.inputs[0].dtype

    def chain(x: Value, first: type, passes: Callable[[Node], Sequence[int]], left: int) -> Chain:
        """Walks back from `x` to a node of type `first`, in at most `left` steps through the inputs
        that `passes` allows. Returns an empty chain if it cannot."""
        is_alone = graph.has_one_use(x)
        if not (is_alone and left and x.dtype.kind == "f" and widened(x.dtype) == widened(dtype)):
            return []
        if isinstance(x.op, first):
            return [x]
        inputs = x.node.inputs
        for at in [0] if isinstance(x.op, Reshape | ew.Cast) else passes(x.node):
            if inputs.count(inputs[at]) > 1:
                continue
            if rest := chain(inputs[at], first, passes, left - 1):
                return [*rest, x]
        return []

    if min(pair) < SHORTEST:
        return None
    weights = chain(node.inputs[0], Softmax, _linear, LONGEST_CHAIN)
    if not weights:
        return None
    softmax = weights[0]
    assert isinstance(softmax.op, Softmax)
    if (softmax.op.axis, softmax.shape[-1]) != (softmax.rank - 1, pair[1]):
        return None
    scores = chain(softmax.node.inputs[0], MatMul, _shifting, LONGEST_CHAIN)
    if not scores or scores[0].shape[-2:] != pair or scores[0].dtype != dtype:
        return None
    if node.inputs[0] is node.inputs[1] or not scores[0].node.inputs[0].size:
        return None
    return _Found(scores, weights)


def _linear(node: Node) -> Sequence[int]:
    """The inputs in which a node is linear."""
    if node.op == ew.select:
        return [3 - at for at in (1, 2) if _constant(node.inputs[at]) == 0]
    if node.op == ew.multiply:
        return (0, 1)
    return (0,) if node.op == ew.divide else ()


def _shifting(node: Node) -> Sequence[int]:
    """The inputs that a node scales, shifts, caps or replaces. Each of those is monotonic, so a
    kernel can bound a score from the bounds of its product."""
    if node.op in (ew.multiply, ew.divide):
        return [at for at in _linear(node) if _constant(node.inputs[1 - at]) is not None]
    if node.op in (ew.add, ew.subtract, ew.maximum, ew.minimum):
        return (0, 1)
    if node.op == ew.select:
        return (1, 2)
    return (0,) if node.op == ew.tanh else ()


def _constant(x: Value) -> float | None:
    return float(x.op.value) if isinstance(x.op, Fill) else None


def _attention(found: _Found, values: Value, current: Mapping[Value, Value]) -> Value:
    """Builds the primitive for a match. `current` maps the old graph's values to the new ones."""
    q, k = (current.get(x, x) for x in found.scores[0].node.inputs)
    pair, wide = found.scores[0].shape[-2:], widened(q.dtype)
    shapes = [x.shape[:-2] for x in (*found.scores, *found.weights) if x.shape[-2:] == pair]
    stack = max(shapes, key=len)
    heads = stack[-1] if len(stack) > 1 else 1
    batch = math.prod(stack) // heads

    terms = Terms((batch, heads, *pair), current)
    ends = [_function(chain, terms, wide) for chain in found]
    score, weight = (Graph((x, *terms.parameters.values()), (y,)) for x, y in ends)

    pairs = [swap_last(k), values]
    shared = [_unrepeated(x, heads) for x in pairs]
    k, v = shared if shared[0].size * values.size == shared[1].size * k.size else pairs
    given = [
        swap_heads(reshape(x, (batch, math.prod(x.shape[:-2]) // batch, *x.shape[-2:])))
        for x in (q, k, v)
    ]
    softmax = found.weights[0].op
    assert isinstance(softmax, Softmax)
    op = Attention(simplify(score), simplify(weight), softmax.empty_is_zero)
    return swap_heads(op(*given, *terms.parameters))


def _function(chain: Chain, terms: Terms, wide: DType) -> tuple[Value, Value]:
    """Turns a chain into a function of scalars, and returns its parameter and its result."""
    first = y = parameter("element", TensorType((), wide))
    for before, after in itertools.pairwise(chain):
        if isinstance(after.op, ew.Elementwise):
            given = [y if x is before else terms.scalar(x) for x in after.node.inputs]
            y = after.op(*[ew.cast(x, wide) if x.dtype.kind == "f" else x for x in given])
    return first, y


def _unrepeated(x: Value, heads: int) -> Value:
    """Keys or values with each head once, if neighbouring heads are copies."""
    spread = x.node.inputs[0] if isinstance(x.op, Reshape) else x
    if not isinstance(spread.op, Broadcast) or spread.shape[-2:] != x.shape[-2:] or spread.rank < 3:
        return x
    source = spread.node.inputs[0]
    is_grouped = source.shape == (*spread.shape[:-3], 1, *x.shape[-2:])
    return source if is_grouped and heads % spread.shape[-3] == 0 else x
