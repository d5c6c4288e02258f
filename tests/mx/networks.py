"""Small networks and data for the tests of training."""

import numpy as np

from refold import mx


def convnet(blocks=2, width=4, classes=3, dropout=0.0):
    x = mx.sym.var("data")
    for i in range(blocks):
        x = mx.sym.Convolution(
            x, kernel=(3, 3), pad=(1, 1), num_filter=width, no_bias=True, name=f"conv{i}"
        )
        x = mx.sym.BatchNorm(x, fix_gamma=False, name=f"bn{i}")
        x = mx.sym.Activation(x, act_type="relu", name=f"relu{i}")
        if dropout:
            x = mx.sym.Dropout(x, p=dropout, name=f"drop{i}")
    x = mx.sym.Pooling(x, global_pool=True, kernel=(1, 1), pool_type="avg", name="pool")
    x = mx.sym.FullyConnected(x, num_hidden=classes, name="fc")
    return mx.sym.SoftmaxOutput(x, name="softmax")


def perceptron():
    x = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=5, name="fc1")
    x = mx.sym.FullyConnected(mx.sym.tanh(x, name="tanh"), num_hidden=3, name="fc2")
    return mx.sym.SoftmaxOutput(x, name="softmax")


def samples(*shape):
    """Three classes, told apart by the mean of each of the first three channels."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, shape[0])
    data = rng.normal(size=shape).astype(np.float32)
    data[np.arange(shape[0]), labels] += 3
    return data, labels


def started(symbol, batches, kind=None, **settings):
    """A bound module, whose parameters are the same every time."""
    module = (kind or mx.mod.Module)(symbol, **settings)
    module.bind(batches.provide_data, batches.provide_label)
    mx.random.seed(1)
    module.init_params(mx.init.Xavier())
    return module


def values(module):
    arguments, states = module.get_params()
    return {name: array.asnumpy() for name, array in (arguments | states).items()}


def assert_same_values(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name in actual:
        np.testing.assert_allclose(actual[name], expected[name], tolerance, tolerance, err_msg=name)
