"""Short uses of Gluon's data, model zoo and contributed parts, for either library.

They are among the `RUNS` of `training.py`.
"""

import hashlib
import re
import tempfile
import zlib
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np


def drawn(mx, name, *shape, scale=0.5):
    return mx.nd.array(
        np.random.RandomState(zlib.crc32(name.encode())).uniform(-scale, scale, shape)
    )


def fill(mx, block):
    for name, parameter in block._collect_params_with_prefix().items():
        parameter.set_data(drawn(mx, name, *parameter.shape) + name.endswith("var"))


def architecture(name, mx):
    """A digest of each parameter's two names, and of the shape of each weight and each layer."""
    net, size = (
        mx.gluon.model_zoo.vision.get_model(name, prefix="net_"),
        299 if "incep" in name else 224,
    )
    inside = net(mx.sym.var("data")).get_internals()
    shapes = zip(inside.list_outputs(), inside.infer_shape(data=(1, 3, size, size))[1], strict=True)
    layers = [(key, shape) for key, shape in shapes if not re.search(r"(?<!fwd)_output$", key)]
    names = [(path, each.name) for path, each in net._collect_params_with_prefix().items()]
    return [hashlib.sha1(repr(facts).encode()).hexdigest() for facts in (names, sorted(layers))]


def trained_once(mx, block, call, *inputs):
    """The parameters' names, the outputs, and the gradients of the inputs and the parameters."""
    block.initialize()
    call(*inputs)
    fill(mx, block)
    for x in inputs:
        x.attach_grad()
    with mx.autograd.record():
        outputs = call(*inputs)
    mx.autograd.backward(outputs, [drawn(mx, "head", *y.shape) for y in outputs])
    parameters = block.collect_params().values()
    names = " ".join(re.sub(r"\d+_", "_", each.name) for each in parameters)
    gradients = [each.grad() for each in parameters if each.grad_req != "null"]
    return [names, *outputs, *[x.grad for x in inputs], *gradients]


def layer(make, shape, mx):
    block = make(mx.gluon)
    return trained_once(mx, block, lambda x: [block(x)], drawn(mx, "x", *shape))


def cell(make, shape, mx):
    block = make(mx.gluon)

    def unrolled(x):
        outputs, states = block.unroll(shape[1], x, merge_outputs=True)
        return [outputs, *states]

    return trained_once(mx, block, unrolled, drawn(mx, "x", *shape))


