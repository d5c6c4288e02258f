"""Symbols exported to files, and run by ONNX Runtime."""

import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import refold.onnx
from refold import mx
from refold.onnx.exporter import proto

S = mx.sym
X = S.var("data")
IMAGES = (2, 4, 9, 8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle.onnx"


def filled(net, **shapes):
    rng = np.random.default_rng(0)
    arguments, _, states = net.infer_shape(**shapes)
    names = net.list_arguments() + net.list_auxiliary_states()
    return {
        name: mx.nd.array(rng.uniform(0.5 if name.endswith("var") else -1, 1, shape))
        for name, shape in zip(names, arguments + states, strict=True)
    }


def natively(net, arrays):
    return [y.asnumpy() for y in net.bind(mx.cpu(), arrays, aux_states=arrays).forward()]


def run(path, **inputs):
    onnx.checker.check_model(path, full_check=True)
    feeds = {name: np.asarray(array) for name, array in inputs.items()}
    return onnxruntime.InferenceSession(path).run(None, feeds)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def ports(side):
    dims = {port.name: port.type.tensor_type.shape.dim for port in side}
    return {name: [d.dim_param or d.dim_value or None for d in dims[name]] for name in dims}


def pool(kind, **more):
    return S.Pooling(X, kernel=(3, 2), stride=(2, 2), pool_type=kind, **more)


def classifier():
    net = S.Convolution(X, kernel=(3, 3), num_filter=16, name="conv")
    net = S.relu(S.BatchNorm(net, fix_gamma=False, name="bn"))
    net = S.reshape(S.Pooling(net, kernel=(2, 2), stride=(2, 2)), (-1, 16, 9))
    net = S.FullyConnected(S.Dropout(net), num_hidden=5, name="fc")
    return S.SoftmaxOutput(net, name="prob")


STANDARD = [
    (S.Convolution(X, kernel=(3, 2), dilate=(2, 1), num_group=2, num_filter=6), "Conv"),
    (
        S.Deconvolution(X, kernel=(3, 3), stride=(2, 2), adj=(1, 0), num_filter=3, no_bias=False),
        "ConvTranspose",
    ),
    (S.FullyConnected(X, num_hidden=3), "Flatten Gemm"),
    (S.BatchNorm(X, fix_gamma=False), "BatchNormalization"),
    (S.LayerNorm(X), "LayerNormalization"),
    (S.InstanceNorm(X), "InstanceNormalization"),
    (pool("max", pooling_convention="full", pad=(1, 0)), "MaxPool"),
    (pool("max", layout="NHWC"), "Transpose MaxPool Transpose"),
    (pool("avg", pad=(1, 1)), "AveragePool"),
    (pool("avg", pad=(1, 1), count_include_pad=False), "AveragePool"),
    (pool("sum"), "AveragePool Mul"),
    (pool("avg", global_pool=True), "GlobalAveragePool"),
    (pool("max", global_pool=True), "Reshape ReduceMax Reshape"),
    (S.UpSampling(X, scale=3, sample_type="nearest"), "Resize"),
    (S.contrib.BilinearResize2D(X, height=14, width=5), "Resize"),
    (S.contrib.BilinearResize2D(X, height=4, width=19, align_corners=False), "Resize"),
    (S.LeakyReLU(X, slope=0.1), "LeakyRelu"),
    (S.LeakyReLU(X, act_type="prelu"), "PRelu"),
    (S.clip(X, -0.2, 0.4), "Clip"),
    (S.softmax(X, axis=1), "Softmax"),
    (S.split(X, num_outputs=2), "Split"),
]


@pytest.mark.parametrize(("net", "expected"), STANDARD, ids=[net.name for net, _ in STANDARD])
def test_layers_become_the_standard_operators(path, net, expected):
    arrays = filled(net, data=IMAGES)
    refold.onnx.export(net, arrays, {"data": IMAGES}, path)
    assert operators(path) == expected.split()
    for actual, wanted in zip(run(path, data=arrays["data"]), natively(net, arrays), strict=True):
        assert_allclose(actual, wanted, atol=1e-5)


def test_names_are_the_users_and_labels_are_dropped(path):
    net = S.Group([classifier(), X * 2, X])
    arrays = filled(net, data=IMAGES)
    params = {f"{'aux' if 'moving' in n else 'arg'}:{n}": x for n, x in arrays.items()}
    del params["arg:prob_label"]
    refold.onnx.export(net, params, {"data": IMAGES}, path)
    graph = onnx.load(path).graph
    assert ports(graph.input) == {"data": list(IMAGES)}
    assert list(ports(graph.output)) == [*net.list_outputs()[:2], "data_1"]
    assert {"conv_weight", "bn_moving_var", "fc_bias"} < {x.name for x in graph.initializer}
    for actual, wanted in zip(run(path, data=arrays["data"]), natively(net, arrays), strict=True):
        assert_allclose(actual, wanted, atol=1e-5)


def test_a_label_needs_no_shape_even_where_none_can_be_inferred(path):
    net = S.SoftmaxOutput(X, S.reshape(S.var("words"), (-1,)))
    refold.onnx.export(net, {}, {"data": (6, 4)}, path)
    assert operators(path) == ["Softmax"]


def test_the_gamma_that_batch_norm_ignores_is_not_exported(path):
    net = S.BatchNorm(X, name="bn")
    stored = {"bn_gamma": 5, "bn_beta": 0, "bn_moving_mean": 0, "bn_moving_var": 1}
    params = {name: mx.nd.array([value]) for name, value in stored.items()}
    refold.onnx.export(net, params, {"data": (2, 1)}, path)
    assert_allclose(run(path, data=np.float32([[1], [3]]))[0], [[0.9995], [2.9985]], rtol=1e-4)


def test_the_deprecated_operators_of_face_detectors_export(path):
    grown = S.Crop(S.UpSampling(X, scale=2, sample_type="nearest"), S.var("like"))
    net = S.Group([grown, S.SoftmaxActivation(S.concat(X, -X), mode="channel")])
    refold.onnx.export(net, {}, {"data": (1, 1, 2, 2), "like": (1, 1, 3, 3)}, path)
    cropped, shares = run(path, data=np.float32([[[[1, 2], [3, 4]]]]))
    assert_array_equal(cropped[0, 0], [[1, 1, 2], [1, 1, 2], [3, 3, 4]])
    assert_allclose(shares.sum(axis=1), 1, rtol=1e-6)


def test_all_that_cannot_be_exported_is_listed_at_once(path):
    net = S.Dropout(S.gammaln(X, name="g"), mode="always", name="d")
    with pytest.raises(refold.Error) as refusal:
        refold.onnx.export(S.contrib.box_nms(net, name="n"), {}, {"data": (1, 5, 6)}, path)
    for part in ("gammaln (at 'g')", "Dropout, which is random (at 'd')", "box_nms (at 'n')"):
        assert part in str(refusal.value)
    assert not list(path.parent.iterdir())


def test_unknown_operators_are_listed_at_once(path):
    text = S.tanh(S.relu(X)).tojson().replace('"relu"', '"Ours"').replace('"tanh"', '"Theirs"')
    with pytest.raises(refold.Error, match=r"Ours \(at .*Theirs \(at "):
        refold.onnx.export(S.load_json(text), {}, {"data": (2,)}, path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fc_bias": None}, "no parameter and no input shape for 'fc_bias'"),
        ({"fc_bias": mx.nd.zeros(6)}, r"'fc_bias' must have shape \(5,\)"),
        ({"fc_bias": [0] * 5}, "'fc_bias' must be an array"),
    ],
)
def test_a_wrong_parameter_is_named(path, change, message):
    params = filled(classifier(), data=IMAGES) | change
    params = {name: array for name, array in params.items() if array is not None}
    with pytest.raises(refold.Error, match=message):
        refold.onnx.export(classifier(), params, {"data": IMAGES}, path)


