"""The model zoo, `gluon.contrib` and `foreach`, beyond what MXNet's recorded answers show."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import refold
from refold import mx
from refold.mx import gluon
from refold.mx.gluon.contrib import estimator
from refold.mx.gluon.model_zoo import model_store, vision


def test_every_published_name_gives_the_model_that_looks_for_its_file(tmp_path):
    for name in model_store.HASHES:
        with pytest.raises(refold.Error, match=rf"as {name}-\w{{8}}\.params or {name}\.params"):
            vision.get_model(name.upper(), pretrained=True, root=tmp_path)


def test_pretrained_weights_come_from_a_local_file(tmp_path, monkeypatch):
    monkeypatch.setenv("MXNET_HOME", str(tmp_path))
    (folder := tmp_path / "models").mkdir()
    saved, x = vision.squeezenet1_1(classes=3), mx.nd.uniform(shape=(1, 3, 17, 17))
    saved.initialize(mx.init.Xavier())
    expected = saved.features(x).asnumpy()
    saved.output[0](mx.nd.array(expected))
    saved.save_parameters(str(folder / "squeezenet1.1-33ba0f93.params"))
    loaded = vision.squeezenet1_1(pretrained=True, classes=3)
    assert expected.any()
    assert_array_equal(loaded.features(x).asnumpy(), expected)
    model_store.purge()
    assert not list(folder.iterdir())


@pytest.mark.parametrize("drop_states", [0, 0.5])
def test_variational_dropout_keeps_its_masks_for_one_sequence(drop_states):
    mx.random.seed(0)
    cell = gluon.contrib.rnn.VariationalDropoutCell(gluon.rnn.RNNCell(40), 0.5, drop_states, 0.5)
    cell.initialize()
    x = mx.nd.ones((2, 3, 40))
    x.attach_grad()
    with mx.autograd.record():
        first, second = (cell.unroll(3, x, merge_outputs=True)[0] for _ in range(2))
    first.backward()
    for kept in (first.asnumpy() != 0, x.grad.asnumpy() != 0):
        assert 0.3 < kept.mean() < 0.7
        assert (kept == kept[:, :1]).all()
    assert ((first == 0) != (second == 0)).asnumpy().any()
    assert cell.unroll(3, x, merge_outputs=True)[0].asnumpy().all()


def test_a_convolutional_cell_infers_its_channels():
    cell = gluon.contrib.rnn.Conv1DLSTMCell((0, 7), 10, 3, 3)
    cell.initialize()
    output, _ = cell(mx.nd.ones((2, 5, 7)), cell.begin_state(2))
    assert (cell.i2h_weight.shape, output.shape) == ((40, 5, 3), (2, 10, 5))


def test_a_loop_updates_states_and_draws_anew_at_each_step():
    def body(x, total):
        normal = mx.sym.BatchNorm(x, momentum=0.5, name="norm")
        return mx.sym.random.uniform(shape=1), total + normal

    draws, total = mx.sym.contrib.foreach(body, mx.sym.var("x"), mx.sym.var("first"))
    executor = mx.sym.Group([draws, total]).simple_bind(mx.cpu(), "null", x=(3, 2, 1), first=(2, 1))
    drawn = executor.forward(is_train=True, x=np.full((3, 2, 1), 8))[0].asnumpy()
    assert len(np.unique(drawn)) == 3
    assert_allclose(executor.aux_dict["norm_moving_mean"].asnumpy(), [7])


@pytest.mark.parametrize("limit", [-1, 4, 1000])
def test_while_loop_of_symbols_is_that_of_arrays(limit):
    def loop(F, table, state, bound):
        def step(at, now):
            following = now + F.tanh(now * F.take(table, at, mode="raise")) ** 2
            return following, [at + 1, following]

        def goes_on(at, now):
            return F.broadcast_lesser(now.sum(axis=1), bound)

        rows, (count, last) = F.contrib.while_loop(goes_on, step, [F.zeros(1), state], 7)
        return [count, last] if limit < 0 else [count, last, rows]

    rng = np.random.default_rng(0)
    given = {"table": rng.random((7, 2)), "state": rng.random((1, 2)), "bound": [limit]}
    arrays = {name: mx.nd.array(x) for name, x in given.items()}
    net = mx.sym.Group(loop(mx.sym, *map(mx.sym.var, arrays)))
    executor = net.bind(mx.cpu(), arrays, {name: x * 0 for name, x in arrays.items()})
    outputs = executor.forward(is_train=True)
    executor.backward([y * 0 + 1 for y in outputs])
    for array in arrays.values():
        array.attach_grad()
    with mx.autograd.record():
        expected = loop(mx.nd, *arrays.values())
        total = sum(y.sum() for y in expected[1:])
    total.backward()
    expected += [x.grad for x in arrays.values()]
    for ours, theirs in zip(
        [*outputs, *map(executor.grad_dict.get, arrays)], expected, strict=True
    ):
        assert_allclose(ours.asnumpy(), theirs.asnumpy(), rtol=1e-4, atol=1e-6)


def test_while_loop_tests_the_random_numbers_that_its_steps_drew():
    def step(total):
        drawn = mx.sym.random.uniform(shape=1)
        return drawn, total + drawn

    drawn, total = mx.sym.contrib.while_loop(lambda x: x < 5, step, mx.sym.var("first"), 50)
    executor = mx.sym.Group([drawn, total]).bind(mx.cpu(), {"first": mx.nd.zeros(1)})
    for _ in range(5):
        drawn, total = (y.asnumpy().ravel() for y in executor.forward())
        steps = drawn[drawn > 0]
        assert len(set(steps)) == len(steps)
        assert steps[:-1].sum() < 5 <= total[0] == pytest.approx(steps.sum())


def test_each_step_of_a_loop_has_its_own_custom_operator():
    class Square(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            self.x = in_data[0]
            self.assign(out_data[0], req[0], self.x**2)

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            self.assign(in_grad[0], req[0], 2 * self.x * out_grad[0])

    @mx.operator.register("square_of_a_step")
    class Prop(mx.operator.CustomOpProp):
        def create_operator(self, *_):
            return Square()

    def body(x, _):
        return mx.sym.Custom(x, op_type="square_of_a_step"), []

    executor = mx.sym.contrib.foreach(body, mx.sym.var("x"), [])[0].simple_bind(mx.cpu(), x=(3, 1))
    executor.forward(is_train=True, x=np.array([[1], [2], [3]]))
    executor.backward(mx.nd.ones((3, 1)))
    assert executor.grad_dict["x"].asnumpy().ravel().tolist() == [2, 4, 6]


def test_a_loss_head_in_a_loop_has_a_gradient_for_each_step():
    weight = mx.sym.var("weight")
    net = mx.sym.contrib.foreach(lambda x, _: (mx.sym.make_loss(x + weight), []), X, [])[0]
    executor = net.simple_bind(mx.cpu(), **{X.name: (6, 1), "weight": (1,)})
    executor.forward(is_train=True)
    executor.backward(mx.nd.zeros((6, 1)))
    assert executor.grad_dict["weight"].asscalar() == 6


def test_a_loop_is_saved_as_mxnet_reads_it():
    x, weight = mx.sym.var("x"), mx.sym.var("weight")
    net = mx.sym.contrib.foreach(lambda row, _: (weight * row, []), x, [])[0]
    node = json.loads(net.tojson())["nodes"][-1]
    assert [each["op"] for each in node["subgraphs"][0]["nodes"]].count("null") == 2
    expected = {"num_args": "3", "in_data_locs": "[1]", "remain_locs": "[0]", "num_outputs": "1"}
    assert node["attrs"] == expected | {"in_state_locs": "[]", "num_out_data": "1"}


def loop_of(**settings):
    net = gluon.nn.Dense(2)
    net.initialize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.5})
    return estimator.Estimator(net, gluon.loss.SoftmaxCELoss(), trainer=trainer, **settings)


def batches():
    return gluon.data.DataLoader(gluon.data.ArrayDataset(np.eye(4, dtype="f"), [0, 1, 0, 1]), 2)


def test_checkpoints_by_batch_keep_the_last_and_the_best(tmp_path, capsys):
    loop = loop_of()
    loss = loop.train_metrics[-1]
    saver = estimator.CheckpointHandler(tmp_path, "m", loss, 0, True, "auto", None, 2, 2)
    loop.fit(batches(), batches=7, event_handlers=[saver, estimator.LoggingHandler(1, loss)])
    assert {path.stem for path in tmp_path.iterdir()} == {
        "m-best",
        "m-epoch1batch3",
        "m-epoch2batch5",
    }
    last, best = ((tmp_path / f"m-{name}.params").read_bytes() for name in ("epoch2batch5", "best"))
    assert best == last  # since the loss falls
    assert "[Epoch 3][Batch 0][Samples 14] time/interval: " in capsys.readouterr().out


@pytest.mark.parametrize(("mode", "epochs"), [("auto", 6), ("max", 3)])
def test_early_stopping(mode, epochs):
    loop = loop_of()
    stopper = estimator.EarlyStoppingHandler(loop.val_metrics[-1], patience=2, mode=mode)
    loop.fit(batches(), batches(), epochs=6, event_handlers=stopper)
    assert stopper.current_epoch == epochs


def test_an_operator_takes_any_value_as_a_note():
    """GluonCV gives an initializer."""
    assert mx.sym.relu(mx.sym.var("x"), attr={"__note__": 2}).attr("__note__") == "2"


@pytest.mark.parametrize("hybrid", [False, True])
def test_statistics_of_several_devices_are_refused_only_in_training(hybrid):
    layer, x = gluon.contrib.nn.SyncBatchNorm(1, num_devices=2), mx.nd.ones((2, 1, 1, 1))
    layer.initialize(ctx=[mx.cpu(0), mx.cpu(1)])
    layer.hybridize(hybrid)
    assert_allclose(layer(x), x, rtol=1e-4)
    with mx.autograd.record(), pytest.raises(refold.Error, match="among 2 devices"):
        layer(x)


X, STATE = mx.sym.var("x"), mx.sym.var("state")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: vision.get_model("resnet19_v1"), "has no 'resnet19_v1'; it has alexnet"),
        (lambda: vision.get_resnet(3, 18), "one of 1, 2, not 3"),
        (lambda: vision.ResNetV1(vision.BasicBlockV1, [1], [4]), "need 2 numbers of channels"),
        (lambda: gluon.contrib.nn.PixelShuffle2D((1, 2, 3)), "one factor or 2"),
        (lambda: gluon.contrib.nn.SparseEmbedding(3, 4), "sparse storage"),
        (lambda: gluon.contrib.rnn.Conv1DGRUCell((1, 4), 2, 3, 2), "odd sizes"),
        (lambda: gluon.contrib.rnn.Conv2DGRUCell((1, 4), 2, 3, 3), "input_shape must have 3"),
        (lambda: mx.contrib.amp.init(fp32_ops=["dot"]), "a precision for each operator"),
        (lambda: mx.contrib.text.embedding.create("glove", embedding_root="absent"), "put the"),
        (lambda: mx.sym.contrib.foreach(lambda x, s: (x, x), X, STATE), "must read all"),
        (lambda: mx.sym.contrib.foreach(lambda x, s: (x + s, []), X, STATE), "but gives 0"),
        (lambda: mx.nd.contrib.foreach(min, [mx.nd.ones(1), mx.nd.ones(2)], []), "one length"),
        (lambda: loop_of().fit(batches()), "either epochs or batches"),
        (lambda: loop_of().fit([], epochs=1), "must be a DataLoader"),
        (lambda: loop_of().evaluate(batches(), 0, estimator.MetricHandler(mx.metric.MAE())), "mae"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(refold.Error, match=cause):
        call()
