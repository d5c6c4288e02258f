"""Partitioned symbols: what they look like, and what they compute."""

import os
import pickle
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from native import graph_of
from numpy.testing import assert_allclose, assert_array_equal

import refold
from refold import mx
from refold.mx.graph import backends
from refold.mx.graph.lowering import lower
from refold.mx.ops.registry import OPERATORS
from refold.onnx.engine import primitive
from refold.onnx.engine.primitive import CPU, CUDA, TENSORRT, Engine, EngineOptions
from refold.onnx.exporter import proto
from refold.runtime.reference import evaluate
from refold.settings import cache_folder

S, trt = mx.sym, mx.contrib.tensorrt
X = S.var("data")
SHAPES = {"data": (2, 3, 6, 6)}


@pytest.fixture(autouse=True)
def isolated_switches(monkeypatch):
    monkeypatch.setattr(backends, "_BACKENDS", dict(backends._BACKENDS))
    yield
    trt.set_use_fp16(False)


def network():
    net = S.Convolution(X, kernel=(3, 3), num_filter=4, name="conv")
    net = S.LeakyReLU(S.BatchNorm(net, fix_gamma=False, name="bn"), act_type="prelu", name="act")
    return S.SoftmaxOutput(S.FullyConnected(net, num_hidden=5, name="fc"), name="prob")


def bound(net, shapes=SHAPES, **more):
    executor = net.simple_bind(mx.cpu(), **shapes, **more)
    for name, array in (executor.arg_dict | executor.aux_dict).items():
        rng = np.random.default_rng(list(name.encode()))
        array[:] = rng.uniform(0.5 if name.endswith("var") else -1, 1, array.shape)
    return executor


def outputs(net, shapes=SHAPES):
    return [y.asnumpy() for y in bound(net, shapes, grad_req="null").forward()]


def test_a_region_is_one_node_and_the_rest_is_as_it_was():
    net = network()
    split = net.get_backend_symbol("TensorRT")
    computed = [name for name in split.get_internals().list_outputs() if name.endswith("_output")]
    assert computed == ["bn_output", "act_output", "prob_output"]
    assert split.get_children().list_outputs() == [
        "act_output",
        "fc_weight",
        "fc_bias",
        "prob_label",
    ]
    for listed in ("list_arguments", "list_auxiliary_states", "list_outputs"):
        assert getattr(split, listed)() == getattr(net, listed)()
    assert split.infer_shape(**SHAPES) == net.infer_shape(**SHAPES)
    assert split.infer_type(data="float16") == net.infer_type(data="float16")
    assert "__region__" not in net.tojson()
    assert_allclose(outputs(split), outputs(net), atol=1e-6)


def test_the_plan_says_which_provider_runs_what():
    split = network().get_backend_symbol("TensorRT")
    for plan in (split.plan("null", **SHAPES), bound(split, grad_req="null").plan):
        steps = [(step.nodes, step.provider) for step in plan.steps]
        assert steps == [(("conv", "bn"), CPU), (("act",), None), (("fc", "prob"), CPU)]
        assert f"3, 2 on {CPU}" in str(plan)


def test_each_node_left_out_has_its_reason():
    net = S.relu(
        S.FullyConnected(S.exp(X, name="e"), num_hidden=2, no_bias=True, name="fc"), name="r"
    )
    attrs = net.get_backend_symbol("TensorRT").attr_dict()
    assert "all_operators=True" in attrs["e"]["__left_out__"]
    assert "only with a bias" in attrs["fc"]["__left_out__"]
    assert "no neighbour" in attrs["r"]["__left_out__"]
    assert len(net.optimize_for("TensorRT", all_operators=True).get_internals()) == 3


