"""Lazy updates from row-sparse gradients. The expected weights are those of MXNet 1.9.1."""

import pytest
from numpy.testing import assert_allclose

import refold
from refold import mx
from refold.mx import autograd, gluon, nd

SETTINGS = {"learning_rate": 0.1, "wd": 0.5}
LAZY = [0.95, 0.85, 1, 1]  # row 0 was looked up with a gradient of 0, and row 1 with 1


def table(contexts=None, width=1):
    (layer := gluon.nn.Embedding(4, width, sparse_grad=True)).initialize(mx.init.One(), contexts)
    return layer


def look_up(layer, rows, factors, context=None):
    with autograd.record():
        loss = layer(nd.array(rows, context)) * nd.array(factors, context).reshape(-1, 1)
    loss.backward()


def stepped(layer):
    gluon.Trainer(layer.collect_params(), "sgd", SETTINGS).step(1)
    return layer.weight.list_data()[-1].asnumpy()[:, 0]


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("sgd", {"momentum": 0.9}, [0.85, 0.95, 0.65, 1]),
        ("sgd", {"momentum": 0.9, "lazy_update": False}, [0.6725, 0.8575, 0.5575, 0.8575]),
        ("adam", {}, [0.9, 0.9, 0.92559, 1]),
        ("adagrad", {"wd": 0}, [0.9, 1, 0.9, 1]),
        ("lars", {"momentum": 0.9}, [0.99985, 0.99995, 0.99982, 1]),
        ("lbsgd", {"momentum": 0.9}, [0.85, 0.95, 0.65, 1]),
        ("nag", {"momentum": 0.9}, [0.53712, 0.78237, 0.21237, 0.78237]),
        ("ftrl", {}, [0.43854, 0, -0.07383, 0]),
        ("dcasgd", {}, [0.8075, 0.9025, 0.6043, 0.9025]),
    ],
)
def test_each_optimizer_is_as_lazy_as_in_mxnet(name, settings, expected):
    layer = table()
    trainer = gluon.Trainer(layer.collect_params(), name, SETTINGS | settings)
    for rows, factors in ([0, 1], [1, 0]), ([2, 2], [1, 2]):
        look_up(layer, rows, factors)
        trainer.step(1)
    assert_allclose(layer.weight.data()[:, 0], expected, atol=1e-5)


def test_a_table_large_enough_to_compile():
    look_up(layer := table(width=2**16), [0, 1], [0, 1])
    assert_allclose(stepped(layer), LAZY, rtol=1e-6)


@pytest.mark.parametrize("hybrid", [False, True])
def test_indices_may_be_computed(hybrid):
    layer, net = table(), gluon.nn.HybridSequential()
    net.add(gluon.nn.HybridLambda(lambda F, x: x - 2), layer)
    net.hybridize(hybrid)
    look_up(net, [2, 3], [0, 1])
    assert_allclose(stepped(layer), LAZY, rtol=1e-6)


def test_contexts_unite_their_rows():
    layer = table(contexts := [mx.cpu(0), mx.cpu(1)])
    for row, context in zip([1, 0], contexts, strict=True):
        look_up(layer, [row], [row], context)
    assert_allclose(stepped(layer), LAZY, rtol=1e-6)


def test_added_gradients_unite_their_rows_until_they_are_zeroed():
    (layer := table()).weight.grad_req = "add"
    look_up(layer, [3], [1])
    layer.weight.zero_grad()
    for row in (0, 1):
        look_up(layer, [row], [row])
    assert_allclose(stepped(layer), LAZY, rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "first"),
    [(lambda x: x.__imul__(0.5), 0.95), (lambda x: gluon.utils.clip_global_norm([x], 0.5), 1)],
)
def test_scaling_keeps_a_row_of_zeros_and_clipping_by_norm_does_not(change, first):
    look_up(layer := table(), [0, 1], [0, 1])
    change(layer.weight.grad())
    assert_allclose(stepped(layer), [first, 0.9, 1, 1], rtol=1e-6)


def test_with_a_dense_term_only_nonzero_rows_count():
    layer = table()
    with autograd.record():
        loss = layer(nd.array([0])).sum() * 0 + layer.weight.data()[1].sum()
    loss.backward()
    assert_allclose(stepped(layer), [1, 0.85, 1, 1], rtol=1e-6)


def test_updates_by_hand_and_in_a_store():
    look_up(layer := table(), [0, 1], [0, 0.5])
    gradient, weight, store = layer.weight.grad(), nd.ones((4, 1)), mx.kv.create()
    store.init(0, weight)
    nd.sgd_update(weight, gradient * 2, lr=0.1, wd=0.5, out=weight)
    assert_allclose(weight[:, 0], LAZY, rtol=1e-6)
    store.set_optimizer(mx.optimizer.SGD(**SETTINGS))
    store.pushpull(0, [gradient, gradient], out=weight)
    assert_allclose(weight[:, 0], LAZY, rtol=1e-6)


@pytest.mark.parametrize(("shift", "contexts"), [(0, 1), (2, 1), (0, 2)])
def test_a_module_updates_lazily(shift, contexts):
    data = mx.sym.var("data")
    rows = data - shift if shift else data
    found = mx.sym.Embedding(rows, input_dim=4, output_dim=1, sparse_grad=True, name="table")
    loss = mx.sym.MakeLoss(found * rows.reshape((-1, 1)))
    module = mx.mod.Module(loss, label_names=None, context=list(map(mx.cpu, range(contexts))))
    module.fit(
        mx.io.NDArrayIter(nd.array([1, 0]) + shift, batch_size=2),
        eval_metric="loss",
        optimizer_params=SETTINGS | {"rescale_grad": 1},
        initializer=mx.init.One(),
        num_epoch=1,
    )
    assert_allclose(module.get_params()[0]["table_weight"][:, 0], LAZY, rtol=1e-6)


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(refold.Error, match="4 rows, but got index 7"):
        look_up(table(), [7], [1])
