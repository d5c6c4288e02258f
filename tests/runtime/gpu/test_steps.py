"""Executors and modules on a GPU, and the kernels' ways of sharing out work."""

import weakref

import numpy as np
import pytest
import torch
from native import assert_matches_reference, draw, graph_of, inference_step, run_step
from numpy.testing import assert_allclose, assert_array_equal
from runtime.gpu.sm90 import launches_of
from samples import SAMPLES, window

import refold
from refold import mx
from refold.ir import composites, elementwise, indexing, reductions, views
from refold.ir.contractions import Conv
from refold.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64
from refold.ir.graph import trace
from refold.ir.types import TensorType
from refold.mx.context import device_of
from refold.runtime.gpu import aten
from refold.runtime.reference import evaluate

S, X = mx.sym, mx.sym.Variable("x")


def test_a_seed_gives_the_same_random_numbers_on_any_device(gpu):
    def masks(context):
        mx.random.seed(5)
        executor = S.Dropout(X, p=0.5).simple_bind(context, x=(7, 300))
        executor.forward_backward(x=np.ones((7, 300)))
        return executor.outputs[0].asnumpy(), executor.grad_dict["x"].asnumpy()

    assert_array_equal(masks(gpu), masks(mx.cpu()))
    assert 0.4 < (masks(gpu)[0] == 0).mean() < 0.6


def test_arrays_from_another_device_are_refused_or_copied(gpu):
    with pytest.raises(refold.Error, match=r"argument 'x' is on cpu\(0\), not gpu\(0\)"):
        (X * X).bind(gpu, [mx.nd.ones(3)])
    with pytest.raises(refold.Error, match=r"argument 'x' is on gpu\(0\), not cpu\(0\)"):
        (X * X).bind(mx.cpu(), [mx.nd.ones(3, gpu)])
    executor = (X * X).simple_bind(gpu, x=(3,))
    executor.forward(True, x=mx.nd.array([1, 2, 3]))
    executor.backward(mx.nd.array([1, 0, -1]))
    assert_array_equal(executor.grad_dict["x"].asnumpy(), [2, 0, -6])
    total = mx.nd.CachedOp(X + S.Variable("y"))(executor.outputs[0], mx.nd.ones(3))
    assert total.context == gpu
    assert_array_equal(total.asnumpy(), [2, 5, 10])


def test_a_symbol_block_moves(gpu):
    block = mx.gluon.SymbolBlock(X * 2, X)
    assert block(mx.nd.ones(2)).context == mx.cpu()
    block.collect_params().reset_ctx(gpu)
    doubled = block(mx.nd.ones(2, gpu))
    assert (doubled.context, doubled.asnumpy().tolist()) == (gpu, [2, 2])


def test_an_outgrown_arena_is_freed(gpu):
    net = S.dot(S.dot(S.dot(X, X).tanh(), X), X)
    small = net.simple_bind(gpu, x=(4, 4))
    expected = small.forward(x=np.eye(4))[0].asnumpy()
    old = weakref.ref(small._arena.block.tensor.untyped_storage())
    assert old() is not None
    small.reshape(allow_up_sizing=True, x=(16, 16)).forward_backward()
    assert old() is None
    assert_array_equal(small.forward()[0].asnumpy(), expected)


@pytest.mark.parametrize("asked", [False, True])
def test_tf32_is_off_unless_asked_for_and_pytorch_keeps_its_settings(asked, gpu, monkeypatch):
    def settings():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision

    def spy(owner, name, which):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, **k: seen.append(settings()[which]) or real(*a, **k)
        )

    seen, before = [], settings()
    spy(torch, "mm", 0)
    spy(aten, "_convolve", 1)
    net = S.FullyConnected(S.Convolution(X, kernel=(3, 3), num_filter=8), num_hidden=4)
    with refold.options(tf32=asked), torch.autocast("cpu"):
        net.simple_bind(gpu, x=(2, 8, 5, 5)).forward()
    assert seen == ["tf32" if asked else "ieee"] * 2
    assert settings() == before


@pytest.mark.parametrize("sample", [s for s in SAMPLES if s.name.startswith(("conv", "corr"))][::2])
def test_convolutions_with_channels_last(sample, gpu):
    graph, on_a_device = sample.graph(sample.dtypes[0]), mx.context.num_gpus() > 0
    assert_matches_reference(
        graph, None, 200 if on_a_device else 1, device=device_of(gpu), tf32=True
    )


@pytest.fixture
def uncached(monkeypatch):
    """For a test that changes a constant of the code generator."""
    monkeypatch.setenv("REFOLD_CACHE", "")
    return lambda name, value: monkeypatch.setattr(f"refold.codegen.triton.{name}", value)