def dynamic_unroll(hybridized, layout, mx):
    class Unrolled(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            with self.name_scope():
                self.cell = mx.gluon.rnn.GRUCell(2)

        def hybrid_forward(self, F, x, state, lengths):
            unroll = mx.gluon.contrib.rnn.rnn_cell.dynamic_unroll
            outputs, states = unroll(self.cell, x, [state], layout=layout, valid_length=lengths)
            return [outputs, *states]

    block, lengths = Unrolled(), mx.nd.array([1, 3])
    block.hybridize(hybridized)
    x = drawn(mx, "x", *[{"T": 3, "N": 2, "C": 2}[axis] for axis in layout])
    return trained_once(mx, block, lambda *both: block(*both, lengths), x, drawn(mx, "state", 2, 2))


def nested_loops(mx):
    """Two sequences, a value from outside, and a loop inside the loop."""
    x, y, first, weight = map(mx.sym.var, ("x", "y", "first", "weight"))
    doubled = weight * 2

    def outer(rows, state):
        inner = mx.sym.contrib.foreach(lambda a, s: (a * s, s + a * doubled), rows[0], state)
        return [inner[0], rows[1] + 1], mx.sym.tanh(inner[1] * rows[1])

    outputs, last = mx.sym.contrib.foreach(outer, [x, y], first)
    net = mx.sym.load_json(mx.sym.Group([*outputs, last]).tojson())
    executor = net.simple_bind(mx.cpu(), x=(3, 2, 4), y=(3, 4), first=(4,), weight=(4,))
    for name, array in executor.arg_dict.items():
        array[:] = drawn(mx, name, *array.shape)
    results = executor.forward(is_train=True)
    executor.backward([drawn(mx, "head", *each.shape) for each in results])
    return [*results, *[executor.grad_dict[name] for name in sorted(executor.grad_dict)]]


def while_it_is_small(limit, mx):
    """A loop whose end depends on values, as a symbol and on arrays. Rows past it are undefined,
    and MXNet gets the symbol's gradients wrong."""

    def loop(F, x, state, weight):
        def step(count, now):
            following = now + F.tanh(F.broadcast_mul(F.dot(now, weight) + x, count + 1)).abs()
            return following * 2, [count + 1, following]

        def is_small(count, now):
            return now.sum().reshape((1,)) < limit

        rows, (count, last) = F.contrib.while_loop(is_small, step, [F.zeros(1), state], 9)
        return [count, last, rows] if limit > 0 else [count, last]

    shapes = {"x": (2, 3), "state": (2, 3), "weight": (3, 3)}
    arrays = {name: drawn(mx, name, *shape) for name, shape in shapes.items()}
    net = mx.sym.Group(loop(mx.sym, *map(mx.sym.var, arrays)))
    results = mx.sym.load_json(net.tojson()).bind(mx.cpu(), arrays).forward()
    seen = []
    for count, last, *rows in results, loop(mx.nd, *arrays.values()):
        seen += [count, last, *[each[: int(count.asscalar())] for each in rows]]
    return seen


def transformed(mx):
    transforms = mx.gluon.data.vision.transforms
    picture = drawn(mx, "picture", 6, 8, 3, scale=100) + 128
    tensor = transforms.ToTensor()(picture)
    return [
        transforms.Compose(
            [
                transforms.CenterCrop((3, 2)),
                transforms.ToTensor(),
                transforms.Normalize((0.1, 0.2, 0.3), 2),
            ]
        )(picture),
        transforms.Resize(3, keep_ratio=True)(picture),
        transforms.CropResize(1, 2, 6, 4, (3, 2), 1)(picture),
        *[transforms.Rotate(30, *zoom)(tensor[:1]) for zoom in ((), (True,), (False, True))],
    ]


def shuffled(mx):
    data = mx.gluon.data
    np.random.seed(3)
    samples = data.SimpleDataset(list(range(20))).shard(3, 1).filter(lambda n: n != 9)
    loader = data.DataLoader(samples.transform(float), 4, shuffle=True, last_batch="rollover")
    return [batch for _ in range(3) for batch in loader]


def estimated(mx):
    """Two epochs with checkpoints, and a third that resumes from them."""
    gluon, estimator = mx.gluon, mx.gluon.contrib.estimator
    samples = gluon.data.ArrayDataset(drawn(mx, "x", 6, 3), mx.nd.array([0, 1, 1, 0, 1, 0]))
    loader, seen = gluon.data.DataLoader(samples, 4), []
    with tempfile.TemporaryDirectory() as folder:
        for epochs in (2, 3):
            net = gluon.nn.Dense(2, in_units=3)
            net.initialize()
            fill(mx, net)
            trainer = gluon.Trainer(
                net.collect_params(), "sgd", {"learning_rate": 0.5, "momentum": 0.9}
            )
            loop = estimator.Estimator(net, gluon.loss.SoftmaxCELoss(), trainer=trainer)
            loop.logger.disabled = True
            saver = estimator.CheckpointHandler(folder, resume_from_checkpoint=True)
            loop.fit(loader, loader, epochs, [saver])
            for metric in (*loop.train_metrics, *loop.val_metrics):
                seen += [metric.name, float(metric.get()[1])]
            seen += [
                net.weight.data(),
                max(path.name for path in Path(folder).iterdir()).partition("batch")[0],
            ]
    return seen


def words(mx):
    text = mx.contrib.text
    counts = text.utils.count_tokens_from_str("b a c\nA b d b\n\nc <pad>", to_lower=True)
    vocabulary = text.vocab.Vocabulary(counts + Counter("e"), 4, reserved_tokens=["<pad>"])
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "vectors.txt")).write_text("c 1 2\nz 3 4\n<unk> 5 6\na 7 8\n")
        whole = text.embedding.CustomEmbedding(str(path))
    both = text.embedding.CompositeEmbedding(vocabulary, [whole, whole])
    whole.update_token_vectors("z", mx.nd.array([9, 9]))
    found = whole.get_vecs_by_tokens(["Z", "q"], lower_case_backup=True)
    return [" ".join(vocabulary.idx_to_token), whole.idx_to_vec, both.idx_to_vec, found]


