"""A Module on several contexts."""

import logging

import numpy as np
import pytest
from mx.networks import assert_same_values, convnet, perceptron, samples, started, values
from mx.parallel.models import bucketed, by_hand, chain, fitted, sentences, table

import refold
from refold import mx
from refold.runtime.devices import has_gpu_libraries

S = mx.sym
TWO = [mx.cpu(0), mx.cpu(1)]


@pytest.fixture(params=["cpu cpu cpu", "cpu gpu cpu", "gpu gpu cpu"])
def three(request, monkeypatch):
    """Contexts. Under Triton's interpreter, each GPU has memory of its own."""
    if "gpu" in request.param:
        if not has_gpu_libraries():
            pytest.skip("needs Triton, which is for Linux")
        monkeypatch.setenv("REFOLD_GPU_AS_CPU", "triton")
    return [mx.Context(kind, number) for number, kind in enumerate(request.param.split())]


def batch_of(*arrays, label=None):
    return mx.io.DataBatch([mx.nd.array(x) for x in arrays], label and [mx.nd.array(label)])


@pytest.mark.parametrize("train", [fitted, by_hand])
def test_shares_of_a_batch_teach_what_the_whole_does(three, train):
    module = started(perceptron(), table(), context=three, work_load_list=[2, 1, 1])
    whole = started(perceptron(), table())
    assert_same_values(train(module, table()), train(whole, table()))
    group = module._exec_group
    assert [len(part) for part in module.get_outputs(merge_multi_context=False)[0]] == [4, 2, 2]
    assert module.output_shapes == whole.output_shapes
    for copies in group.param_arrays:
        assert [array.context for array in copies] == three
        np.testing.assert_array_equal(copies[0], copies[2])
    np.testing.assert_allclose(module.predict(table()), whole.predict(table()), 1e-5)
    assert module.score(table(), "ce")[0][1] == pytest.approx(whole.score(table(), "ce")[0][1])


def test_a_batch_may_have_fewer_samples_than_there_are_contexts(three):
    data, labels = samples(8, 4)
    batches = [batch_of(data[:n], label=list(labels[:n])) for n in (1, 8, 2)]
    results = []
    for settings in ({"context": three, "work_load_list": [1, 4, 4]}, {}):
        module = mx.mod.Module(perceptron(), **settings)
        module.bind([("data", (1, 4))], [("softmax_label", (1,))], grad_req="add")
        mx.random.seed(0)
        module.init_params(mx.init.Xavier())
        module.init_optimizer()
        for batch in batches:
            module.forward_backward(batch)
        module.update()
        module.update()
        results.append(values(module))
    assert_same_values(*results)


def test_each_context_has_its_own_gradients_and_statistics():
    net = S.MakeLoss(S.BatchNorm(S.var("data"), momentum=0.5, name="bn"))
    module = mx.mod.Module(net, label_names=None, context=TWO, work_load_list=[2, 3])
    batches = mx.io.NDArrayIter(np.array([[0], [4], [10], [10], [10]]), batch_size=5)
    module.bind(batches.provide_data)
    module.init_params()
    module.forward_backward(batches.next())
    group = module._exec_group
    np.testing.assert_allclose(module.get_outputs()[0].asnumpy()[:, 0], [-1, 1, 0, 0, 0], atol=1e-3)
    assert [array.asscalar() for array in group.grad_arrays[1]] == [2, 3]
    assert [array.asscalar() for array in group.aux_arrays[0]] == [1, 5]
    assert values(module)["bn_moving_mean"] == 3

    batches.reset()
    module.fit(batches, num_epoch=1, eval_metric="loss")
    assert [array.asscalar() for array in group.aux_arrays[0]] == [4.5, 4.5]
    module.bind(batches.provide_data, force_rebind=True)
    assert [array.asscalar() for array in module._exec_group.aux_arrays[0]] == [4.5, 4.5]


