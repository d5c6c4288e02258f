"""Short uses of Gluon 2, for MXNet 2.0 or Refold, under `set_np`.

Each of `RUNS` takes `mx`, and gives arrays or names to compare. Those of `EITHER_WAY` first take
whether to hybridize. MXNet's answers are recorded without.
"""

import tempfile
import zlib
from functools import partial

import gluon_layers
import numpy as np
from gluon_layers import listed


def drawn(mx, name, *shape, scale=0.5):
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-scale, scale, shape)
    return mx.np.array(values, dtype="float32")


def digest(mx, arrays):
    """Each array's class and shape, and three sums of it under random weights."""
    sums = [drawn(mx, "sums", 3, x.size).asnumpy() @ x.asnumpy().ravel() for x in arrays]
    return [repr([(type(x).__name__, x.shape) for x in arrays]), np.array(sums, "float32")]


def fill(mx, block):
    for path, parameter in sorted(block.collect_params().items()):
        if not isinstance(parameter, mx.gluon.Constant):
            parameter.set_data(drawn(mx, path, *parameter.shape) + path.endswith("var"))


def trained_once(mx, hybridized, block, call, *inputs):
    """The parameters' paths, the outputs, and the gradients of the inputs and the parameters."""
    block.initialize()
    block.hybridize(hybridized)
    call(*inputs)
    fill(mx, block)
    for x in inputs:
        x.attach_grad()
    with mx.autograd.record():
        outputs = listed(call(*inputs))
        total = sum((y * drawn(mx, "head", *y.shape)).sum() for y in outputs)
    total.backward()
    paths, parameters = zip(*sorted(block.collect_params().items()) or [("", None)], strict=True)
    held = [x.data() if x.grad_req == "null" else x.grad() for x in parameters if x]
    return [" ".join(paths), *digest(mx, [*outputs, *[x.grad for x in inputs], *held])]


def made(mx, text):
    known = {"stacked": gluon_layers.stacked, "loss": mx.gluon.loss, "np": mx.np}
    return eval(text, known | vars(mx.gluon.nn) | vars(mx.gluon.rnn))


def layer(hybridized, mx, text, shape):
    block = made(mx, text)
    return trained_once(mx, hybridized, block, block, drawn(mx, "x", *shape))


IMAGE, LINE = gluon_layers.IMAGE, gluon_layers.LINE
# MXNet 2.0 lacks these, or fails on them.
LEFT_OUT = "lambda F", "BatchNormReLU", "InstanceNorm(2", "HybridSequentialRNNCell"
LAYERS = dict(gluon_layers.LAYERS)
LAYERS |= {
    "HybridLambda(lambda x: x * x.shape[1])": LINE,
    "SiLU()": LINE,
    "PixelShuffle2D(2)": IMAGE,
    "stacked(HybridConcatenate(1), Identity(), Conv1D(2, 1))": LINE,
    "DeformableConvolution(2, (3, 3), padding=(1, 1))": IMAGE,
    "InstanceNorm()": IMAGE,
}


def cell(hybridized, mx, text, merge, lengths):
    block, x = made(mx, text), drawn(mx, "x", 2, 3, 4)
    block.infer_shape(0, x[:, 0], False)
    valid = mx.np.array([3, 2]) if lengths else None
    unrolled = partial(block.unroll, 3, merge_outputs=merge, valid_length=valid)
    return trained_once(mx, hybridized, block, unrolled, x)


def loss(hybridized, mx, text, others):
    """`others` has a letter for each further input."""
    block = made(mx, f"loss.{text}")
    like, signs = drawn(mx, "like", 3, 4), mx.np.sign(drawn(mx, "signs", 3, 4))
    given = {"r": like, "p": like + 0.5, "s": signs, "n": (like + 1) * 2, "-": None}
    given |= {"c": mx.np.array([1, 3, 0]), "w": mx.np.array([[1], [0.5], [2]])}
    given |= {"v": mx.np.array([[1, 2, 3, 0.5]]), "y": mx.np.array([1, -1, -1])}
    is_share = "sigmoid=True" in text or "logits=False" in text
    pred, rest = drawn(mx, "pred", 3, 4) + is_share / 2, [given[letter] for letter in others]
    return trained_once(mx, hybridized, block, lambda x: block(x, *rest), pred)


