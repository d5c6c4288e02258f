import logging
import pickle

import numpy as np
import pytest
from mx.networks import assert_same_values, convnet, perceptron, samples, started, values

import refold
from refold import mx
from refold.support.recent import MOST_KEPT

MOMENTUM = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01}


def table(batch_size=8):
    return mx.io.NDArrayIter(*samples(20, 4), batch_size)


def pictures():
    return mx.io.NDArrayIter(*samples(12, 3, 16, 16), 4)


def by_hand(module, batches, optimizer, settings, epochs=2):
    module.init_optimizer(optimizer=optimizer, optimizer_params=settings)
    for _ in range(epochs):
        for batch in batches:
            module.forward(batch)
            module.backward()
            module.update()
        batches.reset()
    return values(module)


def fitted(module, batches, optimizer, settings, epochs=2):
    module.fit(batches, num_epoch=epochs, optimizer=optimizer, optimizer_params=settings)
    assert not module._store.gradients
    return values(module)


@pytest.mark.parametrize(
    ("optimizer", "own"),
    [
        ("sgd", {}),
        ("nag", {"momentum": 0.8}),
        ("signum", {}),
        ("adam", {}),
        ("adamax", {}),
        ("nadam", {}),
        ("adagrad", {}),
        ("adadelta", {}),
        ("ftrl", {}),
        ("rmsprop", {"centered": True, "clip_weights": 0.7}),
    ],
)
def test_fit_compiles_the_update_that_is_made_by_hand(optimizer, own):
    results = []
    for train in (fitted, by_hand):
        schedule = mx.lr_scheduler.FactorScheduler(2, 0.5)
        settings = {
            "learning_rate": 0.05,
            "wd": 0.1,
            "clip_gradient": 0.3,
            "lr_scheduler": schedule,
        }
        results.append(train(started(perceptron(), table()), table(), optimizer, settings | own))
    assert_same_values(*results)


@pytest.fixture(scope="module")
def reference():
    with refold.options(memory="keep"):
        module = started(convnet(4, 8, dropout=0.2), pictures())
    return by_hand(module, pictures(), "sgd", MOMENTUM)


@pytest.mark.parametrize(
    "options",
    [
        {"memory": "keep"},
        {"memory": "auto"},
        {"memory": "sublinear"},
        {"memory": "sublinear", "fuse": False},
    ],
    ids=str,
)
def test_no_memory_setting_changes_what_fit_learns(reference, options):
    with refold.options(**options):
        module = started(convnet(4, 8, dropout=0.2), pictures())
    assert_same_values(fitted(module, pictures(), "sgd", MOMENTUM), reference, 1e-4)


def test_fit_keeps_to_the_smallest_budget_that_it_names(reference):
    def module_within(budget):
        with refold.options(memory=budget):
            return started(convnet(4, 8, dropout=0.2), pictures())

    refused = module_within(1)
    before = values(refused)
    with pytest.raises(refold.BudgetError) as error:
        fitted(refused, pictures(), "sgd", MOMENTUM)
    assert_same_values(values(refused), before, 0)
    assert (refused._optimizer.num_update, refused._updater.states) == (0, {})

    module = module_within(error.value.smallest_bytes)
    assert_same_values(fitted(module, pictures(), "sgd", MOMENTUM), reference, 1e-4)
    assert module.plan.recomputed
    assert module.plan.peak_bytes <= error.value.smallest_bytes


def test_the_plan_counts_optimizer_states_and_no_gradients():
    def outside_arena(optimizer):
        module = started(perceptron(), table())
        weights = sum(array.nbytes for array in fitted(module, table(), optimizer, {}).values())
        return module.plan.peak_bytes - module.plan.arena_bytes, weights

    (plain, weights), (adam, _) = outside_arena("sgd"), outside_arena("adam")
    inputs_and_outputs, settings = 8 * (4 + 1 + 3) * 4, 4 * 8 * 4
    assert plain <= weights + inputs_and_outputs + settings
    assert 2 * weights <= adam - plain <= 2 * weights + settings


def test_settings_change_between_steps_without_compiling():
    module = started(perceptron(), table())
    before = fitted(module, table(), "sgd", {"learning_rate": 0.1})
    plan = module.plan
    module._optimizer.set_learning_rate(0)
    assert_same_values(fitted(module, table(), "sgd", {}), before, 0)
    assert module.plan is plan


