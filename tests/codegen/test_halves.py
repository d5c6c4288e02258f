"""Products with factors of 16 bits, on each such tile that this processor can run."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from native import graph_of, inference_step, reference_gradients, run_step, training_step

from refold.codegen.cpu import llvm
from refold.ir.contractions import matmul, swap_last
from refold.ir.dtypes import INT32
from refold.ir.elementwise import select, tanh
from refold.ir.views import iota, reshape
from refold.ops.attention import attention
from refold.ops.convolution import convolution, sliding
from refold.ops.products import grouped_product
from refold.runtime.reference import evaluate


def without(target, *prefixes):
    names = [name[1:] for name in target.features.split(",") if name.startswith("+")]
    flags = [f"{'-' if name.startswith(prefixes) else '+'}{name}" for name in names]
    return replace(target, features=",".join(flags))


def targets():
    host, found = llvm.host(), {}
    narrow = replace(without(host, "avx512"), vector_bytes=32, registers=16)
    plain = without(host, "avx512vnni"), without(narrow, "avxvnni")
    for target in host, narrow, *plain:
        if tile := target.half_tile:
            found.setdefault(tile.intrinsic.split(".", 2)[2], target)
    return found


@pytest.fixture(params=targets().values(), ids=targets())
def target(request, monkeypatch):
    monkeypatch.setattr(llvm, "host", lambda: request.param)
    return request.param


def normal(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype("float32") for shape in shapes]


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype("float64")


def distance(x, y):
    return np.linalg.norm(x - y) / np.linalg.norm(y)


def product(a, b, turns="", **options):
    def function(a, b):
        return matmul(swap_last(a) if "a" in turns else a, swap_last(b) if "b" in turns else b)

    given = [x.T.copy() if name in turns else x for name, x in zip("ab", (a, b), strict=True)]
    step = inference_step(graph_of(function, *[x.shape for x in given]))
    return run_step(step, given, precision="half", **options)[0][0]


def convolved(stride, x, w):
    return convolution(x, w, None, sliding((3, 3), (stride, stride), pad=(1, 1)))


def some_rows(x, w):
    return select(reshape(iota((300,), INT32) * 37 & 7, (300, 1)) < 3, tanh(matmul(x, w) / 9), 0)


LAYERS = {
    "linear": (lambda x, w: tanh(matmul(x, swap_last(w)) / 16), (75, 300), (90, 300)),
    "deep": (matmul, (2, 40, 1700), (2, 1700, 33)),
    "some_rows": (some_rows, (300, 96), (96, 64)),
    "no_rows": (
        lambda x, w: select(iota((300, 1), INT32) < 0, matmul(x, w), 0),
        (300, 96),
        (96, 64),
    ),
    "convolution": (lambda x, w: convolved(2, x, w), (2, 40, 13, 12), (48, 40, 3, 3)),
    "groups": (
        lambda x, w: grouped_product(x, w, iota((3,), INT32) * 75),
        (150, 64),
        (3, 64, 48),
    ),
    "attention": (lambda *qkv: attention(*qkv, causal=True), *[(2, 2, 90, 64)] * 3),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_and_their_gradients_are_as_accurate_as_bfloat16(target, name):
    function, *shapes = LAYERS[name]
    graph = graph_of(function, *shapes)
    *arguments, seed = normal(0, *shapes, graph.results[0].shape)
    outputs, gradients, _ = run_step(training_step(graph), arguments, [seed], precision="half")
    exact = *evaluate(graph, arguments), *reference_gradients(graph, arguments, [seed])
    for ours, theirs in zip((*outputs, *gradients), exact, strict=True):
        if name == "no_rows":
            assert not ours.any()
        else:
            assert 1e-5 < distance(ours, theirs) < 6e-4


def awkward_factors():
    a, b = normal(1, (48, 256), (256, 64))
    a[0], a[1, 5], a[2, 200], a[3, 130:] = 0, np.inf, np.nan, 0
    a[4] *= 1e-32
    a[5] *= 1e33
    a[6, 7], b[7, :32] = 1e9, 0  # an outlier that meets zeros
    a[7, ::2] *= 1e8
    b[::2, 40] = 0
    a[8, 7], a[9, 7], a[10, ::2] = 2e3, 1e5, a[10, ::2] * 3e3
    a[5, 11] = 0
    a[11:, 11], b[11, 33:36] = 0, [-900, 2e4, 1e8]
    b[9, 50], b[150, 51], b[:, 52] = -np.inf, np.nan, 0
    b[:, 53] *= 1e-4
    return a, b


@pytest.mark.parametrize("turns", ["", "ab"])
def test_special_values_and_outliers_come_out_as_in_bfloat16(target, turns):
    a, b = awkward_factors()
    with np.errstate(all="ignore"):
        expected = rounded(a) @ rounded(b)
        # Each product has two roundings of at most 2**-8, which add up at random.
        allowed = 2**-6 * np.sqrt(np.square(rounded(a)) @ np.square(rounded(b)))
    found, is_finite = product(a, b, turns), np.abs(expected) < 3e38
    np.testing.assert_array_equal(found[~is_finite], expected[~is_finite].astype("float32"))
    assert (np.abs(found[is_finite] - expected[is_finite]) <= allowed[is_finite]).all()


@pytest.mark.parametrize("other", ["zeros", "small"])
def test_large_terms_that_meet_small_ones_hide_nothing(target, other):
    # As with padding that a mask removes, or with features in large units and their small weights.
    for count in 1, 64, 128, 192, 250:
        for size in 30, 1e3, 1e4, 1e9:
            a, b = normal(count, (48, 256), (256, 64))
            a[:, :count] *= size
            b[:count] *= 0 if other == "zeros" else 1 / size
            exact = a.astype("float64") @ b
            assert distance(product(a, b), exact) < 2 * distance(rounded(a) @ rounded(b), exact)


def test_padding_that_a_mask_removes_spoils_no_gradient(target):
    x, w, seed = normal(3, (500, 64), (64, 48), (500, 48))
    is_padding = np.arange(500) % 4 > 0
    x[is_padding], seed[is_padding] = -9999, 0
    step = training_step(graph_of(matmul, x.shape, w.shape))
    _, (_, found), _ = run_step(step, [x, w], [seed], precision="half")
    assert distance(found, x.T.astype("float64") @ seed) < 1e-3


@pytest.mark.parametrize("depth", [32, 1024])
def test_no_sum_of_integers_overflows(target, depth):
    # A row times itself gives the largest sum. These have any number of terms, of any size.
    sizes = np.linspace(1, 2, 64, dtype="float32")[:, None]
    a = sizes * (np.arange(depth) < np.geomspace(1, depth, 32).repeat(2)[:, None])
    np.testing.assert_allclose(product(a, a.T.copy()), a @ a.T, rtol=1e-3)


def test_small_integers_are_exact(target):
    a, b = (np.round(x * 20) for x in normal(2, (32, 500), (500, 32)))
    np.testing.assert_array_equal(product(a, b), a @ b)


def test_a_row_has_the_same_bits_beside_any_others(target):
    a, b = awkward_factors()
    whole, order = product(a, b), np.random.default_rng(0).permutation(48)
    np.testing.assert_array_equal(
        product(a[order][:37], b[:, ::-1].copy()), whole[order][:37, ::-1]
    )
    np.testing.assert_array_equal(product(a, b, "ab", threads=1), whole)
