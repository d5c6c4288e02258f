"""Sequences, images, detection, random numbers and NumPy mode, against plain NumPy."""

import itertools
import json
import math

import numpy as np
import pytest

import refold
from refold import mx

nd, sym, internal = mx.nd, mx.sym, mx.nd._internal


def draw(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype("float32")


def close(actual, expected, tolerance=1e-5):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual.asnumpy(), expected, rtol=tolerance, atol=tolerance)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def trained(net, memory="keep", **shapes):
    with refold.options(memory=memory):
        executor = net.simple_bind(mx.cpu(), **shapes)
    for seed, array in enumerate(executor.arg_arrays):
        array[:] = draw(*array.shape, seed=seed)
    outputs = executor.forward(is_train=True)
    executor.backward([nd.array(draw(*output.shape)) for output in outputs])
    return executor


# What MXNet's users have reported


def test_a_fixed_gamma_is_ignored_and_left_alone():
    net = sym.BatchNorm(sym.var("data"), name="bn")
    args = {"data": nd.array([[2], [-7]]), "bn_gamma": nd.array([9]), "bn_beta": nd.array([1])}
    states = {"bn_moving_mean": nd.array([1]), "bn_moving_var": nd.array([4])}
    (output,) = net.bind(mx.cpu(), args, aux_states=states).forward()
    close(output, np.array([[1], [-8]]) / math.sqrt(4.001) + 1)
    close(args["bn_gamma"], [9])


def test_a_feature_pyramid_is_upsampled_cropped_and_normalised():
    grown = sym.UpSampling(sym.var("coarse"), scale=3, sample_type="nearest")
    cropped = sym.Crop(grown, sym.var("fine"))
    net = sym.Group([cropped, sym.SoftmaxActivation(cropped, mode="channel")])
    coarse = draw(1, 2, 2, 3)
    pixels, shares = net.eval(coarse=nd.array(coarse), fine=nd.zeros((1, 1, 5, 7)))
    close(pixels, coarse.repeat(3, 2).repeat(3, 3)[..., :5, :7])
    close(shares.sum(axis=1), np.ones((1, 5, 7)))


def test_recomputing_layer_norm_leaves_the_gradients_as_they_were():
    def network(**attrs):
        net = sym.var("data")
        with mx.AttrScope(**attrs):
            for layer in range(3):
                net = sym.FullyConnected(net, num_hidden=24, name=f"dense{layer}")
                net = sym.LayerNorm(net, name=f"norm{layer}")
        return sym.FullyConnected(net, num_hidden=5, name="head")

    plain = trained(network(), data=(64, 24))
    mirrored = trained(network(force_mirroring="True"), "sublinear", data=(64, 24))
    assert any(name.startswith("norm") for name in mirrored.plan.recomputed)
    for name, gradient in plain.grad_dict.items():
        close(mirrored.grad_dict[name], gradient.asnumpy(), 1e-4)


# Sequences


def test_an_lstm_reads_its_flat_parameters_and_stops_at_each_length():
    x, lengths = draw(4, 2, 3), [4, 2]
    into, back, down, bias = draw(20, 3), draw(20, 2), draw(2, 5), draw(2, 20)
    flat = np.concatenate([part.ravel() for part in (into, back, down, bias)])
    expected, memories = np.zeros((4, 2, 2)), np.zeros((1, 2, 5))
    for row, length in enumerate(lengths):
        hidden, memory = np.zeros(2), np.zeros(5)
        for time in range(length):
            admit, keep, new, emit = np.split(into @ x[time, row] + back @ hidden + bias.sum(0), 4)
            memories[0, row] = memory = sigmoid(keep) * memory + sigmoid(admit) * np.tanh(new)
            expected[time, row] = hidden = down @ (sigmoid(emit) * np.tanh(memory))
    outputs, _, last = nd.RNN(
        *map(nd.array, (x, flat, np.zeros((1, 2, 2)), np.zeros((1, 2, 5)), lengths)),
        **{"mode": "lstm", "state_size": 5, "projection_size": 2, "num_layers": 1},
        **{"state_outputs": True, "use_sequence_length": True},
    )
    close(outputs, expected)
    close(last, memories)


