"""What happens to a step that is larger than the machine, when no size was given."""

import numpy as np
import pytest

import refold
from refold import mx
from refold.compiler.capacity import budget_within
from refold.runtime.cpu.device import CpuDevice

MIB = 2**20
DATA = np.random.default_rng(0).standard_normal((2048, 16)).astype("float32")
TAKES_A_BUDGET = r"needs .* has only 6\.\d+ MiB to give, so it takes a budget of 3\.8 MiB"


def shrink_the_machine(monkeypatch, usable):
    monkeypatch.setattr(CpuDevice, "usable_bytes", lambda self, held=0: usable)


def block():
    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.nn.Dense(1024, "tanh", in_units=16), mx.gluon.nn.Dense(1, in_units=1024))
    mx.random.seed(0)
    net.initialize()
    net.hybridize()
    return net


def gluon_steps():
    net = block()
    for _ in range(2):
        with mx.autograd.record():
            y = net(mx.nd.array(DATA))
        y.backward()
    return y.asnumpy(), net[0].weight.grad().asnumpy()


def executor_steps():
    net = block()
    executor = net(mx.sym.Variable("data")).simple_bind(mx.cpu(), data=DATA.shape)
    executor.copy_params_from({name: x.data() for name, x in net.collect_params().items()})
    for _ in range(2):
        (y,) = executor.forward(is_train=True, data=DATA)
        executor.backward()
    return y.asnumpy(), executor.grad_dict[net[0].weight.name].asnumpy()


@pytest.mark.parametrize("steps", [gluon_steps, executor_steps])
def test_it_takes_a_budget_and_says_so_once(monkeypatch, steps):
    output, gradient = steps()
    shrink_the_machine(monkeypatch, 6 * MIB)
    with pytest.warns(UserWarning, match=TAKES_A_BUDGET) as warned:
        found = steps()
    assert len(warned) == 1
    np.testing.assert_array_equal(found[0], output)
    np.testing.assert_allclose(found[1], gradient, rtol=1e-3, atol=1e-3)


def test_it_is_refused_if_no_budget_helps(monkeypatch):
    shrink_the_machine(monkeypatch, MIB // 8)
    with pytest.raises(refold.BudgetError, match=r"has only 128.* no budget helps.*smallest"):
        gluon_steps()


def test_a_size_that_was_given_is_not_changed(monkeypatch):
    shrink_the_machine(monkeypatch, 6 * MIB)
    with refold.options(memory="1GiB"), pytest.raises(refold.Error, match="set a budget"):
        executor_steps()


def test_the_budget_leaves_a_margin_and_hardly_follows_the_free_memory():
    assert budget_within(1024 * MIB) == budget_within(1000 * MIB) == 768 * MIB
