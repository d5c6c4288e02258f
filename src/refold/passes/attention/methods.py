"""Chooses how a GPU runs each attention: in a library's fused kernel, in tiles, or spelled out."""

import math
import threading
from collections.abc import Sequence

import numpy as np

from refold.ir import elementwise as ew
from refold.ir.attention import Attention, PlainAttention, PlainAttentionGradient, TiledAttention
from refold.ir.composites import widen
from refold.ir.dtypes import FLOAT32, FLOAT64, Array
from refold.ir.graph import Graph, Kind, Node, Value
from refold.ir.types import power_of_two
from refold.ir.views import full_like
from refold.support.recent import Recent
from refold.target import Target

WIDEST_BYTES = 1024  # of a head, beyond which no tile fits in shared memory
LIBRARY_WIDTHS = {*range(8, 193, 8), 256}  # that FlashAttention can differentiate on any GPU
PAIRS_AT_ONCE = 2**20

_AFFINE = ew.add, ew.subtract, ew.multiply, ew.divide, ew.select
_judged = Recent[PlainAttention | None]()  # since a model's layers are alike
_judging = threading.Lock()


def choose_attention_methods(graph: Graph, target: Target) -> Graph:
    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | Sequence[Value] | None:
        if not isinstance(op := node.op, TiledAttention):
            return None
        q, k, v = inputs[:3]
        width = power_of_two(max(q.shape[3], v.shape[3]))
        if q.dtype == FLOAT64 or width * q.dtype.itemsize > WIDEST_BYTES:
            return op.expand(*inputs)
        if isinstance(op, Attention):
            if (plain := _as_plain(op, *inputs)) is None:
                return None
            y, logarithms = plain.apply(q, k, v)
            return y, logarithms, full_like(logarithms, 1)
        dy, largest = inputs[3:5]
        if not isinstance(forward := largest.op, PlainAttention):
            return None
        backward = PlainAttentionGradient(forward.scale, forward.is_causal)
        return list(map(widen, backward.apply(q, k, v, dy, *largest.node.outputs)))

    has_any = any(isinstance(node.op, TiledAttention) for node in graph.nodes)
    return graph.rewrite(visit) if has_any and target.library_products else graph


def _as_plain(op: Attention, q: Value, k: Value, v: Value, *terms: Value) -> PlainAttention | None:
    """The library's attention that gives the same, if the scores show that there is one."""
    if q.shape[3] != v.shape[3] or q.shape[3] not in LIBRARY_WIDTHS:
        return None
    if op.weight.results[0] is not op.weight.parameters[0] or not _is_affine(op.score):
        return None
    masks = Graph((), terms)
    is_known = all(node.op.kind in (Kind.VIEW, Kind.ELEMENTWISE) for node in masks.nodes)
    if not is_known or any(x.shape[:2] != (1, 1) for x in terms):
        return None
    key = repr(op.score), repr(masks), q.shape[1], k.shape[1]
    with _judging:
        return _judged.get(key, lambda: _judge(op.score, _computed(masks, []), *key[2:]))


def _is_affine(score: Graph) -> bool:
    """Whether, for given terms, a score is a multiple of its product plus a number."""
    varying = {score.parameters[0]}
    for node in score.nodes:
        if reads := [x for x in node.inputs if x in varying]:
            is_divisor = node.op == ew.divide and node.inputs[1] in varying
            if node.op not in _AFFINE or len(reads) > 1 or is_divisor:
                return False
            varying.update(node.outputs)
    return True


def _judge(score: Graph, terms: Sequence[Array], queries: int, keys: int) -> PlainAttention | None:
    """Works out every score for the products 0 and 1, which settles an affine function."""

    def scores(product: float, rows: slice) -> Array:
        given = [x[0, 0, rows] if x.shape[2] > 1 else x[0, 0] for x in terms]
        return _computed(score, [np.full((1, 1), product, FLOAT32), *given])[0]

    first_row = scores(1, slice(1))[0]
    scale, is_causal = float(first_row[0]), bool(first_row[-1] == -math.inf)
    if not 0 < scale < math.inf or (is_causal and queries != keys):  # kernels differ on those
        return None
    height = max(PAIRS_AT_ONCE // keys, 1)
    for start in range(0, queries if terms else 1, height):
        rows = slice(start, start + height)
        is_hidden = is_causal and np.arange(queries)[rows, None] < np.arange(keys)
        for product in 0, 1:
            if (scores(product, rows) != np.where(is_hidden, -math.inf, product * scale)).any():
                return None
    return PlainAttention(scale, is_causal)


def _computed(graph: Graph, arguments: Sequence[Array]) -> list[Array]:
    """Evaluates a graph of primitives that each have one result. Arrays may stand for scalars."""
    arrays = dict(zip(graph.parameters, arguments, strict=True))
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            arrays[node.outputs[0]] = node.op.reference(*[arrays[x] for x in node.inputs])
    return [arrays[y] for y in graph.results]
