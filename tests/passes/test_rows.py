"""Rows that nothing depends on are left out, and that changes no result."""

from functools import partial

import numpy as np
import pytest
from native import assert_close, draw_heads, floats_of, reference_gradients, run_step, training_step
from padded_graphs import PaddedNetwork

from refold.ir.dtypes import INT32
from refold.ir.elementwise import select, tanh
from refold.ir.graph import Graph, trace
from refold.ir.masked import MaskedContraction
from refold.ir.step import Step
from refold.ir.types import type_of
from refold.ir.views import iota, reshape, slice_axis
from refold.ops.attention import attention
from refold.ops.convolution import convolution, sliding
from refold.ops.products import linear
from refold.passes.pipeline import settle_forward_values
from refold.passes.recurrence.segments import KEEP_ALL
from refold.passes.rows import skip
from refold.runtime.devices import cpu_device
from refold.runtime.reference import evaluate
from refold.settings import Options
from refold.train.steps import with_gradients


@pytest.fixture(autouse=True)
def _skips_in_small_steps(monkeypatch):
    monkeypatch.setattr(skip, "FEWEST_MULTIPLY_ADDS", 0)
    monkeypatch.setattr(skip, "FEWEST_ELEMENTS", 0)


def settled(step):
    return settle_forward_values(step, cpu_device().kernel_cache(Options()).target, KEEP_ALL)


def expectations(seed):
    network = PaddedNetwork(seed)
    graph, arguments = network.graph, network.arguments
    heads = draw_heads(np.random.default_rng(seed), graph)
    expected = [*evaluate(graph, arguments), *reference_gradients(graph, arguments, heads)]
    return training_step(graph, joint=seed % 2 == 0), arguments, heads, expected


def check_the_pass(seed):
    step, arguments, heads, expected = expectations(seed)
    assert_close(evaluate(settled(step).graph, [*arguments, *heads]), expected, slack=20)


def check_the_kernels(seed, *settings):
    """The arena starts as NaN, which a dead row would spread."""
    step, arguments, heads, expected = expectations(seed)
    outputs, gradients, _ = run_step(step, arguments, heads, threads=1 + seed % 3)
    assert_close([*outputs, *gradients], expected, slack=20)
    for options in settings:
        others, gradients, _ = run_step(step, arguments, heads, **options)
        np.testing.assert_array_equal(others[0], outputs[0])
        assert_close(gradients, expected[1:], slack=20)


@pytest.mark.parametrize("seed", range(3, 13))
def test_the_pass_keeps_every_result(seed):
    check_the_pass(seed)


@pytest.mark.parametrize("seed", [28, 41])
def test_no_dead_row_reaches_a_result(seed):
    check_the_kernels(seed)


def test_saving_memory_keeps_the_bits():
    check_the_kernels(7, {"memory": "sublinear"})


def live_rows(function, *arrays):
    """How many rows each masked product takes, forwards and then backwards."""
    graph = trace(function, *map(type_of, arrays))
    graph = settled(with_gradients(Step.forward(graph), floats_of(arrays), joint=True)).graph
    masked = [node for node in graph.nodes if isinstance(node.op, MaskedContraction)]
    masks = evaluate(Graph(graph.parameters, tuple(node.inputs[2] for node in masked)), arrays)
    return [int(mask.sum()) for mask in masks]


def ones(*shape):
    return np.ones(shape, "float32")


REAL = np.arange(40) < np.array([[5], [12]])


def encoder(x, w, real, layers=2):
    """Its layers share their weight, and it is read only at the first token."""
    for _ in range(layers):
        q, k, v = (reshape(linear(x, w * scale), (2, 1, 40, 8)) for scale in (1, 2, 3))
        x = x + reshape(attention(q, k, v, mask=reshape(real, (2, 1, 1, 40))), x.shape)
    return slice_axis(x, 1, 0, 1)


def test_padding_and_the_last_layers_other_queries_are_left_out():
    found = live_rows(encoder, ones(2, 40, 8), ones(8, 8), REAL)
    assert found[:6] == [17, 17, 17, 2, 17, 17]
    assert sorted(found[6:]) == [2] * 2 + [17] * 10


@pytest.mark.parametrize(("is_open", "rows"), [(True, 80), (False, 0)])
def test_a_gate_decides_for_a_whole_layer(is_open, rows):
    def layer(x, w, gate):
        return select(gate, linear(tanh(linear(x, w)), w), x)

    found = live_rows(layer, ones(2, 40, 8), ones(8, 8), np.array(is_open))
    assert found[:2] == [rows] * 2
    assert len(found) == 6
    assert any(found) == is_open


def test_a_convolution_needs_the_pixels_under_its_live_windows():
    def two_layers(x, w, extent):
        for _ in range(2):
            x = convolution(x, w, None, sliding((3,), (2,)))
        return select(iota((x.shape[2],), INT32) < extent, x, 0)

    assert live_rows(two_layers, ones(1, 8, 99), ones(8, 8, 3), np.array(4, "int32"))[:2] == [9, 4]


def test_what_is_read_whole_is_left_as_it_is():
    def causal(x, w):
        y = reshape(linear(x, w), (2, 1, 40, 8))
        return attention(y, y, y, causal=True)

    assert not live_rows(causal, ones(2, 40, 8), ones(8, 8))
    assert not live_rows(lambda x, w: select(x > 0, linear(x, w), 0), ones(2, 40, 8), ones(8, 8))


def test_a_nan_in_the_padding_reaches_nothing():
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape).astype("float32") / 4 for shape in [(2, 40, 8), (8, 8)])
    graph = trace(partial(encoder, layers=1), *map(type_of, (x, w, REAL)))
    heads, spoilt = draw_heads(rng, graph), np.where(REAL[..., None], x, np.float32("nan"))
    outputs, gradients, _ = run_step(training_step(graph), [spoilt, w, REAL], heads)
    assert_close(outputs, evaluate(graph, [x, w, REAL]))
    assert_close(gradients, reference_gradients(graph, [x, w, REAL], heads))