def test_a_shared_weight_is_read_everywhere_before_it_is_updated():
    x, weight = mx.sym.var("data"), mx.sym.var("tied_weight")
    for _ in range(3):
        x = mx.sym.tanh(mx.sym.FullyConnected(x, weight, no_bias=True, num_hidden=4))
    net = mx.sym.SoftmaxOutput(x, name="softmax")
    assert_same_values(
        *[train(started(net, table()), table(), "sgd", MOMENTUM) for train in (fitted, by_hand)]
    )


def test_half_precision_learns_through_a_master_copy():
    data, labels = samples(16, 4)
    batches = mx.io.NDArrayIter(
        mx.nd.array(data, dtype="float16"), mx.nd.array(labels, dtype="float16"), 8
    )
    modules = [started(perceptron(), batches) for _ in range(2)]
    settings = MOMENTUM | {"multi_precision": True}
    results = [
        t(m, batches, "sgd", settings) for t, m in zip((fitted, by_hand), modules, strict=True)
    ]
    assert_same_values(*results, 5e-3)
    _, master = modules[0]._updater.states[0]
    assert master.dtype == np.float32
    np.testing.assert_array_equal(master.asnumpy().astype("f2"), results[0]["fc1_weight"])


def test_multipliers_and_fixed_parameters():
    slow, decaying = mx.sym.var("a_weight", lr_mult=0), mx.sym.var("b_bias", wd_mult=2)
    x = mx.sym.FullyConnected(mx.sym.var("data"), slow, num_hidden=3, name="a")
    x = mx.sym.FullyConnected(x, bias=decaying, num_hidden=3, name="b")
    x = mx.sym.FullyConnected(x, num_hidden=3, name="c")
    module = started(
        mx.sym.SoftmaxOutput(x, name="softmax"), table(20), fixed_param_names=["c_weight"]
    )
    module.set_params({n: np.ones_like(v) for n, v in values(module).items()}, {})
    found = fitted(
        module, table(20), "sgd", {"learning_rate": 0.5, "wd": 0.2, "rescale_grad": 0}, 1
    )
    expected = {
        "a_weight": 1,
        "a_bias": 1,
        "b_weight": 0.9,
        "b_bias": 0.8,
        "c_weight": 1,
        "c_bias": 1,
    }
    assert {name: array.mean() for name, array in found.items()} == pytest.approx(expected)


def test_what_users_write_is_called():
    calls = []

    class Counting(mx.optimizer.SGD):
        def update(self, index, weight, grad, state):
            calls.append(index)
            super().update(index, weight, grad, state)

    class Clipping(mx.mod.Module):
        def update(self):
            for (gradient,) in self._exec_group.grad_arrays:
                gradient[:] = 0
            super().update()

    module = started(perceptron(), table())
    module.fit(table(), num_epoch=2, optimizer=Counting(learning_rate=0.1, rescale_grad=1 / 8))
    assert calls == [0, 1, 2, 3] * 6
    plain = fitted(started(perceptron(), table()), table(), "sgd", {"learning_rate": 0.1})
    assert_same_values(values(module), plain)

    module = started(perceptron(), table(), Clipping)
    before = values(module)
    module.fit(table(), num_epoch=1)
    assert_same_values(values(module), before, 0)


def test_a_checkpoint_resumes_where_it_stopped(tmp_path):
    whole = fitted(started(perceptron(), table()), table(), "sgd", MOMENTUM)
    first, prefix = started(perceptron(), table()), tmp_path / "model"
    save = mx.callback.module_checkpoint(first, prefix, save_optimizer_states=True)
    first.fit(table(), num_epoch=1, optimizer_params=MOMENTUM, epoch_end_callback=save)
    resumed = mx.mod.Module.load(prefix, 1, load_optimizer_states=True)
    resumed.fit(table(), begin_epoch=1, num_epoch=2, optimizer_params=MOMENTUM)
    assert_same_values(values(resumed), whole, 0)

    with pytest.raises(refold.Error, match=r"state of 'fc1_weight' was made for another"):
        mx.mod.Module.load(prefix, 1, True).fit(table(), num_epoch=1, optimizer="adam")
    (tmp_path / "mxnet.states").write_bytes(pickle.dumps({0: None}))
    with pytest.raises(refold.Error, match=r"mxnet\.states.*pickle"):
        resumed.load_optimizer_states(tmp_path / "mxnet.states")


