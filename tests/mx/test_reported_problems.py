"""What has gone wrong for users of MXNet, and of other systems that recompute."""

import importlib.metadata
import subprocess
import sys
import tomllib
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from mx.networks import convnet, samples
from numpy.testing import assert_allclose, assert_array_equal

import refold
from refold import mx

PREDICT = """
import refold.mx
refold.mx.install()
import mxnet as mx
import numpy as np
from mxnet.model import FeedForward

outputs = FeedForward.load("detector", 1, ctx=mx.cpu()).predict(np.ones((1, 3, 37, 45)))
print([output.shape for output in outputs])
"""


def test_an_old_script_runs_with_current_numpy_and_no_compiler(tmp_path):
    x = mx.sym.Convolution(mx.sym.var("data"), kernel=(3, 3), num_filter=4)
    x = mx.sym.Pooling(x, kernel=(2, 2), stride=(2, 2), pool_type="max", pooling_convention="full")
    boxes, faces = (mx.sym.Convolution(x, kernel=(5, 5), num_filter=n) for n in (4, 2))
    net = mx.sym.Group([boxes, mx.sym.softmax(faces, axis=1)])
    shapes = dict(zip(net.list_arguments(), net.infer_shape(data=(1, 3, 12, 12))[0], strict=True))
    weights = {name: mx.nd.ones(shape) for name, shape in shapes.items() if name != "data"}
    mx.model.save_checkpoint(tmp_path / "detector", 1, net, weights, {})
    bare = {"PATH": "", "REFOLD_CACHE": ""}  # no program can be found, and nothing is precompiled
    command = [sys.executable, "-W", "error", "-c", PREDICT]
    done = subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[(1, 4, 14, 18), (1, 2, 14, 18)]\n", "")


def test_the_package_is_pure_python_and_caps_no_version():
    assert "Tag: py3-none-any" in importlib.metadata.distribution("refold").read_text("WHEEL")
    kinds = {path.suffix for path in Path(refold.__file__).parent.rglob("*")}
    assert kinds.isdisjoint({".so", ".dylib", ".dll", ".pyd", ".c", ".cpp", ".pyx"})
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert not any(cap in need for need in project["dependencies"] for cap in ("<", "==", "~="))


def bound(net, memory, data):
    with refold.options(memory=memory):
        executor = net.simple_bind(mx.cpu(), data=data.shape)
    rng = np.random.default_rng(0)
    for name, array in executor.arg_dict.items():
        array[:] = data if name == "data" else rng.random(array.shape) - 0.3
    return executor


def test_recomputing_changes_nothing_in_batchnorm_and_dropout_blocks():
    net, data = convnet(5, 8, dropout=0.3), samples(4, 3, 16, 16)[0]
    plain, saving = (bound(net, memory, data) for memory in ("keep", "sublinear"))
    for seed in range(3):
        for executor in (plain, saving):
            mx.random.seed(seed)
            executor.forward(is_train=True)
            executor.backward()
        for exact in zip(
            plain.outputs + plain.aux_arrays, saving.outputs + saving.aux_arrays, strict=True
        ):
            assert_array_equal(*exact)
        for summed in zip(plain.grad_arrays, saving.grad_arrays, strict=True):
            assert_allclose(*summed, rtol=1e-4, atol=1e-6)
    assert saving.plan.recomputed


def test_saving_memory_never_costs_memory():
    peaks = {}
    for memory in ("keep", "auto", "sublinear"):
        with refold.options(memory=memory):
            peaks[memory] = convnet(8, 16).plan(data=(16, 16, 64, 64)).peak_bytes
    assert peaks["sublinear"] <= peaks["auto"] <= peaks["keep"]
    assert peaks["sublinear"] < 0.7 * peaks["keep"]


def test_a_recomputed_batchnorm_updates_its_statistics_once():
    with mx.AttrScope(force_mirroring="True"):
        x = mx.sym.BatchNorm(mx.sym.var("data"), momentum=0.9, fix_gamma=False, name="bn")
    net = mx.sym.MakeLoss(mx.sym.FullyConnected(x, num_hidden=2))
    executor = bound(net, "sublinear", np.array([[0], [4]]))
    executor.aux_dict["bn_moving_var"][:] = 1
    executor.forward(is_train=True)
    executor.backward()
    assert "bn" in executor.plan.recomputed
    assert_allclose([state.asscalar() for state in executor.aux_arrays], [0.2, 1.3], rtol=1e-6)


def test_a_recomputed_dropout_keeps_its_mask_and_the_random_stream():
    with mx.AttrScope(force_mirroring="True"):
        net = mx.sym.MakeLoss(mx.sym.Dropout(mx.sym.var("data"), p=0.5, name="drop"))
    masks = []
    for memory in ("keep", "sublinear"):
        executor = bound(net, memory, np.ones((8, 32)))
        mx.random.seed(5)
        for _ in range(2):
            masks.append(executor.forward(is_train=True)[0].asnumpy())
            executor.backward()
            assert_array_equal(executor.grad_dict["data"], masks[-1])
    assert "drop" in executor.plan.recomputed
    assert_array_equal(masks[:2], masks[2:])
    assert not np.array_equal(masks[0], masks[1])


def traced_peak(action):
    """The most that NumPy and Python hold at once while it runs."""
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_budget_is_a_limit_and_not_a_hint():
    net, data = convnet(12, 16), samples(16, 3, 64, 64)[0]
    with refold.options(memory="keep"):
        budget = net.plan(joint=True, data=data.shape).peak_bytes // 2
    bound(net, budget, data).forward_backward()  # so that the compiler's own memory is not traced
    assert (
        budget // 4
        < traced_peak(lambda: bound(net, budget, data).forward_backward())
        <= budget + 2**20
    )

    refused = bound(net, 1, data)
    with pytest.raises(refold.BudgetError) as error:
        refused.forward_backward()
    assert 1 < error.value.smallest_bytes <= budget
    assert not refused.outputs[0].asnumpy().any()


def test_mistaken_inputs_are_named():
    executor = mx.sym.relu(mx.sym.var("data")).simple_bind(mx.cpu(), data=(4, 5))
    with pytest.raises(refold.Error, match="'dta'; did you mean 'data'"):
        executor.forward(dta=mx.nd.ones((4, 5)))
    with pytest.raises(refold.Error, match=r"'data' must have shape \(4, 5\), not \(1, 5\)"):
        executor.forward(data=mx.nd.ones((1, 5)))


def test_memonger_can_read_the_cost_of_a_plan():
    executor = convnet(2, 16).simple_bind(mx.cpu(), data=(16, 3, 64, 64))
    assert (
        int(executor.debug_str().split("\n")[-3].split()[1]) == executor.plan.arena_bytes >> 20 > 0
    )