def test_the_operators_that_backends_name_exist():
    names = {op.name for op in OPERATORS.values()}
    assert names >= backends._ALWAYS_IN_TENSORRT
    assert all(any(n.startswith(start) for n in names) for start in backends._NEVER_EXPORTED)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "TensorRt"}, "did you mean 'TensorRT'"),
        ({"backend": "TensorRT", "precision": "int8"}, "one of fp32, fp16"),
        ({"backend": "TensorRT", "precison": "fp16"}, "did you mean 'precision'"),
        (
            {"backend": "TensorRT", "args": {"fc_bias": mx.nd.zeros(9)}, "shape_dict": SHAPES},
            "'fc_bias' must have shape",
        ),
    ],
)
def test_wrong_options_are_named(arguments, message):
    with pytest.raises(refold.Error, match=message):
        network().optimize_for(**arguments)


def test_regions_are_never_merged_around_a_node_left_out():
    a = S.relu(S.relu(X, name="a0"), name="a1")
    net = S.relu(S.elemwise_add(a, S.sin(a, name="b"), name="c0"), name="c1")
    split = net.get_backend_symbol("TensorRT")
    steps = [step.nodes for step in split.plan("null", **SHAPES).steps]
    assert steps == [("a0", "a1"), ("b",), ("c0", "c1")]
    assert_array_equal(outputs(split), outputs(net))


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_keep_their_values(seed):
    rng = np.random.default_rng(seed)
    unary = [S.relu, S.tanh, S.sigmoid, S.abs, S.identity, S.softmax, S.transpose, S.LayerNorm]
    binary = [S.elemwise_add, S.elemwise_mul, S.broadcast_maximum, S.dot]
    values = [X, S.var("other")]
    for _ in range(24):
        count = rng.integers(1, 3)
        operator = rng.choice(unary if count == 1 else binary)
        values.append(
            operator(*[values[-1 - i] for i in rng.integers(len(values), size=count) // 2])
        )
    net = S.Group([values[0], values[1], values[rng.integers(2, 20)], *values[-3:]])
    taken = {OPERATORS[f.__name__].name for f in unary + binary if rng.random() < 0.75}
    mx.subgraph.register_backend("chance", lambda name, _: None if name in taken else "unlucky")
    split, shapes = net.get_backend_symbol("chance"), {"data": (4, 4), "other": (4, 4)}
    assert any(step.provider for step in split.plan("null", **shapes).steps)
    assert_allclose(outputs(split, shapes), outputs(net, shapes), rtol=1e-3, atol=1e-4)


def test_what_proves_not_to_export_runs_natively():
    net = S.relu(S.cast(S.erf(S.cast(S.relu(X), "float64"), name="wide"), "float32"))
    split = net.get_backend_symbol("ONNXRuntime")
    providers = {n: s.provider for s in split.plan("null", **SHAPES).steps for n in s.nodes}
    assert (providers["wide"], providers[net.name]) == (None, CPU)
    assert_array_equal(outputs(split), outputs(net))


@pytest.mark.parametrize("is_train", [True, False])
def test_gradients_are_computed_natively(is_train):
    whole, split = bound(network()), bound(network().get_backend_symbol("ONNXRuntime"))
    for executor in (whole, split):
        executor.forward(is_train)
        executor.backward()
    assert not any(step.provider for step in split.plan.steps)
    assert np.abs(split.grad_dict["conv_weight"].asnumpy()).max() > 0
    assert_array_equal(split.grad_dict["conv_weight"], whole.grad_dict["conv_weight"])
    assert_array_equal(split.aux_dict["bn_moving_var"], whole.aux_dict["bn_moving_var"])


def test_an_engine_sees_weights_change():
    executor = bound(network().get_backend_symbol("ONNXRuntime"), grad_req="null")
    executor.forward()
    executor.arg_dict["fc_weight"][:] = executor.arg_dict["fc_bias"][:] = 0
    assert_allclose(executor.forward()[0].asnumpy(), 0.2, rtol=1e-6)


@pytest.mark.parametrize("inline_bytes", [proto.MOST_INLINE_BYTES, 0])
def test_absorbed_weights_are_copies_that_travel_with_the_symbol(inline_bytes, monkeypatch):
    monkeypatch.setattr(proto, "MOST_INLINE_BYTES", inline_bytes)
    whole, split = bound(network()), network().get_backend_symbol("TensorRT")
    args = {n: x for n, x in whole.arg_dict.items() if n not in ("data", "prob_label")}
    before = list(args), list(whole.aux_dict)
    assert [list(d) for d in trt.init_tensorrt_params(split, args, whole.aux_dict)] == [
        ["act_gamma"],
        [],
    ]
    assert (list(args), list(whole.aux_dict)) == before
    args["conv_weight"][:] = 0
    for net in (split, S.load_json(split.tojson()), pickle.loads(pickle.dumps(split))):
        assert net.list_inputs() == ["data", "act_gamma", "prob_label"]
        assert len(net.get_internals()) == 6
        assert_allclose(outputs(net), outputs(network()), atol=1e-6)
    trained = [bound(net).forward(is_train=True)[0].asnumpy() for net in (split, network())]
    assert_allclose(*trained, atol=1e-6)


def test_a_weight_that_others_read_is_not_absorbed():
    w = S.var("w")
    split = S.Group([S.relu(X * w), S.exp(w)]).get_backend_symbol("TensorRT")
    assert list(trt.init_tensorrt_params(split, {"w": mx.nd.ones(3)}, {})[0]) == ["w"]
    assert split.list_arguments() == ["data", "w"]


def test_half_precision_is_off_until_asked_for_and_is_read_when_binding(monkeypatch):
    models, real = [], onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda m, *a, **k: models.append(m) or real(m, *a, **k)
    )

    def convolves_in(executor):
        models.clear()
        assert_allclose(executor.forward()[0].asnumpy(), outputs(network())[0], atol=1e-2)
        graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(models[0])).graph
        (features,) = (node.output[0] for node in graph.node if node.op_type == "Conv")
        (code,) = (x.type.tensor_type.elem_type for x in graph.value_info if x.name == features)
        return onnx.helper.tensor_dtype_to_np_dtype(code).name

    assert trt.get_use_fp16() is False
    split = network().get_backend_symbol("TensorRT")
    trt.set_use_fp16(True)
    half, pinned = bound(split), bound(network().optimize_for("TensorRT", precision="fp32"))
    trt.set_use_fp16(False)
    assert list(map(convolves_in, (half, pinned, bound(split)))) == [
        "float16",
        "float32",
        "float32",
    ]