def test_fit_learns_and_reports(caplog):
    module = mx.mod.Module(perceptron(), context=[mx.cpu(0), mx.cpu(1)])
    mx.random.seed(0)
    with caplog.at_level(logging.INFO):
        module.fit(
            table(),
            table(),
            num_epoch=8,
            initializer=mx.init.Xavier(),
            optimizer_params=MOMENTUM,
            kvstore=mx.kv.create(),
            batch_end_callback=mx.callback.Speedometer(8, 2),
        )
    for line in ("Epoch[7] Train-accuracy=", "Epoch[7] Validation-accuracy=", "Batch [0-2]\tSpeed"):
        assert line in caplog.text
    assert dict(module.score(table(), "acc"))["accuracy"] > 0.9
    assert module.predict(table()).shape == (20, 3)


def test_inference_needs_no_label_and_follows_the_input_shape():
    trained = started(convnet(1), pictures())
    module = mx.mod.Module(convnet(1), label_names=None)
    module.bind([("data", (1, 3, 8, 8))], for_training=False)
    module.set_params(*trained.get_params())
    plans = []
    for shape in [(1, 3, 8, 8), (2, 3, 5, 9), (1, 3, 8, 8)]:
        data = mx.nd.array(samples(*shape)[0])
        module.forward(mx.io.DataBatch([data]))
        np.testing.assert_allclose(module.get_outputs()[0], trained.predict(data), 1e-5)
        plans.append(module.plan)
    assert plans[0] is plans[2] is not plans[1]
    for rows in range(1, 2 * MOST_KEPT):
        module.reshape([("data", (rows, 3, 8, 8))])
    assert len(module._groups) == MOST_KEPT


def test_inference_sees_every_change_of_weights():
    module, data = started(perceptron(), table()), mx.nd.array(samples(8, 4)[0])

    def check():
        w = values(module)
        hidden = np.tanh(data.asnumpy() @ w["fc1_weight"].T + w["fc1_bias"])
        scores = np.exp(hidden @ w["fc2_weight"].T + w["fc2_bias"])
        np.testing.assert_allclose(
            module.predict(data), scores / scores.sum(1, keepdims=True), 1e-4
        )

    weight = module._exec_group.param_arrays[0][0]
    for change in (
        lambda: module.fit(table(), num_epoch=1, optimizer_params=MOMENTUM),
        lambda: (module.forward_backward(table().next()), module.update()),
        lambda: module.init_params(mx.init.Normal(1), force_init=True),
    ):
        check()
        version = weight._version
        change()
        assert weight._version != version
    check()


def test_gradients_of_inputs_and_of_given_heads():
    net = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="fc")
    module = mx.mod.Module(net, label_names=None)
    module.bind([("data", (3, 4))], inputs_need_grad=True)
    module.init_params(mx.init.Constant(0.5))
    module.forward(mx.io.DataBatch([mx.nd.ones((3, 4))]))
    module.backward([mx.nd.full((3, 2), 3)])
    np.testing.assert_array_equal(module.get_input_grads()[0], np.full((3, 4), 3))


def test_monitor_sees_inner_values():
    module, batch = started(perceptron(), table()), table().next()
    monitor = mx.mon.Monitor(2, lambda x: x.asnumpy().sum(), "tanh|fc1_bias")
    module.install_monitor(monitor)
    seen = []
    for _ in range(2):
        monitor.tic()
        module.forward(batch)
        seen.append({name: float(text) for _, name, text in monitor.toc()})
    hidden = np.tanh(batch.data[0].asnumpy() @ values(module)["fc1_weight"].T).sum()
    assert seen == [{"tanh_output": pytest.approx(hidden, 1e-4), "fc1_bias": 0}, {}]


def test_a_monitor_callback_gets_names_as_bytes():
    net, names = mx.sym.tanh(mx.sym.var("x"), name="act"), []
    executor = net.simple_bind(mx.cpu(), x=(1,))
    executor.set_monitor_callback(lambda name, array: names.append(name), monitor_all=True)
    executor.forward(is_train=True)
    executor.backward()
    assert names == [b"x", b"act_data", b"act_output", b"act_backward_output"]


