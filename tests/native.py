"""Runs graphs on a runtime, with guard bytes round every array and the arena."""

import pickle

import numpy as np

from refold.compiler.driver import Arena, _plan, compile_step, plan_step
from refold.ir.graph import Graph, parameter, trace
from refold.ir.step import Step
from refold.ir.types import FLOAT32, UINT8, TensorType
from refold.runtime.device import typed
from refold.runtime.devices import cpu_device
from refold.runtime.frame import PlainTensor
from refold.runtime.reference import evaluate
from refold.settings import Options
from refold.train.differentiate import differentiate

GUARD_BYTES = 256
POISON = 0xFF  # a NaN in every float type, so that a stray read shows too
TOLERANCE = {2: 4e-3, 4: 2e-5, 8: 1e-12}


class Guarded:
    def __init__(self, runtime):
        self.runtime, self.blocks = runtime, []

    def empty(self, type):
        self.blocks.append(block := self.runtime.allocate(type.nbytes + 2 * GUARD_BYTES))
        block.fill(POISON)
        return typed(block[GUARD_BYTES:], type)

    def check(self):
        for block in map(np.asarray, self.blocks):
            assert (block[:GUARD_BYTES] == POISON).all(), "wrote before a buffer"
            assert (block[-GUARD_BYTES:] == POISON).all(), "wrote past a buffer"


def planned(step, runtime=None, **options):
    options = Options(**{"threads": 2, "memory": "keep", **options})
    return plan_step(step, options, (runtime or cpu_device()).catalogue(options))


def kernels_of(step, options, catalogue):
    return map(pickle.loads, _plan(step, options, catalogue, "unused")[0].kernels.values())


def run_step(step, arguments, heads=(), runtime=None, **options):
    """Returns the outputs, the gradients and the plan."""
    runtime = runtime or cpu_device()
    memory, arena = Guarded(runtime), Arena(runtime)
    program = compile_step(step, Options(**{"threads": 2, "memory": "keep", **options}), arena)
    arena.adopt(memory.empty(TensorType((program.plan.arena_bytes,), UINT8)))
    arrays = [memory.empty(type) for type in step.arrays]
    given = [*arrays[: len(arguments)], *arrays[len(arrays) - len(heads) :]]
    for array, values in zip(given, [*arguments, *heads], strict=True):
        array[...] = values
    program.bind([PlainTensor(array) for array in arrays])
    if step.joint:
        program.run()
    else:
        program.forward()
        program.backward()
    memory.check()
    for array, values in zip(given, [*arguments, *heads], strict=True):
        np.testing.assert_array_equal(np.asarray(array), values, "an argument was written")
    written = list(map(np.asarray, arrays[len(arguments) : len(arrays) - len(heads)]))
    return written[: len(step.outputs)], written[len(step.outputs) :], program.plan


def graph_of(function, *shapes):
    return trace(function, *[TensorType(shape, FLOAT32) for shape in shapes])


def floats_of(values):
    return tuple(position for position, value in enumerate(values) if value.dtype.kind == "f")


def training_step(graph, **fields):
    """Asks for the gradient of every float parameter, given that of every float result."""
    return Step(
        graph, gradients=floats_of(graph.parameters), heads=floats_of(graph.results), **fields
    )


def reference_gradients(graph, arguments, heads):
    seeds = [parameter("seed", y.type) if y.dtype.kind == "f" else None for y in graph.results]
    wanted = [graph.parameters[position] for position in floats_of(graph.parameters)]
    backward = Graph(
        (*graph.parameters, *filter(None, seeds)), tuple(differentiate(graph, seeds, wanted))
    )
    return evaluate(backward, [*arguments, *heads])


def draw(rng, type, low=-1.0, high=1.0):
    if type.dtype.kind == "f":
        return rng.uniform(low, high, type.shape).astype(type.dtype)
    if type.dtype.kind == "b":
        return np.asarray(rng.random(type.shape) < 0.5)
    return rng.integers(0 if type.dtype.kind == "u" else -9, 10, type.shape).astype(type.dtype)


def draw_heads(rng, graph):
    return [draw(rng, graph.results[position].type) for position in floats_of(graph.results)]


def assert_close(actual, expected, slack=1):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if got.dtype.kind != "f":
            np.testing.assert_array_equal(got, wanted)
            continue
        tolerance = slack * TOLERANCE[got.itemsize]
        scale = np.abs(wanted[np.isfinite(wanted)], dtype="float64").max(initial=0.1)
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * scale)


def assert_matches_reference(graph, arguments=None, slack=1, **options):
    """Outputs and gradients both. Returns the plan."""
    rng = np.random.default_rng(0)
    arguments = arguments or [draw(rng, value.type) for value in graph.parameters]
    heads = draw_heads(rng, graph)
    outputs, gradients, plan = run_step(training_step(graph), arguments, heads, **options)
    assert_close(outputs, evaluate(graph, arguments), slack)
    assert_close(gradients, reference_gradients(graph, arguments, heads), slack)
    return plan
