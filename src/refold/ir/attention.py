"""Attention, forward and backward. Neither stores anything of size queries x keys.

Queries are [batch, length, heads, width], and keys and values likewise, with a number of heads
that divides the queries'. Masks, biases and dropout are *terms*: further inputs that broadcast to
[batch, heads, queries, keys], and meet each score in a function of scalars.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from refold.ir.composites import Composite, softmax_parts, widen
from refold.ir.contractions import matmul, swap_last
from refold.ir.elementwise import cast, exp, log, select
from refold.ir.factorizations import diagonal_numbers
from refold.ir.graph import AxisMap, Graph, Kind, Node, Value, alike
from refold.ir.reductions import reduce_sum, sum_products
from refold.ir.types import Shape, require
from refold.ir.views import Fill, broadcast, full, reshape, transpose

SHORTEST = 32  # with fewer queries or keys, a tile would be mostly empty
UNDERFLOW = -750  # the exponential of anything lower is zero, even in float64
# What the backward pass reads for a dead query's statistics, which make its probabilities zero.
DEAD_STATISTICS = math.inf, 0, 0


@dataclass(frozen=True)
class TiledAttention(Composite):
    """What the forward and the backward primitive share: two functions of scalars.

    `score` takes a product of a query and a key, and then the terms; the softmax is over what it
    gives. It is monotonic in the product. `weight` takes a probability, and then the terms, and is
    linear in the first. Both work in at least 32 bits.

    If it `skips_rows`, the last two terms say which queries and which keys are live. The others
    read as zeros, and their results are dead (see `ir/masked.py`). `score` must hide such a key.
    """

    kind = Kind.ATTENTION
    score: Graph
    weight: Graph
    empty_is_zero: bool  # as in Softmax
    skips_rows: bool = field(default=False, kw_only=True)
    rounds: bool = field(default=False, kw_only=True)  # its factors, to 16 bits, if it is faster

    def terms(self, inputs: Sequence[Value]) -> Sequence[Value]:
        """The last of the inputs: the masks, biases and dropout."""
        return inputs[len(inputs) + 1 - len(self.score.parameters) :]

    def operations(self, node: Node) -> float:
        each = sum(n.op.operations(n) for n in (*self.score.nodes, *self.weight.nodes))
        return (each + 20) * pair_count(node)

    def _cleared(self, x: Value, live: Value) -> Value:
        """Queries, keys or values, with zeros in the rows that the term `live` leaves out."""
        return select(reshape(live, (live.shape[0], live.size // live.shape[0], 1, 1)), x, 0)

    def _axis_maps(
        self, node: Node, inputs: Sequence[int | None], outputs: Sequence[int | None]
    ) -> list[AxisMap]:
        """The maps of the batch axis and of the queries' axis.

        `inputs` and `outputs` say where the latter lies in each input that is no term, and in each
        output.
        """
        terms = self.terms(node.inputs)

        def in_terms(axis: int) -> list[int | None]:
            return [axis if x.shape[axis] > 1 else None for x in terms]

        return [
            AxisMap((*[0] * len(inputs), *in_terms(0), *[0] * len(outputs))),
            AxisMap((*inputs, *in_terms(2), *outputs)),
        ]


@dataclass(frozen=True)
class Attention(TiledAttention):
    """The forward pass.

    Beside the result, it gives each query's largest score (or a kernel's bound on it), and the
    reciprocal of its sum of exponentials, as [batch, heads, queries, 1]. Those pass no gradient.
    """

    def expand(self, q: Value, k: Value, v: Value, *terms: Value) -> list[Value]:
        require(q.rank == k.rank == 4 and q.shape[2] % k.shape[2] == 0, "has unequal heads")
        if self.skips_rows:
            q, k, v = map(self._cleared, (q, k, v), (terms[-2], terms[-1], terms[-1]))
        scores = elementwise(self.score, products(q, k), *terms)
        exponentials, largest, share = softmax_parts(scores, 3, self.empty_is_zero)
        weights = cast(elementwise(self.weight, exponentials * share, *terms), v.dtype)
        return [swap_heads(matmul(weights, _for_each_head(v, q))), largest, share]

    def multiply_adds(self, node: Node) -> int:
        return pair_count(node) * (node.inputs[1].shape[3] + node.inputs[2].shape[3])

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return self._axis_maps(node, (1, None, None), (1, 2, 2))


@dataclass(frozen=True)
class AttentionGradient(TiledAttention):
    """The backward pass.

    Gives the gradients of the queries, keys and values, in at least 32 bits. `slope` takes a
    product, the gradient of its score, and the terms, and gives the gradient of the product.
    """

    slope: Graph

    def expand(self, q: Value, k: Value, v: Value, dy: Value, *rest: Value) -> list[Value]:
        if self.skips_rows:
            queries, keys = rest[-2:]
            q, k, v, dy = map(self._cleared, (q, k, v, dy), (queries, keys, keys, queries))
            pairs = zip(rest, DEAD_STATISTICS, strict=False)
            rest = (*[select(queries, x, dead) for x, dead in pairs], *rest[3:])
        found, weights, arriving = self.spelled_out(q, k, v, dy, *rest)
        terms = self.terms(rest)
        slopes = elementwise(self.slope, found, arriving, *terms)
        return _gradients(q, k, v, dy, slopes, elementwise(self.weight, weights, *terms))

    def spelled_out(self, *inputs: Value) -> tuple[Value, Value, Value]:
        """The products, the probabilities, and the gradients of the scores. After the result's
        gradient come the two statistics, and the sum of that gradient times the result."""
        q, k, v, dy, largest, share, total, *terms = inputs
        found = products(q, k)
        probabilities = exp(elementwise(self.score, found, *terms) - largest) * share
        weighted = elementwise(self.weight, products(dy, v), *terms)
        return found, probabilities, probabilities * (weighted - total)

    def multiply_adds(self, node: Node) -> int:
        return pair_count(node) * (3 * node.inputs[1].shape[3] + 2 * node.inputs[2].shape[3])

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return self._axis_maps(node, (1, None, None, 1, 2, 2, 2), (1, None, None))


@dataclass(frozen=True)
class PlainAttention(Composite):
    """Attention with only a scale and perhaps a causal mask, which a library has kernels for.

    Beside the result, it gives the logarithm of each query's sum of exponentials.
    """

    kind = Kind.ATTENTION
    scale: float
    is_causal: bool

    def expand(self, *inputs: Value) -> list[Value]:
        q, k, v = inputs
        exponentials, largest, share = softmax_parts(self._scores(q, k), 3, False)
        weights = cast(exponentials * share, v.dtype)
        return [swap_heads(matmul(weights, _for_each_head(v, q))), largest - log(share)]

    def _scores(self, q: Value, k: Value) -> Value:
        scores = products(q, k) * self.scale
        is_earlier = diagonal_numbers(q.shape[1], k.shape[1]) <= 0
        return select(is_earlier, scores, -math.inf) if self.is_causal else scores

    def multiply_adds(self, node: Node) -> int:
        return 2 * pair_count(node) * node.inputs[0].shape[3] // (1 + self.is_causal)

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return alike(node, [0])


@dataclass(frozen=True)
class PlainAttentionGradient(PlainAttention):
    """Also takes the result's gradient and the two results. Its own are in the inputs' type."""

    def expand(self, *inputs: Value) -> list[Value]:
        q, k, v, dy, y, logarithms = inputs
        weights = exp(self._scores(q, k) - logarithms)
        total = swap_heads(sum_products(widen(dy), widen(y), [3]))
        slopes = weights * (products(dy, v) - total) * self.scale
        return [cast(dx, q.dtype) for dx in _gradients(q, k, v, dy, slopes, weights)]

    def multiply_adds(self, node: Node) -> int:
        return super().multiply_adds(node) * 5 // 2


def _gradients(
    q: Value, k: Value, v: Value, dy: Value, slopes: Value, weights: Value
) -> list[Value]:
    """Those of the queries, keys and values, given the products' and the weights themselves."""
    slopes, weights = cast(slopes, q.dtype), cast(weights, v.dtype)
    return [
        widen(swap_heads(matmul(slopes, _for_each_head(k, q)))),
        _over_each_group(matmul(swap_last(slopes), swap_heads(q)), k),
        _over_each_group(matmul(swap_last(weights), swap_heads(dy)), v),
    ]


