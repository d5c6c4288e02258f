"""Scans give what their trips give one by one, however they are cut into segments."""

import numpy as np
import pytest
from native import (
    assert_close,
    draw,
    draw_heads,
    graph_of,
    inference_step,
    planned,
    reference_gradients,
    run_step,
    training_step,
)

from refold.compiler import candidates, compile_step
from refold.errors import BudgetError
from refold.ir.composites import Softmax
from refold.ir.contractions import matmul, swap_last
from refold.ir.dtypes import FLOAT32, INT32, INT64
from refold.ir.elementwise import select, tanh
from refold.ir.graph import Graph, parameter, trace
from refold.ir.loop import Loop
from refold.ir.random import KEY, key_at, uniform
from refold.ir.recurrence import LoopGradient, without_the_loop
from refold.ir.reductions import reduce_sum
from refold.ir.scanning import Trip, scan
from refold.ir.types import TensorType
from refold.ir.views import iota
from refold.ops.recurrent import Cell, recurrent
from refold.passes.recurrence import segments
from refold.runtime.devices import cpu_device
from refold.runtime.frame import Frame
from refold.runtime.reference import evaluate
from refold.runtime.tensors import Tensor
from refold.settings import Options
from refold.train.differentiate import differentiate


@pytest.fixture
def short_segments(monkeypatch):
    """Small scans then have several segments, and "auto" always replays half of them."""
    monkeypatch.setattr(candidates, "WORTH_STREAMING", 0)
    monkeypatch.setattr(candidates, "WORTH_REPLAYING", -100)
    monkeypatch.setattr(segments, "MANY_ROWS", 6)
    monkeypatch.setattr(segments, "SEGMENT_SECONDS", 0)


def unroll(graph):
    def visit(node, inputs):
        return without_the_loop(node.op, inputs) if isinstance(node.op, Loop) else None

    while any(isinstance(node.op, Loop) for node in graph.nodes):
        graph = graph.rewrite(visit)
    return graph


def random_scan(rng):
    """Its parameters are the sequence, two states, two weights, a key and the number of trips."""
    length, batch, width = (int(rng.choice(x)) for x in ([1, 7, 12, 17], [1, 3], [5, 16, 20]))
    reverse, is_counted, drops, mixes, nests, swaps = rng.random(6) < 0.5

    def function(x, h, c, w, u, key, trips):
        def step(carried, scanned):
            (h, c), (row, position) = carried, scanned
            total = tanh(matmul(row, swap_last(w)) + matmul(h, u))
            if drops:
                total = select(uniform(key_at(key, position), 0, total.shape) < 0.3, 0, total)
            if mixes:
                total = total + matmul(Softmax(1)(total * c), u)
            if nests:
                (total,) = scan(lambda y, _: Trip([tanh(matmul(y[0], u))]), [total], [], 2).carried
            following = [c, total] if swaps else [total, c * 0.5 + total]
            return Trip(following, [total, matmul(c, w)], [reduce_sum(total * h, [0])])

        sequences = [x, iota((length,), INT64)]
        made = scan(step, [h, c], sequences, length, reverse, trips if is_counted else None)
        results = [y for group in made for y in group]
        return [results[at] for at in sorted(set(rng.integers(len(results), size=4)))]

    shapes = (length, batch, width), *[(batch, width)] * 2, *[(width, width)] * 2
    types = *[TensorType(shape, FLOAT32) for shape in shapes], KEY, TensorType((), INT32)
    graph = trace(function, *types)
    arguments = [draw(rng, type, -0.5, 0.5) for type in types[:-1]]
    return graph, arguments, length if is_counted else None


def least_budget(step, **options):
    with pytest.raises(BudgetError) as refusal:
        planned(step, memory=1, **options)
    return refusal.value.smallest_bytes