def test_inputs_heads_and_states_are_cut_along_their_batch_axis(three):
    def run(**settings):
        net = S.broadcast_mul(S.var("data") * S.var("state"), S.var("scale"))
        module = mx.mod.Module(net, ["data", "scale"], None, state_names=["state"], **settings)
        descs = [("data", (2, 5, 3), "f4", "TNC"), ("scale", (1, 1, 3), "f4", "C")]
        module.bind([mx.io.DataDesc(*desc) for desc in descs], inputs_need_grad=True)
        module.init_params()
        data, state, head = np.random.default_rng(0).normal(size=(3, 2, 5, 3))
        module.set_states([mx.nd.array(state)])
        module.set_states(module.get_states(merge_multi_context=False))
        module.forward(batch_of(data, [[[1, 2, 3]]]))
        module.backward(mx.nd.array(head))
        return [*module.get_outputs(), *module.get_input_grads(), *module.get_states()]

    for split, whole in zip(run(context=three), run(), strict=True):
        np.testing.assert_allclose(split, whole, 1e-5)


@pytest.mark.parametrize("model", [bucketed, chain])
def test_buckets_and_chains_split_their_batches(model):
    batches = sentences([3, 2, 3]) if model is bucketed else table()
    module = model(context=TWO, work_load_list=[1, 3])
    assert_same_values(fitted(module, batches), fitted(model(), batches))
    first, second = module.get_outputs(merge_multi_context=False)[0]
    assert 3 * len(first) == len(second)


def test_batches_may_come_already_split():
    data, labels = samples(8, 4)
    parts = [batch_of(data[rows], label=list(labels[rows])) for rows in (slice(4), slice(4, 8))]
    module, metric = started(perceptron(), table(), context=TWO), mx.metric.CrossEntropy()
    module.forward(parts)
    module.update_metric(metric, [part.label for part in parts], pre_sliced=True)
    whole = started(perceptron(), table()).score(mx.io.NDArrayIter(data, labels, 8), "ce")
    assert metric.get()[1] == pytest.approx(whole[0][1])


def test_a_shared_module_sees_every_update(three):
    module = started(perceptron(), table(), context=three)
    predictor = mx.mod.Module(perceptron(), context=three[:2])
    predictor.bind([("data", (8, 4))], for_training=False, shared_module=module)
    whole = started(perceptron(), table())
    for _ in range(2):
        np.testing.assert_allclose(predictor.predict(table()), whole.predict(table()), 1e-4)
        fitted(module, table()), fitted(whole, table())


@pytest.mark.parametrize(
    ("body", "shapes", "parts"),
    [
        (lambda x: x.reshape((4, 2, 3)).flatten(), {}, 2),  # written for one context's share
        (lambda x: x.reshape((8, 2, 3)).flatten(), {}, 1),
        (lambda x: x.reshape((8, -1)), {}, 1),
        (lambda x: S.dot(x, S.var("table")), {"table": (6, 6)}, 1),
    ],
)
def test_a_batch_that_cannot_be_split_runs_whole(body, shapes, parts, caplog):
    net = S.FullyConnected(body(S.var("data")), num_hidden=3, name="fc")
    module = mx.mod.Module(net, ["data", *shapes], None, context=TWO)
    with caplog.at_level(logging.WARNING):
        module.bind([("data", (8, 6)), *shapes.items()])
    module.init_params()
    assert module.output_shapes == [("fc_output", (8, 3))]
    assert values(module)["fc_weight"].shape == (3, 6)
    assert len(module.get_outputs(merge_multi_context=False)[0]) == parts
    assert ("runs whole on the first context" in caplog.text) == (parts == 1)


def held_bytes(module):
    """Of all the arrays and arenas that a module has made."""
    arrays = list(module._updater.states.values())
    for store in module._replicas.stores:
        for group in (store.arguments, store.states, store.gradients, store._buffers):
            arrays += group.values()
    arenas = sum(store.arena.block.size for store in module._replicas.stores)
    return arenas + sum({id(x._storage): x._type.nbytes for x in arrays}.values())


