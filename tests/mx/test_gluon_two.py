"""What Gluon 2 does beyond MXNet's answers, which `test_training_answers.py` has."""

import gluon_two
import numpy as onp
import pytest
from numpy.testing import assert_allclose

import refold
from refold import mx
from refold.mx import autograd, gluon, np
from refold.mx.gluon import nn


@pytest.fixture(autouse=True)
def numpy_mode():
    with mx.util.np_shape(True), mx.util.np_array(True):
        yield


def hybridized(forward, **attributes):
    block = type("Own", (nn.HybridBlock,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(block, name, value)
    block.initialize(mx.init.One())
    block.hybridize()
    return block


def test_a_block_is_traced_once_for_each_shape_and_may_print(capsys):
    def forward(self, x):
        print(x)
        return x / x.shape[0]

    block = hybridized(forward)
    assert [float(block(np.ones(n))[0]) for n in (2, 4, 2)] == [0.5, 0.25, 0.5]
    assert capsys.readouterr().out.count("traced array") == 2


def test_a_changed_array_attribute_is_seen():
    block = hybridized(lambda self, x: x + self.table * 2, table=np.ones(2))
    assert block(np.ones(2)).tolist() == [3, 3]
    block.table[0] = 5
    assert block(np.ones(2)).tolist() == [11, 3]


def test_random_numbers_are_drawn_at_each_call():
    block = hybridized(lambda self, x: x + np.random.uniform(size=x.shape))
    assert block(np.ones(8)).tolist() != block(np.ones(8)).tolist()


def keeping(self, x):
    self.kept = x * 2
    return self.kept


@pytest.mark.parametrize("forward", [lambda self, x: x * float(x[0]), keeping])
def test_what_cannot_be_traced_warns_and_runs(forward, tmp_path):
    block = hybridized(forward)
    with pytest.warns(UserWarning, match="cannot be planned as one step"):
        assert block(np.array([2, 3])).tolist() == [4, 6]
    with pytest.raises(refold.Error, match="cannot be traced"):
        block.export(tmp_path / "net")


def test_a_budget_holds_for_a_traced_block():
    layers = nn.HybridSequential()
    layers.add(*[nn.Dense(16, "tanh", in_units=16) for _ in range(6)])
    block, x = hybridized(lambda self, x: self.layers(x).sum(), layers=layers), np.ones((4096, 16))
    with refold.options(memory="1.25MiB"), autograd.record():
        total = block(x * 0.001)
    total.backward()
    assert block.last_plan().peak_bytes <= 1.25 * 2**20 < 6 * x.size * 4


def test_an_unknown_backend_is_an_error():
    with pytest.raises(refold.Error, match="nowhere"):
        hybridized(lambda self, x: x + 1).optimize_for(np.ones(2), backend="nowhere")


def test_weights_tied_as_in_gluon_1_are_collected_once():
    net, first = nn.Sequential(), nn.Dense(2, in_units=2)
    net.add(first, nn.Dense(2, in_units=2, params=first.params))
    assert list(net.collect_params().values()) == [first.weight, first.bias]


def test_a_recurrent_layer_reads_the_file_of_gluon_1(tmp_path):
    x = gluon_two.drawn(mx, "x", 3, 2, 4)
    with mx.util.np_array(False), mx.util.np_shape(False):
        old = gluon.rnn.GRU(3, 2, bidirectional=True)
        old.initialize()
        expected = old(x.as_nd_ndarray()).asnumpy()
        old.save_parameters(tmp_path / "old")
    new = gluon.rnn.GRU(3, 2, bidirectional=True)
    new.load_parameters(tmp_path / "old")
    assert_allclose(new(x).asnumpy(), expected, atol=1e-6)


def test_the_first_cell_takes_its_shape_from_infer_shape():
    stack = gluon_two.made(mx, "stacked(SequentialRNNCell(), LSTMCell(3), RNNCell(2))")
    stack.infer_shape(0, np.ones((2, 5)), False)
    assert [cell.i2h_weight.shape for cell in stack] == [(12, 5), (2, -1)]


class Doubling(mx.optimizer.SGD):
    def step(self, indices, weights, grads, states):
        super().step(indices, weights, [2 * grad for grad in grads], states)


class Counting(mx.optimizer.SGD):
    def step(self):
        raise AssertionError("this is not MXNet 2's step")


@pytest.mark.parametrize(("kind", "expected"), [(Doubling, 0), (Counting, 0.5)])
def test_only_a_step_like_mxnet_2s_replaces_an_optimizers_rule(kind, expected):
    weight = gluon.Parameter(shape=(2,))
    weight.initialize(mx.init.One())
    with autograd.record():
        total = weight.data().sum()
    total.backward()
    gluon.Trainer([weight], kind(learning_rate=0.5)).step(1)
    assert_allclose(weight.data().asnumpy(), onp.full(2, expected))
