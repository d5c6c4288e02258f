"""What each of two workers checks under torchrun: `together.py FOLDER [NAME ...]`.

Each check leaves FOLDER/NAME.RANK, which is empty if it passed.
"""

import logging.handlers
import os
import sys
import time
import traceback
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from mx.networks import assert_same_values, convnet, perceptron, samples, values
from mx.parallel import models
from mx.parallel.models import by_hand, fitted, initialised, sentences, table

import refold
from refold import mx
from refold.ir.types import type_of
from refold.runtime.collectives import Workers, joined
from refold.runtime.devices import count_gpus, has_gpu_libraries
from refold.runtime.tensors import Tensor
from refold.settings import current_options
from refold.system import usable_cpus
from refold.train.buckets import in_buckets

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def half(kv, *features):
    return table(*features, part=kv.rank, parts=kv.num_workers)


def mine(kv, net, *features, **settings):
    """Only worker 0 starts with the weights that `alone` does."""
    return initialised(mx.mod.Module(net, **settings), half(kv, *features), seed=kv.rank)


def alone(net, *features):
    return fitted(initialised(mx.mod.Module(net), table(*features)), table(*features))


def assert_alike(arrays):
    """That they have the bits that they have in worker 0."""
    store, copies = mx.kv.create("dist"), [mx.nd.zeros(x.shape) for x in arrays.values()]
    store.broadcast(list(arrays), [mx.nd.array(x) for x in arrays.values()], copies)
    assert_same_values(arrays, dict(zip(arrays, copies, strict=True)), 0)


def gluon_training(rows, seed, kvstore):
    """The second layer takes part in only the first rows, and the first is set anew midway."""
    mx.random.seed(seed)
    net, data = mx.gluon.nn.Sequential(prefix=""), mx.nd.array(samples(4, 3)[0])
    net.add(
        mx.gluon.nn.Dense(3, "tanh", prefix="a_"), mx.gluon.nn.Dense(3, prefix="b_", in_units=3)
    )
    net.initialize(mx.init.Xavier())
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", models.MOMENTUM, kvstore)
    net(data)
    if kvstore:  # as in MXNet, the workers come to agree in the first step
        trainer.allreduce_grads()
    for step in range(3):
        with mx.autograd.record():
            losses = [(net if row < 2 else net[0])(data[row : row + 1]).square() for row in rows]
        mx.autograd.backward(losses)
        if step == 1:
            net[0].bias.set_data(mx.nd.full(3, seed))
        trainer.step(4, ignore_stale_grad=True)
    return {name: parameter.data() for name, parameter in net.collect_params().items()}


@check
def a_gluon_trainer_learns_as_one_process_does(kv, _):
    ours = gluon_training([2 * kv.rank, 2 * kv.rank + 1], kv.rank, "dist_sync")
    assert_alike(ours)
    assert_same_values(ours, gluon_training(range(4), 0, None), 1e-5)


@check
def a_lazy_update_reaches_the_rows_of_all_workers(kv, _):
    """Worker 0's row has a gradient of 0, and still decays."""
    settings, expected = {"learning_rate": 0.1, "wd": 0.5, "rescale_grad": 1}, [[0.95], [0.85], [1]]
    index = mx.nd.array([kv.rank])
    (layer := mx.gluon.nn.Embedding(3, 1, sparse_grad=True)).initialize(mx.init.One())
    trainer = mx.gluon.Trainer(layer.collect_params(), "sgd", settings, kvstore=kv)
    with mx.autograd.record():
        loss = layer(index) * kv.rank
    loss.backward()
    trainer.step(1)
    np.testing.assert_allclose(layer.weight.data(), expected, rtol=1e-6)

    module = mx.mod.Module(mx.sym.MakeLoss(layer(mx.sym.var("data")) * kv.rank), label_names=None)
    batches = mx.io.NDArrayIter(index)
    module.fit(
        batches,
        None,
        "loss",
        None,
        None,
        kv,
        "sgd",
        settings,
        initializer=mx.init.One(),
        num_epoch=1,
    )
    np.testing.assert_allclose(module.get_params()[0][layer.weight.name], expected, rtol=1e-6)


