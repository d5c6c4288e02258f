"""`cond`, and the loops of `mx.npx` in a hybridized block."""

import json

import numpy as onp
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from refold import mx
from refold.mx import autograd, gluon, nd, np, npx, sym

pytestmark = pytest.mark.filterwarnings("error")  # such as that a block cannot be traced


def root_or_lookup(F, x, index):
    """Each branch would spoil the other: with a NaN in the gradient, or with a failed check."""
    return F.contrib.cond(
        F.min(x) > 0, lambda: F.sqrt(x), lambda: F.take(x * x, index, mode="raise")
    )


def test_only_the_chosen_branch_runs():
    net = sym.load_json(root_or_lookup(sym, sym.var("x"), sym.var("index")).tojson())
    executor = net.simple_bind(mx.cpu(), {"x": "write"}, x=(2,), index=(2,))
    for x, index, y, dx in [([4, 1], [7, 7], [2, 1], [0.25, 0.5]), ([-3, 0], [0, 0], 9, [-12, 0])]:
        executor.forward(is_train=True, x=nd.array(x), index=nd.array(index))
        executor.backward()
        assert_array_equal(executor.outputs[0], y)
        assert_array_equal(executor.grad_dict["x"], dx)
        assert_array_equal(root_or_lookup(nd, nd.array(x), nd.array(index)), y)


def test_a_loss_head_that_is_not_chosen_has_no_gradient():
    x, label = sym.var("x"), sym.var("label")
    net = sym.contrib.cond(sym.sum(x) > 0, lambda: sym.LinearRegressionOutput(x, label), lambda: -x)
    executor = net.simple_bind(mx.cpu(), {"x": "write"}, x=(2, 1))
    for value, dx in [(5, 4), (-5, -1)]:
        executor.forward(is_train=True, x=onp.full((2, 1), value), label=onp.ones(2))
        executor.backward()
        assert_array_equal(executor.grad_dict["x"], dx)


def test_mistakes_in_branches_are_named():
    x = sym.var("x")
    with pytest.raises(mx.MXNetError, match="same number of outputs"):
        sym.contrib.cond(x, lambda: [x, x], lambda: [x])
    with pytest.raises(mx.MXNetError, match="one number"):
        sym.contrib.cond(x, lambda: x, lambda: -x).eval(x=nd.ones(2))
    with pytest.raises(mx.MXNetError, match="shape"):
        sym.contrib.cond(sym.sum(x), lambda: x, lambda: sym.sum(x)).eval(x=nd.ones(2))


class Flow(gluon.HybridBlock):
    """A scan with a branch inside, and then a loop that ends by itself."""

    def __init__(self):
        super().__init__()
        self.dense = gluon.nn.Dense(3, in_units=3, weight_initializer=mx.init.Constant(0.3))
        self.norm = gluon.nn.BatchNorm(in_channels=3)

    def forward(self, xs, signs):
        def step(rows, h):
            x, sign = rows
            h = npx.cond(lambda a: sign > 0, self.norm, self.dense, x + h)
            return h.sum(), np.tanh(h)

        sums, h = npx.foreach(step, [xs, signs], np.zeros(xs.shape[1:]))
        halves, (h,) = npx.while_loop(
            lambda a: np.abs(a).sum() > 1, lambda a: (a.mean(), [a / 2]), [h], max_iterations=5
        )
        return sums, halves, h**2


def operators_in(file):
    return [node["op"] for node in json.loads(file.read_text())["nodes"]]


def test_a_traced_block_holds_loops_and_branches(tmp_path):
    xs = np.array(onp.random.default_rng(0).normal(size=(4, 5, 3)))
    xs.attach_grad()
    found = []
    for is_hybridized in (False, True):
        (net := Flow()).initialize()
        net.hybridize(is_hybridized)
        found.append([])
        for signs in ([1, -1, -1, 1], [-1, -1, 1, -1]):
            with autograd.record():
                outputs = net(xs, np.array(signs))
            autograd.backward(outputs)
            arrays = [*outputs, xs.grad, net.dense.weight.grad(), net.norm.running_mean.data()]
            found[-1] += [x.asnumpy() for x in arrays]
    for plain, traced in zip(*found, strict=True):
        assert_allclose(traced, plain, rtol=1e-3, atol=1e-5, strict=True)
    graph, weights = net.export(str(tmp_path / "flow"))
    assert {"_foreach", "_while_loop"} <= set(operators_in(tmp_path / graph))
    imported = gluon.SymbolBlock.imports(graph, ["data0", "data1"], weights)
    net.hybridize(False)
    signs = np.array([1, 1, -1, 1])
    for plain, loaded in zip(net(xs, signs), imported(xs, signs), strict=True):
        assert_allclose(loaded.asnumpy(), plain.asnumpy(), rtol=1e-4, atol=1e-6)


def test_a_scan_whose_state_grows_is_unrolled():
    class Growing(gluon.HybridBlock):
        def forward(self, xs):
            return npx.foreach(lambda x, h: ([], np.concatenate([h, x])), xs, xs[0])[1]

    (net := Growing()).hybridize()
    assert net(np.arange(4).reshape(2, 2)).tolist() == [0, 1, 0, 1, 2, 3]