@pytest.mark.parametrize("exported_with", [1, 2])
def test_a_dynamic_batch_takes_any_size(path, exported_with):
    rows = S.reshape(X, (-1, 8))
    centred = S.broadcast_sub(rows, S.mean(rows, axis=0, keepdims=True)) + S.ones_like(rows)
    net = S.Group([classifier(), S.reverse(centred, axis=0)])
    shape = (exported_with, *IMAGES[1:])
    params = filled(net, data=shape)
    refold.onnx.export(net, params, {"data": shape}, path, dynamic_batch=True)
    assert list(ports(onnx.load(path).graph.output).values()) == [["batch", 5], [None, 8]]
    for batch in (1, 7):
        fresh = filled(net, data=(batch, *IMAGES[1:]))
        arrays = params | {name: fresh[name] for name in ("data", "prob_label")}
        for actual, wanted in zip(
            run(path, data=fresh["data"]), natively(net, arrays), strict=True
        ):
            assert_allclose(actual, wanted, atol=1e-5)


def test_a_graph_that_fixes_its_batch_says_where(path):
    net = S.reshape(X, (2, 3, 2), name="fixed")
    with pytest.raises(refold.Error, match=r"cannot be left open.*'fixed'"):
        refold.onnx.export(net, {}, {"data": (2, 6)}, path, dynamic_batch=True)


