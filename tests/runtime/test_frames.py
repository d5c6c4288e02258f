"""One executable, and frames that each have their own tensors and arena."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from native import graph_of, inference_step
from numpy.testing import assert_allclose, assert_array_equal

import refold
from refold import mx
from refold.compiler import compile_step
from refold.ir.contractions import matmul
from refold.ir.elementwise import tanh
from refold.ir.step import Step
from refold.runtime.arena import Arena
from refold.runtime.cpu.launcher import CpuLauncher
from refold.runtime.devices import cpu_device
from refold.runtime.frame import Frame
from refold.runtime.tensors import Storage, Tensor
from refold.settings import Options
from refold.train.steps import with_gradients

LAYERS = graph_of(lambda x, w: tanh(matmul(tanh(matmul(x, w)), w)), (8, 128), (128, 128))


def compiled(step):
    return compile_step(step, Options("keep", threads=2), cpu_device())


def arguments(seed):
    rng = np.random.default_rng(seed)
    values = [rng.normal(0, 0.1, x.shape).astype("float32") for x in LAYERS.parameters]
    return [Tensor(array, Storage()) for array in values]


def results_alone(executable, seed):
    frame = Frame(executable, arguments(seed))
    frame.run()
    return [result.memory for result in frame.results]


@pytest.fixture(scope="module")
def training():
    return compiled(with_gradients(Step.forward(LAYERS), [1]))


def test_two_forward_passes_may_come_before_a_backward(training):
    frames = [Frame(training, arguments(seed)) for seed in range(2)]
    for frame in frames:
        frame.forward()
    for seed, frame in enumerate(frames):
        frame.backward()
        assert_array_equal(frame.results.gradients[1].memory, results_alone(training, seed)[1])


def test_threads_share_an_executable(training):
    expected = [results_alone(training, seed)[1] for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda n: results_alone(training, n % 3)[1], range(90))
        assert_array_equal(list(found), expected * 30)


def test_backward_is_refused_once_the_arena_is_spent(training):
    arena = Arena(cpu_device())
    first, second = (Frame(training, arguments(seed), arena=arena) for seed in range(2))
    first.forward(), second.forward()
    with pytest.raises(refold.Error, match="its own forward pass"):
        first.backward()
    second.backward()
    with pytest.raises(refold.Error, match="its own forward pass"):
        second.backward()


def test_a_joint_step_runs_only_whole():
    frame = Frame(compiled(with_gradients(Step.forward(LAYERS), [1], joint=True)), arguments(0))
    with pytest.raises(refold.Error, match="joint"):
        frame.forward()


def test_a_run_counts_the_writes_to_its_results_alone(training):
    frame = Frame(training, given := arguments(0))
    frame.forward()
    assert [x.storage.version for x in (*given, *frame.results)] == [0, 0, 1, 0]
    frame.backward()
    assert [x.storage.version for x in (*given, *frame.results)] == [0, 0, 1, 1]


@pytest.mark.parametrize("spoil", [lambda w: w[:64], lambda w: w.T, lambda w: w.view("int32")])
def test_a_tensor_of_another_type_is_refused_by_name(training, spoil):
    x, w = arguments(0)
    with pytest.raises(refold.Error, match=r"argument 'x1' must be f32\[128,128\]"):
        Frame(training, [x, Tensor.of(spoil(w.memory))])
    with pytest.raises(refold.Error, match="takes 2 arguments, not 1"):
        Frame(training, [x])


def test_a_frame_is_freed_without_the_collector(training):
    frame = Frame(training, arguments(0))
    frame.forward()
    block = weakref.ref(frame.arena.block)
    gc.disable()
    try:
        del frame
        assert block() is None
    finally:
        gc.enable()


@pytest.fixture
def launches(monkeypatch):
    """An inference is one, and packing its weights is another."""
    log, sequence = [], CpuLauncher.sequence
    monkeypatch.setattr(CpuLauncher, "sequence", lambda *a: log.append(a[1]) or sequence(*a))
    return log


def test_only_parameters_marked_constant_are_packed():
    graph = graph_of(matmul, (8, 128), (128, 128))
    assert compiled(inference_step(graph)).program.derived
    assert not compiled(Step.forward(graph)).program.derived


def test_a_cached_op_packs_only_weights_that_changed(launches):
    op = mx.nd.CachedOp(mx.sym.dot(mx.sym.var("x"), mx.sym.var("w")))
    x, w = (mx.nd.array(tensor.memory) for tensor in arguments(0))

    def packs(x, w):
        launches.clear()
        assert_allclose(op(x, w).asnumpy(), x.asnumpy() @ w.asnumpy(), atol=1e-5)
        return len(launches) == 2

    assert packs(x, w)
    assert not packs(x + 1, w)
    assert not packs(x[:4], w)
    w[3] = 2
    assert packs(x, w)
    assert not packs(x[:4], w)
    for scale in range(2, 6):  # new arrays, which may well lie where the last one did
        assert packs(x, w * scale)
    shared = mx.nd.from_numpy(w.asnumpy())
    assert packs(x, shared)
    assert packs(x, shared)