@check
def the_store_sums_over_workers(kv, _):
    assert (kv.type, kv.num_workers) == ("dist_sync", 2)
    assert current_options().threads == max(usable_cpus() // 2, 1)
    store, own = mx.kv.create("dist_device_sync"), kv.rank + 1
    out = [mx.nd.zeros((2, 3)), mx.nd.zeros(2**18), mx.nd.zeros(1, dtype="float16")]
    store.broadcast([3, "large", "half"], [x + own for x in out], out)
    assert [x.asnumpy().max() for x in out] == [1, 1, 1]
    pushed = [[x * own, x] for x in out]
    store.pushpull([3, "large", "half"], pushed, out)
    assert [x.asnumpy().min() for x in out] == [5, 5, 5]

    store.set_optimizer(mx.optimizer.SGD(learning_rate=0.5))
    gradient = mx.nd.full((3, 2), own).reshape((2, 3))
    store.push(3, gradient)
    store._barrier()
    store.pull(3, out[0])
    assert (out[0].asnumpy().max(), gradient.asnumpy().max()) == (3.5, own)


@check
def any_integer_is_summed_and_each_device_has_its_own_buckets(kv, _):
    types = "int8", "uint8", "int16", "uint16", "uint32", "uint64", "int16"
    arrays = [np.array([kv.rank + 1, np.iinfo(x).max], x) for x in types]
    (workers := joined()).broadcast(Tensor.of(shared := np.array([kv.rank + 7], "uint16")))
    workers.sum_in_place(list(map(Tensor.of, arrays)))
    assert shared.tolist() == [7]
    assert [x.tolist() for x in arrays] == [[3, np.array(-2).astype(x)] for x in types]
    assert in_buckets(dict.fromkeys(range(4), type_of(shared)), lambda n: n % 2) == [[3, 1], [2, 0]]


@check
def half_batches_teach_what_whole_ones_do(kv, _):
    expected = alone(perceptron())
    for train, store in ((fitted, "dist_sync"), (by_hand, kv)):
        found = train(mine(kv, perceptron()), half(kv), store)
        assert_same_values(found, expected)
        assert_alike(found)
    module = mine(kv, perceptron(), context=[mx.cpu(0), mx.cpu(1)])
    assert_same_values(fitted(module, half(kv), kv), expected)
    module = models.chain(half(kv), seed=kv.rank)
    assert_same_values(fitted(module, half(kv), kv), fitted(models.chain(), table()))

    start = mine(kv, perceptron()).get_params()[0]
    model = mx.model.FeedForward(perceptron(), num_epoch=2, arg_params=start, **models.MOMENTUM)
    model.fit(half(kv), kvstore="dist_sync")
    assert_same_values(model.arg_params, expected)


@check
def the_gpu_runtime_sums_its_own_tensors(kv, _):
    if has_gpu_libraries():
        stand_in = "" if count_gpus() >= kv.num_workers else "triton"
        with mock.patch.dict(os.environ, REFOLD_GPU_AS_CPU=stand_in):
            module = mine(kv, perceptron(), context=mx.gpu(kv.rank))
            found = (fitted, by_hand_in_fit)[kv.rank](module, half(kv), kv)
        assert_same_values(found, alone(perceptron()))


@check
def a_budget_holds_though_the_plans_differ(kv, _):
    def within(budget):
        with refold.options(memory=budget, threads=1 + kv.rank):
            return mine(kv, models.deep(), 3, 24, 24)

    with pytest.raises(refold.BudgetError) as error:
        fitted(within(1), half(kv, 3, 24, 24), kv)
    smallest, expected = error.value.smallest_bytes, alone(models.deep(), 3, 24, 24)
    for budget in (smallest, "keep" if kv.rank else smallest):
        module = within(budget)
        assert_same_values(fitted(module, half(kv, 3, 24, 24), kv), expected)
        sums = [step.slices for step in module.plan.steps if step.nodes == ("kvstore",)]
        assert sums == [1, 1]  # its beginning and its end
        assert not module._store.gradients
        if budget != "keep":
            assert module.plan.streamed
            assert module.plan.peak_bytes <= budget


@check
def gradients_need_not_all_exist_at_once(kv, _):
    module, expected = mine(kv, models.wide(), 576), alone(models.wide(), 576)
    assert_same_values(fitted(module, half(kv, 576), kv), expected)
    assert sum(step.nodes == ("kvstore",) for step in module.plan.steps) == 2 * 9
    assert 2**20 <= module.plan.arena_bytes < 4 * 2**20  # one travels, and one is being made

    module = mine(kv, models.wide(), 576)  # one worker's sums are in its step, and one's are not
    assert_same_values((fitted, by_hand_in_fit)[kv.rank](module, half(kv, 576), kv), expected)


def by_hand_in_fit(module, batches, kv):
    return fitted(module, batches, kv, monitor=mx.mon.Monitor(100, pattern="none"))


@check
def workers_may_be_in_different_buckets(kv, _):
    batches = sentences([3, 2, 2, 4]), sentences([2, 3, 2, 2], seed=1)
    found = fitted(models.bucketed(), batches[kv.rank], kv, epochs=1)

    module = models.bucketed()
    indices = {name: index for index, name in enumerate(module.get_params()[0])}
    names = dict(enumerate(indices))
    optimizer = mx.optimizer.SGD(rescale_grad=1 / 8, param_idx2name=names, **models.MOMENTUM)
    update = mx.optimizer.get_updater(optimizer)
    for pair in zip(*batches, strict=True):
        totals = {}
        for batch in pair:
            module.forward_backward(batch)
            group = module._curr_module._exec_group
            for name, (gradient,) in zip(group.param_names, group.grad_arrays, strict=True):
                totals[name] = totals.get(name, 0) + gradient
        for name, total in totals.items():
            update(indices[name], total, module._default._store.arguments[name])
    assert_same_values(found, values(module))


@check
def a_chain_that_is_half_updated_is_not_saved(kv, folder):
    module = models.chain(half(kv))
    module.init_optimizer(kv)
    module.forward_backward(half(kv).next())
    module._modules[1]._optimizer.set_learning_rate(kv.rank)
    with pytest.raises(refold.Error, match="out of step"):
        module.update()
    with pytest.raises(refold.Error, match="middle of an update"):
        module.save_params(folder / "chain.params")


@check
def new_values_and_statistics_come_from_worker_0(kv, _):
    module = mine(kv, convnet(1), 3, 4, 4)
    module.set_params({}, {"bn0_moving_mean": mx.nd.full(4, 7 + kv.rank)}, allow_missing=True)
    module.init_optimizer(kv)
    assert values(module)["bn0_moving_mean"].max() == 7
    assert_alike(values(module))

    module = mine(kv, perceptron())
    fitted(module, half(kv), kv)
    if kv.rank:
        module.init_params(mx.init.One(), force_init=True)
    assert_alike(fitted(module, half(kv)))


@check
def an_epoch_ends_with_the_shortest_shard(kv, folder):
    batches = mx.io.NDArrayIter(*samples(17, 4), 4, num_parts=2, part_index=kv.rank)
    logger, log = logging.Logger("fit"), logging.handlers.BufferingHandler(100)
    logger.addHandler(log)
    module = mine(kv, perceptron(), logger=logger)
    save = mx.callback.module_checkpoint(module, folder / "model", save_optimizer_states=True)
    found = fitted(module, batches, kv, epoch_end_callback=save)
    assert module._optimizer.num_update == 4
    said = [record.getMessage() for record in log.buffer]
    assert ("Epoch[1] ends after 2 batches, since worker 1 has no more" in said) == (not kv.rank)
    assert_same_values(mx.model.load_params(folder / "model", 2)[0], found, 0)  # both wrote it
    with pytest.raises(refold.Error, match="no batch in epoch 0"):
        module.fit(models.Batches(list(batches) * kv.rank), num_epoch=1)


@check
def disagreements_are_named_and_harm_nothing(kv, _):
    def head(classes, name="fc"):
        x = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=classes, name=name)
        return mine(kv, mx.sym.SoftmaxOutput(x, name="softmax"))

    with pytest.raises(refold.Error, match=r"'fc_weight'.*3,4.* worker 0.*4,4.* worker 1"):
        head(3 + kv.rank).init_optimizer(kv)
    with pytest.raises(refold.Error, match=r"'fc0_weight'.*missing in worker 1"):
        head(3, f"fc{kv.rank}").init_optimizer(kv)
    rate = {"learning_rate": 1 + kv.rank}
    with pytest.raises(refold.Error, match=r"0 is .*learning_rate=1,.* 1 is .*learning_rate=2,"):
        head(3).fit(half(kv), num_epoch=1, kvstore=kv, optimizer_params=rate)
    module = head(3)
    module.init_optimizer(kv)
    module.forward_backward(half(kv).next())
    module._optimizer.set_lr_mult({"fc_bias": kv.rank})
    with pytest.raises(refold.Error, match="lr_mult"):
        module.update()
    module._optimizer.set_lr_mult({})
    with pytest.raises(refold.Error, match="worker 0 is at a barrier, but worker 1 is updating"):
        (kv.barrier, module.update)[kv.rank]()
    with pytest.raises(refold.Error, match="key 'a'"):
        kv.init("ab"[kv.rank], mx.nd.ones(1))
    module.update()
    assert_alike(values(module))


@check
def a_worker_that_fails_in_a_step_releases_the_other(kv, folder):
    """It comes last, since the workers part for good. They stay alive until both have."""
    module = mine(kv, perceptron())
    before = fitted(module, half(kv), kv)
    failure = mock.patch.object(Workers, "begin_sum", side_effect=KeyboardInterrupt)
    raised = (refold.Error, KeyboardInterrupt)[kv.rank]
    with failure if kv.rank else nullcontext(), pytest.raises(raised):
        fitted(module, half(kv))
    (folder / f"parted-{kv.rank}").touch()
    while not (folder / f"parted-{1 - kv.rank}").exists():
        time.sleep(0.01)
    assert_same_values(values(module), before, 0)
    with pytest.raises(refold.Error, match=("lost the others", "left the others")[kv.rank]):
        kv.barrier()


if __name__ == "__main__":
    folder, store = Path(sys.argv[1]), mx.kv.create("dist_sync")
    for name in sys.argv[2:] or CHECKS:
        report = folder / f"{name}.{store.rank}"
        try:
            CHECKS[name](store, folder)
        except BaseException:
            report.write_text(traceback.format_exc())
            raise
        report.write_text("")