def test_an_rnn_tells_its_first_state_the_batch_size():
    settings = {"mode": "gru", "state_size": 4, "num_layers": 1, "bidirectional": True}
    net = sym.RNN(sym.var("data"), state=sym.zeros((2, 0, 4)), name="gru", **settings)
    assert net.list_arguments() == ["data", "gru_parameters"]
    assert net.infer_shape(data=(5, 3, 6))[:2] == ([(5, 3, 6), (2 * 12 * 12,)], [(5, 3, 8)])
    assert trained(net, data=(5, 3, 6)).grad_dict["gru_parameters"].asnumpy().all()


def test_ctc_sums_every_path_that_spells_the_labels():
    scores, spellings = draw(4, 3, 3), [(1, 1), (2,), (1, 1, 1)]
    chances = np.exp(scores) / np.exp(scores).sum(2, keepdims=True)
    totals = np.zeros(3)
    for path in itertools.product(range(3), repeat=4):
        spelt = tuple(label for label, _ in itertools.groupby(path) if label)
        totals += [
            (spelt == s) * chances[range(4), i, path].prod() for i, s in enumerate(spellings)
        ]
    labels = nd.array([[1, 1, 0], [2, 0, 0], [1, 1, 1]])
    expected = [*-np.log(totals[:2]), 0]  # four frames cannot spell the last
    close(nd.CTCLoss(nd.array(scores), labels), expected)
    counted = {"label_lengths": nd.array([2, 1, 3]), "use_label_lengths": True}
    close(nd.contrib.ctc_loss(nd.array(scores), labels + (labels == 0), **counted), expected)


def test_sequence_operators_follow_the_lengths():
    x = nd.array([[1, 4], [2, 5], [3, 6]])
    lengths = {"sequence_length": nd.array([2, 99]), "use_sequence_length": True}
    close(nd.SequenceMask(x, value=-1, **lengths), [[1, 4], [2, 5], [-1, 6]])
    close(nd.SequenceReverse(x, **lengths), [[2, 6], [1, 5], [3, 4]])
    close(nd.SequenceLast(x, **lengths), [2, 6])


# Values

X = draw(2, 4, 6, 6)
M, RAMP = X[0, 0], np.arange(4).reshape(1, 1, 2, 2)
IDENTITY = [[1, 0, 0, 0, 1, 0]] * 2
VALUES = {
    "reflect": (
        lambda x: nd.pad(x, "reflect", (0, 0, 0, 0, 2, 1, 0, 3)),
        np.pad(X, ((0, 0), (0, 0), (2, 1), (0, 3)), "reflect"),
    ),
    "adaptive": (
        lambda x: nd.contrib.AdaptiveAvgPooling2D(x, output_size=(4, 1)),
        np.stack([X[:, :, i : i + 2].mean((2, 3)) for i in (0, 1, 3, 4)], 2)[..., None],
    ),
    "resize": (
        lambda x: nd.contrib.BilinearResize2D(nd.array(RAMP), height=3, width=3),
        [[[[0, 0.5, 1], [1, 1.5, 2], [2, 2.5, 3]]]],
    ),
    "transformer": (
        lambda x: nd.SpatialTransformer(x, nd.array(IDENTITY), (6, 6), "affine", "bilinear"),
        X,
    ),
    "blocks": (lambda x: nd.space_to_depth(nd.depth_to_space(x, 2), 2), X),
    "topk": (lambda x: nd.topk(x, k=2, ret_typ="value"), -np.sort(-X)[..., :2]),
    "gather_nd": (lambda x: nd.gather_nd(x, nd.array([[1, 0], [-1, 2]])), X[[1, 0], [-1, 2]]),
    "scatter_nd": (
        lambda x: nd.scatter_nd(nd.array([1, 2, 3]), nd.array([[2, 0, 2]]), 3),
        [2, 0, 3],
    ),
    "fill": (lambda x: nd.fill_element_0index(nd.ones((1, 2)), *[nd.zeros(1)] * 2), [[0, 1]]),
    "split_v2": (lambda x: nd.split_v2(x, (1, 4), axis=3)[1], X[..., 1:4]),
    "gemm2": (lambda x: nd.linalg.gemm2(x, x, transpose_b=True, alpha=2), 2 * X @ X.mT),
    "diag": (lambda x: nd.diag(nd.array(M), k=-2), np.diag(M, -2)),
    "cumsum": (lambda x: nd.cumsum(x, axis=2), X.cumsum(2)),
    "erfinv": (lambda x: nd.erfinv(nd.erf(x)), X),
    "hypot": (lambda x: nd.broadcast_hypot(x, nd.array([2])), np.hypot(X, 2)),
    "einsum": (
        lambda x: internal._npi_einsum(x, nd.array(M), subscripts="...ij,ki"),
        np.einsum("...ij,ki", X, M),
    ),
    "npx_reshape": (lambda x: internal._npx_reshape(x, (-5, -6, 2, -1, -4)), X.reshape(8, 2, 3, 6)),
    "rank 0": (lambda x: internal._npi_mean(x), X.mean()),
}


