import random

import numpy as np
import pytest
from mx.networks import assert_same_values, values

import refold
from refold import mx


def run(cell, params, data, layout="NTC"):
    output, _ = cell.unroll(data.shape[layout.index("T")], mx.sym.var("data"), None, layout, True)
    if not params:
        rng, shapes = np.random.default_rng(0), output.infer_shape(data=data.shape)[0]
        named = zip(output.list_arguments(), shapes, strict=True)
        params |= {name: mx.nd.array(rng.normal(size=s) / 2) for name, s in named if name != "data"}
    return output.bind(mx.cpu(), params | {"data": data}).forward()[0].asnumpy()


DATA = mx.nd.array(np.random.default_rng(1).normal(size=(2, 2, 3)))


def test_lstm_follows_its_equations():
    params = {}
    found = run(mx.rnn.LSTMCell(4), params, DATA)
    p = {name.removeprefix("lstm_"): array.asnumpy() for name, array in params.items()}
    h = c = np.zeros((2, 4))
    for t in range(2):
        z = DATA.asnumpy()[:, t] @ p["i2h_weight"].T + h @ p["h2h_weight"].T
        i, f, g, o = np.split(z + p["i2h_bias"] + p["h2h_bias"], 4, axis=1)
        c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        h = np.tanh(c) / (1 + np.exp(-o))
        np.testing.assert_allclose(found[:, t], h, atol=1e-5)


@pytest.mark.parametrize(
    ("mode", "layers", "both", "layout"),
    [("lstm", 1, True, "NTC"), ("gru", 2, False, "TNC"), ("rnn_relu", 2, True, "NTC")],
)
def test_fused_and_plain_cells_share_checkpoints(tmp_path, mode, layers, both, layout):
    fused, params = mx.rnn.FusedRNNCell(2, layers, mode, both), {}
    expected = run(fused, params, DATA, layout)
    mx.rnn.do_rnn_checkpoint(fused, tmp_path / "m")(0, mx.sym.var("data"), params, {})
    for cell in (fused.unfuse(), fused):
        _, loaded, _ = mx.rnn.load_rnn_checkpoint(cell, tmp_path / "m", 1)
        np.testing.assert_allclose(run(cell, loaded, DATA, layout), expected, atol=1e-5)


def test_modifiers_outside_training():
    params = {}
    plain = run(mx.rnn.RNNCell(3), params, DATA)
    stack = mx.rnn.SequentialRNNCell()
    stack.add(mx.rnn.DropoutCell(0.5))
    stack.add(mx.rnn.ResidualCell(mx.rnn.ZoneoutCell(mx.rnn.RNNCell(3), 0.5, 0.5)))
    np.testing.assert_allclose(run(stack, params, DATA), plain + DATA.asnumpy(), atol=1e-6)


def test_forget_gates_start_open():
    fused = mx.rnn.FusedRNNCell(2, forget_bias=3)
    module = mx.mod.Module(fused.unroll(2, mx.sym.var("data"))[0], label_names=None)
    module.bind([("data", DATA.shape)])
    module.init_params(mx.init.Constant(7))
    parts = fused.unpack_weights(module.get_params()[0])
    means = [
        parts[f"lstm_l0_i2h_{name}"].asnumpy().mean() for name in ("f_bias", "o_bias", "c_weight")
    ]
    assert means == [3, 0, 7]


def test_sentences_are_encoded_padded_and_shifted():
    coded, vocab = mx.rnn.encode_sentences([["a", "b"], ["b"], ["c", "a", "b"]], invalid_label=0)
    assert (coded, vocab["\n"]) == ([[1, 2], [2], [3, 1, 2]], 0)
    with pytest.raises(refold.Error, match="no word 'z'"):
        mx.rnn.encode_sentences([["z"]], vocab)
    (batch,) = mx.rnn.BucketSentenceIter(coded, 2, [2, 3], invalid_label=0)
    rows = sorted(np.hstack([batch.data[0], batch.label[0]]).tolist())
    assert (batch.bucket_key, rows) == (2, [[1, 2, 2, 0], [2, 0, 0, 0]])


def language_model(length):
    words = mx.sym.Embedding(mx.sym.var("data"), input_dim=6, output_dim=3, name="embed")
    outputs, _ = mx.rnn.GRUCell(4).unroll(length, words, merge_outputs=True)
    scores = mx.sym.FullyConnected(outputs.reshape((-1, 4)), num_hidden=6)
    label = mx.sym.var("softmax_label").reshape((-1,))
    return mx.sym.SoftmaxOutput(scores, label, name="softmax"), ["data"], ["softmax_label"]


def started_buckets():
    for seed in (random.seed, np.random.seed, mx.random.seed):
        seed(0)
    batches = mx.rnn.BucketSentenceIter([[1, 2], [3, 4, 5]] * 4, 2, invalid_label=0)
    module = mx.mod.BucketingModule(language_model, batches.default_bucket_key)
    module.bind(batches.provide_data, batches.provide_label)
    module.init_params(mx.init.Xavier())
    module.init_optimizer(optimizer="adam", optimizer_params={"learning_rate": 0.05})
    return module, batches


def test_buckets_share_parameters_optimizer_and_arena(tmp_path):
    by_hand, batches = started_buckets()
    for batch in batches:
        by_hand.forward_backward(batch)
        by_hand.update()
    module, batches = started_buckets()
    module.fit(batches, num_epoch=1, eval_metric=mx.metric.Perplexity(0))
    assert_same_values(values(module), values(by_hand), 1e-4)
    executors = [bucket._exec_group.execs[0] for bucket in module._buckets.values()]
    (arena,) = {executor._arena for executor in executors}
    assert len(executors) == 2
    assert arena.block.size == max(executor.plan.arena_bytes for executor in executors)

    module.save_checkpoint(tmp_path / "m", 1)
    loaded = mx.mod.BucketingModule.load(tmp_path / "m", 1, language_model, 3)
    loaded.bind(batches.provide_data, for_training=False)
    batch = next(batch for batch in batches if batch.bucket_key == 2)
    module.forward(batch, is_train=False)
    loaded.forward(mx.io.DataBatch(batch.data, bucket_key=2, provide_data=batch.provide_data))
    np.testing.assert_array_equal(loaded.get_outputs()[0], module.get_outputs()[0])


def test_backward_survives_another_bucket_using_the_arena():
    module, batches = started_buckets()
    by_length = {batch.bucket_key: batch for batch in batches}
    gradients = []
    for interloper in (None, by_length[3]):
        module.forward(by_length[2])
        if interloper:
            module.forward(interloper)
        module.switch_bucket(2, by_length[2].provide_data, by_length[2].provide_label)
        module.backward()
        gradients.append(module._curr_module._exec_group.grad_arrays[0][0].asnumpy())
    np.testing.assert_array_equal(*gradients)
