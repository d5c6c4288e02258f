"""Arrays that change, are freed or go unused between a recorded call and its backward pass."""

import gc
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import refold
from refold import mx
from refold.mx import autograd, gluon, nd

either_way = pytest.mark.parametrize("hybrid", [False, True])


def leaf(*values, grad_req="write"):
    (x := nd.array(values)).attach_grad(grad_req)
    return x


def block_of(function, hybrid=True):
    (block := gluon.nn.HybridLambda(function)).hybridize(hybrid)
    return block


WRITES = {
    "whole": lambda x: x.__setitem__(slice(None), 0),
    "element": lambda x: x.__setitem__(0, 0),
    "sign": lambda x: x.__iadd__(1),
    "out": lambda x: nd.exp(x, out=x),
    "copyto": lambda x: nd.zeros(2).copyto(x),
    "view": lambda x: x.reshape(2, 1)[0].__imul__(0),
    "update": lambda x: nd.sgd_update(x, nd.ones(2), lr=1, out=x),
    "dlpack": lambda x: nd.from_dlpack(x.to_dlpack_for_write()).__imul__(0),
}


@either_way
@pytest.mark.parametrize("write", WRITES)
def test_an_overwritten_input_keeps_its_gradient(write, hybrid):
    block = block_of(lambda F, x, data: x * (data / 2), hybrid)
    x, data = leaf(1, 1), nd.array([2, 4])
    with autograd.record():
        y = block(x, data) + x * data
        WRITES[write](data)
    y.backward()
    assert_array_equal(x.grad, [3, 6])


@either_way
def test_an_overwritten_output_keeps_its_gradient(hybrid):
    x = leaf(0, 1)
    with autograd.record():
        y = block_of(lambda F, x: F.exp(x), hybrid)(x)
    for _ in range(2):
        y[:] = 0
        y.backward(retain_graph=True)
        assert_allclose(x.grad, [1, np.e], rtol=1e-6)


@either_way
def test_memory_that_numpy_refills_keeps_its_gradient(hybrid):
    x, values = leaf(1), np.array([2], "float32")
    with autograd.record():
        y = block_of(lambda F, x, data: x * data, hybrid)(x, nd.from_numpy(values))
    values[:] = 7
    y.backward()
    assert_array_equal(x.grad, [2])


def test_a_function_gets_back_what_it_saved():
    class Product(autograd.Function):
        def forward(self, x, data):
            self.save_for_backward(data, "a note")
            return x * data

        def backward(self, dy):
            return dy * self.saved_tensors[0], dy

    x, data = leaf(1), nd.array([2])
    with autograd.record():
        y = Product()(x, data)
    data[:] = 7
    y.backward()
    assert_array_equal(x.grad, [2])


@either_way
@pytest.mark.parametrize("change", ["step", "set_data"])
def test_a_changed_weight_is_an_error(change, hybrid):
    (layer := gluon.nn.Dense(1, in_units=1)).initialize()
    layer.hybridize(hybrid)
    with autograd.record():
        y = layer(leaf([1]))
    y.backward(retain_graph=True)
    if change == "step":
        gluon.Trainer(layer.collect_params(), "sgd").step(1)
    else:
        layer.weight.set_data(nd.ones((1, 1)))
    with pytest.raises(refold.Error, match="changed in place"):
        y.backward()


@either_way
def test_running_statistics_may_change_before_backward(hybrid):
    (layer := gluon.nn.BatchNorm(in_channels=1, epsilon=0)).initialize()
    layer.hybridize(hybrid)
    x = leaf([1], [9])
    with autograd.record(train_mode=False):
        y = layer(x)
    with autograd.record():
        others = layer(x) + layer(x)
    others.backward()
    y.backward()
    assert_allclose(x.grad, 1)


def test_a_freed_trunk_is_an_error():
    x = leaf(2)
    with autograd.record():
        trunk = x * x
        first, second = trunk * 2, trunk * 3 + x
    first.backward()
    with pytest.raises(refold.Error, match="retain_graph"):
        second.backward()