def on_gpu(net):
    graph = lower(net._infer_all({"data": (3,)}, None), False, mx.gpu(1)).graph
    return evaluate(graph, [np.float32([-1, 0, 2])])[0]


@pytest.fixture
def gpu_device(monkeypatch):
    """Records what ONNX Runtime is asked for, and has its CPU provider stand in."""
    seen, real = SimpleNamespace(loaded=[TENSORRT, CUDA, CPU]), onnxruntime.InferenceSession

    def session(model, options, providers, **more):
        onnx.checker.check_model(model)
        seen.providers, seen.more = dict(providers), more
        made = real(model, options, providers=[CPU])
        made.get_providers = lambda: seen.loaded
        return made

    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    return seen


def test_a_gpu_context_gets_tensorrt_with_a_cache_and_no_tf32(gpu_device):
    folders = set()
    for net, expected in ((S.relu(X + X), [0, 0, 4]), (S.relu(X * X), [1, 0, 4])):
        assert_array_equal(on_gpu(net.get_backend_symbol("TensorRT")), expected)
        assert list(gpu_device.providers) == [TENSORRT, CUDA]
        chosen = gpu_device.providers[TENSORRT]
        assert (chosen["device_id"], chosen["trt_engine_cache_enable"]) == (1, True)
        folders.add(chosen["trt_engine_cache_path"])
    assert folders == set(map(str, (cache_folder() / "tensorrt").iterdir()))
    assert len(folders) == 2
    assert gpu_device.providers[CUDA]["use_tf32"] == 0
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "0"
    assert gpu_device.more == {"enable_fallback": False}


