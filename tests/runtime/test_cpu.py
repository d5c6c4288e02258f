"""The thread pool, the cache and the arena, through the public API."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refold
from refold import cache, mx
from refold.codegen import kernel_cache
from refold.codegen.cpu import llvm
from refold.compiler import driver, lowerings
from refold.memory.search import Search
from refold.runtime.cpu.library import Library
from refold.support.collector import NEVER, collecting_by_hand


def bind(units=96, batch=256, grad_req="write", layers=3, **options):
    x = mx.sym.Variable("data")
    with mx.name.NameManager():  # a plan holds its nodes' names, so the cache goes by them too
        for layer in range(layers):
            x = mx.sym.FullyConnected(x, num_hidden=units, name=f"fc{layer}")
            x = mx.sym.tanh(mx.sym.BatchNorm(x, fix_gamma=False, name=f"bn{layer}"))
        loss = mx.sym.sum(x * x)
    with refold.options(**options):
        executor = loss.simple_bind(mx.cpu(), grad_req, data=(batch, units))
    rng = np.random.default_rng(0)
    for array in executor.arg_arrays:
        array[:] = rng.uniform(-1, 1, array.shape)
    return executor


def gradients(executor):
    executor.forward_backward()
    return np.concatenate([gradient.asnumpy().ravel() for gradient in executor.grad_arrays])


def python(script, **environment):
    command = [sys.executable, "-c", "from runtime.test_cpu import *\n" + textwrap.dedent(script)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_any_number_of_threads_gives_the_same_bits(threads):
    one = gradients(bind(batch=2048, threads=1))
    np.testing.assert_array_equal(gradients(bind(batch=2048, threads=threads)), one)


def test_executors_run_side_by_side_in_threads():
    expected = gradients(bind(threads=2))

    def repeat(_):
        executor = bind(threads=2)
        return all(np.array_equal(gradients(executor), expected) for _ in range(30))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(repeat, range(3)))


def test_threads_that_share_a_cached_op_each_get_their_own_result():
    x = mx.sym.var("x")
    op = mx.nd.CachedOp(mx.sym.dot(mx.sym.tanh(mx.sym.dot(x, x)), x))
    rng = np.random.default_rng(0)
    inputs = [mx.nd.array(rng.normal(size=(n, n)) / 16) for n in (192, 192, 256)]
    alone = [op(array).asnumpy() for array in inputs]

    def repeat(array, expected):
        return all(np.array_equal(op(array).asnumpy(), expected) for _ in range(100))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(repeat, inputs, alone))


def test_the_collector_is_restored_in_whatever_order_plans_end():
    before, first, second = gc.get_threshold(), collecting_by_hand(), collecting_by_hand()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert gc.get_threshold()[0] >= NEVER
    second.__exit__(None, None, None)
    assert gc.get_threshold() == before


@pytest.mark.skipif(sys.platform != "linux", reason="relies on where Linux places mappings")
def test_code_loads_wherever_its_pages_fall():
    """The system hands out pages from the top, so the one left free above the gap goes first."""
    done = python(
        """
        import mmap
        from refold.runtime.tensors import address

        expected = gradients(first := bind())
        gap, pages = np.empty(2**32, np.uint8), []
        while not pages or address(np.frombuffer(pages[-1], np.uint8)) > address(gap):
            pages.append(mmap.mmap(-1, mmap.PAGESIZE))
        for page in pages[:3]:
            page.close()
            assert np.array_equal(gradients(again := bind()), expected)
        """
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_old_and_new_executors():
    done = python("""
        executor = bind(threads=2)
        expected = gradients(executor)
        if (child := os.fork()) == 0:
            same = np.array_equal(gradients(executor), expected)
            os._exit(0 if same and np.isfinite(gradients(bind(units=40, threads=2))).all() else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert np.array_equal(gradients(executor), expected)
    """)
    assert done.returncode == 0, done.stderr


def test_an_interrupted_step_stops_and_can_be_run_again():
    executor = bind(units=512, batch=2048, threads=2)
    expected = gradients(executor)

    def keep_stepping():
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        while True:
            executor.forward_backward()

    with pytest.raises(KeyboardInterrupt):
        keep_stepping()
    np.testing.assert_array_equal(gradients(executor), expected)


def libraries():
    return sum(type(thing) is Library for thing in gc.get_objects())


def test_binding_again_and_again_leaves_no_threads_or_code_behind():
    gradients(bind(threads=2))
    gc.collect()
    threads, loaded = threading.active_count(), libraries()
    for batch in range(250, 256):
        gradients(bind(batch=batch, threads=2))
    gc.collect()
    assert threading.active_count() <= threads
    assert libraries() <= loaded


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """The modules compiled, with a cache of this test's own, and all in this process."""
    monkeypatch.setattr(kernel_cache, "KERNELS_A_WORKER", 10**6)
    monkeypatch.setenv("REFOLD_CACHE", str(tmp_path / "cache"))
    made, compile_module = [], llvm.compile_module
    monkeypatch.setattr(llvm, "compile_module", lambda *a: made.append(a) or compile_module(*a))
    return made


def test_equal_layers_share_their_code(compilations, monkeypatch):
    monkeypatch.setenv("REFOLD_CACHE", "")
    gradients(bind())
    few = len(compilations)
    gradients(bind(layers=9))
    assert 0 < len(compilations) - few <= few


def test_another_batch_size_shares_the_code(compilations):
    gradients(bind(batch=1536))
    first = len(compilations)
    gradients(bind(batch=2304))
    assert len(compilations) - first <= first / 5


def test_another_budget_runs_no_pass_and_no_search(compilations, monkeypatch):
    monkeypatch.setattr(cache, "WORTH_KEEPING", 0)
    with pytest.raises(refold.BudgetError) as refusal:
        _ = bind(layers=6, memory=1).plan
    budget = refusal.value.smallest_bytes
    monkeypatch.setattr(lowerings, "settle_forward_values", None)
    monkeypatch.setattr(Search, "_anneal", None)
    assert bind(layers=6, memory=budget).plan.peak_bytes <= budget


@pytest.mark.parametrize("budget", ["1.5MiB", "1.2MiB"])
def test_a_plan_is_the_same_whatever_was_planned_before(budget, compilations, monkeypatch):
    monkeypatch.setattr(cache, "WORTH_KEEPING", 0)
    _ = bind(layers=6, memory="1.4MiB").plan
    resumed = bind(layers=6, memory=budget).plan
    monkeypatch.setenv("REFOLD_CACHE", "")
    assert resumed.recomputed
    assert bind(layers=6, memory=budget).plan == resumed


def test_a_warm_cache_needs_no_planning_and_no_compiling(compilations, monkeypatch):
    first = bind()
    expected = gradients(first)
    compilations.clear()
    monkeypatch.setattr(driver, "run_pipeline", None)
    second = bind()
    np.testing.assert_array_equal(gradients(second), expected)
    assert (compilations, second.plan) == ([], first.plan)


def test_a_step_whose_plan_was_read_is_not_planned_again(compilations, monkeypatch):
    executor = bind(memory="sublinear")
    plan = executor.plan
    assert not compilations
    monkeypatch.setattr(driver, "run_pipeline", None)
    executor.forward(is_train=True)
    executor.backward()
    assert executor.plan == plan


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[::-1]])
def test_a_damaged_cache_costs_only_time(compilations, tmp_path, damage):
    expected = gradients(bind())
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    compilations.clear()
    np.testing.assert_array_equal(gradients(bind()), expected)
    assert compilations


def test_a_cache_that_cannot_be_written_costs_only_time(compilations, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    assert np.isfinite(gradients(bind())).all()


def test_packed_weights_follow_the_bound_array():
    executor = bind(units=256, batch=8, grad_req="null")
    executor.aux_dict["bn0_moving_var"][:] = 100
    plain = bind(units=256, batch=8, grad_req="null", memory="sublinear")
    plain.aux_dict["bn0_moving_var"][:] = 100
    assert executor.plan.peak_bytes > plain.plan.peak_bytes + 3 * 256 * 200 * 4
    for _ in range(3):
        np.testing.assert_array_equal(executor.forward()[0].asnumpy(), plain.forward()[0].asnumpy())
        for each in executor, plain:
            each.arg_dict["fc0_weight"][::2] *= -0.5


def test_a_size_larger_than_the_machine_is_refused_with_a_budget():
    x = mx.sym.Variable("x")
    square = mx.sym.dot(x, x, transpose_b=True)
    with refold.options(memory=2**50, stream=False):
        executor = mx.sym.dot(square, x).simple_bind(mx.cpu(), "null", x=(2_000_000, 2))
    with pytest.raises(refold.Error, match=r"needs 14\.55 TiB.*memory=\"\d+MiB\""):
        executor.forward()
