"""Models, data and training loops that one process and several both run."""

import numpy as np
from mx.networks import samples, values

from refold import mx

S = mx.sym
MOMENTUM = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01}


def table(*features, part=0, parts=1, batch_size=8):
    """Three batches, or one worker's rows of each."""
    data, labels = samples(3 * batch_size, *features or [4])
    return mx.io.NDArrayIter(data[part::parts], labels[part::parts], batch_size // parts)


class Batches(list):
    provide_data = property(lambda self: self[0].provide_data)
    provide_label = property(lambda self: self[0].provide_label)

    def reset(self):
        pass


def sentences(lengths, seed=0):
    rng, batches = np.random.default_rng(seed), Batches()
    for length in lengths:
        data, label = (mx.nd.array(x) for x in rng.integers(0, 6, (2, 4, length)))
        descs = [[mx.io.DataDesc(name, (4, length))] for name in ("data", "softmax_label")]
        batches.append(mx.io.DataBatch([data], [label], 0, None, length, *descs))
    return batches


def language_model(length):
    """Only the longest bucket has the layer "extra"."""
    x = S.Embedding(S.var("data"), input_dim=6, output_dim=3, name="embed").reshape((-1, 3))
    if length == 3:
        x = S.FullyConnected(x, num_hidden=3, name="extra")
    x = S.FullyConnected(x, num_hidden=6, name="scores")
    label = S.var("softmax_label").reshape((-1,))
    return S.SoftmaxOutput(x, label, name="softmax"), ["data"], ["softmax_label"]


def initialised(module, batches, seed=0):
    module.bind(batches.provide_data, batches.provide_label)
    mx.random.seed(seed)
    module.init_params(mx.init.Xavier())
    return module


def bucketed(**settings):
    return initialised(mx.mod.BucketingModule(language_model, 3, **settings), sentences([3]))


def chain(batches=None, seed=0, **settings):
    body = S.tanh(S.FullyConnected(S.var("data"), num_hidden=5, name="body"))
    head = S.SoftmaxOutput(
        S.FullyConnected(S.var("data"), num_hidden=3, name="head"), name="softmax"
    )
    module = mx.mod.SequentialModule().add(mx.mod.Module(body, label_names=None, **settings))
    module.add(mx.mod.Module(head, **settings), take_labels=True, auto_wiring=True)
    return initialised(module, batches or table(), seed)


def wide(layers=8):
    """Its weights are large beside its activations, and each has a bucket of its own."""
    x = S.var("data")
    for i in range(layers):
        x = S.tanh(S.FullyConnected(x, num_hidden=576, no_bias=True, name=f"fc{i}"))
    return S.SoftmaxOutput(S.FullyConnected(x, num_hidden=3, name="head"), name="softmax")


def deep():
    """Its activations are large beside its weights."""
    x = S.var("data")
    for i in range(4):
        x = S.tanh(S.Convolution(x, kernel=(3, 3), pad=(1, 1), num_filter=8, name=f"conv{i}"))
    x = S.Pooling(x, global_pool=True, kernel=(1, 1), pool_type="avg")
    return S.SoftmaxOutput(S.FullyConnected(x, num_hidden=3, name="head"), name="softmax")


def fitted(module, batches, kvstore="local", epochs=2, **more):
    batches.reset()
    module.fit(batches, num_epoch=epochs, kvstore=kvstore, optimizer_params=MOMENTUM, **more)
    return values(module)


def by_hand(module, batches, kvstore="local", epochs=2):
    module.init_optimizer(kvstore, optimizer_params=MOMENTUM)
    for _ in range(epochs):
        batches.reset()
        for batch in batches:
            module.forward(batch)
            module.backward()
            module.update()
    return values(module)
