"""Composition, names, attributes and inference."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

from refold import mx
from refold.mx.graph.lowering import lower

S = mx.sym


@pytest.fixture(autouse=True)
def fresh_names():
    with mx.name.NameManager():
        yield


def small_net():
    x = S.Convolution(S.var("data"), kernel=(3, 3), num_filter=4, name="conv")
    return S.SoftmaxOutput(S.FullyConnected(S.BatchNorm(x, name="bn"), num_hidden=5), name="out")


def test_missing_inputs_become_variables():
    net = small_net()
    assert net.list_arguments() == [
        *("data", "conv_weight", "conv_bias", "bn_gamma", "bn_beta"),
        *("fullyconnected0_weight", "fullyconnected0_bias", "out_label"),
    ]
    assert net.list_auxiliary_states() == ["bn_moving_mean", "bn_moving_var"]
    assert net.list_outputs() == ["out_output"]
    assert net.attr_dict()["bn_moving_var"]["__init__"] == '["one", {}]'


def test_automatic_names():
    x = S.var("x")
    made = [x + x, x + x, 1 - x, -x, x > 1, S.maximum(x, 1), S.Concat(x, x), x.sum(), S.zeros(1)]
    assert [symbol.name for symbol in made] == [
        *("_plus0", "_plus1", "_rminusscalar0", "_mulscalar0", "_greater_scalar0"),
        *("_maximumscalar0", "concat0", "sum0", "_zeros0"),
    ]
    with mx.name.Prefix("a_"):
        assert [S.relu(x).name, S.relu(x, name="r").name] == ["a_relu0", "a_r"]


def test_attributes_come_from_scopes_and_have_two_spellings():
    with mx.AttrScope(ctx_group="outer", __note__="n"), mx.AttrScope(ctx_group="inner"):
        net = S.FullyConnected(S.var("x"), num_hidden=np.int64(2), lr_mult=0.5, name="fc")
    assert net.attr("ctx_group") == net.attr("__ctx_group__") == "inner"
    assert net.list_attr()["num_hidden"] == "2"
    assert net.attr_dict()["fc_weight"]["lr_mult"] == "0.5"
    assert S.var("y").list_attr() == {}


def test_force_mirroring_reaches_the_compiler():
    first = S.tanh(S.var("x"), name="first")
    first._set_attr(force_mirroring="True")
    step = lower(S.exp(first, name="second")._infer_all({"x": (2,)}, None), training=True)
    origins = [(node.origin.name, node.origin.remat_hint) for node in step.graph.nodes]
    assert origins == [("first", True), ("second", None)]


def test_outputs_are_chosen_by_number_name_or_slice():
    internals = small_net().get_internals()
    assert internals["bn_output"].list_arguments()[-1] == "bn_beta"
    assert internals[-1].name == "out"
    assert internals[:2].list_outputs() == ["data", "conv_weight"]
    assert internals["conv_output"].get_children().list_outputs()[1] == "conv_weight"
    first, second = S.split(S.var("x"), num_outputs=2, name="s")
    assert S.Group([second, first]).list_outputs() == ["s_output1", "s_output0"]
    with pytest.raises(IndexError):
        internals[99]
    with pytest.raises(mx.MXNetError, match="did you mean 'bn_output'"):
        internals["bn_outputs"]


def test_calling_a_symbol_replaces_arguments_in_a_copy():
    head = S.FullyConnected(S.var("features"), num_hidden=2, no_bias=True, name="fc")
    assert head(features=S.relu(S.var("x"))).list_arguments() == ["x", "fc_weight"]
    assert head.list_arguments() == ["features", "fc_weight"]


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_copy_is_equal_and_apart(duplicate):
    net = small_net()
    twin = duplicate(net)
    assert twin.tojson() == net.tojson()
    twin._set_attr(mirror_stage="True")
    assert net.attr("mirror_stage") is None


def test_shapes_of_parameters_are_inferred():
    arguments, outputs, states = small_net().infer_shape(data=(2, 3, 6, 5))
    assert arguments == [(2, 3, 6, 5), (4, 3, 3, 3), (4,), (4,), (4,), (5, 48), (5,), (2,)]
    assert (outputs, states) == ([(2, 5)], [(4,), (4,)])


def test_shapes_flow_backwards():
    state = S.FullyConnected(S.zeros((0, 3)), num_hidden=4, no_bias=True)
    net = S.concat(S.var("rest"), state + S.var("x"), dim=1) * S.var("y")
    arguments, _, _ = net.infer_shape(y=(7, 10))
    assert arguments == [(7, 6), (4, 3), (7, 4), (7, 10)]


def test_partial_shapes():
    net = S.FullyConnected(S.var("x", shape=(0, 4)), num_hidden=3, no_bias=True)
    assert net.infer_shape_partial() == ([(0, 4), (3, 4)], [(0, 3)], [])
    assert (S.var("x") + S.var("y")).infer_shape(x=(2, 0), y=(0, 3))[1] == [(2, 3)]
    with pytest.warns(UserWarning, match="'x'"):
        assert net.infer_shape() == (None, None, None)


def test_types_flow_both_ways():
    arguments, outputs, states = small_net().infer_type(out_label="float16")
    assert arguments[:4] == [np.float16] * 3 + [np.float32]
    assert (outputs, states) == ([np.float16], [np.float32] * 2)
    assert S.cast(S.var("x"), "int32").infer_type_partial() == ([None], [np.int32], [])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: small_net().infer_shape(dta=(1,)), "no argument 'dta'; did you mean 'data'"),
        (lambda: small_net().infer_shape(data=(1, 3, 2, 2)), "Convolution 'conv'.*exceeds"),
        (
            lambda: small_net().infer_shape(data=(1, 3, 5, 5), bn_beta=(3,)),
            r"BatchNorm 'bn': 'bn_beta' must have shape \(4,\), not \(3,\)",
        ),
        (lambda: small_net().plan(), "cannot infer the shape of 'data'"),
        (lambda: S.relu(small_net().get_internals()), "must be one output"),
        (lambda: S.relu(dta=S.var("x")), "no relu input 'dta'"),
        (lambda: S.FullyConnected(bias=S.var("b"), num_hidden=1, no_bias=True), "too many inputs"),
        (lambda: S.var("x") + "1", "Symbols and numbers"),
        (lambda: bool(S.var("x")), "no truth value"),
        (lambda: S.Group([]), "one or more Symbols"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        call()


def test_nothing_recurses_over_a_long_chain():
    net = S.var("x")
    for _ in range(5 * sys.getrecursionlimit()):
        net = S.tanh(net)
    net = copy.deepcopy(S.load_json((net + S.var("y")).tojson()))
    step = lower(net._infer_all({"y": (2,)}, None), training=True)
    assert [value.shape for value in step.graph.parameters] == [(2,), (2,)]


def test_install_redirects_every_import():
    script = """
