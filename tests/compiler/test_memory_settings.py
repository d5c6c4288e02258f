"""Saving memory never changes the answer."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from native import (
    assert_close,
    draw,
    draw_heads,
    planned,
    reference_gradients,
    run_step,
    training_step,
)
from random_graphs import Network

from refold import BudgetError
from refold.mx.context import device_of
from refold.runtime.reference import evaluate


def smallest_budget(step, device, **options):
    with pytest.raises(BudgetError) as refusal:
        planned(step, device, memory=1, **options)
    return refusal.value.smallest_bytes


def check_every_setting(seed, mixes_samples, joint, device=None):
    """Gives the plans."""
    rng, graph = np.random.default_rng(seed), Network(seed, mixes_samples).graph()
    step = training_step(graph, joint=joint)
    arguments, heads = [draw(rng, x.type) for x in graph.parameters], draw_heads(rng, graph)
    outputs, gradients, kept = run_step(step, arguments, heads, device, memory="keep")
    assert not kept.recomputed
    assert not kept.streamed
    assert_close(outputs, evaluate(graph, arguments), slack=10)
    assert_close(gradients, reference_gradients(graph, arguments, heads), slack=20)

    plans = []
    for options in (
        {"fuse": False},
        {"memory": "auto"},
        {"memory": "sublinear"},
        {"memory": smallest_budget(step, device, stream=False), "stream": False},
        {"memory": smallest_budget(step, device)},
    ):
        other_outputs, other_gradients, plan = run_step(step, arguments, heads, device, **options)
        if device and plan.streamed:  # ATen may choose another method for a slice
            assert_close(other_outputs, outputs)
        else:
            for ours, theirs in zip(outputs, other_outputs, strict=True):
                np.testing.assert_array_equal(ours, theirs, str(options))
        assert_close(other_gradients, gradients, slack=5)
        limit = options.get("memory", 2**60)
        assert plan.peak_bytes <= (limit if isinstance(limit, int) else kept.peak_bytes)
        plans.append(plan)
    return plans


@settings(max_examples=9)
@given(seed=st.integers(0, 2**32 - 1), mixes_samples=st.booleans(), joint=st.booleans())
@pytest.mark.slow
def test_random_graphs_give_one_answer_under_every_setting(seed, mixes_samples, joint):
    check_every_setting(seed, mixes_samples, joint)


# Networks that are known to give both mechanisms something to do: seed, mixes_samples, joint.
DEEP = [(2, False, True), (6, True, False), (9, True, False), (10, False, True)]


@pytest.mark.parametrize("network", DEEP, ids=str)
def test_the_bits_stay_when_a_step_is_really_recomputed_and_streamed(network):
    *_, unstreamed, streamed = check_every_setting(*network)
    assert unstreamed.recomputed
    assert unstreamed.extra_time > 0
    assert max(loop.slices for loop in streamed.streamed) > 1


def test_so_they_do_on_a_gpu(gpu):
    """`sweeps/gpu` has the other networks."""
    *_, unstreamed, streamed = check_every_setting(*DEEP[0], device_of(gpu))
    assert unstreamed.recomputed
    assert streamed.streamed
