"""Each operator's values against NumPy, and its gradient against finite differences.

Run as a script, it rewrites the table of operators in the manual.
"""

from pathlib import Path

import numpy as np
import pytest

from refold import mx
from refold.mx.ops.registry import OPERATORS

nd, sym = mx.nd, mx.sym
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")
Y = np.random.default_rng(1).normal(size=(2, 3, 4)).astype("float32")


def close(actual, expected, tolerance=1e-5):
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.asnumpy(), expected, rtol=tolerance, atol=tolerance)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def standardized(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


VALUES = {
    "reflected": (lambda x, y: 2 / (3 - x * y) ** 2, 2 / (3 - X * Y) ** 2),
    "modulo": (lambda x, y: x % y, X % Y),
    "compare": (lambda x, y: (x > y) + (x <= 0), (X > Y) * 1 + (X <= 0)),
    "broadcast": (lambda x, y: nd.maximum(x, y[0, 0]), np.maximum(X, Y[0, 0])),
    "add_n": (lambda x, y: nd.add_n(x, y, x), X + Y + X),
    "clip": (lambda x, y: x.clip(-0.5, 1), X.clip(-0.5, 1)),
    "where": (lambda x, y: nd.where(nd.array([0, 2]), x, y), [Y[0], X[1]]),
    "softrelu": (lambda x, y: nd.Activation(x * 60, "softrelu"), np.logaddexp(X * 60, 0)),
    "elu": (lambda x, y: nd.LeakyReLU(x, act_type="elu"), np.where(X > 0, X, np.expm1(X) / 4)),
    "prelu": (
        lambda x, y: nd.LeakyReLU(x, y[0, :, 0], act_type="prelu"),
        np.where(X > 0, X, X * Y[0, :, :1]),
    ),
    "softmax": (lambda x, y: nd.softmax(x, axis=1, temperature=2), softmax(X / 2, 1)),
    "log_softmax": (lambda x, y: x.log_softmax(), np.log(softmax(X, -1))),
    "channel": (lambda x, y: nd.SoftmaxActivation(x, mode="channel"), softmax(X, 1)),
    "sum": (lambda x, y: x.sum(), [X.sum()]),
    "exclude": (lambda x, y: x.mean(axis=1, exclude=True), X.mean((0, 2))),
    "max": (lambda x, y: x.max((0, -1), keepdims=True), X.max((0, 2), keepdims=True)),
    "norm": (lambda x, y: x.norm(axis=2), np.linalg.norm(X, axis=2)),
    "argmin": (lambda x, y: x.argmin(axis=1), X.argmin(1)),
    "sort": (lambda x, y: x.sort(axis=1, is_ascend=False), -np.sort(-X, 1)),
    "transpose": (lambda x, y: x.T, X.T),
    "tile": (lambda x, y: x.tile((2, 1, 1, 3)), np.tile(X, (2, 1, 1, 3))),
    "repeat": (lambda x, y: x.repeat(2, axis=1), X.repeat(2, 1)),
    "slice": (lambda x, y: x.slice((None, 2), (None, 0), (1, -1)), X[:, 2:0:-1]),
    "split": (lambda x, y: x.split(3, squeeze_axis=True)[2], X[:, 2]),
    "stack": (lambda x, y: nd.stack(x, y, axis=-1), np.stack([X, Y], -1)),
    "take": (lambda x, y: x.take(nd.array([-3, 1.9, 1e20]), axis=1), X),
    "wrap": (lambda x, y: x.take(nd.array([-1, 2]), mode="wrap"), X[::-1]),
    "pick": (lambda x, y: x.pick(x.argmax(axis=1), axis=1), X.max(1)),
    "dot": (lambda x, y: nd.dot(x, y, transpose_b=True), np.einsum("abk,cdk->abcd", X, Y)),
    "batch_dot": (lambda x, y: nd.batch_dot(x, y, True), X.transpose(0, 2, 1) @ Y),
    "dense": (
        lambda x, y: nd.FullyConnected(x, y[0], y[1, :, 0], num_hidden=3, flatten=False),
        X @ Y[0].T + Y[1, :, 0],
    ),
    "convolution": (
        lambda x, y: nd.Convolution(x, y, kernel=4, num_filter=2, no_bias=True),
        np.einsum("nct,oct->no", X, Y)[..., None],
    ),
    "layer_norm": (
        lambda x, y: nd.LayerNorm(x, y[0, 0], y[0, 1]),
        standardized(X, 2, 1e-5) * Y[0, 0] + Y[0, 1],
    ),
    "l2": (lambda x, y: nd.L2Normalization(x, mode="channel"), X / np.hypot.reduce(X, 1)[:, None]),
}


@pytest.mark.parametrize("case", VALUES)
def test_values(case):
    function, expected = VALUES[case]
    close(function(nd.array(X), nd.array(Y)), expected, 1e-4)


def test_rounding_and_ties_follow_mxnet():
    halves = nd.array([0.5, 1.5, 2.5, -0.5, -1.5])
    close(halves.round(), [1, 2, 3, -1, -2])
    close(halves.rint(), [0, 1, 2, -1, -2])
    close(nd.array([1, 1, 2, 2]).argsort(is_ascend=False), [2, 3, 0, 1])
    close(nd.array([-7, 7], dtype="int32") / 2, [-3, 3])
    close(nd.array([-7, 7], dtype="int32") % -3, [-1, -2])
    close(nd.one_hot(nd.array([-1, 1, 2]), 2), [[0, 0], [0, 1], [0, 0]])


@pytest.mark.parametrize(
    ("codes", "reverse", "shape"),
    [
        ((0, -1), False, (2, 12)),
        ((-1, 0), True, (6, 4)),
        ((-3, -2), False, (6, 4)),
        ((0, 0, -4, -1, 2), False, (2, 3, 2, 2)),
        ((2, -2, 1), False, (2, 3, 4, 1)),
    ],
)
def test_reshape_codes(codes, reverse, shape):
    assert nd.reshape(nd.array(X), codes, reverse).shape == shape


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"pool_type": "max"}, [2, 4]),
        ({"pool_type": "max", "pooling_convention": "full"}, [2, 4, 5]),
        ({"pool_type": "avg", "pooling_convention": "full"}, [1.5, 3.5, 5]),
        ({"pool_type": "avg", "pad": 1}, [0.5, 2.5, 4.5]),
        ({"pool_type": "avg", "pad": 1, "count_include_pad": False}, [1, 2.5, 4.5]),
        ({"pool_type": "lp", "p_value": 2}, [5**0.5, 5]),
        ({"pool_type": "sum", "global_pool": True}, [15]),
    ],
)
def test_pooling(settings, expected):
    close(nd.Pooling(nd.array([[[1, 2, 3, 4, 5]]]), kernel=2, stride=2, **settings), [[expected]])


