"""Parameters, their files, and the trainer."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import refold
from refold import mx
from refold.mx import autograd, gluon, nd
from refold.mx.gluon import nn

TWO = [mx.cpu(0), mx.cpu(1)]


def perceptron(**settings):
    net = nn.HybridSequential(**settings)
    with net.name_scope():
        net.add(nn.Dense(3, "tanh"), nn.BatchNorm(), nn.Dense(2))
    return net


def started(net):
    net.initialize()
    net(nd.ones((2, 4)))
    return net


def weight(contexts=None, **settings):
    made = gluon.Parameter("w", shape=(2,), **settings)
    made.initialize("zeros", contexts)
    return made


def push(parameter, *slopes):
    """Gives the first contexts these gradients."""
    for values, slope in zip(parameter.list_data(), slopes, strict=False):
        with autograd.record():
            y = values * slope
        y.backward()


def test_a_shape_waits_for_the_first_call():
    layer = nn.Dense(3)
    with pytest.raises(RuntimeError, match="has not been initialized"):
        layer.weight.data()
    layer.initialize(mx.init.Constant(2), TWO)
    with pytest.raises(gluon.DeferredInitializationError, match="first forward pass"):
        layer.weight.grad()
    assert (layer.weight.shape, layer.weight.list_ctx()) == ((3, 0), TWO)
    assert_array_equal(layer(nd.ones((1, 4), mx.cpu(1))), [[8, 8, 8]])
    assert [x.shape for x in layer.weight.list_grad()] == [(3, 4)] * 2
    with pytest.raises(RuntimeError, match=r"not on cpu\(2\)"):
        layer(nd.ones((1, 4), mx.cpu(2)))
    with pytest.raises(AssertionError, match=r"has shape \(3, 4\), not \(3, 5\)"):
        layer.weight.set_data(nd.ones((3, 5)))


def test_unknown_sizes_are_minus_one_in_numpys_notation():
    with mx.np_shape():
        layer = nn.Conv1D(2, 3)
        layer.initialize()
        assert layer.weight.shape == (2, -1, 3)
        assert layer(nd.ones((1, 4, 5))).shape == (1, 2, 3)


@pytest.mark.parametrize(
    ("own", "given", "default", "expected"),
    [
        (None, None, mx.init.Constant(3), 3),
        ("ones", None, mx.init.Constant(3), 1),
        ("ones", mx.init.Constant(2), "zeros", 2),
        (None, None, mx.init.Mixed([".*"], [mx.init.Load({"x_bias": nd.full(2, 4)})]), 4),
        ("ones", None, mx.init.Load({}), 1),
        (mx.init.Load({"x_bias": nd.full(2, 5)}), None, None, 5),
    ],
)
def test_which_initializer_fills_it(own, given, default, expected):
    parameter = gluon.Parameter("x_bias", shape=2, init=own)
    parameter.initialize(given, default_init=default)
    with pytest.warns(UserWarning, match="force_reinit"):
        parameter.initialize("zeros")
    assert_array_equal(parameter.data(), expected)


def test_it_keeps_learning_when_it_is_cast_moved_thawed_or_copied():
    parameter = weight(grad_req="null")
    with pytest.raises(RuntimeError, match="grad_req is 'null'"):
        parameter.grad()
    parameter.grad_req = "add"
    parameter.cast("float64")
    parameter.reset_ctx(TWO[::-1])
    for each in (copy.deepcopy(parameter), pickle.loads(pickle.dumps(parameter)), parameter):
        push(each, 2, 3)
        push(each, 2)
        assert [each.grad(x).asnumpy().tolist() for x in TWO] == [[3, 3], [4, 4]]
        assert each.grad().dtype == np.float64


def test_a_constant_never_learns():
    params = gluon.ParameterDict("a_")
    constant = params.get_constant("c", [[1, 2]])
    assert params.get_constant("c", [[1, 2]]) is params.get_constant("c") is constant
    params.initialize(mx.init.Zero())
    with pytest.warns(UserWarning, match="ignores grad_req"):
        params.setattr("grad_req", "write")
    assert (constant.grad_req, constant.data().asnumpy().tolist()) == ("null", [[1, 2]])
    with pytest.raises(AssertionError, match="not a constant of that value"):
        params.get_constant("c", [[1, 3]])


def test_shared_parameters_must_agree():
    first = nn.Dense(3, weight_initializer=mx.init.Xavier())
    second = nn.Dense(3, in_units=2, weight_initializer=mx.init.Xavier(), params=first.params)
    assert (second.weight, first.weight.shape) == (first.weight, (3, 2))
    with pytest.raises(AssertionError, match="has shape"):
        nn.Dense(4, params=first.params)
    with pytest.raises(AssertionError, match="has dtype"):
        nn.Dense(3, dtype="float16", params=first.params)
    net = perceptron(prefix="a_")
    assert perceptron(params=net.collect_params())[2].bias is net[2].bias
    with pytest.raises(AssertionError, match="two parameters are named 'a_dense0_weight'"):
        net.collect_params().update(perceptron(prefix="a_").collect_params())


def test_sparse_storage_is_named():
    with pytest.raises(refold.Error, match="sparse storage"):
        gluon.Parameter("w", stype="row_sparse")
    with pytest.raises(refold.Error, match="sparse storage"):
        weight().row_sparse_data(nd.zeros(1))
    with pytest.raises(refold.Error, match="sparse storage"):
        gluon.Parameter("w", grad_stype="csr")


def test_files_name_parameters_by_path_or_by_name(tmp_path):
    net, x = started(perceptron(prefix="a_")), nd.arange(8).reshape(2, 4)
    net.save_parameters(tmp_path / "paths")
    net.collect_params().save(tmp_path / "names")
    with pytest.warns(UserWarning, match="deprecated"):
        net.save_params(tmp_path / "short")
    for file, key, prefix in (
        ("paths", "1.running_var", None),
        ("names", "a_dense1_bias", "a_"),
        ("short", "dense1_bias", None),
    ):
        assert key in nd.load(tmp_path / file)
        (loaded := perceptron(prefix=prefix)).load_parameters(tmp_path / file, mx.cpu(1))
        assert_array_equal(loaded(x.copyto(mx.cpu(1))), net(x))


def test_a_file_that_does_not_fit_changes_nothing(tmp_path):
    net, file = started(perceptron()), tmp_path / "file"
    good = {path: x.data() + 1 for path, x in net._collect_params_with_prefix().items()}
    for change, words in (
        ({"2.bias": nd.ones(3)}, r"shape \(2,\), but the saved one \(3,\)"),
        ({"2.bias": nd.ones(2, dtype="float16")}, "cast_dtype=True"),
        ({"3.bias": nd.ones(3)}, r"'3\.bias'.*ignore_extra=True"),
        ({"2.bias": None}, r"no parameter '2\.bias'.*allow_missing=True"),
    ):
        nd.save(file, {path: x for path, x in (good | change).items() if x is not None})
        with pytest.raises(AssertionError, match=words):
            net.load_parameters(file)
        assert_array_equal(net[0].bias.data(), 0)
    nd.save(file, {"0.bias": nd.ones(3, dtype="float16"), "spare": nd.ones(1)})
    for source, dtype in (("current", np.float32), ("saved", np.float16)):
        net.load_parameters(file, None, True, True, cast_dtype=True, dtype_source=source)
        assert (net[0].bias.data().dtype, net[0].bias.data().asnumpy().min()) == (dtype, 1)


def test_a_shared_parameter_can_be_saved_once(tmp_path):
    def tied():
        net = nn.Sequential()
        net.add(first := nn.Dense(4, use_bias=False), nn.Dense(4, None, False, params=first.params))
        return net

    (net := started(tied())).save_parameters(tmp_path / "file", deduplicate=True)
    assert len(nd.load(tmp_path / "file")) == 1
    (loaded := tied()).load_parameters(tmp_path / "file")
    assert_array_equal(loaded[0].weight.data(), net[1].weight.data())


def test_a_stale_gradient_is_an_error_or_passed_over():
    used, idle = weight(), gluon.Parameter("idle", shape=2)
    idle.initialize("ones")
    trainer = gluon.Trainer([used, idle], "sgd", {"learning_rate": 1, "wd": 0.5})
    push(used, 4)
    with pytest.raises(UserWarning, match=r"reached 'idle'.*ignore_stale_grad"):
        trainer.step(2)
    trainer.step(2, ignore_stale_grad=True)
    assert (used.data()[0].asscalar(), idle.data()[0].asscalar()) == (-2, 1)


def test_gradients_are_summed_over_the_contexts_that_have_new_ones():
    parameter = weight(TWO)
    trainer = gluon.Trainer([parameter], "sgd", {"learning_rate": 1}, update_on_kvstore=False)
    push(parameter, 1, 2)
    trainer.allreduce_grads()
    assert_array_equal(parameter.list_grad(), 3)
    trainer.update(1)
    push(parameter, 10)
    trainer.step(1)
    assert_array_equal(parameter.list_data(), -13)


def test_without_a_kvstore_each_context_learns_alone():
    parameter = weight(TWO)
    trainer = gluon.Trainer([parameter], "adam", {"learning_rate": 1}, kvstore=None)
    for _ in range(2):
        push(parameter, 5, -3)
        trainer.step(1)
    assert_allclose(parameter.list_data(), [[-2, -2], [2, 2]], 1e-4)
    assert trainer.optimizer.num_update == 2


class Halving(mx.optimizer.SGD):
    def update(self, index, weight, grad, state):
        super().update(index, weight, grad / 2, state)


@pytest.mark.parametrize(("optimizer", "factor"), [(mx.optimizer.SGD, 1), (Halving, 0.5)])
def test_training_resumes_from_saved_states_and_follows_changes(tmp_path, optimizer, factor):
    parameter = weight(dtype="float16")

    def trainer():
        return gluon.Trainer([parameter], optimizer(0.5, learning_rate=1, multi_precision=True))

    push(parameter, 4)
    (first := trainer()).step(1)
    first.save_states(tmp_path / "states")
    (second := trainer()).load_states(tmp_path / "states")
    second.set_learning_rate(2)
    parameter.lr_mult = 0.25
    push(parameter, 4)
    second.step(1)
    assert_array_equal(parameter.data(), factor * (-4 - 2 - 2))


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: gluon.Trainer(weight(), "sgd"), ValueError, "a list or a dict"),
        (lambda: gluon.Trainer([nd.ones(1)], "sgd"), ValueError, "Parameters, not 'NDArray'"),
        (lambda: gluon.Trainer([weight(), weight(TWO)], "sgd"), AssertionError, "share their"),
        (lambda: gluon.Trainer([weight()], "sgd", None, "dist_async"), RuntimeError, "asynchron"),
        (lambda: gluon.Trainer([weight()], "sgd").step(0), ValueError, "batch_size"),
        (lambda: gluon.Parameter("w", shape=(0,)).initialize(), ValueError, "is not known"),
        (lambda: gluon.Parameter("w", "plus"), AssertionError, "grad_req is one of"),
    ],
)
def test_misuse_is_named(make, kind, words):
    with pytest.raises(kind, match=words):
        make()
