"""Values that an operator refuses, and values that it must not read, however it is run."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from conftest import GPUS, context_named
from numpy.testing import assert_array_equal

import refold
from refold import mx
from refold.mx import nd

nan, inf = math.nan, math.inf
TABLE = [[0, 1, 2], [3, 4, 5]]


def eagerly(function, arrays):
    return function(nd, *arrays)


def hybridized(function, arrays):
    block = mx.gluon.nn.HybridLambda(function)
    block.hybridize()
    return block(*arrays)


def bound(function, arrays):
    arguments = {f"x{number}": array for number, array in enumerate(arrays)}
    net = function(mx.sym, *map(mx.sym.var, arguments))
    return net.bind(arrays[0].context, arguments).forward()[0]


class Refusal(NamedTuple):
    function: Callable
    first: list
    good: list  # as the second input
    bad: list
    message: str
    dtype: str = "float32"


def take(F, x, index):
    return F.take(x, index, mode="raise")


def targets(F, anchors, label):
    return F.contrib.MultiBoxTarget(anchors, label, F.ones((1, 2, 1)))[2]


def of_second(name):
    return lambda F, x, y: getattr(F.linalg, name)(y) + x


EYE, SINGULAR = [[1, 0], [0, 1]], [[0, 0], [0, 1]]
REFUSALS = {
    "take": Refusal(take, TABLE, [1], [0, 2], "index 2.0 is out of range for axis 0, of size 2"),
    "take from the end": Refusal(take, TABLE, [1], [-1], "index -1 is out", "int32"),
    "take at NaN": Refusal(take, TABLE, [1], [nan], "index nan is out"),
    "gather_nd": Refusal(
        lambda F, x, i: F.gather_nd(x, i), TABLE, [[-2], [2]], [[0], [3]], "axis 1"
    ),
    "scatter_nd": Refusal(lambda F, x, i: F.scatter_nd(x, i, shape=(2,)), [5], [[1]], [[2]], "2.0"),
    "index_copy": Refusal(lambda F, x, i: F.contrib.index_copy(x, i, x), [5], [0], [1], "1.0"),
    "cross-entropy": Refusal(
        lambda F, x, y: F.softmax_cross_entropy(x, y), TABLE, [0, 2], [0, 3], "label 3 is out"
    ),
    "CTCLoss": Refusal(lambda F, x, y: F.CTCLoss(x, y), [TABLE], [[2], [0]], [[3], [1]], "label"),
    "division": Refusal(lambda F, x, y: x / y, [1, 2], [1, 2], [1, 0], "by zero", "int32"),
    "potrf": Refusal(of_second("potrf"), EYE, EYE, SINGULAR, "positive definite"),
    "potri": Refusal(of_second("potri"), EYE, EYE, SINGULAR, "0 on its diagonal"),
    "inverse": Refusal(of_second("inverse"), EYE, EYE, SINGULAR, "singular"),
    "MultiBoxTarget": Refusal(
        targets, [[[0, 0, 1, 1]]], [[[-1] * 5]], [[[-1, 0, 0, 1, 1]]], "ends"
    ),
}


@pytest.mark.parametrize("run", [eagerly, hybridized, bound])
@pytest.mark.parametrize("name", REFUSALS)
def test_a_bad_value_raises(name, run):
    case = REFUSALS[name]
    first, good, bad = (nd.array(x, dtype=case.dtype) for x in (case.first, case.good, case.bad))
    assert np.isfinite(run(case.function, [first, good]).asnumpy()).all()
    with pytest.raises(mx.MXNetError, match=case.message):
        run(case.function, [first, bad])


def test_a_large_call_is_checked_too():
    table, index = nd.ones((4, 2**10)), nd.zeros(2**9)
    assert take(nd, table, index).shape == (2**9, 2**10)
    index[-1] = 4
    with pytest.raises(IndexError, match=r"index 4\.0"):
        take(nd, table, index)


@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_an_executor_trains_on_after_a_check_has_failed(device, monkeypatch):
    net = take(mx.sym, mx.sym.var("x"), mx.sym.var("index")) * 2
    with refold.options(memory="sublinear"):
        context = context_named(device, monkeypatch)
        executor = net.simple_bind(context, {"x": "write"}, x=(3,), index=(2,))
    with pytest.raises(IndexError):
        executor.forward_backward(index=np.array([0, 3]))
    executor.forward_backward(index=np.array([2, 2]))
    assert_array_equal(executor.grad_dict["x"].asnumpy(), [0, 0, 4])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nd.min(nd.zeros((5, 0))), "empty array"),
        (lambda: nd.max(nd.zeros((0, 3)), axis=0), "empty array"),
        (lambda: nd.argmin(nd.zeros((0, 3)), axis=0), "empty axis"),
        (lambda: nd._internal._npi_max(nd.zeros((0, 3)), axis=0), "empty axis has no max"),
        (lambda: nd.ones(1, dtype="int32") / 0, "division by zero"),
        (lambda: nd.CTCLoss(nd.ones((1, 1, 3)), nd.ones((1, 2))), "only 1 frames"),
        (lambda: nd.contrib.MultiBoxPrior(nd.ones((1, 1, 1, 1)), steps=(1, -1)), "both axes"),
        (lambda: nd.random.uniform(1, 0), "high must be at least low"),
        (lambda: nd.random.gamma(0, 1), "alpha must be above 0"),
        (lambda: nd.random_exponential(lam=0), "lam must be above 0"),
        (lambda: nd.random.negative_binomial(1, 2), "p must be at most 1"),
        (lambda: nd.random.multinomial(nd.ones(300), dtype="uint8"), "cannot hold"),
    ],
)
def test_what_has_no_answer_raises(call, message):
    with pytest.raises(mx.MXNetError, match=message):
        call()


def test_an_empty_axis_may_be_kept_or_have_an_initial_value_in_numpy_mode():
    with mx.np_shape():
        assert nd._internal._npi_max(nd.zeros((0, 3)), axis=1).shape == (0,)
        assert nd._internal._npi_min(nd.zeros((0,)), initial=2).asnumpy() == 2


def ctc(F, x, lengths, weights):
    return F.CTCLoss(
        F.broadcast_add(x, weights.sum()), F.ones((2, 1)), lengths, use_data_lengths=True
    )


def rnn(F, x, lengths, weights):
    settings = {"state_size": 1, "num_layers": 1, "mode": "rnn_tanh", "bidirectional": True}
    state = F.zeros((2, 2, 1))
    return F.RNN(x, weights, state, sequence_length=lengths, use_sequence_length=True, **settings)


def softmax(F, x, lengths, weights):
    rows = F.broadcast_to(lengths.reshape((2, 1)), (2, 2))
    return F.softmax(F.broadcast_add(x, weights.sum()), rows, axis=0, use_length=True).square()


def sequence(name):
    return lambda F, x, lengths, weights: getattr(F, name)(
        F.broadcast_add(x, weights.sum()), lengths, True
    )


@pytest.mark.parametrize("run", [eagerly, hybridized])
@pytest.mark.parametrize(
    "function", [ctc, rnn, softmax, sequence("SequenceMask"), sequence("SequenceLast")]
)
def test_what_lies_past_a_length_reaches_no_result_and_no_gradient(function, run):
    def results(padding):
        x, weights = nd.arange(12).reshape((3, 2, 2)) / 12, nd.ones(10) / 4
        x[1:, 0] = padding
        x.attach_grad()
        weights.attach_grad()
        with mx.autograd.record():
            y = run(function, [x, nd.array([1, 3]), weights])
        y.backward()
        return [array.asnumpy() for array in (y, x.grad, weights.grad)]

    for padding in nan, inf:
        for found, expected in zip(results(padding), results(0), strict=True):
            assert np.isfinite(found).all()
            assert_array_equal(found, expected)


def test_ctc_loss_is_infinite_where_a_label_has_no_chance():
    scores = nd.array([[[1, -inf, 3]], [[0, -inf, 1]]])
    assert nd.CTCLoss(scores, nd.array([[1]])).asscalar() == inf
    assert nd.CTCLoss(scores, nd.array([[2, 2]])).asscalar() == 0  # too few frames, as in MXNet
