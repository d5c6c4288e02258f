"""The GPU runtime gives the CPU runtime's gradients, in no more memory than it planned.

`sweeps/gpu` has every workload under every setting.
"""

import pytest
from runtime.gpu.workloads import assert_keeps_its_gradients_and_its_plan


@pytest.mark.slow
def test_a_transformer_under_a_budget(gpu, note_peak):
    assert_keeps_its_gradients_and_its_plan("transformer", "budget", gpu, note_peak)


def test_convolutions_under_a_budget(gpu, note_peak):
    assert_keeps_its_gradients_and_its_plan("concat_split", "budget", gpu, note_peak)