def test_half_precision_halves_the_weights_and_spares_the_indices(path):
    net = S.Embedding(X + 1, input_dim=3000, output_dim=8, name="table")
    net = S.softmax(S.tanh(S.FullyConnected(net, num_hidden=4, name="fc")))
    arrays = filled(net, data=(2, 2)) | {"data": mx.nd.array([[2048, 2050], [2996, 0]])}
    refold.onnx.export(net, arrays, {"data": (2, 2)}, path, fp16=True)
    weights = {tuple(x.dims): x.data_type for x in onnx.load(path).graph.initializer}
    assert weights[4, 16] == onnx.TensorProto.FLOAT16
    (actual,) = run(path, data=arrays["data"])
    assert actual.dtype == np.float32
    assert_allclose(actual, natively(net, arrays)[0], atol=2e-3)


def test_large_weights_go_into_a_second_file(path, monkeypatch):
    monkeypatch.setattr(proto, "MOST_INLINE_BYTES", 1000)
    arrays = filled(classifier(), data=IMAGES)
    refold.onnx.export(classifier(), arrays, {"data": IMAGES}, path)
    assert sorted(file.name for file in path.parent.iterdir()) == [path.name, f"{path.name}.data"]
    assert path.stat().st_size < 4 * (arrays["conv_weight"].size + arrays["fc_weight"].size)
    assert_allclose(run(path, data=arrays["data"])[0], natively(classifier(), arrays)[0], atol=1e-5)


def test_mxnets_exporter_takes_files_or_objects(path, tmp_path):
    net, arrays = classifier(), filled(classifier(), data=IMAGES)
    params = {name: x for name, x in arrays.items() if name not in ("data", "prob_label")}
    net.save(graph := tmp_path / "net.json")
    mx.nd.save(weights := tmp_path / "net.params", {f"arg:{n}": x for n, x in params.items()})
    assert mx.contrib.onnx.export_model(str(graph), weights, [IMAGES], np.float32, path) == path
    assert_allclose(run(path, data=arrays["data"])[0], natively(net, arrays)[0], atol=1e-5)
    dynamic = {"dynamic": True, "dynamic_input_shapes": [(None, *IMAGES[1:])]}
    mx.onnx.export_model(net, [params, {}], [IMAGES], ["float32"], path, **dynamic)
    assert ports(onnx.load(path).graph.input) == {"data": ["batch", *IMAGES[1:]]}
    with pytest.raises(refold.Error, match="3 items for the inputs 'data'"):
        mx.onnx.export_model(net, params, [IMAGES] * 3, onnx_file_path=path)


def test_a_long_chain_needs_no_recursion(path):
    nodes = [{"op": "tanh", "name": "n", "inputs": [[n, 0]]} for n in range(5000)]
    text = json.dumps({"nodes": [{"op": "null", "name": "x"}, *nodes], "heads": [[5000, 0]]})
    refold.onnx.export(S.load_json(text), {}, {"x": (2,)}, path)
    assert operators(path) == ["Tanh"] * 5000


def test_without_onnx_the_error_names_the_extra(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(refold.Error, match=r"refold\[onnx\]"):
        refold.onnx.export(S.relu(X), {}, {"data": (2,)}, path)


def test_an_exported_check_fails_on_a_bad_value(path):
    net = mx.sym.take(mx.sym.var("x"), mx.sym.var("index"), mode="raise")
    refold.onnx.export(net, {}, {"x": (2,), "index": (2,)}, path, dynamic_batch={"index": 0})
    x = np.array([5, 6], "float32")
    assert_array_equal(run(path, x=x, index=np.array([1, 0, 1], "float32"))[0], [6, 5, 6])
    with pytest.raises(Exception, match="out of data bounds"):
        run(path, x=x, index=np.array([1, 2], "float32"))
