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
from refold.mx.context import runtime_of
from refold.runtime.reference import evaluate


def smallest_budget(step, runtime, **options):
    with pytest.raises(BudgetError) as refusal:
        planned(step, runtime, memory=1, **options)
    return refusal.value.smallest_bytes


def check_every_setting(seed, mixes_samples, joint, runtime=None):
    rng, graph = np.random.default_rng(seed), Network(seed, mixes_samples).graph()
    step = training_step(graph, joint=joint)
    arguments, heads = [draw(rng, x.type) for x in graph.parameters], draw_heads(rng, graph)
    outputs, gradients, kept = run_step(step, arguments, heads, runtime, memory="keep")
    assert not kept.recomputed
    assert not kept.streamed
    assert_close(outputs, evaluate(graph, arguments), slack=10)
    assert_close(gradients, reference_gradients(graph, arguments, heads), slack=20)

    for options in (
        {"fuse": False},
        {"memory": "auto"},
        {"memory": "sublinear"},
        {"memory": smallest_budget(step, runtime, stream=False), "stream": False},
        {"memory": smallest_budget(step, runtime)},
    ):
        other_outputs, other_gradients, plan = run_step(step, arguments, heads, runtime, **options)
        if runtime and plan.streamed:  # ATen may choose another method for a slice
            assert_close(other_outputs, outputs)
        else:
            for ours, theirs in zip(outputs, other_outputs, strict=True):
                np.testing.assert_array_equal(ours, theirs, str(options))
        assert_close(other_gradients, gradients, slack=5)
        limit = options.get("memory", 2**60)
        assert plan.peak_bytes <= (limit if isinstance(limit, int) else kept.peak_bytes)


@settings(max_examples=12)
@given(seed=st.integers(0, 2**32 - 1), mixes_samples=st.booleans(), joint=st.booleans())
def test_random_graphs_give_one_answer_under_every_setting(seed, mixes_samples, joint):
    check_every_setting(seed, mixes_samples, joint)


@pytest.mark.parametrize("seed", range(6))
def test_so_they_do_on_a_gpu(seed, gpu):
    check_every_setting(seed, seed % 2 == 1, seed % 3 > 0, runtime_of(gpu))