def test_a_large_batch_is_convolved_in_parts(gpu, uncached):
    graph = graph_of(Conv(window((3, 3), 2, before=0, after=1)), (5, 8, 8, 8), (9, 8, 3, 3))
    whole = assert_matches_reference(graph, device=device_of(gpu))
    uncached("products.MOST_CONVOLVED_BYTES", 7000)
    assert assert_matches_reference(graph, device=device_of(gpu)).peak_bytes < whole.peak_bytes


def test_a_program_takes_many_tiles_in_turn(gpu, uncached):
    uncached("describe.MOST_PROGRAMS", 3)
    uncached("emit.MOST_PROGRAMS", 3)
    graph = graph_of(lambda x: composites.Softmax(1)(x * 2), (101, 300))
    assert_matches_reference(graph, device=device_of(gpu))


def test_few_long_tiles_are_spread_over_many_programs(gpu):
    graph = graph_of(composites.Softmax(1), (5, 10000))
    assert_matches_reference(graph, device=device_of(gpu))


def test_pytorch_s_precision_still_follows_its_general_setting(gpu, monkeypatch):
    net = S.FullyConnected(S.Convolution(X, kernel=(3, 3), num_filter=8), num_hidden=4)
    owners, followed = (torch.backends.cuda.matmul, torch.backends.cudnn.conv), []
    for runs in False, True:
        for general in "tf32", "ieee", "tf32":
            monkeypatch.setattr(torch.backends, "fp32_precision", general)
            if runs:
                net.simple_bind(gpu, x=(2, 8, 5, 5)).forward()
            followed.append([owner.fp32_precision for owner in owners])
    assert followed[:3] == followed[3:]
    assert [matmul for matmul, _ in followed[3:]] == ["tf32", "ieee", "tf32"]


def test_a_forward_scatter_adds_in_order(gpu):
    types = TensorType((40, 3), FLOAT32), TensorType((40, 3), INT32)
    graph, rng = trace(indexing.Scatter(0, 2), *types), np.random.default_rng(0)
    arguments = [draw(rng, types[0]) * 1e4, rng.integers(0, 2, (40, 3), "int32")]
    (result,), _, _ = run_step(inference_step(graph), arguments, device=device_of(gpu))
    assert_array_equal(result, evaluate(graph, arguments)[0])


def test_a_long_scatter_is_shared_out_among_programs(gpu):
    types = TensorType((3000, 3), FLOAT32), TensorType((3000, 3), INT32)
    graph, rng = trace(indexing.Scatter(0, 5), *types), np.random.default_rng(0)
    assert not [x for x in launches_of([inference_step(graph)]) if "range(3000)" in x.source]
    arguments = [draw(rng, types[0]), rng.integers(0, 5, (3000, 3), "int32")]
    assert_matches_reference(graph, arguments, device=device_of(gpu))


def test_a_cast_through_the_other_16_bit_type_still_rounds(gpu):
    cast = elementwise.cast
    graph = trace(lambda x: cast(cast(x, BFLOAT16), FLOAT16), TensorType((1,), FLOAT16))
    (y,), _, _ = run_step(inference_step(graph), [np.float16([1.001])], device=device_of(gpu))
    assert y == 1


def test_special_values_come_through(gpu):
    def functions(x):
        e, column = elementwise, views.reshape(x, (4, 2))
        extremes = reductions.reduce_max(column, [1]), reductions.reduce_min(column, [1])
        return [-x, x * -0.0, e.maximum(x, 0), e.exp(x), e.log(x), e.tanh(x), 1 / x, *extremes]

    graph = graph_of(functions, (8,))
    x = np.float32([0, -0.0, np.inf, -np.inf, 1, np.nan, 1e-40, -3])
    results, _, _ = run_step(inference_step(graph), [x], device=device_of(gpu))
    for ours, theirs in zip(results, expected := evaluate(graph, [x]), strict=True):
        assert_allclose(ours, theirs, rtol=1e-6)
    assert_array_equal(np.signbit(results[0][:4]), np.signbit(expected[0][:4]))


def test_positions_beyond_32_bits(gpu):
    def far_end(x):
        positions = views.slice_axis(views.iota((3, 2**31), INT64), 1, -2, None)
        return positions + elementwise.cast(x, INT64)

    (result,), _, _ = run_step(
        inference_step(graph_of(far_end, (3, 2))), [np.zeros((3, 2))], (), device_of(gpu)
    )
    assert_array_equal(result, np.arange(1, 4)[:, None] * 2**31 + [-2, -1])


def test_tiles_use_a_budget_that_cudnn_s_reserve_for_the_whole_picture_exceeds():
    net = X
    for _ in range(2):
        net = S.relu(S.BatchNorm(S.Convolution(net, kernel=(3, 3), pad=(1, 1), num_filter=64)))
    with mx.gpu(), refold.options(memory="3GiB"):
        plan = S.mean(net).plan("write", joint=True, x=(1, 3, 4096, 4096))
    assert any(loop.tiled for loop in plan.streamed)
    assert 2**31 < plan.peak_bytes <= 3 * 2**30
