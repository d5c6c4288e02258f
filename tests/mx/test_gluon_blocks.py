"""Blocks, hybridized and not. What MXNet gives for each layer is in `oracle/gluon_layers.py`."""

import copy
from concurrent.futures import ThreadPoolExecutor

import gluon_layers
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import refold
from refold import mx
from refold.compiler.function import Call
from refold.mx import autograd, gluon, nd
from refold.mx.gluon import nn, rnn

X = nd.array(np.random.default_rng(0).standard_normal((5, 4)))


def stack(*layers, prefix="net_"):
    """`layers` make them, so that they get its prefix."""
    net = nn.HybridSequential(prefix=prefix)
    with net.name_scope():
        net.add(*[make() for make in layers])
    net.initialize(mx.init.Xavier())
    return net


def perceptron():
    return stack(lambda: nn.Dense(4, "tanh"), nn.BatchNorm, lambda: nn.Dense(4))


def values(net):
    return [x.data().asnumpy() for x in net.collect_params().values()]


def gradients(net):
    return [x.grad().asnumpy() for x in net.collect_params().values() if x.grad_req != "null"]


def assert_all_close(found, expected, atol=1e-5):
    for one, other in zip(found, expected, strict=True):
        if isinstance(one, str):
            assert one == other
        else:
            assert_allclose(one, other, 1e-4, atol)


@pytest.mark.parametrize(
    "name",
    [
        "BatchNorm(momentum=0.7)",
        "Conv2DTranspose(3, 2, (2, 1), output_padding=(1, 0), in_channels=4)",
        "GRU(3, 1, 'NTC', 0, True)",
        "BidirectionalCell(RNNCell(3), RNNCell(2))",
        "SigmoidBCELoss(weight=2)",
        "SDMLLoss()",
    ],
)
def test_hybridizing_changes_no_answer(name):
    run = gluon_layers.EITHER_WAY[name]
    assert_all_close(run(True, mx), run(False, mx))


def test_names_follow_the_scopes():
    with mx.name.NameManager():
        outer = nn.Sequential()
        with outer.name_scope():
            outer.add(nn.Dense(1), stack(lambda: nn.Dense(1), prefix=""), perceptron()[:1])
        alone = nn.Dense(1, "relu")
    stems = "sequential0_dense0", "sequential0_dense1", "sequential0_net_dense0"
    assert list(outer.collect_params(".*weight")) == [f"{stem}_weight" for stem in stems]
    assert alone(mx.sym.var("x")).list_outputs() == ["dense0_relu_fwd_output"]
    assert repr(outer[:1]) == "Sequential(\n  (0): Dense(None -> 1, linear)\n)"


def test_attributes_keep_their_kind_and_strays_are_reported():
    block = gluon.Block()
    block.child, block.weight, block.several = nn.Dense(1), gluon.Parameter("w"), [nn.Dense(1)]
    block.child = replacement = nn.Dense(2)
    assert list(block._children.values()) == [replacement]
    with pytest.raises(TypeError, match="'child' is a Dense"):
        block.child = None
    with pytest.raises(AssertionError, match="a parameter already"):
        block.weight = gluon.Parameter("v")
    with pytest.warns(UserWarning, match="Block.several holds blocks"):
        block.collect_params()
    with pytest.raises(ValueError, match="HybridSequential for Sequential"):
        nn.HybridSequential().add(nn.Sequential())


def test_hooks_and_the_summary_see_each_call(capsys):
    net, seen = perceptron(), []
    net(X)
    net[0].register_forward_pre_hook(lambda block, inputs: seen.append(inputs[0].shape))
    with net[2].register_forward_hook(lambda block, inputs, output: seen.append(block.name)):
        net(X[:2])
    net.add(net[2])
    net.summary(X)
    assert seen == [(2, 4), "net_dense1", (5, 4)]
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"BatchNorm-3 (5, 4) 16", "Trainable params: 68", "Unique params: 56"} <= set(lines)


def test_an_operator_hook_gets_the_values_inside_a_hybridized_block():
    net, seen = stack(lambda: nn.Dense(2, "relu")), {}
    net.hybridize()
    net.register_op_hook(lambda name, op, array: seen.update({(name, op): array}))
    y = net(X)
    assert list(seen) == [
        (b"net_dense0_fwd_output", b"FullyConnected"),
        (b"net_dense0_relu_fwd_output", b"Activation"),
    ]
    assert_array_equal(next(iter(seen.values())).relu(), y)


class Nested(gluon.HybridBlock):
    def hybrid_forward(self, F, pair, extra=None):
        total = pair[0] + pair[1]
        return pair[0], [total if extra is None else total * extra, total]