def _branches(gluon):
    block = gluon.contrib.nn.HybridConcurrent(axis=1)
    with block.name_scope():
        block.add(gluon.nn.Dense(2), gluon.contrib.nn.Identity())
    return block


def _deformable(kind, gluon):
    return getattr(gluon.contrib.cnn, kind)(2, 2, strides=2, padding=1, activation="tanh")


def modulated(mx):
    """MXNet has its gradient only on a GPU."""
    block, x = _deformable("ModulatedDeformableConvolution", mx.gluon), drawn(mx, "x", 1, 2, 3, 3)
    block.initialize()
    block(x)
    fill(mx, block)
    return [" ".join(block._collect_params_with_prefix()), block(x)]


def _convolutional(kind, rank, gluon):
    return getattr(gluon.contrib.rnn, f"Conv{rank}D{kind}Cell")(
        (1, *[3] * rank), 2, 2, 3 if rank < 3 else 1
    )


def _residual(kind, gluon):
    vision = gluon.model_zoo.vision
    with gluon.nn.HybridSequential(prefix="unit_").name_scope():
        return getattr(vision, kind)(4, 2, True, in_channels=2)


_LAYERS = {
    "HybridConcurrent": (_branches, (2, 3)),
    "SyncBatchNorm": (lambda gluon: gluon.contrib.nn.SyncBatchNorm(num_devices=1), (2, 3, 2, 1)),
    "PixelShuffle1D": (lambda gluon: gluon.contrib.nn.PixelShuffle1D(2), (1, 4, 3)),
    "PixelShuffle2D": (lambda gluon: gluon.contrib.nn.PixelShuffle2D((2, 3)), (1, 12, 2, 2)),
    "PixelShuffle3D": (lambda gluon: gluon.contrib.nn.PixelShuffle3D((2, 1, 3)), (1, 6, 2, 2, 2)),
    **{kind: (partial(_residual, kind), (2, 2, 4, 4)) for kind in ("BasicBlockV1", "BottleneckV2")},
    "DeformableConvolution": (partial(_deformable, "DeformableConvolution"), (1, 2, 3, 3)),
}
_CELLS = {"LSTMPCell": (lambda gluon: gluon.contrib.rnn.LSTMPCell(3, 2), (2, 2, 2))}
_CELLS |= {
    f"Conv{rank}D{kind}Cell": (partial(_convolutional, kind, rank), (1, 2, 1, *[3] * rank))
    for kind, rank in (("GRU", 1), ("LSTM", 2), ("RNN", 3))
}
_MODELS = ["alexnet", "inceptionv3", "squeezenet1.0", "squeezenet1.1"]
_MODELS += [f"densenet{depth}" for depth in (121, 161, 169, 201)]
_MODELS += [f"mobilenet{kind}{width}" for kind in ("", "v2_") for width in (0.25, 0.5, 0.75, 1.0)]
_MODELS += [f"resnet{depth}_v{version}" for depth in (18, 34, 50, 101, 152) for version in (1, 2)]
_MODELS += [f"vgg{depth}{kind}" for depth in (11, 13, 16, 19) for kind in ("", "_bn")]

RUNS = {"transforms": transformed, "shuffled batches": shuffled, "estimator": estimated}
RUNS |= {"contrib.text": words, "foreach": nested_loops, "modulated": modulated}
RUNS |= {f"while_loop below {n}": partial(while_it_is_small, n) for n in (-100, 12, 100)}
RUNS |= {f"zoo {name}": partial(architecture, name) for name in _MODELS}
RUNS |= {f"gluon {name}": partial(layer, *rest) for name, rest in _LAYERS.items()}
RUNS |= {f"gluon {name}": partial(cell, *rest) for name, rest in _CELLS.items()}
RUNS |= {
    "dynamic_unroll": partial(dynamic_unroll, False, "TNC"),
    "dynamic_unroll hybridized": partial(dynamic_unroll, True, "NTC"),
}
