"""GluonNLP's language models and BERT train on made-up words."""

import common
import gluonnlp as nlp
import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd

WORDS = 40


def corpus():
    words = [f"w{number}" for number in np.random.randint(0, WORDS, 200)]
    return words, nlp.Vocab(nlp.data.count_tokens(words))


def train_language_model(net, words, vocabulary):
    net.initialize()
    net(nd.zeros((5, 4)))
    common.fill(net)
    net.hybridize(static_alloc=True)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 2})
    criterion, losses = gluon.loss.SoftmaxCrossEntropyLoss(), []
    state = net.begin_state(batch_size=4, func=nd.zeros)
    for x, y in nlp.data.batchify.CorpusBPTTBatchify(vocabulary, 5, 4, last_batch="discard")(words):
        with autograd.record():
            scores, state, *_ = net(x, detached(state))
            loss = criterion(scores.reshape((-3, -1)), y.reshape((-1,))).mean()
        loss.backward()
        gluon.utils.clip_global_norm([p.grad() for p in net.collect_params().values()], 0.25)
        trainer.step(1)
        losses.append(loss.asscalar())
    return losses


def detached(state):
    return [detached(part) for part in state] if isinstance(state, list) else state.detach()


def language_model():
    """A tied LSTM, which then writes by beam search."""
    words, vocabulary = corpus()
    net = nlp.model.train.StandardRNN("lstm", len(vocabulary), 16, 16, 2, 0, tie_weights=True)
    losses = train_language_model(net, words, vocabulary)

    def decoder(inputs, state):
        scores, state, *_ = net(inputs.expand_dims(0), state)
        return scores[0], state

    decoder.state_info = net.state_info
    net.hybridize(False)
    search = nlp.model.BeamSearchSampler(3, decoder, vocabulary["<eos>"], max_length=5)
    samples, scores, _ = search(nd.array([5, 6]), net.begin_state(batch_size=2, func=nd.zeros))
    return {"losses": losses, "scores": scores.asnumpy(), "rows": samples.asnumpy()}


def weight_dropped():
    """AWD-LSTM. Its rate is too small to drop anything, so that two runs agree."""
    words, vocabulary = corpus()
    rates = {"dropout": 0, "weight_drop": 1e-12, "drop_h": 0, "drop_i": 0, "drop_e": 1e-12}
    net = nlp.model.train.AWDRNN("lstm", len(vocabulary), 8, 16, 2, tie_weights=True, **rates)
    return {"losses": train_language_model(net, words, vocabulary)}


def bert():
    """Both losses of pretraining, on padded batches of several lengths from worker processes."""
    sizes = {"units": 16, "hidden_size": 32, "max_length": 16, "num_heads": 2, "num_layers": 2}
    encoder = nlp.model.BERTEncoder(**sizes, dropout=0)
    net = nlp.model.BERTModel(encoder, WORDS, 2, units=16, embed_size=16)
    rows = [np.random.randint(1, WORDS, np.random.randint(5, 13)) for _ in range(24)]
    examples = [(row, row % 2, len(row), np.array([1, 3]), row[[1, 3]], row[0] % 2) for row in rows]
    pad, stack = nlp.data.batchify.Pad(pad_val=0, dtype="float32"), nlp.data.batchify.Stack("f4")
    collate = nlp.data.batchify.Tuple(pad, pad, stack, stack, stack, stack)
    batches = nlp.data.ShardedDataLoader(examples, 4, batchify_fn=collate, num_workers=1)
    net.initialize(mx.init.Normal())
    net(*collate(examples[:4])[:4])
    common.fill(net)
    net.hybridize(static_alloc=True)
    trainer = gluon.Trainer(net.collect_params(), "bertadam", {"learning_rate": 0.01, "wd": 0.01})
    criterion, losses = gluon.loss.SoftmaxCELoss(), []
    for batch in batches:
        *inputs, hidden_words, is_next = (part.as_in_context(mx.cpu()) for part in batch)
        with autograd.record():
            _, _, next_scores, word_scores = net(*inputs)
            loss = criterion(word_scores, hidden_words) + criterion(next_scores, is_next)
        loss.backward()
        trainer.allreduce_grads()
        nlp.utils.clip_grad_global_norm(net.collect_params().values(), 1)
        trainer.update(4)
        losses.append(loss.mean().asscalar())
    return {"losses": losses}


if __name__ == "__main__":
    common.main(language_model, weight_dropped, bert)
