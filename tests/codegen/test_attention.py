"""Attention gives what its spelled-out graph gives, whatever its masks hide."""

import numpy as np
import pytest
from native import (
    assert_close,
    draw_heads,
    graph_of,
    inference_step,
    reference_gradients,
    run_step,
    training_step,
)

from refold.ir.attention import Attention
from refold.ir.composites import Softmax, stop_gradient
from refold.ir.contractions import matmul, swap_last
from refold.ir.elementwise import select
from refold.ops.attention import attention
from refold.passes.attention.recognise import recognise_attention
from refold.passes.simplify import simplify
from refold.runtime.reference import evaluate

LENGTH = 150  # three tiles of keys, of which the last is not full
LATER = np.triu(np.ones((LENGTH, LENGTH), "float32"), 1)


def biased(q, k, v, bias):
    return matmul(Softmax(2)(matmul(q, swap_last(k)) + stop_gradient(bias)), v)


def filled(q, k, v, mask):
    return matmul(Softmax(2)(select(mask > 0, -np.inf, matmul(q, swap_last(k)))), v)


def masked_twice(q, k, v, before, after):
    scores = select(before > 0, -np.inf, matmul(q, swap_last(k)))
    return matmul(select(after > 0, 0, Softmax(2)(scores)), v)


def queries_keys_values(length=LENGTH):
    rng = np.random.default_rng(0)
    return [rng.uniform(-1, 1, (2, length, 4)).astype("float32") for _ in range(3)]


def assert_same_as_spelled_out(function, *arguments, seeds=None, slack=1, **options):
    """Compares the results and the gradients, and so where each is NaN. Returns both."""
    graph = graph_of(function, *[x.shape for x in arguments])
    assert any(isinstance(n.op, Attention) for n in recognise_attention(simplify(graph)).nodes)
    seeds = seeds or draw_heads(np.random.default_rng(1), graph)
    outputs, gradients, _ = run_step(training_step(graph), arguments, seeds, **options)
    with np.errstate(all="ignore"):
        assert_close(outputs, evaluate(graph, arguments), slack)
        assert_close(gradients[:3], reference_gradients(graph, arguments, seeds)[:3], slack)
    return outputs + gradients


def test_a_large_score_outweighs_a_finite_mask():
    q, k, v = queries_keys_values()
    q[1, 0], k[1, -1], v[1, -1] = 2e4, 2e4, 0
    y, *_ = assert_same_as_spelled_out(biased, q, k, v, LATER * -1e9, slack=1000)
    assert not y[1, 0].any()


def test_a_very_negative_score_loses_to_a_masked_one():
    q, k, v = queries_keys_values()
    q[0, 0], k[0, 0] = 2e4, -2e4
    seeds = [np.zeros_like(q)]
    assert_same_as_spelled_out(biased, q, k, v, LATER * -1e9, seeds=seeds, slack=100)


def test_a_scale_counts_in_the_bound_on_scores():
    def magnified(q, k, v, bias):
        return matmul(Softmax(2)(matmul(q, swap_last(k)) * -1e10 + stop_gradient(bias)), v)

    q, k, v = (np.sign(x) for x in queries_keys_values())
    k[:, :-1] = 0
    assert_same_as_spelled_out(magnified, q, k, v, LATER * -1e9, seeds=[np.zeros_like(q)])


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("which", range(4), ids=["query", "key", "value", "gradient"])
@pytest.mark.parametrize("function", [biased, filled])
def test_a_masked_tile_still_passes_on_what_is_not_finite(function, which, value):
    arrays = [*queries_keys_values(), np.ones((2, LENGTH, 4), "float32")]
    arrays[which][1, -1 if which in (1, 2) else 0, 0] = value
    mask = LATER * -1e9 if function is biased else LATER
    graph = graph_of(function, *[x.shape for x in (*arrays[:3], mask)])
    arguments, seeds = [*arrays[:3], mask], arrays[3:]
    outputs, gradients, _ = run_step(training_step(graph), arguments, seeds)
    with np.errstate(all="ignore"):
        expected = [*evaluate(graph, arguments), *reference_gradients(graph, arguments, seeds)]
    for found, wanted in zip([*outputs, *gradients[:3]], expected, strict=False):
        is_finite = np.isfinite(wanted)
        np.testing.assert_array_equal(np.isfinite(found), is_finite)
        assert_close([found[is_finite]], [wanted[is_finite]])


@pytest.mark.parametrize("value", [-np.inf, np.inf, np.nan, np.finfo("float32").min])
def test_a_row_whose_bias_has_no_ordinary_value(value):
    bias = np.where(LATER, -np.inf, 0).astype("float32")
    bias[3, :4] = value
    assert_same_as_spelled_out(biased, *queries_keys_values(), bias)


def test_a_query_that_sees_no_key_may_give_zeros():
    def attend(q, k, v, mask):
        return attention(q, k, v, mask=mask > 0)

    y, *_ = assert_same_as_spelled_out(attend, *queries_keys_values(), LATER.T)
    assert not y[:, 0].any()


def test_an_infinite_gain_on_a_masked_pair_gives_nan():
    def gained(q, k, v, mask, gain):
        scores = select(mask > 0, -np.inf, matmul(q, swap_last(k)))
        return matmul(Softmax(2)(scores) * stop_gradient(gain), v)

    gain = np.ones_like(LATER)
    gain[0, -1] = np.inf
    y, *_ = assert_same_as_spelled_out(gained, *queries_keys_values(), LATER, gain)
    assert np.isnan(y[:, 0]).all()


def test_a_row_that_is_masked_before_and_after_its_softmax_is_zero(device):
    mask = np.triu(np.ones((40, 40), "float32"))
    arguments = *queries_keys_values(40), mask, mask
    found = assert_same_as_spelled_out(masked_twice, *arguments, device=device)
    assert all(np.isfinite(x).all() for x in found)


def test_a_nan_row_stays_nan_if_the_second_mask_keeps_any_of_it():
    before, after = LATER.copy(), LATER.copy()
    before[:3] = after[:3] = 1
    after[1, -1] = 0
    y, *_ = assert_same_as_spelled_out(masked_twice, *queries_keys_values(), before, after)
    assert np.isnan(y[0, :3, 0]).tolist() == [False, True, False]


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_second_mask_hides_a_row_with_a_score_that_is_not_finite(value):
    def hidden_afterwards(q, k, v, bias, mask):
        chances = Softmax(2)(matmul(q, swap_last(k)) + stop_gradient(bias))
        return matmul(select(mask > 0, 0, chances), v)

    bias, mask = np.zeros_like(LATER), np.zeros_like(LATER)
    bias[5, 2], mask[5] = value, 1
    y, *_ = assert_same_as_spelled_out(hidden_afterwards, *queries_keys_values(), bias, mask)
    assert not y[:, 5].any()


@pytest.mark.parametrize("bias", [-1e9, 0])
def test_huge_values_do_not_overflow_an_average(bias):
    q, k, v = queries_keys_values()
    v[0, :70] = -3.4e38
    arguments = q, k, v, np.where(np.arange(LENGTH) < 70, bias, 0).astype("float32")
    graph = graph_of(biased, *[x.shape for x in arguments])
    (found,), (wanted,) = run_step(inference_step(graph), arguments)[0], evaluate(graph, arguments)
    assert_close(found, wanted)  # each sample at its own scale
