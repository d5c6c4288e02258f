"""Operators written in Python."""

import numpy as np
import pytest

import refold
from refold import mx

nd, sym = mx.nd, mx.sym
calls = []


class Cube(mx.operator.CustomOp):
    def __init__(self, scale):
        self.scale = scale

    def forward(self, is_train, req, in_data, out_data, aux):
        calls.append(is_train)
        self.x = in_data[0]
        self.assign(out_data[0], req[0], self.x**3 * self.scale)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0] * self.x**2 * 3 * self.scale)


@mx.operator.register("cube")
class CubeProp(mx.operator.CustomOpProp):
    def __init__(self, scale="1"):
        super().__init__()
        self.scale = float(scale)

    def declare_backward_dependency(self, out_grad, in_data, out_data):
        return out_grad

    def create_operator(self, ctx, shapes, dtypes):
        return Cube(self.scale)


class Residual(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        data, label = (array.asnumpy() for array in in_data)
        self.assign(out_data[0], req[0], data - label[:, None])
        self.assign(out_data[1], req[1], nd.array([len(data)]))

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_data[0])


@mx.operator.register("residual")
class ResidualProp(mx.operator.CustomOpProp):
    def __init__(self):
        super().__init__(need_top_grad=False)

    def list_arguments(self):
        return ["data", "label"]

    def list_outputs(self):
        return ["error", "count"]

    def infer_shape(self, in_shape):
        return [in_shape[0], (in_shape[0][0],)], [in_shape[0], (1,)], []

    def create_operator(self, ctx, shapes, dtypes):
        return Residual()


def test_it_runs_on_arrays_with_its_options():
    assert nd.Custom(nd.array([2]), scale=0.5, op_type="cube").asscalar() == 4


def test_it_keeps_its_state_for_backward_and_is_never_recomputed():
    net = sym.var("x")
    with mx.AttrScope(force_mirroring="True"):
        for _ in range(4):
            net = sym.tanh(sym.Custom(net, op_type="cube", scale=2))
    with refold.options(memory="sublinear"):
        executor = sym.load_json(net.tojson()).simple_bind(mx.cpu(), x=(1000,))
    y, slope = np.linspace(0.7, 1, 1000), 1
    calls.clear()
    executor.forward(is_train=True, x=y)
    executor.backward()
    assert calls == [True] * 4
    for _ in range(4):
        y, slope = np.tanh(2 * y**3), slope * 6 * y**2 / np.cosh(2 * y**3) ** 2
    np.testing.assert_allclose(executor.grad_dict["x"].asnumpy(), slope, rtol=1e-3)


def test_a_loss_names_its_inputs_and_outputs_and_starts_its_own_gradient():
    net = sym.Custom(data=sym.var("x"), op_type="residual", name="fit")
    assert net.list_arguments() == ["x", "fit_label"]
    assert net.list_outputs() == ["fit_error", "fit_count"]
    executor = sym.BlockGrad(net[0]).simple_bind(mx.cpu(), x=(2, 1))
    executor.forward(is_train=True, x=np.array([[5], [7]]), fit_label=np.array([1, 2]))
    executor.backward()
    assert executor.grad_dict["x"].asnumpy().tolist() == [[4], [5]]


def test_inputs_are_matched_by_name():
    error, count = nd.Custom(label=nd.array([1]), data=nd.array([[3, 4]]), op_type="residual")
    assert (error.asnumpy().tolist(), count.asscalar()) == ([[2, 3]], 1)


def test_a_failure_names_the_operator_and_the_method():
    @mx.operator.register("broken")
    class Broken(CubeProp):
        def create_operator(self, ctx, shapes, dtypes):
            return Cube("no number")

    executor = sym.Custom(sym.var("x"), op_type="broken").simple_bind(mx.cpu(), x=(1,))
    with pytest.raises(refold.Error, match="forward of custom operator 'broken' failed"):
        executor.forward()
    with pytest.raises(refold.Error, match=r"__init__ of custom operator 'cube'.*'size'"):
        nd.Custom(nd.ones(1), op_type="cube", size=1)
    with pytest.raises(refold.Error, match="'unheard' is registered"):
        nd.Custom(nd.ones(1), op_type="unheard")


class Tally(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        aux[0] += 1
        self.assign(out_data[0], req[0], in_data[0] * aux[0])

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0] * aux[0])
        aux[0] += 10


@mx.operator.register("tally")
class TallyProp(mx.operator.CustomOpProp):
    def list_auxiliary_states(self):
        return ["count"]

    def infer_shape(self, in_shape):
        return in_shape, in_shape, [(1,)]

    def create_operator(self, ctx, shapes, dtypes):
        return Tally()


def test_both_passes_change_a_state_once_even_if_forward_is_repeated():
    net = sym.load_json(sym.Custom(sym.var("x"), op_type="tally", name="t").tojson())
    executor = net.simple_bind(mx.cpu(), x=(1,))
    executor.forward(is_train=True, x=np.ones(1))
    executor.backward(nd.ones(1))
    arrays = executor.outputs[0], executor.grad_dict["x"], executor.aux_dict["t_count"]
    assert [array.asscalar() for array in arrays] == [1, 1, 11]
    executor.forward_backward()
    assert [array.asscalar() for array in arrays] == [12, 12, 22]


@pytest.mark.parametrize("hybridized", [False, True])
def test_both_passes_change_a_state_on_the_tape(hybridized):
    x, count = nd.ones(1), nd.zeros(1)
    x.attach_grad()
    cached = nd.CachedOp(sym.Custom(sym.var("x"), op_type="tally"))
    with mx.autograd.record():
        y = cached(x, count) if hybridized else nd.Custom(x, count, op_type="tally")
    y.backward()
    assert [array.asscalar() for array in (y, x.grad, count)] == [1, 1, 11]