def test_a_state_carried_past_a_backward_pass_is_a_constant():
    (layer := gluon.rnn.GRU(2, num_layers=2)).initialize()
    x, gradients = nd.ones((1, 1, 2)), []
    for detaches in (True, False):
        states = layer.begin_state(1)
        for _ in range(2):
            with autograd.record():
                y, states = layer(x, states)
            y.backward()
            states = [state.detach() if detaches else state for state in states]
        gradients.append(layer.l0_h2h_weight.grad().asnumpy())
    assert_array_equal(*gradients)


@pytest.mark.parametrize("grad_req", ["write", "add"])
def test_unused_outputs_add_nothing(grad_req):
    block = block_of(lambda F, x: [x * 2, F.sqrt(x), F.log(1 - x)])
    for used, expected in [(0, [2, 2]), (0, [2, 2]), (1, [np.inf, 0.5]), (0, [2, 2])]:
        x = leaf(0, 1, grad_req=grad_req)
        with autograd.record():
            outputs = block(x)
        outputs[used].backward()
        assert_array_equal(x.grad, expected)


def test_an_unused_output_adds_nothing_to_a_recorded_gradient():
    data, x = mx.sym.var("data"), leaf(0, 1)
    with autograd.record():
        y, _ = nd.CachedOp(mx.sym.Group([data * data, mx.sym.sqrt(data)]))(x)
        (slope,) = autograd.grad(y, x, create_graph=True)
    slope.backward()
    assert_array_equal([slope, x.grad], [[0, 2], [2, 2]])


def test_an_unused_output_of_an_operator_adds_nothing():
    x = leaf(1, np.inf)
    with autograd.record():
        mean, _ = nd.moments(x)
    mean.backward()
    assert_array_equal(x.grad, [0.5, 0.5])


def test_dropout_masks_survive_a_change_of_the_used_outputs():
    x = leaf(*[1] * 64)
    with autograd.record():
        _, y = block_of(lambda F, x: [F.Dropout(x), F.Dropout(x)])(x)
    y.backward()
    assert_array_equal(x.grad, y)


@pytest.mark.parametrize(
    "select",
    [
        lambda x: x[0:0],
        lambda x: nd.contrib.boolean_mask(x, nd.zeros(2)),
        lambda x: nd.contrib.boolean_mask(nd.ones(2), x),
        lambda x: nd.ones(3)[x],
    ],
)
def test_a_selection_with_no_gradient_stays_on_the_tape(select):
    x = leaf(1, 2)
    x.grad[:] = 5
    with autograd.record():
        y = select(x)
    y.backward()
    assert_array_equal(x.grad, 0)


@pytest.mark.parametrize("call", [nd.multi_sum_sq, lambda x: nd.sgd_update(x, x, lr=1)])
def test_a_function_without_a_gradient_says_so(call):
    x = leaf(1)
    with autograd.record():
        y = call(x) + x
    with pytest.raises(refold.Error, match="has no gradient"):
        y.backward()


@either_way
def test_calls_without_a_backward_pass_are_freed_with_their_outputs(hybrid):
    block, x = block_of(lambda F, x: F.tanh(F.dot(F.tanh(x), x)), hybrid), leaf(*np.eye(64))
    with autograd.record():
        block(x)
        gc.disable()
        tracemalloc.start()
        try:
            outputs = [block(x) for _ in range(50)]
            del outputs
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            gc.enable()
    assert held < 10 * x.size * 4


def test_an_executor_takes_a_late_label_but_no_refilled_input():
    net = mx.sym.LinearRegressionOutput(mx.sym.var("data") / 2, name="out")
    executor = net.simple_bind(mx.cpu(), data=(1, 1))
    executor.forward(is_train=True)
    executor.arg_dict["out_label"][:] = 4
    executor.backward()
    assert_array_equal(executor.grad_dict["data"], [[-2]])
    executor.arg_dict["data"][:] = 1
    with pytest.raises(refold.Error, match="'data' has changed"):
        executor.backward()