def test_inputs_and_outputs_may_be_nested_absent_or_the_same():
    (block := Nested()).hybridize()
    (x := nd.ones(2)).attach_grad()
    with autograd.record():
        same, (first, second) = block([x, x])
        y = same + 10 * first + 100 * second
    y.backward()
    assert_array_equal(x.grad, [221, 221])
    assert_array_equal(block([x, x], None)[1][0], [2, 2])
    for inputs, words in (
        (([x, x], x), "traced with inputs of the form"),
        (([x, 2],), "not int"),
        (([x, mx.sym.var("x")],), "but got both"),
        (([x, x.copyto(mx.cpu(1))],), "several contexts"),
        ((None,), "but got 'NoneType'"),
    ):
        with pytest.raises(ValueError, match=words):
            block(*inputs)


def test_a_graph_is_traced_again_only_when_the_block_changes():
    traces = []
    net = stack(lambda: nn.HybridLambda(lambda F, x: traces.append(F) or x * 2))
    net.hybridize()
    assert [net(x).shape for x in (X, X[:1])] == [(5, 4), (1, 4)]
    net.add(nn.HybridLambda("negative"))
    assert_array_equal(net(X), X * -2)
    net.hybridize(False)
    net(X)
    assert traces == [mx.sym, mx.sym, mx.nd]


def test_what_a_graph_lacks_or_ignores_is_named():
    stray = nn.Dense(1, prefix="stray_")
    (block := nn.HybridLambda(lambda F, x: stray(x))).hybridize()
    with pytest.raises(AssertionError, match=r"'stray_weight'.*must be a child"):
        block(X)
    (block := nn.HybridLambda(lambda F, x, y: x.squeeze(inplace=True))).hybridize()
    with pytest.warns(UserWarning, match="depends on 'input 1'"):
        block(X, X)
    with pytest.raises(ValueError, match=r"cannot infer the shape of 'net_conv0_weight'"):
        stack(lambda: nn.Conv2D(1, 1))(X)


def test_calls_that_overlap_give_the_gradients_of_an_unhybridized_block():
    """Calls that lose their arenas run forwards again, and update no state."""

    def run(net):
        net[2].weight.grad_req = "add"
        with autograd.record():
            y = net(net(X * 2)).sum() + net(X).square()
        y.backward(retain_graph=True)
        y.backward()
        return gradients(net) + values(net)

    (plain := perceptron())(X)
    roomy, tight = copy.deepcopy(plain), copy.deepcopy(plain)
    expected = run(plain)
    roomy.hybridize()
    assert_all_close(run(roomy), expected, 1e-4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Call, "holds_forward", False)
        tight.hybridize()
        assert_all_close(run(tight), expected, 1e-4)


def test_a_budget_reaches_a_hybridized_block_and_keeps_its_gradients(monkeypatch):
    net, x = stack(*[lambda: nn.Dense(16, "tanh", in_units=16)] * 8), nd.ones((1024, 16))

    def step():
        with autograd.record():
            y = net(x)
        y.backward()
        return net.last_plan(), gradients(net)

    with refold.options(memory="keep"):
        net.hybridize()
    whole, expected = step()
    assert not whole.recomputed
    net.hybridize()
    monkeypatch.setenv("REFOLD_MEMORY", str(budget := int(0.8 * whole.peak_bytes)))
    plan, found = step()
    assert plan.peak_bytes <= budget
    assert_all_close(found, expected, 1e-3)
    with refold.options(memory=1000), pytest.raises(refold.BudgetError):
        step()


def test_inference_sees_new_weights_and_serves_several_threads():
    net = stack(lambda: nn.Dense(128, use_bias=False))
    net.hybridize()
    net(nd.ones((2, 128)))
    net[0].weight.data()[:] = 1
    with ThreadPoolExecutor(3) as threads:
        found = threads.map(lambda n: net(nd.full((2, 128), n)).asnumpy().mean(), range(12))
    assert list(found) == [128 * n for n in range(12)]


def test_casting_keeps_batch_norm_in_float32():
    net = perceptron()
    expected = net(X)
    net.cast("float16")
    assert (net[0].weight.data().dtype, net[1].gamma.data().dtype) == (np.float16, np.float32)
    assert_allclose(net(X.astype("float16")), expected, atol=1e-2)
    net.infer_type(X.astype("float64"))
    assert net[2].bias.data().dtype == np.float64


def test_an_exported_block_comes_back_and_can_be_cut_and_trained(tmp_path):
    net = perceptron()
    with pytest.raises(RuntimeError, match="hybridize it and call it"):
        net.export(tmp_path / "net")
    net.hybridize()
    expected = net(X)
    net.export(tmp_path / "net", 2)
    files = tmp_path / "net-symbol.json", tmp_path / "net-0002.params"
    assert "aux:net_batchnorm0_running_var" in nd.load(files[1])
    loaded = gluon.SymbolBlock.imports(files[0], "data", files[1])
    assert_array_equal(loaded(X), expected)

    def tuned(params=None):
        inside = loaded(data := mx.sym.var("x")).get_internals()["net_batchnorm0_fwd_output"]
        return stack(
            lambda: gluon.SymbolBlock(inside, data, params), lambda: nn.Dense(1), prefix=""
        )

    with pytest.warns(UserWarning, match="keeps the value"):
        whole = tuned(loaded.collect_params())
    whole.hybridize()
    with autograd.record():
        y = whole(X).square()
    y.backward()
    gluon.Trainer(whole.collect_params(), "sgd").step(1)
    for name in ("net_dense0_weight", "net_batchnorm0_running_mean"):
        assert not np.allclose(loaded.params[name].data(), net.collect_params()[name].data())
    whole.save_parameters(tmp_path / "tuned")
    assert "0.dense0_weight" in nd.load(tmp_path / "tuned")
    (again := tuned()).load_parameters(tmp_path / "tuned")
    assert_all_close(values(again), values(whole))


