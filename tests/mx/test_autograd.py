"""The tape. What MXNet gives for the same programs is in `oracle/gluon_layers.py`."""

import gc
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import refold
from refold import mx
from refold.mx import autograd, nd


def leaf(values, grad_req="write", dtype=None):
    x = nd.array(values, dtype=dtype)
    x.attach_grad(grad_req)
    return x


def test_scopes_nest_and_belong_to_one_thread():
    def now():
        return autograd.is_recording(), autograd.is_training()

    seen = []
    with autograd.record():
        with autograd.pause():
            seen.append(now())
            with autograd.train_mode():
                seen.append(now())
        with autograd.predict_mode():
            seen.append(now())
        (thread := threading.Thread(target=lambda: seen.append(now()))).start()
        thread.join()
        seen.append(now())
    assert seen == [(False, False), (False, True), (True, False), (False, False), (True, True)]
    assert now() == (False, False)


@pytest.mark.parametrize(("grad_req", "expected"), [("write", [5, 9]), ("add", [10, 18])])
def test_uses_are_summed_and_passes_written_or_added(grad_req, expected):
    x, constant = leaf([1, 2], grad_req), leaf([1, 1], "null")
    with autograd.record():
        y = 2 * x * x + x * constant
    y.backward(retain_graph=True)
    y.backward()
    assert_array_equal(x.grad, expected)
    assert_array_equal(constant.grad, 0)
    with pytest.raises(refold.Error, match="retain_graph=True"):
        y.backward()


def test_head_gradients_may_be_left_out_or_name_a_head_twice():
    x, gradient = nd.ones((3, 2)), nd.zeros((3, 2))
    autograd.mark_variables([x], [gradient])
    with autograd.record():
        a, b, c = nd.split(x, axis=0, num_outputs=3)
    autograd.backward([a, b, a], [nd.array([[1, 2]]), None, nd.array([10, 20])])
    assert_array_equal(gradient, [[11, 22], [1, 1], [0, 0]])
    with pytest.raises(ValueError, match=r"head gradient must have shape \(1, 2\)"):
        c.backward(nd.ones(3))


def test_detaching_and_pausing_stop_the_gradient():
    x, z = leaf([2]), leaf([3])
    with autograd.record():
        with autograd.pause():
            paused = x * 5
        y = (x * 7).detach() * z + paused * z
    y.backward()
    assert (x.grad.asscalar(), z.grad.asscalar()) == (0, 24)
    assert (x._fresh_grad, z._fresh_grad) == (False, True)
    with pytest.raises(refold.Error, match="not on the tape"):
        paused.backward()


def test_dropout_has_one_mask_for_both_passes():
    x = leaf(np.ones(200))
    with autograd.record():
        dropped = nd.Dropout(x, p=0.5)
        with autograd.predict_mode():
            assert_array_equal(nd.Dropout(x, p=0.5), 1)
    dropped.backward()
    assert set(dropped.asnumpy()) == {0, 2}
    assert_array_equal(x.grad, dropped)


def test_a_gradient_may_be_an_input_of_the_pass_that_replaces_it():
    x = leaf([1, 2])
    x.grad[:] = nd.array([3, 4])
    with autograd.record():
        y = x * x.grad + x * x.grad
    y.backward()
    assert_array_equal(x.grad, [6, 8])


@pytest.mark.parametrize("hybridized", [False, True])
def test_a_gradient_of_a_gradient_matches_differences(hybridized):
    def function(F, x, w):
        return F.FullyConnected(x.sin(), w, num_hidden=4, no_bias=True).sigmoid().softmax().exp()

    block, rng = mx.gluon.nn.HybridLambda(function), np.random.default_rng(0)
    block.hybridize(hybridized)
    x, w, head, way = (rng.uniform(-1, 1, shape) for shape in ((2, 3), (4, 3), (2, 4), (4, 3)))

    def penalty(w):
        inputs, weights = leaf(x, dtype="float64"), leaf(w, dtype="float64")
        with autograd.record():
            seed = nd.array(head, dtype="float64")
            (slope,) = autograd.grad(block(inputs, weights), inputs, seed, create_graph=True)
            total = slope.square().sum()
        assert_array_equal(inputs.grad, 0)
        total.backward()
        return total.asscalar(), weights.grad.asnumpy()

    estimate = (penalty(w + 1e-6 * way)[0] - penalty(w - 1e-6 * way)[0]) / 2e-6
    assert_allclose((penalty(w)[1] * way).sum(), estimate, 1e-6)


