"""Operators that run at once: in NumPy, and compiled when that has been earned."""

import numpy as np
import pytest
from native import assert_close, draw
from numpy.testing import assert_allclose, assert_array_equal
from samples import SAMPLES

import refold
from refold import mx
from refold.mx import autograd, nd
from refold.mx.imperative import evaluation, operators, payback
from refold.mx.imperative.interpreter import Interpreter
from refold.runtime.reference import evaluate


@pytest.fixture
def compiled(monkeypatch):
    """The steps that have been compiled. Every operator starts as new."""
    steps, real = [], evaluation.compile_step
    monkeypatch.setattr(evaluation, "compile_step", lambda *how: steps.append(how) or real(*how))
    operators._lowered.cache_clear()
    yield steps
    operators._lowered.cache_clear()


def leaf(values):
    array = nd.array(values)
    array.attach_grad()
    return array


def test_the_interpreter_gives_the_reference_for_every_primitive():
    rng = np.random.default_rng(0)
    for sample in SAMPLES:
        for dtype in sample.dtypes:
            graph = sample.graph(dtype)
            arguments = [draw(rng, x.type, sample.low, 1.5) for x in graph.parameters]
            interpreter = Interpreter(graph)
            results = interpreter(arguments)
            assert_close(results, evaluate(graph, arguments))
            for at in np.flatnonzero(interpreter.is_new):
                others = [*arguments, *results[:at], *results[at + 1 :]]
                assert not any(np.may_share_memory(results[at], x) for x in others), sample.name


def test_many_shapes_compile_nothing(compiled):
    w = leaf(np.full((96, 96), 0.01))
    for rows in range(400, 430):
        with autograd.record():
            y = nd.log_softmax(nd.dot(nd.random.normal(shape=(rows, 96)), w)).sum()
        y.backward()
    assert not compiled


def test_an_operator_that_keeps_running_is_compiled_once(compiled):
    x = nd.array(np.random.default_rng(0).normal(size=(100, 200)))
    first = nd.LeakyReLU(x, act_type="gelu")
    assert not compiled
    for _ in range(60):
        last = nd.LeakyReLU(x, act_type="gelu")
    assert len(compiled) == 1
    assert_allclose(last, first, atol=1e-6)


def test_what_numpy_does_as_fast_is_never_compiled(compiled, monkeypatch):
    monkeypatch.setattr(payback, "COMPILING_SECONDS", 0)
    large, small = nd.ones(2**20), nd.ones((4, 4))
    assert (large + large)[0] == 2
    assert nd.softmax(nd.dot(small, small))[0, 0] == 0.25
    assert not compiled


def test_large_temporaries_are_not_left_to_numpy(compiled, monkeypatch):
    monkeypatch.setattr(payback, "MANY_BYTES", 2**20)
    assert_allclose(nd.softmax(nd.ones((512, 512))), 1 / 512)
    assert len(compiled) == 1


def test_rounded_products_are_rounded_from_the_first_call(compiled):
    x = nd.array(np.random.default_rng(0).normal(size=(128, 128)))
    with refold.options(precision="half"):
        nd.dot(x, x)
    assert len(compiled) == 1


def lstm(x):
    weights, state = x.reshape(-1)[: 4 * 8 * (32 + 8 + 2)], nd.zeros((1, 16, 8))
    return nd.RNN(x, weights, state, state, state_size=8, num_layers=1, mode="lstm")


@pytest.mark.parametrize(
    "function",
    [
        nd.log_softmax,
        lambda x: nd.LayerNorm(x, x[1, 1], x[2, 2]),
        lambda x: nd.Pooling(x.expand_dims(0), kernel=(3, 3), pool_type="max"),
        lambda x: nd.Dropout(x, p=0.3),
        lstm,
    ],
)
def test_numpy_and_kernels_differ_only_by_rounding(function, compiled, monkeypatch):
    values = np.random.default_rng(0).normal(size=(64, 16, 32)) / 2
    values[-1, 0, 0] = 0

    def results():
        mx.random.seed(1)
        x = leaf(values)
        with autograd.record():
            y = function(x)
        y.backward(y)
        return [y.asnumpy(), x.grad.asnumpy()]

    in_numpy = results()
    assert not compiled
    operators._lowered.cache_clear()
    monkeypatch.setattr(payback, "MANY_BYTES", 0)
    assert_close(results(), in_numpy, slack=4)
    assert compiled


def test_a_gradient_finds_the_largest_sum_while_only_one_pass_is_compiled(compiled, monkeypatch):
    monkeypatch.setattr(payback, "COMPILING_SECONDS", 0.005)
    x = leaf(np.random.default_rng(0).normal(size=(8, 300, 100))).as_np_ndarray()
    counts = set()
    for _ in range(12):
        with autograd.record():
            y = mx.np.linalg.norm(x, 1, axis=(1, 2), keepdims=True)
        y.backward()
        counts.add(len(compiled))
        assert np.count_nonzero(x.grad.asnumpy()) == 8 * 300
    assert 1 in counts


@pytest.mark.parametrize(
    "draw",
    [
        lambda: nd.random.normal(0.3, 1.7, 20_000),
        lambda: nd.random.uniform(0.3, 1.7, 20_000),
        lambda: nd.random.randint(3, 1000, 20_000),
        lambda: nd.Dropout(nd.arange(20_000), p=0.3, mode="always"),
    ],
)
def test_a_seed_gives_the_same_bits_however_often_a_sampler_has_run(draw, compiled, monkeypatch):
    monkeypatch.setattr(payback, "FEW_CALLS", 0)
    monkeypatch.setattr(payback, "COMPILING_SECONDS", 0.005)
    mx.random.seed(7)
    first = draw()
    for _ in range(20):
        draw()
    mx.random.seed(7)
    assert_array_equal(draw(), first)


@pytest.mark.parametrize("kind", ["as_nd_ndarray", "as_np_ndarray"])
def test_a_number_that_keeps_changing_is_lowered_once(kind, compiled):
    values = np.float32([[1, -2.5, 0]])
    x = getattr(nd.array(values), kind)()
    for number in (0.1, 3, -0.0, 1e-50):
        found = [x + number, number - x, x * number, number / x, x / number]
        with np.errstate(all="ignore"):
            n = np.float32(number)
            wanted = [values + n, n - values, values * n, n / values, values / n]
        for y, expected in zip(found, wanted, strict=True):
            assert type(y) is type(x)
            assert_array_equal(y.asnumpy(), expected, strict=True)
    assert operators._lowered.cache_info().currsize == 5


def test_a_gradient_that_is_passed_on_is_not_shared():
    a, b = leaf([1, 2]), leaf([3, 4])
    a.grad[:], b.grad[:] = 5, 7
    with autograd.record():
        heads = [a + 1, b + 1]
    autograd.backward(heads, [b.grad, a.grad])
    assert (a.grad.asnumpy().tolist(), b.grad.asnumpy().tolist()) == ([7, 7], [5, 5])
    with autograd.record():
        y = a + b
    seed = nd.ones(2)
    da, db = autograd.grad(y, [a, b], seed)
    da *= 2
    assert db.asnumpy().tolist() == seed.asnumpy().tolist() == [1, 1]
