"""What holds for every optimizer: it resumes exactly, and does the same inside a compiled step."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import refold
from refold import mx

nd = mx.nd

OWN = {name: {"momentum": 0.9} for name in ("sgd", "ccsgd", "nag", "dcasgd")} | {
    "lars": {"momentum": 0.9, "eta": 0.5},
    "lbsgd": {"momentum": 0.9, "batch_scale": 2},
    "rmsprop": {"centered": True},
}
NAMES = sorted(mx.optimizer.Optimizer.opt_registry)
GRADIENTS = np.random.default_rng(0).normal(size=(6, 2, 2, 3))


def updater(name, **settings):
    schedule = mx.lr_scheduler.FactorScheduler(2, 0.5, base_lr=0.1)
    own = OWN.get(name, {}) | settings
    return mx.optimizer.get_updater(mx.optimizer.create(name, lr_scheduler=schedule, **own))


def train(update, weights, gradients):
    for pair in gradients:
        for index, weight in enumerate(weights):
            update(index, nd.array(pair[index], dtype=weight.dtype), weight)
    return np.array([weight.asnumpy() for weight in weights])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("into", ["a new one", "another kind", "itself"])
@pytest.mark.parametrize("name", NAMES)
def test_resuming_gives_the_weights_of_never_stopping(name, into, dtype):
    first = updater(name, multi_precision=True)
    weights = [nd.ones((2, 3), dtype=dtype) for _ in range(2)]
    train(first, weights, GRADIENTS[:3])
    saved = first.get_states(dump_optimizer=into == "another kind")
    copies = [weight.copy() for weight in weights]
    unbroken = train(first, weights, GRADIENTS[3:])
    second = {
        "a new one": updater(name, multi_precision=True),
        "another kind": mx.optimizer.get_updater(mx.optimizer.Adam()),
        "itself": first,
    }[into]
    second.set_states(saved)
    assert np.isfinite(unbroken).all()
    assert_array_equal(train(second, copies, GRADIENTS[3:]), unbroken)


def test_a_loaded_optimizer_keeps_the_settings_that_the_script_gave_it():
    first, second = (mx.optimizer.get_updater(mx.optimizer.Adam(rate)) for rate in (0.1, 0.5))
    train(first, [nd.ones((2, 3))], GRADIENTS)
    second.set_states(first.get_states())
    assert (second.optimizer.lr, second.optimizer.num_update) == (0.5, 6)
    with pytest.raises(refold.Error, match="not optimizer states"):
        second.set_states(first.get_states()[:-30])
    assert len(second.states) == 1


@pytest.mark.parametrize(
    "name", ["lamb", "lars", "ftml", "sgld", "lbsgd", "dcasgd", "groupadagrad"]
)
def test_fit_resumed_from_a_checkpoint_does_what_updates_by_hand_do(name, tmp_path):
    layer = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, no_bias=True, name="fc")
    net = mx.sym.SoftmaxOutput(layer, name="softmax")
    batches = mx.io.NDArrayIter(GRADIENTS.reshape(12, 6), np.arange(12) % 2, batch_size=4)
    settings = {"optimizer": name, "optimizer_params": OWN.get(name, {})}

    def started():
        mx.random.seed(1)
        batches.reset()
        module = mx.mod.Module(net)
        module.bind(batches.provide_data, batches.provide_label)
        module.init_params(mx.init.Uniform(1))
        module.init_optimizer(**settings)
        return module

    by_hand = started()
    for batch in list(batches) * 2:
        by_hand.forward_backward(batch)
        by_hand.update()
    stopped = started()
    stopped.fit(batches, num_epoch=1)
    stopped.save_checkpoint(tmp_path / "net", 1, save_optimizer_states=True)
    resumed = mx.mod.Module.load(tmp_path / "net", 1, load_optimizer_states=True)
    resumed.fit(batches, begin_epoch=1, num_epoch=2, **settings)
    assert_allclose(*(m.get_params()[0]["fc_weight"] for m in (resumed, by_hand)), 1e-4, 1e-6)


def test_sgld_adds_fresh_normal_noise_that_follows_the_seed():
    mx.random.seed(5)
    expected = nd.random.normal(0, 0.5, (4000,)).asnumpy() - 0.125
    mx.random.seed(5)
    update, weights = mx.optimizer.get_updater(mx.optimizer.SGLD(learning_rate=0.25)), []
    for index in (0, 1, 0):
        update(index, nd.ones(4000), weight := nd.zeros(4000))
        weights.append(weight.asnumpy())
    assert_allclose(weights[0], expected, atol=1e-6)
    assert_allclose(np.cov(weights), np.eye(3) / 4, atol=0.02)


def test_bad_updates_are_named_and_change_nothing():
    weight, state = nd.ones(2), nd.ones(2)
    for call, message in [
        (lambda: nd.sgd_update(weight, state, out=weight), "needs 'lr'"),
        (lambda: nd.sgd_update(weight, state, lr=1, moment=1), "moment"),
        (lambda: nd.signum_update(weight, nd.ones(3), state, lr=1, out=weight), r"not \(3,\)"),
        (lambda: nd.sgd_mom_update(weight, weight, state, lr=1, out=nd.ones(3)), "its result"),
        (lambda: nd.multi_sgd_update(weight, state, lrs=[1, 2], wds=[0]), "one lr for each"),
        (lambda: nd.lamb_update_phase1(weight, weight, state, state, t=0, wd=0), "count from 1"),
    ]:
        with pytest.raises(refold.Error, match=message):
            call()
    assert_array_equal([weight.asnumpy(), state.asnumpy()], np.ones((2, 2)))
