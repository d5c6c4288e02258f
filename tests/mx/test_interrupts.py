"""Ctrl-C in the middle of an update takes effect when the update is complete."""

import signal

import pytest
from numpy.testing import assert_allclose

from refold import mx
from refold.mx import gluon, nd


class Interrupting(mx.optimizer.Adam):
    def _update_count(self, index):
        super()._update_count(index)
        signal.raise_signal(signal.SIGINT)


class InterruptingByHand(Interrupting):
    def update(self, *args):
        super().update(*args)


def by_trainer(optimizer, weights):
    (layer := gluon.nn.Dense(1, in_units=1)).initialize(mx.init.Zero())
    weights += layer.weight.data(), layer.bias.data()
    with mx.autograd.record():
        loss = layer(nd.ones((1, 1)))
    loss.backward()
    gluon.Trainer(layer.collect_params(), optimizer).step(1)


def by_module(optimizer, weights):
    loss = mx.sym.MakeLoss(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1))
    module, batches = mx.mod.Module(loss, label_names=None), mx.io.NDArrayIter(nd.ones((1, 1)))
    try:
        module.fit(batches, optimizer=optimizer, initializer=mx.init.Zero(), num_epoch=1)
    finally:
        weights += module.get_params()[0].values()


def by_updater(optimizer, weights):
    weights += nd.zeros(1), nd.zeros(1)
    mx.optimizer.get_updater(optimizer)([0, 1], [nd.ones(1)] * 2, weights)


def by_store(optimizer, weights):
    weights += nd.zeros(1), nd.zeros(1)
    (store := mx.kv.create()).init([0, 1], weights)
    store.set_optimizer(optimizer)
    try:
        store.push([0, 1], [nd.ones(1)] * 2)
    finally:
        store.pull([0, 1], weights)


@pytest.mark.parametrize("kind", [Interrupting, InterruptingByHand])
@pytest.mark.parametrize("update", [by_trainer, by_module, by_updater, by_store])
def test_every_weight_takes_the_step_that_was_counted(update, kind):
    optimizer, weights = kind(learning_rate=0.5), []
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        with pytest.raises(KeyboardInterrupt):
            update(optimizer, weights)
    finally:
        signal.signal(signal.SIGINT, before)
    assert optimizer._index_update_count == {0: 1, 1: 1}
    assert_allclose([x.asscalar() for x in weights], [-0.5, -0.5], rtol=1e-4)
