"""Optimizers, schedules, initializers, metrics and the kvstore, each on its own."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import refold
from refold import mx

nd = mx.nd

# What MXNet 1.9.1 makes of the weight [1, -2] in `three_steps`.
AFTER_THREE_STEPS = [
    ("sgd", {}, [0.898168, -1.897594]),
    ("sgd", {"momentum": 0.9}, [0.764248, -1.782484]),
    ("nag", {"momentum": 0.9}, [0.6991386, -1.710793]),
    ("signum", {"wd_lh": 0.1}, [0.6732889, -1.643588]),
    ("adam", {}, [0.7668933, -1.758723]),
    ("adamax", {}, [0.8118896, -1.802984]),
    ("nadam", {}, [0.8456597, -1.808185]),
    ("adagrad", {}, [0.8682612, -1.948933]),
    ("adadelta", {}, [0.5080838, -1.031925]),
    ("ftrl", {}, [0.3417971, -0.4038433]),
    ("rmsprop", {}, [0.6124833, -1.489505]),
    ("rmsprop", {"centered": True}, [0.09105271, -0.609457]),
]


def three_steps(name, own, copies=1):
    settings = {"learning_rate": 0.1, "wd": 0.2, "rescale_grad": 0.5, "clip_gradient": 0.6}
    update = mx.optimizer.get_updater(mx.optimizer.create(name, **settings, **own))
    weight = nd.array(np.tile([1, -2], copies))
    for gradient in ([3, 0.5], [-0.4, -2], [0.1, 1]):
        update(0, nd.array(np.tile(gradient, copies)), weight)
    assert weight._version > 3
    return weight.asnumpy()


@pytest.mark.parametrize("copies", [1, 2**17], ids=["numpy", "native"])
@pytest.mark.parametrize(("name", "own", "expected"), AFTER_THREE_STEPS)
def test_optimizers_agree_with_mxnet(name, own, expected, copies):
    assert_allclose(three_steps(name, own, copies), np.tile(expected, copies), rtol=1e-5, atol=1e-6)


def test_an_optimizer_of_ones_own(monkeypatch):
    class Plain(mx.optimizer.Optimizer):
        def update(self, index, weight, grad, state):
            self._update_count(index)
            weight -= self._get_lr(index) * (grad + self._get_wd(index) * weight)

    monkeypatch.setitem(mx.optimizer.Optimizer.opt_registry, "plain", None)
    mx.optimizer.register(Plain)
    optimizer = mx.optimizer.create("PLAIN", learning_rate=0.5, wd=1, param_idx2name={0: "a_bias"})
    optimizer.set_lr_mult({"a_bias": 0.5})
    weight = nd.ones(1)
    mx.optimizer.get_updater(optimizer)(0, nd.ones(1), weight)
    assert (weight.asscalar(), optimizer.num_update) == (0.75, 1)
    with pytest.raises(refold.Error, match="did you mean 'adam'"):
        mx.optimizer.create("addam")
    with pytest.raises(refold.Error, match=r"optimizer 'adam'.*momentum"):
        mx.optimizer.create("adam", momentum=0.9)


@pytest.mark.parametrize(
    ("name", "settings", "rates"),
    [
        ("Factor", {"step": 2, "factor": 0.5, "stop_factor_lr": 0.3}, [1, 1, 1, 0.5, 0.5, 0.3]),
        ("MultiFactor", {"step": [1, 4], "factor": 0.1}, [1, 1, 0.1, 0.1, 0.1, 0.01]),
        ("Poly", {"max_update": 4, "warmup_steps": 2}, [0, 0.5, 1, 0.25, 0, 0]),
        ("Cosine", {"max_update": 3, "final_lr": 0.2}, [1, 0.8, 0.4, 0.2, 0.2, 0.2]),
    ],
)
def test_schedules(name, settings, rates):
    schedule = getattr(mx.lr_scheduler, f"{name}Scheduler")(base_lr=1, **settings)
    assert list(map(schedule, range(6))) == pytest.approx(rates)


def filled(initializer, name="a_weight", shape=(2,), **attrs):
    array = nd.full(shape, math.nan)
    initializer(mx.init.InitDesc(name, attrs), array)
    return array.asnumpy()


def test_names_and_attributes_choose_the_first_values():
    seven = mx.init.Constant(7)
    for name, value in {"weight": 7, "bias": 0, "gamma": 1, "beta": 0, "moving_var": 1}.items():
        assert_array_equal(filled(seven, f"a_{name}"), [value] * 2)
    own = mx.init.LSTMBias(2).dumps()
    assert_array_equal(filled(seven, "a_bias", (4,), __init__=own), [0, 2, 0, 0])
    mixed = mx.init.Mixed(["b", ".*"], [mx.init.One(), seven])
    loading = mx.init.Load({"arg:c_weight": nd.full(2, 3)}, mixed)
    assert [filled(loading, f"{layer}_weight")[0] for layer in "abc"] == [7, 1, 3]
    with pytest.raises(refold.Error, match="initialize 'mask'"):
        filled(seven, "mask")
    with pytest.raises(refold.Error, match="does not describe any initializer"):
        filled(seven, __init__="[1, 2")


@pytest.mark.parametrize(
    ("initializer", "deviation"),
    [
        (mx.init.Uniform(3), 3**0.5),
        (mx.init.Normal(2), 2),
        (mx.init.Xavier(), (1 / 360) ** 0.5),
        (mx.init.Xavier("gaussian", "in", 2), (2 / 180) ** 0.5),
        (mx.init.MSRAPrelu("out", 1), (1 / 540) ** 0.5),
        (mx.init.Orthogonal(2), 2 / 180**0.5),
    ],
)
def test_random_initializers_have_their_spread_and_follow_the_seed(initializer, deviation):
    drawn = []
    for _ in range(2):
        mx.random.seed(3)
        drawn.append(filled(initializer, shape=(60, 20, 3, 3)))
    assert_array_equal(*drawn)
    assert drawn[0].std() == pytest.approx(deviation, rel=0.03)


def test_bilinear_kernel():
    ramp = [0.25, 0.75, 0.75, 0.25]
    assert_allclose(filled(mx.init.Bilinear(), shape=(2, 1, 4, 4))[1, 0], np.outer(ramp, ramp))


LABELS, SCORES = nd.array([0, 1, 1, 1]), nd.array([[0.8, 0.2], [0.6, 0.4], [0.1, 0.9], [0.3, 0.7]])
LIKELIHOODS = np.array([0.8, 0.4, 0.9, 0.7])


@pytest.mark.parametrize(
    ("name", "settings", "pred", "expected"),
    [
        ("acc", {}, SCORES, 0.75),
        ("top_k_accuracy", {"top_k": 2}, SCORES, 1),
        ("f1", {}, SCORES, 0.8),
        ("mcc", {"average": "micro"}, SCORES, 2 / 12**0.5),
        ("ce", {}, SCORES, -np.log(LIKELIHOODS).mean()),
        ("perplexity", {"ignore_label": 0}, SCORES, LIKELIHOODS[1:].prod() ** (-1 / 3)),
        ("mae", {}, SCORES[:, 1:], 0.3),
        ("mse", {}, SCORES[:, 1], 0.125),
        ("rmse", {}, SCORES[:, 1], 0.125**0.5),
        ("pearsonr", {}, SCORES[:, 1], np.corrcoef([0, 1, 1, 1], [2, 4, 9, 7])[0, 1]),
        ("loss", {}, SCORES, 0.5),
        (lambda label, pred: (label.sum(), len(pred)), {}, SCORES, 0.75),
    ],
)
def test_metrics(name, settings, pred, expected):
    metric = mx.metric.create(name, **settings)
    assert math.isnan(metric.get()[1])
    for _ in range(2):
        metric.update([LABELS], [pred])
    assert metric.get()[1] == pytest.approx(expected, rel=1e-5)


def test_metrics_combine_choose_outputs_and_keep_a_global_value():
    both = mx.metric.create(
        [mx.metric.Accuracy(output_names=["p"]), mx.metric.Loss(output_names=["q"])]
    )
    both.update_dict({"label": LABELS}, {"q": nd.full(2, 3), "p": SCORES})
    both.reset_local()
    both.update_dict({"label": LABELS}, {"q": nd.full(2, 1), "p": LABELS})
    assert both.get_name_value() == [("accuracy", 1), ("loss", 1)]
    assert both.get_global() == (["accuracy", "loss"], [0.875, 2])
    with pytest.raises(refold.Error, match=r"shape \(3,\) do not match 4 predictions"):
        mx.metric.Accuracy().update([LABELS[:3]], [SCORES])


def test_the_kvstore_sums_and_updates():
    store, out = mx.kv.create("device"), nd.zeros(2)
    store.init(["a", "b"], [nd.ones(2), nd.ones(2)])
    store.pushpull("a", [nd.ones(2), nd.full(2, 2)], out)
    assert_array_equal(out, [3, 3])
    store.set_optimizer(mx.optimizer.SGD(learning_rate=0.25))
    store.pushpull("b", [nd.ones(2), nd.ones(2)], out)
    assert_array_equal(out, [0.5, 0.5])
    assert (store.rank, store.num_workers) == (0, 1)
    with pytest.raises(refold.Error, match="no key 'c'"):
        store.pull("c", out)


def test_a_constant_array_dumps_its_values():
    constant = mx.init.Constant(mx.nd.array([[1, 2]]))
    assert constant.dumps() == '["constant", {"value": [[1.0, 2.0]]}]'
    assert constant._kwargs == {"value": [[1, 2]]}


def test_cross_entropy_counts_a_negative_label_from_the_end_and_refuses_a_large_one():
    metric, scores = mx.metric.CrossEntropy(), mx.nd.array([[0.25, 0.75]])
    metric.update([mx.nd.array([-1])], [scores])
    assert metric.get()[1] == pytest.approx(-np.log(0.75))
    with pytest.raises(IndexError, match="label 2 is out of range for 2 classes"):
        metric.update([mx.nd.array([2])], [scores])


def test_a_correlation_pools_batches_and_bears_a_large_mean():
    labels, predictions = np.array([[0, 1, 3], [9, 4, 8]]), np.array([[0, 1, 2], [5, 7, 6]])
    metric = mx.metric.PearsonCorrelation(average="micro")
    for pair in zip(labels + 1e9, predictions, strict=True):
        metric.update(*([mx.nd.array(x, dtype="float64")] for x in pair))
    assert metric.get()[1] == pytest.approx(np.corrcoef(labels.ravel(), predictions.ravel())[0, 1])
