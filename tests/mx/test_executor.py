"""Binding, and which programs run when."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import refold
from refold import mx
from refold.mx import executor as executor_module
from refold.runtime.frame import Frame

S, nd = mx.sym, mx.nd
x, y = S.var("x"), S.var("y")


def product(grad_req="write"):
    args = {"x": nd.array([1, 2]), "y": nd.array([3, 4])}
    return (x * y).bind(mx.cpu(), args, {"x": nd.zeros(2)}, grad_req)


@pytest.fixture
def calls(monkeypatch):
    """A log of the calls to frames. The one after an "interrupt" is interrupted."""
    log = []

    def logged(name, method):
        def call(*args, **kwargs):
            interrupted = log[-1:] == ["interrupt"]
            log.append("replay" if kwargs.get("update_states") is False else name)
            if interrupted:
                raise KeyboardInterrupt
            return method(*args, **kwargs)

        return call

    for name in "bind", "forward", "backward", "run":
        monkeypatch.setattr(Frame, name, logged(name, getattr(Frame, name)))
    return log


def test_bound_arrays_are_shared_and_outputs_stay():
    executor = product()
    (output,) = executor.forward()
    version = output._version
    executor.arg_dict["x"][:] = 5
    assert executor.forward(y=np.array([1, 2]))[0] is output
    assert_array_equal(output, [5, 10])
    assert output._version > version
    assert executor.grad_dict["y"] is None


@pytest.mark.parametrize(("grad_req", "times"), [("write", 1), ("add", 2), ("null", 0)])
def test_gradient_requests(grad_req, times):
    executor = product(grad_req)
    executor.forward(is_train=True)
    executor.backward()
    executor.forward_backward()
    assert_array_equal(executor.grad_dict["x"], [3 * times, 4 * times])


def test_a_training_loop_neither_replays_nor_rebinds(calls):
    executor, head = product(), nd.array([1, 10])
    for _ in range(2):
        calls.clear()
        executor.forward(is_train=True)
        executor.backward(head)
        assert_array_equal(executor.grad_dict["x"], [3, 40])
    assert calls == ["forward", "backward"]


def test_backward_replays_when_the_arena_is_spent(calls):
    executor = product()
    executor.forward(is_train=True)
    executor.backward()
    executor.backward()
    executor.forward(is_train=True)
    calls.append("interrupt")
    with pytest.raises(KeyboardInterrupt):
        executor.forward(is_train=True)
    executor.backward()
    assert calls.count("replay") == 2
    assert_array_equal(executor.grad_dict["x"], [3, 4])


def test_an_output_can_be_its_own_gradient():
    executor = product()
    (output,) = executor.forward(is_train=True)
    output -= 1
    executor.backward(output)
    assert_array_equal(executor.grad_dict["x"], [2 * 3, 7 * 4])


def test_only_heads_that_are_read_need_a_gradient():
    executor = S.Group([x * 2, S.MakeLoss(x * 3)]).simple_bind(mx.cpu(), x=(1,))
    executor.forward_backward([nd.array([10])])
    assert executor.grad_dict["x"].asscalar() == 23
    with pytest.raises(mx.MXNetError, match="gradient of output '_mulscalar"):
        executor.backward([None, nd.ones(1)])


def batch_norm(net):
    executor = net.simple_bind(mx.cpu(), x=(2, 1))
    executor.copy_params_from({"x": nd.array([[0], [4]])}, {"bn_moving_var": nd.ones(1)})
    return executor


def test_states_change_once_for_each_training_forward():
    executor = batch_norm(S.BatchNorm(x, name="bn"))
    executor.forward(is_train=True)
    executor.backward()
    executor.backward(nd.ones((2, 1)))
    assert_allclose(np.ravel(executor.aux_arrays), [0.2, 1.3], rtol=1e-6)


def test_backward_after_inference_gives_its_gradient_and_changes_no_state():
    executor = batch_norm(S.BatchNorm(x, eps=3, name="bn"))
    executor.forward()
    executor.backward()
    assert_allclose(executor.grad_dict["x"], [[0.5], [0.5]])
    assert_array_equal(np.ravel(executor.aux_arrays), [0, 1])


def test_a_shared_state_takes_every_update():
    states = {"moving_mean": S.var("bn_moving_mean"), "moving_var": S.var("bn_moving_var")}
    executor = batch_norm(S.BatchNorm(x, **states) + S.BatchNorm(x, **states))
    executor.forward(is_train=True)
    assert_allclose(np.ravel(executor.aux_arrays), [0.38, 1.57], rtol=1e-6)


def test_dropout_draws_a_mask_for_each_step_and_node():
    executor = S.Group([S.Dropout(x), S.Dropout(x)]).simple_bind(mx.cpu(), x=(200,))

    def masks():
        return np.array(executor.forward(is_train=True, x=nd.ones(200)))

    mx.random.seed(1)
    first, second = masks(), masks()
    for _ in range(2):
        executor.backward()
        assert_array_equal(executor.grad_dict["x"], second.sum(0))
    assert set(first.flat) == {0, 2}
    assert 0.3 < (first[0] == first[1]).mean() < 0.7
    assert 0.3 < (first == second).mean() < 0.7
    mx.random.seed(1)
    assert_array_equal(masks(), first)
    assert_array_equal(executor.forward()[0], np.ones(200))


@pytest.mark.parametrize("channels", [3, 16])
def test_the_gradient_of_images_can_be_added_to(channels):
    net = S.Convolution(x, kernel=(3, 3), num_filter=channels, no_bias=True)
    executor = net.simple_bind(mx.cpu(), grad_req="add", x=(2, channels, 5, 5))
    executor.arg_arrays[1][:] = np.random.default_rng(0).random((channels, channels, 3, 3))
    executor.forward_backward()
    once = executor.grad_dict["x"].asnumpy()
    executor.forward_backward()
    assert once.all()
    assert_array_equal(executor.grad_dict["x"].asnumpy(), 2 * once)


def test_options_are_read_at_bind_and_plans_need_no_run(monkeypatch):
    seen = []
    monkeypatch.setattr(executor_module, "plan_step", lambda *given: seen.append(given))
    with refold.options(memory="sublinear"):
        executor = product()
    executor.plan  # noqa: B018
    ((step, options, _),) = seen
    assert (len(step.graph.results), step.joint, options.memory) == (2, False, "sublinear")


def test_a_graph_larger_than_the_machine_can_be_planned():
    assert S.tanh(x).plan(x=(2**20, 2**20)).peak_bytes >= 3 * 4 * 2**40


def test_reshape_shares_what_it_can():
    old = S.FullyConnected(x, num_hidden=1, name="fc").simple_bind(mx.cpu(), "null", x=(3, 2))
    old.arg_dict["x"][:] = old.arg_dict["fc_weight"][:] = 2
    assert_array_equal(old.reshape(x=(2, 2)).forward()[0], [[8], [8]])
    assert_array_equal(old.outputs[0], [[8], [8], [0]])
    assert old.reshape(allow_up_sizing=True, x=(9, 2)).arg_arrays[1] is old.arg_arrays[1]
    with pytest.raises(mx.MXNetError, match="allow_up_sizing"):
        old.reshape(x=(9, 2))
    with pytest.raises(mx.MXNetError, match=r"'fc_weight'.*partial_shaping"):
        old.reshape(x=(3, 1))


def test_a_size_left_open_is_filled_in():
    assert_array_equal((x + S.ones((0, 2))).eval(x=nd.ones((1, 2)))[0], [[2, 2]])


def test_cached_op_takes_any_shapes_and_returns_new_arrays():
    function = nd.CachedOp(x - y)
    first = function(nd.array([5, 7]), nd.array([2, 1])[::-1])
    function(nd.ones(2), nd.ones(2))
    assert_array_equal(first, [4, 5])
    assert function(nd.ones(3), nd.ones(3)).shape == (3,)


a, b, wide = nd.ones(2), nd.ones(2), nd.ones(4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (({"x": a, "z": b},), "no array for 'y'; it has 'z'"),
        (([a],), "args has 1 items for 2"),
        (([a, wide],), "'y' must have shape"),
        (([a, b.astype("float64")],), "'y' must have dtype float32"),
        (([a, np.ones(2)],), "argument 'y' must be an NDArray"),
        (([a, nd.from_numpy(np.ones(4, "float32")[::2])],), "argument 'y' is a view with gaps"),
        (([a, b], {"z": a}), "no argument 'z'"),
        (([a, b], {"y": wide}), "gradient of 'y' must have shape"),
        (([a, b], {"y": b.astype("int32")}), "gradient of 'y' must have dtype"),
        (([a, wide[:2]], {"x": wide[1:3]}), "gradient of 'x' overlaps argument 'y'"),
        (([a, b], None, "append"), "must be write, add or null"),
    ],
)
def test_binding_mistakes_are_named(arguments, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        (x * y).bind(mx.cpu(), *arguments)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda executor: executor.backward(), "needs a forward"),
        (lambda executor: executor.forward(z=a), "no argument 'z'"),
        (lambda executor: executor.forward(x=nd.ones(1)), "'x' must have shape"),
        (lambda executor: executor.forward_backward(wide), "must have shape"),
        (lambda executor: executor.copy_params_from({"z": a}), "no argument 'z'"),
    ],
)
def test_running_mistakes_are_named(call, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        call(product())