@pytest.mark.parametrize("case", VALUES)
def test_values(case):
    function, expected = VALUES[case]
    close(function(nd.array(X)), expected, 1e-4)


@pytest.mark.parametrize("name", ["Convolution", "Deconvolution"])
def test_channels_last_is_the_same_layer_transposed(name):
    layer, last = getattr(nd, name), (0, 2, 3, 1)
    x, weight, bias = nd.array(X), nd.array(draw(4, 4, 3, 2)), nd.array(draw(4))
    settings = {"kernel": (3, 2), "stride": (2, 1), "num_filter": 4, "no_bias": False}
    moved = layer(x.transpose(last), weight.transpose(last), bias, layout="NHWC", **settings)
    close(moved, layer(x, weight, bias, **settings).asnumpy().transpose(last))


def test_numpy_mode_promotes_types():
    whole = nd.array([1, 2], dtype="int32")
    close(internal._npi_true_divide_scalar(whole, scalar=4), [0.25, 0.5])
    assert internal._npi_add(whole, nd.ones(1, dtype="float16")).dtype == np.float16
    assert internal._npi_less(whole, whole).dtype == np.bool_


def test_a_graph_in_numpy_mode_loads_and_runs():
    nodes = [
        {"op": "null", "name": "data", "inputs": []},
        {"op": "_npi_sum", "name": "a", "attrs": {"axis": "None"}, "inputs": [[0, 0, 0]]},
        {"op": "_npi_true_divide", "name": "b", "inputs": [[0, 0, 0], [1, 0, 0]]},
    ]
    net = sym.load_json(json.dumps({"nodes": nodes, "arg_nodes": [0], "heads": [[2, 0, 0]]}))
    close(net.eval(data=nd.array([1, 3]))[0], [0.25, 0.75])


# Detection


def test_nms_keeps_the_best_of_each_class_and_routes_the_gradient():
    rows = np.array(
        [[0, 0.5, 0, 0, 4, 4], [0, 0.9, 0, 0, 4, 5], [1, 0.7, 0, 0, 4, 4], [0, 0, 9, 9, 11, 11]]
    )
    gone = [-1] * 6
    executor = sym.contrib.box_nms(sym.var("x"), id_index=0).simple_bind(mx.cpu(), x=(4, 6))
    close(executor.forward(is_train=True, x=rows)[0], [rows[1], rows[2], gone, gone])
    executor.backward(nd.arange(1, 5).reshape((4, 1)).tile((1, 6)))
    close(executor.grad_dict["x"][:, 0], [0, 1, 2, 0])
    close(nd.contrib.box_nms(nd.array(rows)), [rows[1], gone, gone, gone])


def test_a_detector_decodes_the_targets_that_it_was_given():
    anchors = nd.contrib.MultiBoxPrior(nd.zeros((1, 1, 3, 3)), sizes=(0.3,), ratios=(1, 2))
    box = [0.3, 0.35, 0.7, 0.6]
    labels = nd.array([[[1, *box], [-1] * 5]])
    offsets, _, classes = nd.contrib.MultiBoxTarget(anchors, labels, nd.zeros((1, 3, 18)))
    found = nd.contrib.MultiBoxDetection(classes.one_hot(3).transpose((0, 2, 1)), offsets, anchors)
    close(found[0, 0], [1, 1, *box])
    close(found[0, 1:, 0], [-1] * 17)


