"""The models and the training loop of Dive into Deep Learning, on made-up data."""

import mxnet as mx
import numpy as onp
from common import made_up, main
from d2l import mxnet as d2l
from mxnet import autograd, gluon, np, npx

npx.set_np()


class ByShape(mx.init.Initializer):
    def _init_weight(self, name, array):
        array[:] = drawn("weight", *array.shape)


def drawn(name, *shape):
    return np.array(made_up(name, shape))


def integers(limit, *shape):
    return np.array(onp.random.randint(0, limit, shape), dtype="float32")


class Data(d2l.DataModule):
    batch_size = 4

    def __init__(self, *arrays):
        self.arrays = arrays

    def get_dataloader(self, train):
        return self.get_tensorloader(self.arrays, False)


def fitted(model, data, **settings):
    """Returns the points that the book would plot."""
    model.initialize(ByShape(), force_reinit=True)
    model.board.display = False
    d2l.Trainer(max_epochs=2, **settings).fit(model, data)
    return {"losses": [float(point.y) for line in model.board.data.values() for point in line]}


def regression():
    model, x = d2l.LinearRegressionScratch(3, lr=0.5), drawn("x", 16, 3)
    model.w[:] = drawn("w", 3, 1)
    return fitted(model, Data(x, x.sum(axis=1, keepdims=True) + 1))


def lenet():
    return fitted(d2l.LeNet(), Data(drawn("x", 16, 1, 28, 28), integers(10, 16)))


def language_model():
    model, text = d2l.RNNLM(d2l.GRU(8, 2), vocab_size=5, lr=1), integers(5, 16, 7)
    result = fitted(model, Data(text[:, :-1], text[:, 1:]), gradient_clip_val=0.05)
    return result | {"text": model.predict("abc", 6, d2l.Vocab(list("abcd")))}


def bert():
    net, losses = d2l.BERTModel(20, 8, 12, num_heads=2, num_blks=2, dropout=0, max_len=9), []
    net.initialize(ByShape())
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
    inputs = integers(20, 4, 9), integers(2, 4, 9), integers(5, 4) + 4, integers(4, 4, 2)
    shards = [[x] for x in (*inputs, np.ones((4, 2)), integers(20, 4, 2), integers(2, 4))]
    for _ in range(3):
        with autograd.record():
            *_, (loss,) = d2l._get_batch_loss_bert(net, gluon.loss.SoftmaxCELoss(), 20, *shards)
        loss.backward()
        trainer.step(1)
        losses.append(float(loss))
    return {"losses": losses}


def detection():
    anchors = d2l.multibox_prior(np.zeros((1, 3, 3, 3)), [0.3, 0.6], [1, 2])
    offsets, _, classes = d2l.multibox_target(anchors, np.array([[[1, 0.1, 0.13, 0.5, 0.62]]]))
    chances = npx.softmax(drawn("chances", 1, 3, anchors.shape[1]), axis=1)
    found = d2l.multibox_detection(chances, offsets, anchors)[0].asnumpy()
    return {"classes": classes.asnumpy(), "found": found[:, 0], "scores": found[:, 1]}


main(regression, lenet, language_model, bert, detection)
