"""Rows that nothing depends on are left out, and that changes no result."""

import numpy as np
import pytest
from native import assert_close, draw_heads, reference_gradients, run_step, training_step
from padded_graphs import PaddedNetwork

from refold.passes.pipeline import settle_forward_values
from refold.passes.rows import skip
from refold.runtime.devices import cpu_device
from refold.runtime.reference import evaluate
from refold.settings import Options


@pytest.fixture(autouse=True)
def _skips_in_small_steps(monkeypatch):
    monkeypatch.setattr(skip, "FEWEST_MULTIPLY_ADDS", 0)


def settled(step):
    return settle_forward_values(step, cpu_device().kernel_cache(Options()).target)


def expectations(seed):
    network = PaddedNetwork(seed)
    graph, arguments = network.graph, network.arguments
    heads = draw_heads(np.random.default_rng(seed), graph)
    expected = [*evaluate(graph, arguments), *reference_gradients(graph, arguments, heads)]
    return training_step(graph, joint=seed % 2 == 0), arguments, heads, expected


def check_the_pass(seed):
    step, arguments, heads, expected = expectations(seed)
    assert_close(evaluate(settled(step).graph, [*arguments, *heads]), expected, slack=20)


def check_the_kernels(seed):
    """The arena starts as NaN, which a dead row would spread."""
    step, arguments, heads, expected = expectations(seed)
    outputs, gradients, _ = run_step(step, arguments, heads, threads=1 + seed % 3)
    assert_close([*outputs, *gradients], expected, slack=20)
    options = {"memory": "sublinear"} if seed % 4 else {"fuse": False}
    others, gradients, _ = run_step(step, arguments, heads, **options)
    np.testing.assert_array_equal(others[0], outputs[0])
    assert_close(gradients, expected[1:], slack=20)


@pytest.mark.parametrize("seed", range(12))
def test_the_pass_keeps_every_result(seed):
    check_the_pass(seed)


@pytest.mark.parametrize("seed", range(4))
def test_no_dead_row_reaches_a_result(seed):
    check_the_kernels(seed)
