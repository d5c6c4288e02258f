"""The stages, and what passes through them: constants, host primitives and hints."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from native import assert_close, assert_matches_reference, draw, graph_of, planned, run_step

import refold
from refold.compiler import driver
from refold.ir.constants import constant
from refold.ir.contractions import matmul
from refold.ir.elementwise import tanh
from refold.ir.graph import Graph, parameter
from refold.ir.host import HostPrimitive
from refold.ir.loop import Iterations, Loop
from refold.ir.reductions import reduce_sum
from refold.ir.scans import RunningSum
from refold.ir.step import Step
from refold.passes import pipeline
from refold.passes.streaming.regions import along_the_batch
from refold.runtime.reference import evaluate
from refold.train.steps import with_gradients

RAMP = np.arange(12, dtype="float32").reshape(3, 4)


@pytest.fixture
def cold(monkeypatch, tmp_path):
    monkeypatch.setenv("REFOLD_CACHE", str(tmp_path))


def test_the_graph_is_printed_after_each_pass_asked_for(cold, monkeypatch, capsys):
    def headings(asked, size):
        monkeypatch.setenv("REFOLD_PRINT", asked)
        planned(with_gradients(Step.forward(graph_of(tanh, (size,))), [0]), memory="auto")
        lines = capsys.readouterr().err.splitlines()
        return [line.removeprefix("# after ") for line in lines if line.startswith("# after")]

    assert set(headings("fuse,decompose", 3)) == {"fuse", "decompose"}
    assert {"differentiate", "assign_layouts", "rematerialise"} < set(headings("all", 4))
    assert not headings("", 5)


def test_a_pass_that_breaks_the_graph_is_named(cold, monkeypatch):
    def careless(graph, target):
        return Graph(graph.parameters, (parameter("stray", graph.results[0].type),))

    monkeypatch.setattr(pipeline, "assign_layouts", careless)
    with pytest.raises(refold.Error, match="after careless"):
        planned(Step.forward(graph_of(tanh, (3,))))


def test_a_constant_fuses_and_counts_in_the_peak(device):
    graph = graph_of(lambda x: tanh(x * constant(RAMP)) + constant(RAMP), (3, 4))
    assert_matches_reference(graph, device=device)
    plan = planned(Step.forward(graph))
    assert (len(plan.steps), plan.peak_bytes) == (1, 3 * RAMP.nbytes)


def test_a_constant_may_be_a_result_or_lie_in_a_loop():
    body = graph_of(lambda x: x * constant(RAMP), (1, 3, 4))
    loop = Loop((Iterations(body, 2),), (0,), (0,))
    assert_matches_reference(graph_of(lambda x: [loop(x), constant(RAMP + 1)], (2, 3, 4)))


@dataclass(frozen=True)
class Calling(HostPrimitive):
    function: object = field(repr=False)

    def infer(self, x):
        return x

    def reference(self, x):
        return self.function(x)

    def working_bytes(self, node):
        return node.outputs[0].type.nbytes


def test_a_step_with_host_primitives_is_cached_and_runs_its_own(cold, monkeypatch):
    def check(first, second):
        graph = graph_of(
            lambda x: Calling(first)(x) - 2 * Calling(second)(x) + constant(RAMP), (3, 4)
        )
        assert_close(run_step(Step.forward(graph), [RAMP])[0], evaluate(graph, [RAMP]))

    check(np.sin, np.sin)  # these two are merged, and the next two must not be
    check(np.sin, lambda x: x + 1)
    monkeypatch.setattr(driver, "run_pipeline", None)
    check(lambda x: x * x, np.cos)


def wide_then_narrow(between, shape):
    def function(up, down, x):
        return reduce_sum(matmul(tanh(between(matmul(x, up))), down), [1])

    return graph_of(function, (8, 256), (256, 8), shape)


def test_a_host_primitive_runs_inside_a_loop():
    graph = wide_then_narrow(RunningSum(1), (512, 8))
    arguments = [draw(np.random.default_rng(0), x.type, -0.1, 0.1) for x in graph.parameters]
    whole, _, kept = run_step(Step.forward(graph), arguments)
    sliced, _, plan = run_step(Step.forward(graph), arguments, memory=kept.peak_bytes // 4)
    assert len(plan.streamed) == 1
    assert np.array_equal(sliced, whole)


def test_the_hinted_axis_is_sliced():
    graph = wide_then_narrow(tanh, (512, 8))
    assert [region.extent for region in along_the_batch(graph, [(2, 0)], ())] == [512]
    assert [region.extent for region in along_the_batch(graph, [], ())] == [256]
