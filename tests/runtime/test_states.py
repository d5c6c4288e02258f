"""State and weights change once, and only when they should."""

import numpy as np
import pytest

import refold
from refold import mx

S = mx.sym


@pytest.mark.parametrize("fuse", [True, False])
def test_a_replayed_forward_leaves_running_statistics_alone(fuse):
    with refold.options(fuse=fuse):
        executor = S.BatchNorm(S.var("data")).simple_bind(mx.cpu(), data=(4, 3))
    executor.aux_arrays[0][:] = 1
    executor.forward(True, data=np.arange(12).reshape(4, 3))
    before = executor.aux_arrays[0].asnumpy()
    for _ in range(2):
        executor.backward(mx.nd.ones((4, 3)))
    np.testing.assert_array_equal(executor.aux_arrays[0].asnumpy(), before)


def test_backward_sees_a_shared_state_as_forward_did():
    names = ("gamma", "beta", "moving_mean", "moving_var")
    x, shared = S.var("data"), {name: S.var(name) for name in names} | {"fix_gamma": False}
    net = S.BatchNorm(x, **shared) + S.BatchNorm(x, use_global_stats=True, eps=0, **shared)
    executor, data = net.simple_bind(mx.cpu(), data=(4, 3)), np.arange(12).reshape(4, 3)
    for array in executor.aux_arrays:
        array[:] = 1
    executor.forward(True, data=data)
    executor.backward(mx.nd.ones((4, 3)))
    np.testing.assert_allclose(executor.grad_dict["gamma"].asnumpy(), (data - 1).sum(0), rtol=1e-5)


@pytest.mark.parametrize(("offset", "outlier"), [(1000, 0), (0, 1e4)])
def test_batch_variance_survives_a_large_mean_and_an_outlier(offset, outlier):
    x = np.random.default_rng(0).normal(offset, 1, (32, 2, 64, 64)).astype("float32")
    x[4, :, 8, 8] += outlier
    executor = S.BatchNorm(S.var("data"), momentum=0).simple_bind(mx.cpu(), data=x.shape)
    executor.forward(True, data=x)
    expected = x.var((0, 2, 3), "float64")
    np.testing.assert_allclose(executor.aux_arrays[1].asnumpy(), expected, rtol=1e-4)


def test_a_compiled_update_waits_for_the_product_that_reads_its_weight():
    rng = np.random.default_rng(0)
    data, first, second = (rng.normal(0, 0.3, shape) for shape in [(40, 16), (32, 16), (24, 32)])
    hidden = S.FullyConnected(S.var("data"), S.var("a"), num_hidden=32, no_bias=True)
    y = S.dot(S.var("b", shape=second.shape), hidden, transpose_b=True)
    module = mx.mod.Module(S.MakeLoss(S.square(y)), label_names=None)
    module.fit(
        mx.io.NDArrayIter(data.astype("float32"), batch_size=40),
        num_epoch=1,
        eval_metric="loss",
        arg_params={"a": mx.nd.array(first), "b": mx.nd.array(second)},
        optimizer_params={"learning_rate": 0.1, "rescale_grad": 1},
    )
    h = data @ first.T
    expected = second - 0.1 * 2 * second @ h.T @ h
    np.testing.assert_allclose(module.get_params()[0]["b"].asnumpy(), expected, atol=1e-4)


def test_a_compiled_update_does_not_overwrite_a_weight_that_its_gradient_reads():
    w, start = S.var("w", shape=(33, 16)), np.random.default_rng(0).normal(0, 0.3, (33, 16))
    penalty = S.sum(S.square(S.dot(w, w, transpose_b=True)))
    module = mx.mod.Module(S.MakeLoss(penalty + S.sum(S.var("data"))), label_names=None)
    module.fit(
        mx.io.NDArrayIter(np.zeros((1, 1), "float32"), batch_size=1),
        num_epoch=1,
        eval_metric="loss",
        arg_params={"w": mx.nd.array(start)},
        optimizer_params={"learning_rate": 0.1},
    )
    expected = start - 0.1 * 4 * start @ start.T @ start
    np.testing.assert_allclose(module.get_params()[0]["w"].asnumpy(), expected, atol=1e-4)
