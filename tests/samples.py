"""Sample applications of every primitive. A test checks that none is missing."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from refold.ir import (
    boxes,
    checks,
    composites,
    constants,
    contractions,
    elementwise,
    factorizations,
    host,
    indexing,
    losses,
    reductions,
    roi_pooling,
    scans,
    special,
    views,
    windows,
)
from refold.ir.attention import Attention
from refold.ir.dtypes import BFLOAT16, DTYPES, FLOAT64, DType
from refold.ir.elementwise import select
from refold.ir.graph import OPERATORS, Graph, trace
from refold.ir.random import Draw, uniform
from refold.ir.scanning import Trip, scan
from refold.ir.types import TensorType
from refold.ops.attention import attention
from refold.ops.products import grouped_product
from refold.ops.reductions import running_sum
from refold.passes.attention.recognise import recognise_attention
from refold.passes.simplify import simplify

POSITIVE = {"sqrt", "log", "log2", "log10", "log1p", "power", "divide", "fmod", "cbrt"}
POSITIVE |= {"lgamma", "tgamma"}
# For the functions that are undefined or have a pole where inputs are drawn, a way around it.
DOMAINS = dict.fromkeys(("asin", "acos", "atanh", "tan"), lambda x: x * 0.5)
DOMAINS["acosh"] = lambda x: x + 2.5


@dataclass
class Sample:
    """`inputs` are shapes, which take the dtype under test, or (shape, dtype) pairs."""

    name: str
    function: object
    inputs: list
    dtypes: tuple = ("float32",)
    low: float = -1.0

    def graph(self, dtype):
        pairs = [x if x and isinstance(x[0], tuple) else (x, dtype) for x in self.inputs]
        return trace(self.function, *[TensorType(shape, DType.of(kind)) for shape, kind in pairs])


def window(size, stride=1, dilation=1, before=0, after=None, first_axis=2):
    def each(setting):
        return setting if isinstance(setting, tuple) else (setting,) * len(size)

    settings = map(each, (stride, dilation, before, before if after is None else after))
    return windows.Window(tuple(range(first_axis, first_axis + len(size))), size, *settings)


FLOATS = ("bfloat16", "float16", "float32", "float64")
EVERY = tuple(sorted(str(dtype) for dtype in DTYPES))
SOME = ("bfloat16", "float16", "float32", "float64", "int32", "uint8")


def elementwise_samples():
    for op in OPERATORS.values():
        if isinstance(op, elementwise.Elementwise):
            dtypes = tuple(d for d in (*SOME, "int64", "bool") if DType.of(d).kind in op.kinds)
            inputs = [((3, 7), "bool")] * (op.arity == 3) + [(3, 7)] * min(op.arity, 2)
            into = DOMAINS.get(op.function)
            call = (lambda x, op=op, into=into: op(into(x))) if into else op
            yield Sample(op.function, call, inputs, dtypes, 0.2 if op.function in POSITIVE else -1)
    of_numpy = [dtype for dtype in DTYPES if dtype != BFLOAT16]
    yield Sample("casts", lambda x: [elementwise.cast(x, d) for d in of_numpy], [(19,)], EVERY, 0)
    yield Sample("inverse erf", lambda x: special.InverseErf()(x * 0.6), [(3, 7)], FLOATS)
    yield Sample("integer power", special.integer_power, [(3, 7), (7,)], ("int32", "uint8"))
    yield Sample("cube root", special.CubeRoot(), [(3, 7)], FLOATS, 0.2)
    yield Sample("straight cast", composites.StraightThroughCast(FLOAT64), [(3, 7)])
    yield Sample("reinterpret", elementwise.Reinterpret(DType.of("uint32")), [(3, 7)], ("int32",))
    yield Sample("copy", elementwise.Copy(), [(5, 3)])
    for shape in [(), (1,), (0,), (2, 0, 3), (8,), (257, 129), (131101,)]:
        yield Sample(f"chain{shape}", lambda a, b: elementwise.tanh(a * b) + a, [shape, shape])
    yield Sample("broadcasts", lambda a, b, c: a * b + c, [(5, 1, 17), (3, 1), ()])


def view_samples():
    v = views
    yield Sample("fill", lambda x: x * v.full((3, 5), 2, x.dtype), [(3, 5)], SOME)
    yield Sample("iota", lambda x: x + v.iota((3, 11), x.dtype), [(3, 11)], SOME)
    yield Sample("reshape", lambda x: v.reshape(v.transpose(x, (1, 0)), (5, 6)), [(3, 10)], SOME)
    for shape in [(3, 5, 7), (16, 2, 24), (1, 9, 1), (0, 2, 3), (64, 33, 40), (1200, 1, 37)]:
        yield Sample(f"transpose{shape}", lambda x: v.transpose(x, (2, 1, 0)), [shape])
    yield Sample("widen", lambda x: v.transpose(v.Widen()(x), (1, 0)), [(16, 24)], FLOATS[:3])
    yield Sample("square", lambda x: v.transpose(x, (1, 0)), [(16, 8)], (*SOME, "bool"))
    yield Sample("broadcast", lambda x: v.broadcast(x, (4, 3, 19)), [(3, 1)], SOME)
    for cut in [(1, 6, 1), (None, None, 2), (8, 1, -3), (4, 4, 1), (None, None, -1)]:
        for axis in (0, 1):
            yield Sample(
                f"slice{axis}{cut}", lambda x, c=(axis, *cut): v.slice_axis(x, *c), [(9, 21)]
            )
    for axis, gap in [(0, 0), (1, 0), (0, 2), (1, 1)]:
        yield Sample(
            f"pad{axis},{gap}", lambda x, a=axis, g=gap: v.pad(x * x, a, 2, 3, 7, g), [(3, 13)]
        )
    yield Sample("pad types", lambda x: v.pad(x, 0, 2, 9, 1), [(13,)], (*SOME, "bool"))
    yield Sample("pad nothing", lambda x: v.pad(x, 0, 2, 1, 5), [(0, 3)])
    yield Sample("concat", lambda *x: v.concat(x, 1), [(3, 5, 2), (3, 0, 2), (3, 9, 2)], SOME)
    yield Sample("concat rows", lambda *x: v.concat(x, 0), [(700, 301), (1, 301), (333, 301)])


def reduction_samples():
    r, e = reductions, elementwise
    for op in (e.add, e.multiply, e.maximum, e.minimum):
        for axes in [(0,), (1,)]:
            yield Sample(
                f"reduce {op}{axes}", lambda x, o=op, a=axes: r.reduce(o, x, a), [(5, 11)], SOME
            )
    yield Sample("any", lambda x: r.reduce_max(x, [1]), [(40, 3)], ("bool",))
    cases = [
        ((0, 3), (0,)), ((3, 1), (1,)), ((7, 45, 3), (1,)), ((4, 6, 5, 33), (0, 2, 3)),
        ((300, 70), (0,)), ((1031, 9), (0,)), ((70, 300), (1,)), ((40009,), (0,)),
        ((3, 65536), (0, 1)), ((2, 400, 40), (1,)), ((270000, 2), (0,)),
    ]  # fmt: skip
    for shape, axes in cases:
        yield Sample(f"sum{shape}{axes}", lambda x, a=axes: r.reduce_sum(x, a), [shape])
    yield Sample("long max", lambda x: r.reduce_max(x - 5, [0]), [(40009,)])
    yield Sample("products", lambda a, b: r.sum_products(a, b, [1]), [(6, 41), (1, 41)], SOME)


def indexing_samples():
    i = indexing
    yield Sample("take", lambda x, at: i.take(x, at, 0), [(6, 19), ((3, 4), "int32")], SOME)
    yield Sample("take nothing", lambda x, at: i.take(x, at, 1), [(6, 3), ((0,), "int32")])
    yield Sample("gather", lambda x, at: i.gather(x, at, 1), [(11, 7), ((11, 9), "int64")])
    yield Sample("pick", lambda x, at: i.gather(x, at, 1), [(11, 7), ((11, 1), "int32")])
    yield Sample("scatter", i.Scatter(0, 5), [(12, 3), ((12, 3), "int32")], SOME[1:])
    yield Sample("check", lambda x: checks.checked(x * x, x < 9, "{} is large") * x, [(4, 9)])
    yield Sample("argsort", lambda x: i.gather(x, host.ArgSort(1)(-x), 1) * 2, [(4, 9)])
    yield Sample(
        "constant", lambda x: x * constants.constant(np.arange(5, dtype=x.dtype)), [(2, 5)]
    )
    yield Sample("uniform", lambda key: uniform(key, 3, (5, 13)), [(2,)], ("uint32",))


def window_samples():
    cases = [
        window((2, 2), 2), window((3, 3), 2, before=1), window((3, 2), 1, 2, 1, 0),
        window((1, 2), (3, 1)), window((7, 6), 1, before=3),
    ]  # fmt: skip
    for number, w in enumerate(cases):
        yield Sample(f"max pool {number}", composites.MaxPool(w).apply, [(2, 3, 7, 9)])
        yield Sample(f"sum pool {number}", lambda x, w=w: composites.sum_pool(x, w), [(2, 3, 7, 9)])
    yield Sample("pool types", composites.MaxPool(window((3,), 2, before=1)), [(1, 2, 9)], SOME)
    yield Sample(
        "overlap", windows.Col2Im(window((3,), 2, first_axis=0), (9, 4)), [(3, 4, 4)], SOME
    )


def in_groups(a, b, sizes):
    """About half of the groups are empty."""
    return grouped_product(a, b, running_sum(elementwise.maximum(sizes, 0), 0))


def contraction_samples():
    c = contractions
    yield Sample("matmul", c.matmul, [(7, 5), (5, 19)], SOME)
    for m, k, n in [
        (1, 1, 1), (0, 3, 2), (3, 0, 2), (1, 50, 33), (33, 50, 1), (9, 1, 20), (2, 2, 2),
        (48, 64, 32), (101, 389, 53), (17, 3001, 9), (130, 800, 520),
    ]:  # fmt: skip
        yield Sample(f"matmul{m, k, n}", c.matmul, [(m, k), (k, n)])
    yield Sample(
        "dense", lambda x, w, b: c.matmul(x, c.swap_last(w)) + b, [(24, 400), (40, 400), (40,)]
    )
    yield Sample(
        "adapter",
        lambda x, w, a, b: c.matmul(x, w) + c.matmul(c.matmul(x, a), c.swap_last(b)) * 2,
        [(40, 33), (33, 50), (33, 4), (50, 4)],
    )
    for name, a, b in (
        ("rows", (30, 9), (4, 9, 16)),
        ("columns", (4, 5, 9), (9, 30)),
        ("terms", (7, 30), (30, 19)),
    ):
        yield Sample(
            f"groups of {name}", in_groups, [a, b, ((4,), "int32")], ("float16", "float32")
        )
    yield Sample("batched", c.matmul, [(2, 3, 9, 17), (3, 17, 10)])
    for images, filters, groups, w in [
        ((2, 8, 7, 9), 16, 1, window((3, 3), before=1)),
        ((2, 19, 6, 5), 11, 1, window((3, 2), (2, 1), (1, 2), (1, 2), (0, 1))),
        ((2, 16, 8, 8), 32, 1, window((1, 1))),
        ((1, 16, 7, 7), 9, 1, window((1, 1), 2)),
        ((2, 3, 13, 12), 16, 1, window((7, 7), 2, before=3)),
        ((1, 9, 11, 11), 8, 1, window((3, 3), 2, 2, 1)),
        ((1, 8, 14, 14), 8, 1, window((4, 4), 3, before=5)),
        ((2, 12, 5, 6), 18, 3, window((3, 3), before=1)),
        ((2, 10, 9, 8), 10, 10, window((3, 3), 2, before=1)),
        ((2, 4, 6, 6), 8, 4, window((3, 3))),
        ((2, 3, 9, 41), 2, 1, window((3, 3), before=1)),
        ((2, 1, 9, 11), 3, 1, window((2, 3), 2, (2, 1), 2)),
        ((3, 1, 32), 8, 1, window((2,), 3, before=1)),
        ((3, 9, 20), 12, 1, window((5,), 2, before=2)),
        ((1, 8, 4, 5, 6), 9, 1, window((2, 3, 3), (1, 2, 1), before=1)),
        ((0, 8, 4, 4), 8, 1, window((3, 3))),
        ((2, 48, 21, 23), 40, 1, window((3, 3), before=1)),
        ((3, 64, 14, 14), 64, 1, window((3, 3), before=(0, 2))),
    ]:
        shapes = [images, (filters, images[1] // groups, *w.size)]
        yield Sample(f"convolve{shapes}{w.stride}", c.Conv(w, groups), shapes)
    w = window((3, 3), 2, before=1)
    yield Sample(
        "convolve types",
        c.Conv(w),
        [(1, 8, 5, 5), (9, 8, 3, 3)],
        ("bfloat16", "float16", "float64"),
    )
    yield Sample(
        "convolve back", c.ConvDataGradient(w, pixels=(8, 7)), [(2, 9, 4, 4), (9, 8, 3, 3)]
    )
    yield Sample("correlate", c.ConvWeightGradient(w), [(2, 8, 8, 7), (2, 9, 4, 4)])


def label_loss(x, labels):
    return losses.LabelLoss(0.1)(x, elementwise.clip(labels, 0, x.shape[1] - 1))


def composite_samples():
    c = composites
    for op in (c.Relu(), c.Sigmoid(), c.Gelu(), c.Softmax(0), c.Softmax(1), c.LogSoftmax(1)):
        yield Sample(repr(op), op, [(5, 37)], FLOATS)
    yield Sample("euclidean norm", c.EuclideanNorm((1,)), [(5, 37)], FLOATS)
    yield Sample("label loss", label_loss, [(5, 37), ((5, 1), "int32")], FLOATS)
    yield Sample("wide softmax", c.Softmax(1), [(300, 257)])
    yield Sample("split", lambda x: c.Split(1, (2, 4, 3)).apply(x)[::2], [(3, 9)])
    for name, axes, shapes in [
        ("batch", (0, 2), [(4, 3, 9), (1, 3, 1), (1, 3, 1)]),
        ("large batch", (0, 2), [(40, 3, 601), (1, 3, 1), (1, 3, 1)]),
        ("layer", (1,), [(6, 35), (1, 35), (1, 35)]),
        ("instance", (2,), [(4, 3, 9), (1, 3, 1), (1, 3, 1)]),
    ]:
        yield Sample(f"{name} norm", c.Normalize(axes, 1e-3), shapes, FLOATS)
    yield Sample("tall layer norm", c.Normalize((1,), 1e-3), [(512, 96), (1, 96), (1, 96)])


def attention_samples():
    def attend(q, k, v, *terms, **settings):
        return attention(q, k, v, **{"mask": next(iter(terms), None), **settings})

    def capped(q, k, v, gain):
        scores = elementwise.tanh(contractions.matmul(q, contractions.swap_last(k)) / 3) * 3
        return contractions.matmul(composites.Softmax(2)(scores) * gain, v)

    def dropped(q, k, v):
        key = constants.constant(np.array([1, 2], "uint32"))
        return attend(q, k, v, drop=lambda p: select(uniform(key, 0, p.shape) < 0.3, 0, p * 2))

    def local(q, k, v):
        distances = elementwise.absolute(factorizations.diagonal_numbers(300, 300))
        return attend(q, k, v, distances < 40)

    def recognised(function):
        def build(*inputs):
            graph = recognise_attention(simplify(Graph(inputs, (function(*inputs),))))
            assert any(isinstance(node.op, Attention) for node in graph.nodes)
            return graph.results

        return build

    grouped = [(2, 4, 70, 24), (2, 2, 33, 24), (2, 2, 33, 9)]
    for name, function, shapes, dtypes in [
        ("plain", attend, [(64, 16)] * 3, FLOATS),
        ("grouped", partial(attend, causal=True), grouped, FLOATS[2:]),
        ("padded", attend, [*grouped, ((2, 1, 1, 33), "bool")], ["float32"]),
        ("empty rows", attend, [*grouped, ((2, 1, 70, 1), "bool")], ["float32"]),
        ("stored mask", attend, [*grouped, ((4, 70, 33), "bool")], ["float32"]),
        ("bias", attend, [*grouped, (4, 70, 33)], ["float32"]),
        ("capped", capped, [(3, 40, 5)] * 3 + [(40,)], ["float32"]),
        ("dropout", dropped, grouped, ["float32"]),
        ("window", local, [(1, 1, 300, 8)] * 3, ["float32"]),
    ]:
        yield Sample(f"attention {name}", recognised(function), shapes, tuple(dtypes))


def host_samples():
    def constant(values, dtype="int32"):
        return constants.constant(np.array(values, dtype))

    def suppress(x):
        corners = views.concat([x, x + 1], 2)
        return boxes.NonMaxSuppression(0.2)(
            corners, constant([[0, 1, 0] * 3]), constant([[1] * 9], "bool")
        )

    def ctc(x):
        labels = constant([[1, 1], [2, 3]])
        return scans.CTC(0)(x, labels, constant([5, 3]), constant([2, 1]))

    def pooled(op):
        return lambda x: op(x, constant([[1, 0, 1, 4, 5], [0, -2, 2, 3, 9]], x.dtype))

    bins, images = roi_pooling.Bins((2, 2), 0, (2, 2)), (2, 4, 6, 5)
    yield Sample("suppress", suppress, [(1, 9, 2)])
    yield Sample("match", boxes.Match(0, 3).apply, [(2, 4, 5)])
    yield Sample("average regions", pooled(roi_pooling.AverageRegions(bins)), [images])
    yield Sample("spread regions", pooled(roi_pooling.SpreadRegions(bins, images)), [(2, 1, 2, 2)])
    yield Sample("locate maxima", pooled(roi_pooling.LocateMaxima((2, 3))), [images])
    yield Sample("running sum", scans.RunningSum(1), [(3, 7, 2)], ("float32", "int32"))
    yield Sample("ctc", ctc, [(5, 2, 4)])
    rates = [[1.0, 30.0]] * 3
    yield Sample("draw", lambda key: Draw("poisson", 1)(key, constant(rates)), [(2,)], ("uint32",))


def factorization_samples():
    def definite(x):
        return contractions.matmul(x, contractions.swap_last(x)) + factorizations.identity_like(x)

    def of_definite(op):
        return lambda x: op.apply(definite(x))

    f, square, dtypes = factorizations, (2, 3, 3), ("float32", "float64")
    for op in (f.Cholesky(), f.Inverse(), f.LogDeterminant(), f.SymmetricEigen()):
        yield Sample(op.name, of_definite(op), [square], dtypes)
    yield Sample("svd", f.SingularFactors().apply, [(2, 3, 5)], dtypes)
    yield Sample("lq", f.FactorLQ().apply, [(2, 3, 5)], dtypes)
    for lower in (True, False):
        solve = f.SolveTriangular(lower)
        yield Sample(
            f"solve {lower}", lambda a, b, op=solve: op(definite(a), b), [square, (2, 3, 4)]
        )


def loop_samples():
    def carrying(x, first, w, reverse=False, trips=None):
        def step(carried, scanned):
            y = elementwise.tanh(contractions.matmul(carried[0], w) + scanned[0])
            return Trip([y], [y * 2], [y * y])

        trips = trips and views.full((), trips, DType.of("int32"))
        return [y for group in scan(step, [first], [x], 5, reverse, trips) for y in group]

    shapes = [(5, 2, 3), (2, 3), (3, 3)]
    yield Sample("scan", carrying, shapes, ("float16", "float32"))
    yield Sample("scan back from a count", lambda *x: carrying(*x, reverse=True, trips=3), shapes)


SAMPLES = [
    *elementwise_samples(),
    *view_samples(),
    *reduction_samples(),
    *indexing_samples(),
    *window_samples(),
    *contraction_samples(),
    *composite_samples(),
    *attention_samples(),
    *host_samples(),
    *factorization_samples(),
    *loop_samples(),
]
