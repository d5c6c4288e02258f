"""Short uses of autograd and of Gluon's layers, losses and trainer, for either library.

They are among the `RUNS` of `training.py`. What can be hybridized takes that as its first argument.
"""

import tempfile
from functools import partial

import numpy as np
from gluon_parts import drawn, fill, trained_once


def digest(mx, results):
    """Each array's shape, and three sums of it under random weights."""
    shapes = [x if isinstance(x, str) else x.shape for x in results]
    arrays = [x.asnumpy().ravel() for x in results if not isinstance(x, str)]
    sums = [drawn(mx, "sums", 3, x.size).asnumpy() @ x / x.size**0.5 for x in arrays]
    return [repr(shapes), np.array(sums, "float32")]


def stacked(stack, *cells):
    for each in cells:
        stack.add(each)
    return stack


def made(mx, text):
    known = {"stacked": stacked, "loss": mx.gluon.loss, **vars(mx.gluon.nn), **vars(mx.gluon.rnn)}
    with mx.name.NameManager():
        return eval(text, known)


def listed(outputs):
    if isinstance(outputs, list | tuple):
        return [array for part in outputs for array in listed(part)]
    return [outputs]


def names(block):
    named = block._collect_params_with_prefix().items()
    return " ".join(sorted(f"{path}={each.name}:{each.grad_req}" for path, each in named))


def layer(hybridized, text, shape, mx):
    """Training, the states that it leaves, and inference; the names, and how it prints."""
    block, x = made(mx, text), drawn(mx, "x", *shape)
    before = repr(block).replace("in_channels=0", "in_channels=None")
    block.hybridize(hybridized)
    _, *results = trained_once(mx, block, lambda x: listed(block(x)), x)
    states = [each.data() for each in block.collect_params().values() if each.grad_req == "null"]
    return [before, repr(block), names(block), *digest(mx, [*results, *states, *listed(block(x))])]


IMAGE, LINE, VOLUME, SEQUENCE = (2, 4, 5, 6), (2, 4, 7), (2, 4, 4, 5, 4), (3, 2, 4)
LAYERS = {
    "Dense(3, 'tanh')": IMAGE,
    "Dense(3, use_bias=False, flatten=False, in_units=7)": LINE,
    "BatchNorm(momentum=0.7)": IMAGE,
    "BatchNorm(axis=2, center=False, use_global_stats=True)": LINE,
    "BatchNormReLU(epsilon=0.1)": IMAGE,
    "LayerNorm(1, 0.1, scale=False)": LINE,
    "GroupNorm(2)": IMAGE,
    "InstanceNorm(2, scale=True)": IMAGE,
    "Flatten()": IMAGE,
    "Dropout(0)": LINE,
    "Activation('softrelu')": LINE,
    "LeakyReLU(0.2)": LINE,
    "PReLU(in_channels=4)": LINE,
    "ELU(0.5)": LINE,
    "GELU()": LINE,
    "Swish(2)": LINE,
    "HybridLambda('tanh')": LINE,
    "HybridLambda(lambda F, x: F.square(x))": LINE,
    "ReflectionPad2D(2)": IMAGE,
    "Conv1D(6, 3, 2, 1, 2, 2)": LINE,
    "Conv2D(3, (2, 3), (2, 1), 1, activation='relu', use_bias=False)": IMAGE,
    "Conv3D(2, 2, in_channels=4)": VOLUME,
    "Conv1DTranspose(6, 3, 2, 1, 1, 1, 2, in_channels=4)": LINE,
    "Conv2DTranspose(3, 2, (2, 1), output_padding=(1, 0), in_channels=4)": IMAGE,
    "MaxPool1D(3, 2, 1, 'NWC', True)": LINE,
    "MaxPool2D(ceil_mode=True)": IMAGE,
    "MaxPool3D(2, 1, 0, False, 'NDHWC')": VOLUME,
    "AvgPool1D(3, 1, 1, 'NCW', False, False)": LINE,
    "AvgPool2D(3, 2, 1, True, 'NCHW')": IMAGE,
    "AvgPool3D()": VOLUME,
    "GlobalMaxPool1D()": LINE,
    "GlobalAvgPool2D('NHWC')": IMAGE,
    "GlobalMaxPool3D()": VOLUME,
    "RNN(3, 2, 'tanh')": (11, 2, 4),
    "GRU(3, 1, 'NTC', 0, True)": SEQUENCE,
    "LSTM(3, 2, bidirectional=True)": SEQUENCE,
}


