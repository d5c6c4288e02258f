"""What each memory setting does with a network."""

import numpy as np
import pytest

import refold
from refold import mx
from refold.compiler import driver
from refold.compiler.repeats import RepeatedBodies

S = mx.sym


def plan(net, joint=False, shapes=None, **options):
    requests = {name: "null" if name in shapes else "write" for name in net.list_arguments()}
    with refold.options(threads=2, **options):
        return net.plan(requests, joint, **shapes)


def tower(blocks=6, norm=True, **attributes):
    x = S.Variable("data")
    for i in range(blocks):
        x = S.Convolution(x, kernel=(3, 3), pad=(1, 1), num_filter=16, name=f"conv{i}")
        x = S.relu(S.BatchNorm(x, name=f"bn{i}") if norm else x, name=f"relu{i}", attr=attributes)
    return S.MakeLoss(S.sum(S.square(x)))


def attention(length):
    """Of a kind that has no primitive."""
    x = S.Variable("data")
    q, k, v = (S.FullyConnected(x, num_hidden=16, flatten=False, name=name) for name in "qkv")
    weights = S.sigmoid(S.batch_dot(q, k, transpose_b=True, name="scores")) / length
    return S.MakeLoss(S.sum(S.square(S.batch_dot(weights, v)))), {"data": (1, length, 8)}


IMAGES = {"data": (32, 16, 64, 64)}
IMAGE_BYTES = 32 * 16 * 64 * 64 * 4


def test_each_setting_needs_less_and_costs_no_more_than_it_may():
    kept, auto, sublinear = (
        plan(tower(12), shapes=IMAGES, memory=m) for m in ("keep", "auto", "sublinear")
    )
    assert (kept.recomputed, kept.extra_time) == ((), 0)
    assert sublinear.arena_bytes < auto.arena_bytes < 0.65 * kept.arena_bytes
    assert auto.extra_time <= 0.03
    assert sublinear.extra_time < 0.45
    assert "relu3" in auto.recomputed


def test_like_loops_are_lowered_once_and_keep_their_own_names(monkeypatch):
    x = S.Variable("data")
    for i in range(2):
        wide = S.tanh(S.FullyConnected(x, num_hidden=4096, name=f"up{i}"), name=f"tanh{i}")
        x = S.BatchNorm(S.FullyConnected(wide, num_hidden=16, name=f"down{i}"), name=f"bn{i}")
    monkeypatch.setenv("REFOLD_CACHE", "")
    arguments = {"net": S.MakeLoss(S.sum(x)), "shapes": {"data": (2048, 16)}, "memory": "24MiB"}
    shared = plan(**arguments)
    monkeypatch.setattr(RepeatedBodies, "lowered", lambda self, body, context, lower: lower())
    assert len(shared.streamed) >= 2
    alone = plan(**arguments)
    assert (alone, alone._detail) == (shared, shared._detail)


def test_auto_recomputes_nothing_where_that_frees_nothing():
    net = S.tanh(S.FullyConnected(S.Variable("data"), num_hidden=64))
    assert not plan(net, shapes={"data": (512, 64)}).recomputed


