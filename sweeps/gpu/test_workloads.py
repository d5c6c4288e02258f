"""Each workload under each setting, on the GPU runtime beside the CPU's."""

from types import SimpleNamespace

import pytest
import torch
from compiler.test_memory_settings import DEEP, check_every_setting
from runtime.gpu.workloads import SMALL, assert_keeps_its_gradients_and_its_plan

from refold.mx.context import device_of


@pytest.mark.parametrize("memory", ["keep", "auto", "budget"])
@pytest.mark.parametrize("name", SMALL)
def test_a_workload_keeps_its_gradients_and_its_plan(name, memory, gpu, note_peak):
    assert_keeps_its_gradients_and_its_plan(name, memory, gpu, note_peak)


@pytest.mark.parametrize("network", DEEP, ids=str)
def test_a_random_network_under_every_setting(network, gpu):
    *_, unstreamed, streamed = check_every_setting(*network, device_of(gpu))
    assert unstreamed.recomputed
    assert streamed.streamed


def test_the_benchmark_runs(gpu, monkeypatch, capsys):
    import on_gpu

    monkeypatch.setattr(torch, "compile", lambda model, **_: model)  # which takes a minute
    monkeypatch.setattr(on_gpu, "WARMING_STEPS", 0)
    chosen = SimpleNamespace(steps=1, tf32=False)
    on_gpu.compare("lstm_attention", SMALL["lstm_attention"], on_gpu.first_gpu(), chosen)
    assert capsys.readouterr().out.count("eager's") >= 5