def cell(hybridized, text, merge, lengths, mx):
    block = made(mx, text)
    block.hybridize(hybridized)
    valid = mx.nd.array([3, 2]) if lengths else None

    def unrolled(x):
        results = listed(block.unroll(3, x, merge_outputs=merge, valid_length=valid))
        return [y.copy() for y in results]  # of a head that comes twice, MXNet takes only one

    _, *results = trained_once(mx, block, unrolled, drawn(mx, "x", 2, 3, 4))
    return [names(block), *digest(mx, results)]


CELLS = [
    ("RNNCell(3, 'softsign')", None, False),
    ("LSTMCell(3, activation='relu', recurrent_activation='softsign')", True, False),
    ("GRUCell(3)", False, True),
    ("ResidualCell(GRUCell(4))", None, True),
    ("ZoneoutCell(LSTMCell(3))", None, False),
    ("BidirectionalCell(GRUCell(3), LSTMCell(2))", None, False),
    ("BidirectionalCell(RNNCell(3), RNNCell(2))", True, True),
    (
        "stacked(SequentialRNNCell(), GRUCell(3), DropoutCell(0), ResidualCell(RNNCell(3)))",
        True,
        True,
    ),
    ("stacked(HybridSequentialRNNCell(), LSTMCell(3), RNNCell(2))", False, False),
]


def loss(hybridized, text, others, mx):
    """`others` has a letter for each further input: see `given`."""
    block, pred = made(mx, f"loss.{text}"), drawn(mx, "pred", 3, 4, scale=2)
    like, signs = drawn(mx, "like", 3, 4), drawn(mx, "signs", 3, 4).sign()
    given = {"r": like, "p": like + 0.5, "s": signs, "n": (like + 1) * 2, "-": None}
    given |= {"c": mx.nd.array([1, 3, 0]), "w": mx.nd.array([[1], [0.5], [2]])}
    given |= {"v": mx.nd.array([[1, 2, 3, 0.5]]), "y": mx.nd.array([1, -1, -1])}
    block.hybridize(hybridized)
    pred.attach_grad()
    with mx.autograd.record():
        first = pred.sigmoid() if "sigmoid=True" in text or "logits=False" in text else pred
        losses = block(first, *[given[letter] for letter in others])
    losses.backward(drawn(mx, "head", *losses.shape))
    return [repr(block), losses, pred.grad]


LOSSES = [
    ("L2Loss(3)", "rw"),
    ("L1Loss(batch_axis=1)", "r"),
    ("HuberLoss(0.7, 2)", "rw"),
    ("HingeLoss(0.5)", "s"),
    ("SquaredHingeLoss()", "sw"),
    ("LogisticLoss()", "s"),
    ("LogisticLoss(label_format='binary')", "p"),
    ("SigmoidBCELoss()", "pw"),
    ("SigmoidBCELoss(weight=2)", "p-v"),
    ("SigmoidBCELoss(from_sigmoid=True)", "pwv"),
    ("SoftmaxCELoss()", "cw"),
    ("SoftmaxCELoss(0, False, True)", "p"),
    ("KLDivLoss(False)", "pw"),
    ("TripletLoss(2)", "rs"),
    ("PoissonNLLLoss(from_logits=False)", "nw"),
    ("PoissonNLLLoss()", "n"),
    ("CosineEmbeddingLoss(margin=-0.2)", "ryw"),
    ("SDMLLoss()", "r"),
]