def pairs_shape(q: Value, k: Value) -> Shape:
    """The shape of the scores: [batch, heads, queries, keys]."""
    return q.shape[0], q.shape[2], q.shape[1], k.shape[1]


def pair_count(node: Node) -> int:
    batch, heads, queries, keys = pairs_shape(*node.inputs[:2])
    return batch * heads * queries * keys


def products(q: Value, k: Value) -> Value:
    """The dot product of every query with every key, in at least 32 bits."""
    return matmul(swap_heads(widen(q)), swap_last(_for_each_head(widen(k), q)))


def swap_heads(x: Value) -> Value:
    """Swaps the axes of length and heads."""
    return transpose(x, (0, 2, 1, 3))


def elementwise(function: Graph, *arguments: Value) -> Value:
    """Applies a function of scalars to arrays that broadcast to the shape of the first."""
    made = dict(zip(function.parameters, arguments, strict=True))
    for node in function.nodes:
        op = node.op
        (y,) = node.outputs
        given = [made[x] for x in node.inputs]
        made[y] = full((), op.value, y.dtype) if isinstance(op, Fill) else op(*given)
    return broadcast(made[function.results[0]], arguments[0].shape)


def _for_each_head(x: Value, q: Value) -> Value:
    """Keys or values as [batch, heads of the queries, length, width]."""
    batch, length, kv_heads, width = x.shape
    heads = q.shape[2]
    spread = reshape(swap_heads(x), (batch, kv_heads, 1, length, width))
    copies = broadcast(spread, (batch, kv_heads, heads // kv_heads, length, width))
    return reshape(copies, (batch, heads, length, width))


def _over_each_group(dx: Value, x: Value) -> Value:
    """The gradient of `_for_each_head`."""
    batch, length, kv_heads, width = x.shape
    groups = reshape(widen(dx), (batch, kv_heads, dx.shape[1] // kv_heads, length, width))
    return swap_heads(reshape(reduce_sum(groups, [2]), (batch, kv_heads, length, width)))
