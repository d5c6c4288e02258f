"""One size for several blocks, several calls, and gradients that accumulate."""

import copy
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


def test_gradients_that_accumulate_count():
    layers = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 512))
    model, x = refold.torch.prepare(layers, "4400KiB"), torch.ones(2, 512)
    model(x).sum().backward()
    with pytest.raises(refold.BudgetError, match="earlier gradients"):
        model(x).sum().backward()
