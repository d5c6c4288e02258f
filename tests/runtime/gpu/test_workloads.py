"""The GPU runtime gives the CPU runtime's gradients, in no more memory than it planned."""

import gc
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from runtime.gpu.workloads import SMALL, bind, results, training
from torch_memory import most_allocated

import refold
from refold import mx


@contextmanager
def allocations(context):
    """Gives a list, to which it then adds the most bytes that PyTorch held at once."""
    peak, device = [], mx.nd.zeros(1, context)._as_torch().device
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
        yield peak
        peak.append(torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before)
        return
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        yield peak
    peak.append(most_allocated(profile))


@cache
def on_the_cpu(name):
    executor = bind(name, mx.cpu(), **SMALL[name])
    executor.forward_backward()
    return results(executor)


def tight_budget(name, context):
    """A quarter of the way from the floor to what `keep` needs."""
    net, requests, shapes = training(name, **SMALL[name])
    with context, refold.options(memory="keep"):
        kept = net.plan(requests, joint=True, **shapes).peak_bytes
        with refold.options(memory=1), pytest.raises(refold.BudgetError) as refusal:
            net.plan(requests, joint=True, **shapes)
    assert refusal.value.smallest_bytes < kept
    return (3 * refusal.value.smallest_bytes + kept) // 4


@pytest.mark.parametrize("memory", ["keep", "auto", "budget"])
@pytest.mark.parametrize("name", SMALL)
def test_a_workload_keeps_its_gradients_and_its_plan(name, memory, gpu):
    setting = tight_budget(name, gpu) if memory == "budget" else memory
    with refold.options(memory=setting), allocations(gpu) as peak:
        executor = bind(name, gpu, **SMALL[name])
        executor.forward_backward()
    plan, expected = executor.plan, on_the_cpu(name)

    scale = max(np.linalg.norm(array) for array in expected[1:])
    for ours, theirs in zip(results(executor), expected, strict=True):
        assert np.linalg.norm(ours - theirs) <= 1e-4 * np.linalg.norm(theirs) + 1e-6 * scale
    assert plan.arena_bytes < peak[0] <= plan.peak_bytes
    if memory == "budget":
        assert plan.peak_bytes <= setting
        assert plan.recomputed or plan.streamed


def test_the_benchmark_runs(gpu, monkeypatch, capsys):
    import on_gpu

    monkeypatch.setattr(torch, "compile", lambda model, **_: model)  # which takes a minute
    monkeypatch.setattr(on_gpu, "WARMING_STEPS", 0)
    chosen = SimpleNamespace(steps=1, tf32=False)
    on_gpu.compare("lstm_attention", SMALL["lstm_attention"], on_gpu.first_gpu(), chosen)
    assert capsys.readouterr().out.count("eager's") >= 5