@pytest.mark.parametrize("gpu", ["interpreter"], indirect=True)
def test_an_engine_works_on_the_gpu_runtime_s_own_memory(gpu, gpu_device):
    executor = (S.relu(X + X).get_backend_symbol("TensorRT")).simple_bind(gpu, "null", data=(3,))
    assert_array_equal(executor.forward(data=np.float32([-1, 0, 2]))[0].asnumpy(), [0, 0, 4])
    assert [step.provider for step in executor.plan.steps] == [TENSORRT]


def test_a_gpu_context_never_falls_back_to_the_cpu(gpu_device, monkeypatch):
    monkeypatch.setenv("REFOLD_CACHE", "")
    split = S.relu(X + X).get_backend_symbol("TensorRT")
    gpu_device.loaded = [CPU]
    with pytest.raises(refold.Error, match="did not load"):
        on_gpu(split)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    with pytest.raises(refold.Error, match=f"has no {TENSORRT}.*onnxruntime-gpu"):
        on_gpu(split)


@pytest.mark.parametrize("variance", [1, 1e6, 1e-9])
def test_no_operator_mixes_half_and_full_precision(variance, monkeypatch):
    def exported(*given):
        models.append(real(*given))
        return models[-1]

    models, real = [], primitive.to_model
    monkeypatch.setattr(primitive, "to_model", exported)
    net = S.BatchNorm(
        S.Convolution(X, kernel=(1, 1), num_filter=4), eps=1e-8, fix_gamma=False, name="bn"
    )
    given = bound(net)
    given.aux_dict["bn_moving_var"][:] = variance
    weights = {name: x for name, x in given.arg_dict.items() if name != "data"}
    split = net.optimize_for("TensorRT", precision="fp16")
    trt.init_tensorrt_params(split, weights, given.aux_dict)
    bound(split, grad_req="null").forward()
    graph = onnx.shape_inference.infer_shapes(models[0], strict_mode=True).graph
    types = {x.name: x.type.tensor_type.elem_type for x in (*graph.input, *graph.value_info)}
    types |= {x.name: x.data_type for x in graph.initializer}
    (norm,) = (node for node in graph.node if node.op_type == "BatchNormalization")
    wanted = onnx.TensorProto.FLOAT16 if variance == 1 else onnx.TensorProto.FLOAT
    assert {types[name] for name in norm.input} == {wanted}


def test_an_engine_on_a_gpu_gets_aligned_inputs_that_are_ready(monkeypatch):
    import torch

    events, real = [], primitive._binding_arguments
    monkeypatch.setattr(EngineOptions, "provider", CPU)
    monkeypatch.setattr(Engine, "_providers", lambda _: [(CPU, {})])
    monkeypatch.setattr(primitive, "_wait_for", lambda _: events.append("waits"))
    monkeypatch.setattr(primitive, "_binding_arguments", lambda x: events.append(x) or real(x))
    block = torch.arange(200.0)
    start = -block.data_ptr() % 256 // 4 + 1
    x, y = block[start : start + 4], block[start + 64 : start + 68]
    Engine(graph_of(lambda x: x * 2, (4,)), EngineOptions(gpu=0)).run([x], [y])
    assert y.tolist() == (2 * x).tolist()
    assert events[0] == "waits"
    assert not {x.data_ptr(), y.data_ptr()} & {bound.data_ptr() for bound in events[1:]}


def test_a_check_in_a_region_still_raises():
    net = S.take(S.exp(X), S.var("index") + 1, mode="raise") * 2
    executor = net.get_backend_symbol("ONNXRuntime").simple_bind(
        mx.cpu(), "null", data=(2,), index=(1,)
    )
    assert executor.forward()[0].asscalar() == 2
    with pytest.raises(IndexError, match=r"index 2\.0 is out of range"):
        executor.forward(index=np.ones(1))
