"""Each workload under each setting, on the GPU runtime beside the CPU's."""

import pytest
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