def test_a_budget_is_a_limit_and_a_refusal_names_the_floor():
    with pytest.raises(
        refold.BudgetError, match=r"f32\[32,64,64,16\] from '(conv|bn|relu)\d'"
    ) as refusal:
        plan(tower(), shapes=IMAGES, memory="1MiB")
    low, high = refusal.value.smallest_bytes, plan(tower(), shapes=IMAGES, memory="keep").peak_bytes
    budgets = [low, (3 * low + high) // 4, high]
    plans = [plan(tower(), shapes=IMAGES, memory=budget) for budget in budgets]
    assert all(found.peak_bytes <= budget for found, budget in zip(plans, budgets, strict=True))
    assert plans[0].extra_time > plans[1].extra_time >= plans[2].extra_time


def test_force_mirroring_is_honoured_both_ways():
    relus = {f"relu{i}" for i in range(6)}
    never = plan(tower(force_mirroring="False"), shapes=IMAGES, memory="sublinear")
    always = plan(
        tower(norm=False, force_mirroring="True"), shapes=IMAGES, memory="1GiB", stream=False
    )
    assert relus.isdisjoint(never.recomputed)
    assert relus <= set(always.recomputed)


def test_relu_keeps_a_bit_and_pooling_an_index_of_each_element():
    x = S.relu(S.Convolution(S.Variable("data"), kernel=(1, 1), num_filter=16))
    for kind in "avg", "max":
        pooled = S.Pooling(x, kernel=(4, 4), stride=(4, 4), pool_type=kind)
        wide = S.Convolution(pooled, kernel=(1, 1), num_filter=512)
        net = S.MakeLoss(S.sum(S.square(wide)))
        kept, auto = (plan(net, shapes=IMAGES, memory=m, stream=False) for m in ("keep", "auto"))
        assert auto.arena_bytes < kept.arena_bytes - 0.8 * IMAGE_BYTES
        assert len(auto.recomputed) <= 1


def test_a_shared_weights_gradient_is_summed_in_its_own_array():
    x, w = S.Variable("data"), S.Variable("w")
    for _ in range(10):
        x = S.tanh(S.FullyConnected(x, w, num_hidden=1024, no_bias=True))
    assert plan(S.sum(x), shapes={"data": (8, 1024)}, memory="keep").arena_bytes < 1024 * 1024 * 2


def test_a_step_without_batch_statistics_is_streamed_whole():
    kept = plan(tower(norm=False), True, IMAGES, memory="keep")
    streamed = plan(tower(norm=False), True, IMAGES, memory="20MiB")
    (loop,) = streamed.streamed
    assert loop.slices >= 8
    assert {"conv0", "conv5"} <= set(loop.nodes)
    assert streamed.arena_bytes < kept.arena_bytes / 5
    assert f"in {loop.slices} slices" in str(streamed)
    with pytest.raises(refold.BudgetError):
        plan(tower(norm=False), True, IMAGES, memory="20MiB", stream=False)


def test_attention_is_streamed_below_the_size_of_its_scores():
    net, shapes = attention(1531)
    runs = []
    for memory in "keep", "2MiB":
        with refold.options(memory=memory):
            executor = net.simple_bind(mx.cpu(), **shapes)
        for array in executor.arg_arrays:
            array[:] = np.random.default_rng(array.size).uniform(-1, 1, array.shape)
        executor.forward(is_train=True)
        executor.backward()
        runs.append([x.asnumpy() for x in (*executor.outputs, *executor.grad_arrays)])
    assert any("scores" in loop.nodes for loop in executor.plan.streamed)
    assert runs[0][0] == runs[1][0]
    for kept, streamed in zip(*runs, strict=True):
        np.testing.assert_allclose(streamed, kept, rtol=1e-3, atol=1e-2)


def test_inference_streams_too():
    net, shapes = attention(4096)
    with refold.options(memory="4MiB"):
        assert net.plan("null", **shapes).streamed


def test_float16_gradients_are_summed_over_slices_in_float32():
    hidden = S.relu(S.FullyConnected(S.Variable("data"), num_hidden=512, name="first"))
    net, found = S.FullyConnected(hidden, num_hidden=16, name="second"), []
    for memory in "keep", "1600KiB":
        with refold.options(memory=memory, threads=2):
            executor = net.simple_bind(mx.cpu(), data=(8192, 16), type_dict={"data": "float16"})
        for array in executor.arg_arrays:
            array[:] = np.random.default_rng(0).uniform(0, 0.1, array.shape)
        executor.forward_backward()
        found.append(executor.grad_dict["second_weight"].asnumpy())
    assert executor.plan.streamed[0].slices >= 32
    np.testing.assert_allclose(*found, rtol=1.5e-3)


def test_a_large_step_is_planned_in_another_process_just_as_here(monkeypatch):
    monkeypatch.setenv("REFOLD_CACHE", "")
    net, shapes = attention(1024)
    here = plan(net, shapes=shapes, memory="2MiB")
    monkeypatch.setattr(driver, "WORTH_A_WORKER", 0)
    monkeypatch.setattr(driver, "run_pipeline", None)
    assert here.streamed
    assert plan(net, shapes=shapes, memory="2MiB") == here
    with pytest.raises(refold.BudgetError, match="KiB"):
        plan(net, shapes=shapes, memory="1KiB")