def other_losses(mx):
    """MXNet cannot record the first."""
    full = mx.gluon.loss.PoissonNLLLoss(compute_full=True)
    counted = full(drawn(mx, "pred", 2, 2), mx.nd.array([[0.5, 1], [2, 7]]))
    pred, label = drawn(mx, "pred", 5, 2, 4), mx.nd.array([[1, 2], [0, 1], [2, -1]])
    lengths = mx.nd.array([5, 4]), mx.nd.array([2, 1])
    criterion = mx.gluon.loss.CTCLoss("TNC", "TN")
    return [counted, criterion(pred, label), criterion(pred, label, *lengths)]


def training(optimizer, settings, contexts, mx):
    """Three steps with multipliers, a frozen bias, summed gradients and a pause to save."""
    nn, contexts = mx.gluon.nn, [mx.cpu(number) for number in range(contexts)]
    net = nn.Sequential(prefix="net_")
    with net.name_scope():
        net.add(
            nn.Dense(3, "tanh", in_units=4), nn.BatchNorm(in_channels=3), nn.Dense(2, in_units=3)
        )
    net.initialize(ctx=contexts)
    fill(mx, net)
    net[0].weight.lr_mult, net[2].weight.wd_mult, net[0].bias.grad_req = 0.5, 0, "null"
    net[2].collect_params().setattr("grad_req", "add")
    schedule = mx.lr_scheduler.FactorScheduler(1, 0.8, base_lr=0.1)
    own = {"wd": 0.1, "learning_rate": 0.1, "lr_scheduler": schedule, **settings}
    trainer = mx.gluon.Trainer(net.collect_params(), optimizer, own)
    with tempfile.TemporaryDirectory() as folder:
        for step in range(3):
            for x in mx.gluon.utils.split_and_load(drawn(mx, str(step), 8, 4), contexts):
                with mx.autograd.record():
                    total = (net(x) - x[:, :2]).square()
                total.backward()
            trainer.step(8)
            net[2].collect_params().zero_grad()
            trainer.save_states(f"{folder}/states")
            trainer.load_states(f"{folder}/states")
        net.save_parameters(f"{folder}/net")
        saved = mx.nd.load(f"{folder}/net")
    return [np.float32(trainer.learning_rate), *[saved[name] for name in sorted(saved)]]


def second_order(mx):
    x = drawn(mx, "x", 2, 3)
    x.attach_grad()
    with mx.autograd.record():
        (slope,) = mx.autograd.grad(x.sin().cos(), [x], drawn(mx, "head", 2, 3), create_graph=True)
        penalty = slope * slope
    penalty.backward()
    return [slope, x.grad]


def indexing(mx):
    x = drawn(mx, "x", 3, 4)
    x.attach_grad()
    with mx.autograd.record():
        parts = [x[1], x[::-1, 1:3], x[2, 1], x[[0, 0, 2]], x[:, None], x.T.reshape(2, -1)]
        parts += [x[mx.nd.array([0, 2]), mx.nd.array([1, 1])], x.astype("float64"), x.copy()]
    mx.autograd.backward(parts, [drawn(mx, "head", *y.shape).astype(y.dtype) for y in parts])
    return [*parts, x.grad]


# Each takes whether it is hybridized, and then `mx`.
EITHER_WAY = {text: lambda h, mx, own=(text, x): layer(h, *own, mx) for text, x in LAYERS.items()}
EITHER_WAY |= {own[0]: lambda h, mx, own=own: cell(h, *own, mx) for own in CELLS}
EITHER_WAY |= {own[0]: lambda h, mx, own=own: loss(h, *own, mx) for own in LOSSES}

RUNS = {f"gluon {name}": partial(run, False) for name, run in EITHER_WAY.items()}
RUNS |= {"other losses": other_losses, "second order": second_order, "recorded indexing": indexing}
RUNS |= {
    f"Trainer {name} on {contexts}": partial(training, name, settings, contexts)
    for name, settings, contexts in (("sgd", {"momentum": 0.9}, 2), ("adam", {}, 1))
}