def test_save_and_load_restore_the_keys_of_children(tmp_path):
    def keyed():
        net = nn.HybridSequential()
        net.register_child(child := nn.Dense(2), child.name)
        return net

    (net := keyed()).initialize()
    net.hybridize()
    expected = net(X)
    net.save(tmp_path / "a")
    (loaded := keyed()).load(tmp_path / "a")
    assert_array_equal(loaded(X), expected)
    with pytest.raises(refold.Error, match="does not describe this Dense"):
        nn.Dense(2).load(tmp_path / "a")


def test_a_recurrent_layer_agrees_with_its_cells_and_carries_its_states():
    (layer := rnn.LSTM(2, 2, bidirectional=True, h2h_bias_initializer="ones")).initialize()
    x = X.reshape(5, 2, 2)
    outputs, states = layer(x, layer.begin_state(2))
    by_cells, _ = layer._unfuse().unroll(5, x, layout="TNC", merge_outputs=True)
    assert_all_close([layer(x), by_cells], [outputs, outputs])
    assert not np.allclose(layer(x, states)[0], outputs)
    assert_array_equal(layer.begin_state(2, nd.random.uniform, low=3, high=3), 3)
    with pytest.raises(ValueError, match=r"have shapes \[\(4, 2, 2\)"):
        layer(x, layer.begin_state(3))


def test_a_layer_on_arrays_runs_in_pieces_and_gives_what_the_operator_does():
    settings = {"projection_size": 2, "use_sequence_length": True, "bidirectional": True}
    (layer := rnn.LSTM(3, 2, state_clip_min=-0.3, state_clip_max=0.3, **settings)).initialize(
        "normal"
    )
    x, lengths = nd.random.normal(scale=30, shape=(19, 3, 2)), nd.array([19, 9, 3])
    states = layer.begin_state(3, nd.random.normal)
    outputs, last = layer(x, states, lengths)
    own = {name: parameter.data() for name, parameter in layer._reg_params.items()}
    packed = layer._packed(nd, own, "")
    whole = layer._run(nd, x, packed, states, lengths, num_layers=2, bidirectional=True)
    assert_all_close([outputs, *last], whole, 1e-8)
    assert (outputs[8, 1].abs().min() > 0, outputs[9, 1].abs().max()) == (True, 0)


def test_cells_unroll_on_symbols_under_mxnets_names():
    cell = rnn.SequentialRNNCell(prefix="")
    cell.add(rnn.ResidualCell(rnn.GRUCell(4, prefix="a_")))
    cell.add(rnn.ZoneoutCell(rnn.LSTMCell(3, prefix="b_")))
    outputs = mx.sym.Group(cell.unroll(2, mx.sym.var("data"))[0])
    assert outputs.list_outputs() == ["b_t0_out_output", "b_t1_out_output"]
    assert outputs.infer_shape(data=(7, 2, 4))[1] == [(7, 3), (7, 3)]
    with pytest.raises(AssertionError, match="part of a modifier cell"):
        cell[0].base_cell.begin_state(1)


def test_zoneout_keeps_some_of_the_last_states():
    (cell := rnn.ZoneoutCell(rnn.RNNCell(200), zoneout_states=0.5)).initialize()
    with autograd.train_mode():
        _, (state,) = cell(X, cell.begin_state(batch_size=5, func=nd.ones))
    assert 0.4 < (state == 1).mean().asscalar() < 0.6


def test_the_test_helpers_notice_a_wrong_gradient():
    x, helpers = mx.sym.var("x"), mx.test_utils
    helpers.check_numeric_gradient(x.sin(), [X])
    helpers.check_symbolic_forward(x.sin(), [X], [np.sin(X.asnumpy())])
    helpers.check_symbolic_backward(x.sin(), [X], [np.ones((5, 4))], [X.cos()], grad_req="add")
    with pytest.raises(AssertionError, match="gradient of x differs from its estimate"):
        helpers.check_numeric_gradient(x * mx.sym.BlockGrad(x), [X])


def test_training_on_a_gpu_gives_what_the_cpu_does(gpu):
    def trained(context):
        mx.random.seed(0)
        net, x = stack(lambda: nn.Dense(2, use_bias=False)), X.copyto(context)
        net.reset_ctx(context)
        net.hybridize()
        with autograd.record():
            y = net(x).tanh()
        y.backward()
        gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1}).step(5)
        assert y.context == net[0].weight.grad().context == context
        return values(net)

    assert_all_close(trained(gpu), trained(mx.cpu()))