def attention(mx):
    """A block that reads shapes, has an open shape and a constant, and shares a weight."""
    gluon, np, npx = mx.gluon, mx.np, mx.npx

    class Attention(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.keys = gluon.Parameter("keys", shape=(-1, 4), allow_deferred_init=True)
            self.offset = gluon.Constant(np.arange(4))
            self.first = gluon.nn.Dense(4, flatten=False, in_units=4)
            self.second = gluon.nn.Dense(4, flatten=False, in_units=4)
            self.second.share_parameters({"weight": self.first.weight})

        def infer_shape(self, x):
            self.keys.shape = x.shape[-1], 4

        def forward(self, x):
            batch, length, width = x.shape
            keys = self.first(np.dot(x, self.keys.data()) + self.offset.data())
            scores = npx.batch_dot(keys, keys, transpose_b=True) / width**0.5
            seen = np.where(np.tril(np.ones((length, length))) > 0, scores, -1e4)
            return self.second(npx.softmax(seen) @ keys).reshape(batch, -1)

    return Attention()


def own_block(hybridized, mx):
    block = attention(mx)
    results = trained_once(mx, hybridized, block, block, drawn(mx, "x", 2, 3, 5))
    return [*results, block(drawn(mx, "longer", 1, 4, 5))]


def classifier(mx):
    nn, net = mx.gluon.nn, mx.gluon.nn.HybridSequential()
    net.add(nn.Conv1D(3, 2), nn.BatchNorm(), mx.gluon.rnn.GRU(2, layout="NTC"), nn.Dense(2))
    return net


def files(mx):
    """What is saved and exported, and what each way of reading it back then computes."""
    net, x = classifier(mx), drawn(mx, "x", 2, 4, 5)
    trained_once(mx, True, net, net, x)
    loaded, from_dict, sharing = classifier(mx), classifier(mx), classifier(mx)
    net(x)
    with tempfile.TemporaryDirectory() as folder:
        net.save_parameters(path := f"{folder}/net.params")
        loaded.load_parameters(path, device=mx.cpu())
        from_dict.load_dict(saved := mx.npx.load(path))
        graph, weights = net.export(f"{folder}/net", 3)
        imported = mx.gluon.SymbolBlock.imports(graph, ["data"], weights, device=mx.cpu())
    sharing.share_parameters(net.collect_params())
    names = [*sorted(saved), graph.removeprefix(folder), weights.removeprefix(folder)]
    names += net.collect_params(".*weight|1.gamma")
    return [" ".join(names), *[each(x) for each in (net, loaded, from_dict, sharing, imported)]]


def training(mx, optimizer, settings):
    net, x = attention(mx), drawn(mx, "x", 2, 3, 5)
    trained_once(mx, False, net, net, x)
    own = {"learning_rate": 0.05, "wd": 0.1, **settings}
    trainer = mx.gluon.Trainer(net.collect_params(), optimizer, own)
    for _ in range(3):
        with mx.autograd.record():
            total = (net(x) ** 2).sum()
        total.backward()
        trainer.step(2)
    return digest(mx, [each.data() for _, each in sorted(net.collect_params().items())])


OPTIMIZERS = [
    ("sgd", {"momentum": 0.9, "use_fused_step": False, "aggregate_num": 4}),
    ("adam", {}),
    ("adamw", {"clip_gradient": 0.1}),
    ("adamw", {"correct_bias": False, "beta2": 0.75}),
    ("adabelief", {}),
    ("lans", {"upper_bound": 0.5}),
    ("lans", {}),
    ("rmsprop", {"rho": 0.8, "momentum": 0.5, "centered": True}),
    ("lars", {"epsilon": 0.1, "eta": 0.5}),
]


def own_optimizer(mx):
    class Halving(mx.optimizer.Optimizer):
        def step(self, indices, weights, grads, states):
            self._update_count(indices)
            for rate, weight, grad in zip(self._get_lrs(indices), weights, grads, strict=True):
                weight[:] -= rate * grad * self.rescale_grad / 2

    net = mx.gluon.nn.Dense(2)
    trained_once(mx, False, net, net, drawn(mx, "x", 2, 3))
    mx.gluon.Trainer(net.collect_params(), Halving(learning_rate=0.5)).step(2)
    return [net.weight.data(), net.bias.data()]


def metric(mx, text, kind):
    """Its name and value after batches of two sizes."""
    measure = eval(text, vars(mx.gluon.metric))
    for size in (9, 4):
        pred, like = mx.npx.softmax(drawn(mx, "pred", size, 3)), drawn(mx, "like", size, 3) + 0.5
        pairs = {
            "classes": (like.argmax(axis=1), pred),
            "two": ((like[:, 0] > 0.5).astype("float32"), pred[:, 0] * 1.5),
            "flags": ((like > 0.5).astype("float32"), pred * 1.5),
            "values": (like, pred),
        }
        measure.update(*[[x] for x in pairs[kind]])
    name, value = measure.get()
    return [str(name), np.array(value.asnumpy() if hasattr(value, "asnumpy") else value, float)]


METRICS = {
    "Accuracy()": "classes",
    "TopKAccuracy(2)": "classes",
    "create('ce')": "classes",
    "Perplexity(ignore_label=1)": "classes",
    "CrossEntropy(from_logits=True)": "classes",
    "PCC()": "classes",
    "F1(class_type='multiclass', average='macro')": "classes",
    "F1()": "two",
    "MCC()": "two",
    "BinaryAccuracy(threshold=0.45)": "two",
    "Fbeta(class_type='multilabel', beta=2, average=None)": "flags",
    "create(['mae', 'mse', 'rmse'])": "values",
    "PearsonCorrelation()": "values",
    "MeanCosineSimilarity()": "values",
    "MeanPairwiseDistance(p=4)": "values",
    "Loss()": "values",
}


def batches(mx):
    data, batchify = mx.gluon.data, mx.gluon.data.batchify
    samples = [(np.arange(n, dtype="int32"), np.float32(n), "a" * n) for n in (1, 3)]
    together = batchify.Group(batchify.Pad(val=-1, round_to=2), batchify.Stack(), batchify.AsList())
    loader = data.DataLoader(
        data.SimpleDataset(samples), 2, batchify_fn=together, try_nopython=False
    )
    plain = data.DataLoader(data.ArrayDataset(drawn(mx, "x", 3, 2), np.arange(3)), 2)
    results = listed([*loader, *plain])
    return [repr([type(x).__name__ for x in results]), *results]


def pictures(mx):
    steps = mx.gluon.data.vision.transforms
    picture = ((drawn(mx, "picture", 6, 8, 3) + 0.5) * 255).astype("uint8")
    chain = steps.HybridCompose([steps.ToTensor(), steps.Normalize(0.5, 2)])
    return digest(mx, [chain(picture), steps.Resize((8, 6))(picture)])


def observe(mx, name, hybridized=False):
    """What a run gives, with its arrays in NumPy."""
    run = partial(EITHER_WAY[name], True) if hybridized else RUNS[name]
    with mx.util.np_shape(True), mx.util.np_array(True):
        return [x.asnumpy() if isinstance(x, mx.nd.NDArray) else x for x in run(mx)]


EITHER_WAY = {text: partial(layer, text=text, shape=shape) for text, shape in LAYERS.items()}
EITHER_WAY |= {t: partial(cell, text=t, merge=m, lengths=n) for t, m, n in gluon_layers.CELLS}
EITHER_WAY |= {text: partial(loss, text=text, others=own) for text, own in gluon_layers.LOSSES}
EITHER_WAY = {t: run for t, run in EITHER_WAY.items() if not any(x in t for x in LEFT_OUT)}
EITHER_WAY["own block"] = own_block

RUNS = {name: partial(run, False) for name, run in EITHER_WAY.items()}
RUNS |= {run.__name__: run for run in (files, own_optimizer, batches, pictures)}
RUNS |= {
    f"{name} {own}": partial(training, optimizer=name, settings=own) for name, own in OPTIMIZERS
}
RUNS |= {text: partial(metric, text=text, kind=kind) for text, kind in METRICS.items()}
