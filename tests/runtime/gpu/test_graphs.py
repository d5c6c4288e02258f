"""Steps that are replayed as CUDA graphs give what their launches would."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from runtime.gpu.stand_ins import recordings

import refold
from refold import mx
from refold.mx.context import device_of
from refold.runtime.gpu import graphs, launcher

S, X = mx.sym, mx.sym.Variable("data")


@pytest.fixture
def made(gpu, monkeypatch):
    return recordings(device_of(gpu), monkeypatch)


def layers(x, *widths):
    for width in widths:
        x = S.tanh(S.FullyConnected(x, num_hidden=width, no_bias=True))
    return x


def bound(net, context, rows=6):
    executor = net.simple_bind(context, data=(rows, 8))
    for number, array in enumerate(executor.arg_arrays):
        array[:] = np.random.default_rng(number).uniform(-0.5, 0.5, array.shape)
    return executor


def assert_steps_alike(ours, theirs, steps=4):
    for step in range(steps):
        found = []
        for executor in ours, theirs:
            mx.random.seed(step)
            executor.forward_backward(data=np.sin(step + executor.arg_arrays[0].asnumpy()))
            found.append([x.asnumpy() for x in (*executor.outputs, *executor.grad_arrays)])
        for pair in zip(*found, strict=True):
            assert_allclose(*pair, rtol=1e-3, atol=1e-4)


def test_a_step_is_recorded_once_and_then_launches_nothing(gpu, made, monkeypatch):
    net = S.sum(layers(S.Dropout(layers(X, 8), p=0.5), 8, 4))
    ours, theirs = bound(net, gpu), bound(net, mx.cpu())
    assert_steps_alike(ours, theirs, steps=2)
    assert len(made) == 1
    monkeypatch.setattr(launcher.GpuLauncher, "_make_ready", None)
    monkeypatch.setattr(launcher.GpuLauncher, "_launch", lambda *_: pytest.fail("launched"))
    assert_steps_alike(ours, theirs)
    assert len(made) == 1


def test_a_replayed_update_runs_once_at_the_current_rate(gpu, made):
    def trained(context):
        module = mx.mod.Module(S.MakeLoss(layers(X, 8, 8)), label_names=[], context=context)
        module.bind([("data", (6, 8))])
        module.init_params(mx.init.Constant(0.1))
        schedule = mx.lr_scheduler.FactorScheduler(1, 0.5)
        module.init_optimizer(optimizer="adam", optimizer_params={"lr_scheduler": schedule})
        for _ in range(4):
            module.forward_backward(mx.io.DataBatch([mx.nd.arange(48).reshape(6, 8) / 48]))
            module.update()
        return [x.asnumpy() for x in module.get_params()[0].values()]

    assert_allclose(trained(gpu), trained(mx.cpu()), rtol=1e-4)
    assert made


def test_the_host_s_work_lies_between_graphs_that_share_a_pool(gpu, made):
    net = S.sum(layers(S.sort(layers(X, 8, 8, 8)), 8, 8, 4))
    assert_steps_alike(bound(net, gpu), bound(net, mx.cpu()))
    (first, no_pool), (_, pool), *_ = made
    assert (no_pool, pool) == (None, first.pool())


def test_a_loop_is_recorded_with_all_its_slices(gpu, made):
    net = S.sum(layers(X, 64, 8))
    with refold.options(memory=1), pytest.raises(refold.BudgetError) as refusal:
        bound(net, gpu, rows=64).forward_backward()
    with refold.options(memory=refusal.value.smallest_bytes):
        ours = bound(net, gpu, rows=64)
    assert_steps_alike(ours, bound(net, mx.cpu(), rows=64), steps=3)
    assert ours.plan.streamed
    assert made


def test_a_graph_serves_only_the_addresses_that_it_was_recorded_for(gpu, made):
    net = S.sum(layers(X, 8, 8, 4))
    ours, theirs = bound(net, gpu), bound(net, mx.cpu())
    assert_steps_alike(ours, theirs, steps=2)
    ours.reshape(allow_up_sizing=True, data=(64, 8)).forward_backward()  # which moves the arena
    theirs.reshape(allow_up_sizing=True, data=(64, 8)).forward_backward()
    assert_steps_alike(ours, theirs, steps=3)
    assert len(made) == 2


def test_an_input_that_wanders_costs_only_its_own_launches(gpu, made, monkeypatch):
    net = mx.gluon.nn.HybridSequential()
    net.add(*[mx.gluon.nn.Dense(8, "tanh", in_units=8) for _ in range(6)])
    net.initialize(ctx=gpu)
    batches = [mx.nd.array(np.random.default_rng(n).normal(size=(6, 8)), gpu) for n in range(7)]
    expected = [net(x).asnumpy() for x in batches]
    net.hybridize()
    made.clear()
    launched, launch, found = [], launcher.GpuLauncher._launch, []
    monkeypatch.setattr(
        launcher.GpuLauncher, "_launch", lambda *x: launched.extend(x[1]) or launch(*x)
    )
    for x in batches:
        launched.clear()
        found.append(net(x))  # kept, so that the results wander too
    assert_allclose([y.asnumpy() for y in found], expected, rtol=1e-4, atol=1e-5)
    assert (len(made), len(launched)) == (1, 3)  # the first product, and the last layer


@pytest.mark.gpu
def test_the_pool_of_graphs_holds_the_reserve_once():
    wide = S.Convolution(X, kernel=(3, 3), num_filter=32, no_bias=True)
    net = S.sum(S.tanh(S.Convolution(S.dot(wide, S.ones((62, 62))), kernel=(3, 3), num_filter=8)))
    with ThreadPoolExecutor(1) as thread:  # for which cuBLAS has no workspace yet
        executor = net.simple_bind(mx.gpu(), data=(64, 32, 64, 64))
        before = {x["address"] for x in torch.cuda.memory_snapshot()}
        thread.submit(lambda: [executor.forward_backward() for _ in range(3)]).result()
    new = [x for x in torch.cuda.memory_snapshot() if x["address"] not in before]
    assert len([x for x in new if any(x["segment_pool_id"]) and x["total_size"] > 2**25]) == 1


def test_a_step_that_cannot_be_recorded_still_runs(gpu, made, monkeypatch):
    def refuse(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(torch.cuda, "graph", refuse)
    net = S.sum(layers(X, 8, 8, 4))
    with pytest.warns(UserWarning, match="cannot be recorded.*not permitted") as warned:
        assert_steps_alike(bound(net, gpu), bound(net, mx.cpu()))
    assert len(warned) == 1


def test_graphs_can_be_turned_off(gpu, made, monkeypatch):
    monkeypatch.setenv("REFOLD_CUDA_GRAPHS", "0")
    net = S.sum(layers(X, 8, 8, 4))
    assert_steps_alike(bound(net, gpu), bound(net, mx.cpu()), steps=2)
    assert not made


def test_addresses_that_wander_are_not_recorded_for_ever(gpu, made):
    replays, counts = graphs.Replays(device_of(gpu).recorder, 0), mx.nd.zeros(1, gpu)._as_torch()
    for step in range(4 * graphs.MOST_RECORDINGS):
        replays.run(lambda: counts.add_(1), step // 2)
    assert (len(made), counts.item()) == (graphs.MOST_RECORDINGS, 4 * graphs.MOST_RECORDINGS)
