"""Hybridized blocks and buckets serve sizes that keep changing from a few plans."""

import numpy as np
import pytest

import refold
from refold import mx
from refold.compiler import function
from refold.extents.families import MOST_EXACT, PATIENCE
from refold.mx import gluon


@pytest.fixture
def plans(monkeypatch):
    """A list that gains an item for each step that is planned."""
    made, plan = [], function.recall_or_plan
    monkeypatch.setattr(function, "recall_or_plan", lambda *given: made.append(0) or plan(*given))
    return made


class Tagger(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = gluon.nn.Dense(4, flatten=False), gluon.nn.BatchNorm(axis=2)
        self.layer = gluon.rnn.GRU(3, layout="NTC", bidirectional=True, input_size=4)

    def hybrid_forward(self, F, x):
        y = self.layer(self.norm(self.dense(x)))
        return F.softmax(y, axis=1), F.mean(y, axis=1)


def twins():
    found = []
    for _ in range(2):
        mx.random.seed(0)
        (net := Tagger()).initialize(mx.init.Normal(0.5))
        net(mx.nd.ones((2, 2, 5)))
        found.append(net)
    return found


def trained(net, batches, uses_both):
    with mx.autograd.record():
        outputs = [net(x) for x in batches]
        losses = [(y * y).sum() + (mean.sum() if uses_both else 0) for y, mean in outputs]
    mx.autograd.backward(losses)
    parameters = net.collect_params().values()
    found = [y for pair in outputs for y in pair] + [x.grad for x in batches]
    found += [x.data() if x.grad_req == "null" else x.grad() for x in parameters]
    return [x.asnumpy() for x in found]


@pytest.mark.parametrize("memory", ["auto", "4MiB"])
def test_a_hybridized_block_takes_any_length(plans, memory):
    plain, hybrid = twins()
    hybrid.hybridize()
    count = 0
    for lengths, uses_both in ((67, 90), True), ((5,), True), ((128, 31), False):
        batches = [mx.nd.random.normal(shape=(2, length, 5)) for length in lengths]
        for x in batches:
            x.attach_grad()
        expected, before = trained(plain, batches, uses_both), len(plans)
        with refold.options(memory=memory):
            actual = trained(hybrid, batches, uses_both)
        count += len(plans) - before
        for ours, theirs in zip(actual, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)
    assert memory != "auto" or count == 2  # one for each set of outputs that is used


def language_model(length):
    words = mx.sym.Embedding(mx.sym.var("data"), input_dim=9, output_dim=4, name="table")
    cell = mx.rnn.FusedRNNCell(4, mode="lstm", prefix="lstm_")
    states, _ = cell.unroll(length, words, merge_outputs=True)
    scores = mx.sym.FullyConnected(states.reshape((-1, 4)), num_hidden=9, name="head")
    labels = mx.sym.var("softmax_label").reshape((-1,))
    head = mx.sym.SoftmaxOutput(
        scores, labels, use_ignore=True, ignore_label=0, normalization="valid"
    )
    return head, ["data"], ["softmax_label"]


def batch_of(length):
    words, labels = (mx.nd.random.randint(0, 9, (3, length)).astype("float32") for _ in range(2))
    shapes = [("data", words.shape)], [("softmax_label", words.shape)]
    return mx.io.DataBatch([words], [labels], 0, None, length, *shapes)


def bucketing(longest):
    module = mx.mod.BucketingModule(language_model, longest)
    module.bind([("data", (3, longest))], [("softmax_label", (3, longest))])
    module.init_params(mx.init.Normal(0.5))
    module.init_optimizer(optimizer_params={"learning_rate": 1})
    return module


def test_buckets_share_a_plan_and_learn_as_they_would_apart(plans, monkeypatch):
    lengths, found = (30, 10, 20, 15, 25, 9, 20, 12), []
    for shares in True, False:
        monkeypatch.setattr("refold.mx.executor.can_be_shared", lambda *_: shares)  # noqa: B023
        mx.random.seed(0)
        module, before, outputs = bucketing(30), len(plans), []
        for length in lengths:
            module.forward_backward(batch_of(length))
            module.update()
            outputs.append(module.get_outputs()[0].asnumpy())
        assert len(plans) - before == (MOST_EXACT + 1 if shares else len(set(lengths)))
        found.append([*outputs, *[x.asnumpy() for x in module.get_params()[0].values()]])
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)


def test_a_bucket_that_stays_gets_a_plan_of_its_own():
    module, peaks = bucketing(300), []
    for length in 300, 20, *[10] * (PATIENCE + 3):
        module.forward(batch_of(length), is_train=False)
        peaks.append(module.plan.peak_bytes)
    assert peaks[-1] < peaks[1] < peaks[2]