def test_deconvolution_spreads_each_pixel():
    x, weight = nd.array([[[1, 10]]]), nd.array([[[1, 2, 3]]])
    settings = {"kernel": 3, "stride": 2, "num_filter": 1}
    close(nd.Deconvolution(x, weight, **settings), [[[1, 2, 13, 20, 30]]])
    close(nd.Deconvolution(x, weight, pad=1, adj=1, **settings), [[[2, 13, 20, 30]]])
    close(nd.Deconvolution(x, weight, target_shape=4, **settings), [[[2, 13, 20, 30]]])


def gradients(net, head=None, **values):
    args = {name: nd.array(value, dtype="float64") for name, value in values.items()}
    grads = {name: nd.zeros_like(array) for name, array in args.items()}
    executor = net.bind(mx.cpu(), args, grads)
    executor.forward(is_train=True)
    executor.backward(None if head is None else nd.array(head, dtype="float64"))
    return grads


IMAGE = (1, 2, 4, 3)
SMOOTH = {
    "arithmetic": (lambda F, x, y: F.log1p(x * x) / (F.exp(y) + 1) ** 1.5, (3,), (3,)),
    "broadcast": (lambda F, x, y: F.broadcast_mul(x, y).prod(axis=0), (2, 1), (3,)),
    "gelu": (lambda F, x: F.LeakyReLU(x, act_type="gelu") + F.LeakyReLU(x, act_type="selu"), (5,)),
    "prelu": (lambda F, x, y: F.LeakyReLU(x * 2, y, act_type="prelu"), (3, 2), (2,)),
    "softmax": (lambda F, x: F.softmax(x, axis=0) + F.log_softmax(x), (2, 3)),
    "pieces": (lambda F, x: F.concat(x.split(2)[1], x.sort(), dim=1).flip(0), (2, 4)),
    "dot": (lambda F, x, y: F.dot(x, y, transpose_a=True), (2, 3), (2, 2)),
    "layer_norm": (lambda F, x, g, b: F.LayerNorm(x, g, b), (2, 3), (3,), (3,)),
    "convolution": (
        lambda F, x, w, b: F.Convolution(x, w, b, (2, 2), (2, 1), pad=(1, 0), num_filter=2),
        *(IMAGE, (2, 2, 2, 2), (2,)),
    ),
    "deconvolution": (
        lambda F, x, w: F.Deconvolution(x, w, kernel=(2, 1), stride=(2, 2), num_filter=1),
        *(IMAGE, (2, 1, 2, 1)),
    ),
    "pooling": (
        lambda F, x: F.Pooling(F.Pooling(x, (2, 2)), (2, 2), "avg", False, "full", (2, 2)),
        IMAGE,
    ),
}


