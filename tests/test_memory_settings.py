"""Saving memory never changes the answer."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from native import assert_close, draw, draw_heads, reference_gradients, run_step, training_step
from random_graphs import Network

from refold import BudgetError
from refold.compile import plan_step
from refold.runtime.reference import evaluate
from refold.settings import Options


def smallest_budget(step, **options):
    with pytest.raises(BudgetError) as refusal:
        plan_step(step, Options(memory=1, threads=2, **options))
    return refusal.value.smallest_bytes


def check_every_setting(seed, mixes_samples, joint):
    """Returns the plans."""
    rng, graph = np.random.default_rng(seed), Network(seed, mixes_samples).graph()
    step = training_step(graph, joint=joint)
    arguments, heads = [draw(rng, x.type) for x in graph.parameters], draw_heads(rng, graph)
    outputs, gradients, kept = run_step(step, arguments, heads, memory="keep")
    assert not kept.recomputed
    assert not kept.streamed
    assert_close(outputs, evaluate(graph, arguments), slack=10)
    assert_close(gradients, reference_gradients(graph, arguments, heads), slack=20)

    plans = []
    for options in (
        {"fuse": False},
        {"memory": "auto"},
        {"memory": "sublinear"},
        {"memory": smallest_budget(step, stream=False), "stream": False},
        {"memory": smallest_budget(step)},
    ):
        other_outputs, other_gradients, plan = run_step(step, arguments, heads, **options)
        for ours, theirs in zip(outputs, other_outputs, strict=True):
            np.testing.assert_array_equal(ours, theirs, str(options))
        assert_close(other_gradients, gradients, slack=5)
        limit = options.get("memory", 2**60)
        assert plan.peak_bytes <= (limit if isinstance(limit, int) else kept.peak_bytes)
        plans.append(plan)
    return plans


@settings(max_examples=12)
@given(seed=st.integers(0, 2**32 - 1), mixes_samples=st.booleans(), joint=st.booleans())
def test_random_graphs_give_one_answer_under_every_setting(seed, mixes_samples, joint):
    check_every_setting(seed, mixes_samples, joint)