@pytest.mark.parametrize("request_kind", ["write", "add"])
@pytest.mark.parametrize("sizes", [(8, 1), (1, 8), (8, 1, 8), (8, 8, 1)])
def test_an_update_uses_the_last_gradients_whatever_ran_since(sizes, request_kind):
    """The last batch only predicts. One of a single sample leaves a context idle."""
    data, labels = samples(8, 4)
    *learnt, predicted = [batch_of(data[:n], label=list(labels[:n])) for n in sizes]

    def updated(context):
        module = mx.mod.Module(perceptron(), context=context)
        module.bind(table().provide_data, table().provide_label, grad_req=request_kind)
        mx.random.seed(1)
        module.init_params(mx.init.Xavier())
        module.init_optimizer()
        for batch in learnt:
            module.forward_backward(batch)
        module.forward(predicted, is_train=False)
        module.update()
        return values(module)

    assert_same_values(updated(TWO), updated(mx.cpu()))


def test_a_network_that_pairs_samples_runs_whole(caplog):
    module = mx.mod.Module(
        S.dot(S.var("data"), S.var("data"), transpose_b=True), label_names=None, context=TWO
    )
    module.bind([("data", (4, 3))])
    assert module.output_shapes[0][1] == (4, 4)
    assert "pairs the samples" in caplog.text


def pictures():
    return mx.io.NDArrayIter(*samples(10, 3, 16, 16), 5)


def within(budget, context):
    with refold.options(memory=budget):
        return started(convnet(3, 8), pictures(), context=context)


def smallest_budget(context, cause):
    refused = within(1, context)
    before = values(refused)
    with pytest.raises(refold.BudgetError, match=cause) as error:
        fitted(refused, pictures())
    assert_same_values(values(refused), before, 0)
    return error.value.smallest_bytes


def test_one_budget_covers_the_contexts_of_one_memory():
    roomy = within("keep", TWO)
    expected = fitted(roomy, pictures())
    module = within(budget := roomy.plan.peak_bytes * 19 // 20, TWO)
    assert_same_values(fitted(module, pictures()), expected, 1e-4)
    assert len(module.get_outputs(merge_multi_context=False)[0]) == 2
    assert module.plan.peak_bytes <= budget
    settings = 1024  # the optimizer's numbers
    assert held_bytes(module) <= module.plan.peak_bytes <= held_bytes(module) + settings


def test_a_budget_that_fits_one_cpu_context_fits_several(caplog):
    budget = smallest_budget(mx.cpu(), "does not fit")
    module = within(budget, TWO)
    assert "too small to divide" in caplog.text
    assert_same_values(fitted(module, pictures()), fitted(within(budget, mx.cpu()), pictures()), 0)


def test_a_refusal_names_the_budget_that_the_contexts_of_a_gpu_need(gpu):
    module = within(budget := smallest_budget([gpu, gpu], "2 contexts"), [gpu, gpu])
    fitted(module, pictures(), epochs=1)
    assert module.plan.peak_bytes <= budget


def test_loaded_states_move_to_the_gpu(gpu, tmp_path):
    first = started(perceptron(), table())
    fitted(first, table(), epochs=1)
    first.save_checkpoint(tmp_path / "model", 1, save_optimizer_states=True)
    resumed = mx.mod.Module.load(tmp_path / "model", 1, True, context=gpu)
    assert_same_values(fitted(resumed, table(), epochs=1), fitted(first, table(), epochs=1))


def test_mistakes_are_named():
    for loads in ([1], [1, -1], [0, 0], "ab", 2):
        with pytest.raises(refold.Error, match=r"work_load_list .* each of the 2 contexts"):
            mx.mod.Module(perceptron(), context=TWO, work_load_list=loads)
    with pytest.raises(refold.Error, match="at least one context"):
        mx.mod.Module(perceptron(), context=[])
    module = started(perceptron(), table(), context=TWO)
    with pytest.raises(refold.Error, match="parameter 'fc1_weight'"):
        module.forward(batch_of(np.ones((8, 7))))