@pytest.mark.parametrize("case", SMOOTH)
def test_gradients_match_finite_differences(case):
    function, *shapes = SMOOTH[case]
    rng = np.random.default_rng(2)
    values = {f"x{number}": rng.normal(size=shape) for number, shape in enumerate(shapes)}

    def output(**changed):
        arrays = [nd.array(value, dtype="float64") for value in (values | changed).values()]
        return function(nd, *arrays).asnumpy()

    head = rng.normal(size=output().shape)
    found = gradients(function(sym, *map(sym.var, values)), head, **values)
    for name, value in values.items():
        step = 1e-6 * rng.normal(size=value.shape)
        change = (output(**{name: value + step}) - output(**{name: value - step})) * head / 2
        assert (found[name].asnumpy() * step).sum() == pytest.approx(change.sum(), rel=1e-5)


x, label = sym.var("x"), sym.var("label")
SCORES, CLASSES = X[0], [2, 0, 3]
ERRORS = softmax(SCORES, 1) - np.eye(4)[CLASSES]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"grad_scale": 2, "normalization": "batch"}, ERRORS * 2 / 3),
        (
            {"use_ignore": True, "ignore_label": 0, "normalization": "valid"},
            ERRORS * [[0.5], [0], [0.5]],
        ),
        ({"smooth_alpha": 0.3}, ERRORS + np.where(np.eye(4)[CLASSES], 0.3, -0.1)),
        ({"out_grad": True}, ERRORS * Y[0]),
    ],
)
def test_softmax_output_starts_its_own_gradient(settings, expected):
    found = gradients(sym.SoftmaxOutput(x, label, **settings), Y[0], x=SCORES, label=CLASSES)
    close(found["x"], expected)


def test_other_loss_heads_start_their_own_gradients():
    heads = [
        sym.MakeLoss(sym.var("a"), grad_scale=6, normalization="valid"),
        sym.LinearRegressionOutput(sym.var("b"), label),
        sym.MAERegressionOutput(sym.var("c"), label),
        sym.LogisticRegressionOutput(sym.var("d"), label),
        sym.BlockGrad(sym.var("e")),
    ]
    found = gradients(sym.Group(heads), label=Y[0], **dict.fromkeys("abcde", SCORES))
    close(found["a"], np.full((3, 4), 6 / (SCORES > 0).sum()))
    close(found["b"], (SCORES - Y[0]) / 4)
    close(found["c"], np.sign(SCORES - Y[0]) / 4)
    close(found["d"], (1 / (1 + np.exp(-SCORES)) - Y[0]) / 4)
    close(found["e"], np.zeros((3, 4)))


def test_global_max_pooling_gives_the_gradient_to_the_first_of_a_tie():
    close(gradients(sym.Pooling(x, global_pool=True), x=[[[1, 3, 3]]])["x"], [[[0, 1, 0]]])


def test_embedding_adds_the_gradients_of_a_repeated_row():
    net = sym.Embedding(label, x, input_dim=3, output_dim=1)
    close(gradients(net, x=np.ones((3, 1)), label=[0, 2, 9])["x"], [[1], [0], [2]])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: nd.sum(x, axis=3), "axis 3 is out of range"),
        (lambda x: nd.reshape(x, (5, -1)), "cannot be reshaped"),
        (lambda x: nd.split(x, 2), "2 equal parts"),
        (lambda x: nd.Activation(x, "swish"), "act_type must be one of relu"),
        (lambda x: nd.Activation(x), "act_type must be given"),
        (lambda x: nd.sum(x, axes=1), "no attribute 'axes'"),
        (lambda x: nd.sum(x, axis="__import__('os')"), "axis must be a tuple"),
        (lambda x: nd.elemwise_add(x, x[0]), "'rhs' must have shape"),
        (lambda x: x + x.astype("float16"), "'rhs' must have dtype float32"),
        (lambda x: nd.FullyConnected(x, num_hidden=2), "needs the inputs data, weight, bias"),
        (lambda x: nd.relu(sym.var("x")), "NDArray, not Symbol"),
        (lambda x: nd.take(x, x, mode="mirror"), "mode must be one of clip, wrap"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        call(nd.array(X))


MANUAL = Path(__file__).parents[2] / "docs" / "mxnet.md"


def manual_with_current_table():
    families = {}
    for op in sorted(set(OPERATORS.values()), key=lambda op: op.name.lower().lstrip("_")):
        module = op.lowering.__module__.rpartition(".")[2]
        aliases = ", ".join(f"`{name}`" for name in op.aliases if not name.startswith("_"))
        entry = f"`{op.name}` ({aliases})" if aliases else f"`{op.name}`"
        families.setdefault(module.replace("_", " "), []).append(entry)
    rows = [f"| {family} | {', '.join(families[family])} |\n" for family in sorted(families)]
    before, head, rest = MANUAL.read_text("utf-8").partition("| Family | Operators |\n|---|---|\n")
    return before + head + "".join(rows) + rest[rest.index("\n#") :]


def test_the_manual_lists_every_operator():
    assert MANUAL.read_text("utf-8") == manual_with_current_table(), f"run `python {__file__}`"


if __name__ == "__main__":
    MANUAL.write_text(manual_with_current_table(), "utf-8")