def test_a_recorded_gradient_is_rounded_correctly():
    x = leaf([1])
    with autograd.record():
        y = x.exp() + x
    autograd.grad(y, x, create_graph=True)[0].backward()
    assert x.grad.asscalar() == np.float32(np.e)


def test_grad_reaches_an_array_in_the_middle_and_names_one_that_it_cannot():
    x, unused = leaf([3]), leaf([1])
    with autograd.record():
        middle = x * 2
        y = middle * middle
    with pytest.raises(refold.Error, match="do not depend on variable 1"):
        autograd.grad(y, [x, unused])
    assert [dx.asscalar() for dx in autograd.grad(y, [middle, x])] == [12, 24]


class Rounding(autograd.Function):
    def forward(self, x, scale):
        self.save_for_backward(scale)
        return (x * scale).round(), x

    def backward(self, first, second):
        (scale,) = self.saved_tensors
        return first * scale + second, nd.zeros_like(scale)


def test_a_function_has_its_own_gradient_and_serves_once():
    x, function = leaf([0.3, 1.2]), Rounding()
    with autograd.record():
        rounded, same = function(x, nd.array([3, 3]))
        y = 2 * rounded + same
    y.backward()
    assert_allclose(y, [2.3, 9.2])
    assert_array_equal(x.grad, [7, 7])
    with pytest.raises(AssertionError, match="one for each call"):
        function(x, x)


def test_get_symbol_describes_what_was_recorded():
    x, z = leaf([2]), leaf([5])
    with autograd.record():
        y = x * x + 2 * z - 1
    net = autograd.get_symbol(y)
    assert net.eval(**dict(zip(net.list_arguments(), (x, z), strict=True)))[0].asscalar() == 13


@pytest.mark.parametrize(
    "statement", ["y += 1", "x *= 2", "y[0] = 1", "fresh += y", "fresh[0] = y[0]", "x.exp(out=y)"]
)
def test_writing_in_place_on_the_tape_is_refused(statement):
    names = {"x": leaf([1, 2]), "fresh": nd.zeros(2)}
    with autograd.record():
        names["y"] = names["x"] * 2
        with pytest.raises(refold.Error, match="write in place"):
            exec(statement, names)
    assert_array_equal(names["y"], [2, 4])


def test_the_tape_keeps_only_what_a_gradient_reads_and_only_until_it_has():
    x = leaf(np.ones(4))
    gc.disable()
    try:
        with autograd.record():
            shifted = x + 1
            scaled = shifted * 2
            y = scaled.sin()
        unread, read = weakref.ref(shifted._array), weakref.ref(scaled._array)
        del shifted, scaled
        assert (unread(), read() is None) == (None, False)
        y.backward()
        assert read() is None
    finally:
        gc.enable()


def test_a_long_tape_does_not_recurse():
    y = x = leaf([1])
    with autograd.record():
        for _ in range(3000):
            y = y + 1
    y.backward()
    assert x.grad.asscalar() == 1


def test_a_tape_that_outgrows_the_budget_is_refused():
    x = leaf(np.ones(1000))
    refused = pytest.raises(refold.BudgetError, match="hybridize")
    with refused as refusal, refold.options(memory="3KB"), autograd.record():
        x.sin()
    with refold.options(memory=refusal.value.smallest_bytes), autograd.record():
        x.sin().backward()
    assert_allclose(x.grad, np.cos(1), 1e-6)