import refold.mx
refold.mx.install()
import mxnet, mxnet.ndarray, mxnet.sym
from mxnet.base import MXNetError
from mxnet.symbol import _internal
from mxnet.test_utils import assert_almost_equal
assert mxnet is refold.mx and MXNetError is refold.Error and _internal is mxnet.sym._internal
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_debug_str_lists_the_outputs_and_every_node():
    net = S.BatchNorm(S.var("x").tan(name="t"), eps=0.1, name="bn")
    lines = net.debug_str().splitlines()
    assert lines[:3] == ["Symbol Outputs:", "\toutput[0]=bn(0)", "Variable:x"]
    assert {"Op:tan, Name=t", "\targ[0]=t(0)", "\targ[4]=bn_moving_var(0) version=1"} < set(lines)
    assert lines[-2:] == ["Attrs:", "\teps=0.1"]


def test_operators_are_methods():
    net = S.var("x").space_to_depth(block_size=2).arctan().split_v2((1,), axis=1)
    assert net.infer_shape(x=(1, 1, 4, 4))[1] == [(1, 1, 2, 2), (1, 3, 2, 2)]
    assert net.get_inputs().list_outputs() == ["x"]


def test_simple_bind_shares_the_arrays_that_it_is_told_to():
    net = S.BatchNorm(S.var("x"), name="bn")
    first = net.simple_bind(mx.cpu(), x=(4, 3))
    second = net.simple_bind(mx.cpu(), shared_arg_names=["bn_beta"], shared_exec=first, x=(2, 3))
    for side, name in (("arg", "bn_beta"), ("grad", "bn_beta"), ("aux", "bn_moving_var")):
        assert getattr(second, f"{side}_dict")[name] is getattr(first, f"{side}_dict")[name]
    assert second.arg_dict["bn_gamma"] is not first.arg_dict["bn_gamma"]


def test_automatic_names_leave_out_the_namespace():
    x = mx.sym.var("x")
    with mx.name.NameManager():
        made = mx.sym.contrib.box_iou(x, x), mx.sym.linalg.gemm2(x, x), mx.sym.random.uniform()
    assert [symbol.name for symbol in made] == ["box_iou0", "gemm20", "_random_uniform0"]


def test_the_misspelt_order_in_an_export_of_sort_is_understood():
    text = mx.sym.sort(mx.sym.var("x"), is_ascend=False).tojson()
    net = mx.sym.load_json(text.replace("is_ascend", "is_ascend_s"))
    assert net.eval(x=mx.nd.array([1, 3, 2]))[0].asnumpy().tolist() == [3, 2, 1]