def test_regions_are_pooled_and_wild_ones_are_harmless():
    image = nd.arange(16).reshape((1, 1, 4, 4))
    wild = [[7, 0, 0, 3, 3], [0, np.nan, 0, 3, 3], [0, 1e30, 1e30, 1e31, 1e31]]
    rois, nothing = nd.array([[0, 0, 0, 3, 3], *wild]), [[[[0, 0], [0, 0]]]] * 3
    close(nd.ROIPooling(image, rois, (2, 2), 1), [[[[5, 7], [13, 15]]], *nothing])
    close(nd.contrib.ROIAlign(image, rois, (2, 2), 1), [[[[3.75, 5.25], [9.75, 11.25]]], *nothing])


# Random numbers


@pytest.mark.parametrize(
    ("name", "parameters", "mean", "variance"),
    [
        ("uniform", (1, 4), 2.5, 0.75),
        ("normal", (-1, 2), -1, 4),
        ("exponential", (2,), 2, 4),
        ("gamma", (3, 2), 6, 12),
        ("poisson", (4,), 4, 4),
        ("negative_binomial", (3, 0.4), 4.5, 11.25),
        ("generalized_negative_binomial", (2, 0.5), 2, 4),
    ],
)
def test_distributions_have_their_moments(name, parameters, mean, variance):
    mx.random.seed(1)
    sample, arrays = getattr(mx.random, name), [nd.array([value]) for value in parameters]
    for draws in (sample(*parameters, shape=(1, 40_000)), sample(*arrays, shape=40_000)):
        assert draws.shape == (1, 40_000)
        assert draws.asnumpy().mean() == pytest.approx(mean, rel=0.04)
        assert draws.asnumpy().var() == pytest.approx(variance, rel=0.06)


def test_discrete_draws():
    mx.random.seed(2)
    assert set(mx.random.randint(-2, 2, 200).asnumpy()) == {-2, -1, 0, 1}
    chosen, logs = mx.random.multinomial(nd.array([0.2, 0, 0.8]), 5000, get_prob=True)
    np.testing.assert_allclose(np.bincount(chosen.asnumpy()) / 5000, [0.2, 0, 0.8], atol=0.02)
    close(logs.exp(), np.where(chosen.asnumpy(), 0.8, 0.2))
    shuffled = mx.random.shuffle(nd.arange(50)).asnumpy().tolist()
    assert shuffled != sorted(shuffled) == list(range(50))


def test_a_seed_repeats_the_draws_of_a_graph():
    noise = sym.random.normal(shape=(0, 3)) + sym.random.gamma(2, shape=(0, 3))
    executor = (sym.var("x") + noise).simple_bind(mx.cpu(), x=(4, 3))
    runs = []
    for seed in (5, 6, 5):
        mx.random.seed(seed)
        runs.append(executor.forward()[0].asnumpy().tolist())
    assert runs[0] == runs[2] != runs[1]


def test_a_sampler_fills_out():
    out = nd.zeros((2, 3), dtype="float64")
    assert mx.random.uniform(1, 2, out=out) is out
    assert out.asnumpy().min() >= 1


def test_an_update_changes_the_weight_and_its_state():
    weight, momentum = nd.array([1]), nd.array([0.5])
    nd.sgd_mom_update(weight, nd.array([4]), momentum, lr=0.1, momentum=0.9, wd=1, out=weight)
    close(momentum, [-0.05])
    close(weight, [0.95])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: nd.pad(x, "reflect", (0, 0, 0, 0, 0, 0, 6, 0)), "cannot be mirrored"),
        (lambda x: nd.Crop(x, h_w=(7, 2)), "cannot take 7 of 6 pixels"),
        (lambda x: nd.topk(x, k=7), "only 6 elements"),
        (lambda x: nd.contrib.box_nms(x, coord_start=3), "no column 6"),
        (lambda x: nd.ROIPooling(x, x[0, 0], (2, 2), 1), "5 numbers"),
        (lambda x: nd.RNN(x[0], x, x, mode="gru", state_size=2, num_layers=1), "'state' must have"),
        (lambda x: nd.random.normal(0, -1), "scale must be at least 0"),
        (lambda x: nd.random.normal(x, 1), "all numbers or all arrays"),
        (lambda x: internal._npi_einsum(x, subscripts="ab"), "each axis"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        call(nd.array(X))