def test_mistakes_are_named():
    with pytest.raises(refold.Error, match="'dta'; did you mean 'data'"):
        mx.mod.Module(perceptron(), ["dta"])
    with pytest.raises(refold.Error, match="call bind first"):
        mx.mod.Module(perceptron()).init_params()
    with pytest.raises(refold.Error, match=r"gpu\(0\)"):
        mx.mod.Module(perceptron(), context=mx.gpu()).bind([("data", (1, 4))])
    module = started(perceptron(), table())
    before = values(module)
    with pytest.raises(refold.Error, match="no value is given for 'fc1_bias'"):
        module.set_params({"fc1_weight": mx.nd.ones((5, 4))}, {})
    with pytest.raises(refold.Error, match="did you mean 'fc1_bias'"):
        module.set_params({"fc1_bais": mx.nd.ones(5)}, {}, allow_missing=True)
    with pytest.raises(refold.Error, match=r"'fc2_bias' must have shape \(3,\)"):
        module.set_params({"fc1_bias": mx.nd.ones(5), "fc2_bias": mx.nd.ones(1)}, {}, True)
    with pytest.raises(refold.Error, match="parameter 'fc1_weight'"):
        module.forward(mx.io.DataBatch([mx.nd.ones((8, 7))]))
    with pytest.raises(refold.Error, match="distributed"):
        module.fit(table(), num_epoch=1, kvstore="dist_sync")
    with pytest.raises(refold.Error, match="needs the label 'softmax_label'"):
        mx.mod.Module(perceptron()).fit(mx.io.NDArrayIter(samples(8, 4)[0]), num_epoch=1)
    assert_same_values(values(module), before, 0)


def test_feedforward_fits_saves_and_predicts(tmp_path):
    data, labels = samples(20, 4)
    mx.random.seed(0)
    np.random.seed(0)
    model = mx.model.FeedForward.create(
        perceptron(),
        data,
        labels,
        num_epoch=8,
        numpy_batch_size=8,
        initializer=mx.init.Xavier(),
        eval_data=(data, labels),
        **MOMENTUM,
    )
    model.save(tmp_path / "model")
    loaded = mx.model.FeedForward.load(tmp_path / "model", 8, ctx=mx.cpu(), numpy_batch_size=8)
    predicted = loaded.predict(data)
    assert (predicted.argmax(1) == labels).mean() > 0.9
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(loaded)).predict(data), predicted)
    assert loaded.score(table()) > 0.9
    loaded.arg_params["fc2_bias"][0] = 100
    assert not loaded.predict(data).argmax(1).any()


def test_symbol_block_runs_a_checkpoint(tmp_path):
    module, data = started(convnet(1), pictures()), mx.nd.array(samples(2, 3, 5, 9)[0])
    module.save_checkpoint(tmp_path / "m", 0)
    files = tmp_path / "m-symbol.json", "data", tmp_path / "m-0000.params"
    block = mx.gluon.nn.SymbolBlock.imports(*files, ctx=mx.cpu())
    block.hybridize(static_alloc=True)
    first = block(data)
    assert block(mx.nd.ones((1, 3, 8, 8))).shape == (1, 3)
    np.testing.assert_array_equal(first, module.predict(data))
    block.collect_params()["fc_weight"].set_data(mx.nd.zeros((3, 4)))
    np.testing.assert_allclose(block(data), 1 / 3, 1e-6)
    mx.nd.save(files[2], {"arg:fc_bias": mx.nd.ones(3)})
    with pytest.raises(refold.Error, match=r"m-0000\.params has no parameter 'conv0_weight'"):
        mx.gluon.SymbolBlock.imports(*files)


def test_summary_counts_each_trainable_parameter(capsys):
    mx.viz.print_summary(convnet(1), {"data": (1, 3, 8, 8)})
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["conv0(Convolution)", "4x8x8", "108", "data"] in lines
    assert ["Total", "params:", str(108 + 8 + 15)] in lines


def test_a_chain_of_modules_learns_as_one_module_does():
    def head(x):
        x = mx.sym.FullyConnected(x, num_hidden=3, name="head")
        return mx.sym.SoftmaxOutput(x, name="softmax")

    body = mx.sym.tanh(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=5, name="body"))
    chain = mx.mod.SequentialModule().add(mx.mod.Module(body, label_names=None))
    chain.add(mx.mod.Module(head(mx.sym.var("data"))), take_labels=True, auto_wiring=True)
    whole, rng = mx.mod.Module(head(body)), np.random.default_rng(0)
    batches = mx.io.NDArrayIter(rng.random((8, 4), np.float32), rng.integers(0, 3, 8), 4)
    whole.bind(batches.provide_data, batches.provide_label)
    start = {n: mx.nd.array(rng.random(x.shape)) for n, x in whole._arrays()[0].items()}
    for module in (whole, chain):
        module.fit(batches, num_epoch=2, arg_params=start, optimizer_params={"learning_rate": 1})
    assert_same_values(chain.get_params()[0], whole.get_params()[0])


def test_the_profiler_says_once_that_it_records_nothing():
    with pytest.warns(UserWarning, match="records nothing"):
        mx.profiler.set_state("run")
    assert mx.profiler.dumps() == ""
