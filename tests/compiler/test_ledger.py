"""One size for several blocks, several calls, and gradients that accumulate."""

import copy
import gc
import threading
import tracemalloc

import numpy as np
import pytest
import torch

import refold
import refold.torch
from refold import mx
from refold.compiler.ledger import Ledger
from refold.mx import autograd, gluon
from refold.runtime.arena import Arena
from refold.runtime.devices import cpu_device

pytestmark = pytest.mark.filterwarnings("ignore:each layer of")

MIB = 2**20
X = mx.nd.array(np.cos(np.arange(2048 * 64)).reshape(2048, 64))  # 0.5 MiB


def blocks(count, depth):
    """Each block saves `depth` times 2 MiB, if it can."""
    mx.random.seed(0)
    net = gluon.nn.Sequential()
    for _ in range(count):
        net.add(block := gluon.nn.HybridSequential())
        block.add(*[gluon.nn.Dense(256, "tanh") for _ in range(depth)], gluon.nn.Dropout(0.1))
        block.add(gluon.nn.Dense(64))
    net.initialize(mx.init.Xavier())
    net(X)
    net.hybridize()
    return net


def train(net, memory):
    """Returns the gradients, and the most that NumPy held during a step that compiled nothing."""

    def step():
        mx.random.seed(1)
        with refold.options(memory=memory):
            with autograd.record():
                loss = net(X).square().mean()
            loss.backward()

    step()
    step()
    with refold.options(memory=2**40):
        net(X[:1])  # under another size, which lets go of the arenas
    tracemalloc.start()
    try:
        step()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return [x.grad().asnumpy() for x in net.collect_params().values()], peak


def test_blocks_draw_on_one_size():
    net = blocks(count=4, depth=4)
    (expected, unbounded), (found, peak) = train(net, "keep"), train(net, 22 * MIB)
    assert peak < 22 * MIB < 0.7 * unbounded
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("hybridized", [False, True])
def test_what_cannot_fit_is_refused_and_forgotten(hybridized):
    (net := gluon.nn.Sequential()).add(*[gluon.nn.Dense(64, "tanh") for _ in range(24)])
    net.initialize()
    net.hybridize(hybridized)
    with refold.options(memory="4MiB"), autograd.record():
        with pytest.raises(refold.BudgetError) as refusal:
            net(X)
        assert refusal.value.smallest_bytes > 4 * MIB
        del refusal
        net[0](X).backward()


def test_arrays_that_claims_share_count_once():
    ledger = Ledger(cpu_device(), 1000)
    first, second = ledger.claim({8: 100, 16: 10}), ledger.claim({8: 60})
    assert (ledger.fixed_bytes({}), ledger.fixed_bytes({8: 100})) == (110, 10)
    del first
    assert ledger.fixed_bytes({}) == 60
    del second
    assert ledger.fixed_bytes({}) == 0


def peak_of(step, memory):
    """Returns the most that a step held, of what was allocated after it had been compiled."""
    with refold.options(memory=memory):
        step()
        step()
    with refold.options(memory=2**40):
        step()  # under another size, which lets go of the arenas
    gc.collect()
    tracemalloc.start()
    try:
        with refold.options(memory=memory):
            step()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_gradients_between_calls_and_results_of_operators_count():
    cell = blocks(count=1, depth=1)[0]

    def step():
        with autograd.record():
            states = [X]
            for _ in range(10):
                states.append(cell(states[-1]))
            loss = mx.nd.stack(*states[1:]).mean()
        del states
        loss.backward()

    assert peak_of(step, 20 * MIB) < 20.5 * MIB  # Python's own objects are not counted


def test_a_weight_of_several_calls_sums_its_gradients_in_place():
    (layer := gluon.nn.Dense(512, in_units=1024)).initialize()  # 2 MiB
    layer.hybridize()
    x = mx.nd.ones((2, 1024))

    def step():
        with autograd.record():
            y = layer(x) + layer(2 * x)
        y.backward()

    assert peak_of(step, 7 * MIB) < 3 * MIB  # beside the weight and its gradient
    assert (layer.weight.grad().asnumpy() == 6).all()


def test_a_call_takes_no_longer_for_those_that_are_open(monkeypatch):
    (cell := gluon.nn.Dense(4, in_units=4)).initialize()
    cell.hybridize()
    looks, derived_bytes = [], Arena.derived_bytes
    monkeypatch.setattr(
        Arena, "derived_bytes", lambda *x, **named: looks.append(1) or derived_bytes(*x, **named)
    )

    def cost(length):
        looks.clear()
        with refold.options(memory="3MiB"), autograd.record():
            state = mx.nd.ones((2, 4))
            for _ in range(length):
                state = cell(state)
        state.backward()
        return len(looks)

    assert cost(100) < 11 * cost(10)


def test_a_refusal_says_how_many_calls_are_open():
    (cell := gluon.nn.Dense(64, in_units=64)).initialize()
    cell.hybridize()
    unrolled = gluon.nn.Sequential()
    unrolled.add(*[cell] * 20)
    refusal = pytest.raises(refold.BudgetError, match=r"^the budget of 5.0 MiB .* call \d+ since")
    with refusal, refold.options(memory="5MiB"), autograd.record():
        unrolled(X)


def test_threads_take_turns_under_a_size():
    block, outputs = blocks(count=1, depth=2)[0], []
    with refold.options(memory="7MiB"):
        block.hybridize()
    threads = [threading.Thread(target=lambda: outputs.append(block(X))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [np.array_equal(y.asnumpy(), block(X).asnumpy()) for y in outputs] == [True] * 4


def test_calls_of_a_pytorch_model_replay_from_their_own_states():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 64) for _ in range(8)]
    layers[0] = torch.nn.utils.parametrizations.spectral_norm(layers[0])  # changes at each call
    eager = torch.nn.Sequential(*[x for layer in layers for x in (layer, torch.nn.Tanh())])
    ours, batches = refold.torch.prepare(copy.deepcopy(eager), "10MiB"), torch.randn(3, 2048, 64)
    for model in (ours, eager):
        first, second, third = map(model, batches)
        (first * second * third).sum().backward()
    torch.testing.assert_close(
        *[[x.grad for x in model.parameters()] for model in (ours, eager)], rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("has_hooks", [False, True])
def test_gradients_that_accumulate_count(has_hooks):
    """A step adds to them in place, unless a hook has to see the new gradient alone."""
    layers = torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(8)])
    model, x = refold.torch.prepare(layers, "19MiB"), torch.ones(2, 512)
    model(x).sum().backward()
    first = [weight.grad.clone() for weight in model.parameters()]
    if has_hooks:
        for weight in model.parameters():
            weight.register_hook(torch.neg)
        with pytest.raises(refold.BudgetError, match="earlier gradients"):
            model(x).sum().backward()
    else:
        model(x).sum().backward()
        assert refold.torch.last_plan(model).peak_bytes <= 19 * 2**20
    expected = first if has_hooks else [2 * gradient for gradient in first]
    torch.testing.assert_close([weight.grad for weight in model.parameters()], expected)