@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize("seed", range(3))
def test_a_scan_equals_its_trips_under_any_setting(seed):
    rng = np.random.default_rng(seed)
    graph, arguments, length = random_scan(rng)
    heads, step = draw_heads(rng, graph), training_step(graph, joint=bool(seed % 2))
    spelled_out, setting = unroll(graph), "auto" if seed % 3 else least_budget(step)
    for trips in (0, length // 2, length + 3) if length else (0,):
        given = [*arguments, np.array(trips, INT32)]
        expected = evaluate(spelled_out, given), reference_gradients(spelled_out, given, heads)
        if length:  # what lies past the last trip must reach nothing
            given[0] = given[0].copy()
            given[0][trips:] = np.nan
        assert_close(evaluate(graph, given), expected[0])
        assert_close(reference_gradients(graph, given, heads), expected[1], 5)
        kept, lean = (run_step(step, given, heads, memory=x) for x in ("keep", setting))
        for outputs, gradients, _ in kept, lean:
            assert_close(outputs, expected[0], 5)
            assert_close(gradients, expected[1], 5)
        for first, second in zip(kept[0], lean[0], strict=True):
            np.testing.assert_array_equal(first, second)


def lstm(steps, batch=8, width=32):
    def function(x, h, c, *weights):
        return reduce_sum(recurrent("lstm", x, [[Cell(*weights)]], [h, c])[1], [1])

    weights = *[(4 * width, width)] * 2, *[(4 * width,)] * 2
    return graph_of(function, (steps, batch, width), *[(1, batch, width)] * 2, *weights)


def test_a_plan_has_as_many_kernels_for_any_length():
    assert len({len(planned(training_step(lstm(n))).steps) for n in (2**10, 2**14)}) == 1


def test_a_budget_keeps_only_checkpoints():
    graph, rng = lstm(2**11), np.random.default_rng(0)
    step, sequence_bytes = training_step(graph), graph.parameters[0].type.nbytes
    arguments, heads = (
        [draw(rng, x.type, -0.3, 0.3) for x in graph.parameters],
        draw_heads(rng, graph),
    )
    *expected, plan = run_step(step, arguments, heads)
    assert (
        4 * sequence_bytes < plan.arena_bytes < 7 * sequence_bytes
    )  # its four gates, and a segment
    outputs, gradients, plan = run_step(step, arguments, heads, memory=least_budget(step))
    assert plan.arena_bytes < sequence_bytes / 3
    np.testing.assert_array_equal(outputs, expected[0])
    assert_close(gradients, expected[1])


def test_auto_replays_half_of_a_long_scan_only():
    short, long = (planned(training_step(lstm(n)), memory="auto") for n in (2**8, 2**14))
    assert short.extra_time <= 0.03
    assert long.arena_bytes < 3 * lstm(2**14).parameters[0].type.nbytes


def test_inference_packs_the_weights_of_a_scan_only_when_they_change():
    graph, rng = lstm(6, batch=2, width=10), np.random.default_rng(0)
    arguments = [draw(rng, x.type) for x in graph.parameters]
    executable = compile_step(inference_step(graph), Options(memory="keep"), cpu_device())
    (frame := Frame(executable, list(map(Tensor.of, arguments)))).run()
    assert len(executable.packers) == 1
    assert_close([frame.results.outputs[0].memory], evaluate(graph, arguments))


def test_the_gradient_of_a_scan_has_a_gradient():
    def second_derivatives(graph):
        seeds = [parameter("seed", y.type) for y in graph.results]
        first = differentiate(graph, seeds, graph.parameters)
        backward = Graph((*graph.parameters, *seeds), tuple(first)).rewrite(
            lambda node, inputs: (
                node.op.expand(*inputs) if isinstance(node.op, LoopGradient) else None
            )
        )
        rng = np.random.default_rng(0)
        arguments = [draw(rng, x.type) for x in backward.parameters]
        return reference_gradients(backward, arguments, draw_heads(rng, backward))

    def function(x, h, w):
        def step(carried, scanned):
            y = tanh(matmul(carried[0], w) + scanned[0])
            return Trip([y], [y])

        return scan(step, [h], [x], 4, reverse=True).stacked

    graph = graph_of(function, (4, 2, 3), (2, 3), (3, 3))
    assert_close(second_derivatives(graph), second_derivatives(unroll(graph)))
