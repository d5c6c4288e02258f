"""Runs graphs on a device, with guard bytes round every array and the arena."""

import pickle

import numpy as np

from refold.compiler import compile_step, plan_step
from refold.compiler.driver import recall_or_plan
from refold.ir.dtypes import FLOAT32, UINT8, dtype_of
from refold.ir.graph import Graph, parameter, trace
from refold.ir.step import Step
from refold.ir.types import TensorType
from refold.runtime.arena import Arena
from refold.runtime.devices import cpu_device
from refold.runtime.frame import Frame
from refold.runtime.reference import evaluate
from refold.runtime.tensors import Tensor, typed
from refold.settings import Options
from refold.train.differentiate import differentiate
from refold.train.steps import with_gradients

GUARD_BYTES = 256
POISON = 0xFF  # a NaN in every float type, so that a stray read shows too
TOLERANCE = {"bfloat16": 4e-2, "float16": 4e-3, "float32": 2e-5, "float64": 1e-12}


class Guarded:
    def __init__(self, device):
        self.device, self.blocks = device, []

    def empty(self, type):
        self.blocks.append(block := self.device.allocate(type.nbytes + 2 * GUARD_BYTES))
        block.fill(POISON)
        return typed(block[GUARD_BYTES:], type)

    def check(self):
        for block in map(np.asarray, self.blocks):
            assert (block[:GUARD_BYTES] == POISON).all(), "wrote before a buffer"
            assert (block[-GUARD_BYTES:] == POISON).all(), "wrote past a buffer"


def planned(step, device=None, **options):
    options = Options(**{"threads": 2, "memory": "keep", **options})
    return plan_step(step, options, (device or cpu_device()).kernel_cache(options))


def kernels_of(step, options, kernels):
    return map(pickle.loads, recall_or_plan(step, options, kernels).listing.kernels.values())


def inference_step(graph):
    return Step.forward(graph, weights=range(len(graph.parameters)))


def run_step(step, arguments, heads=(), device=None, **options):
    """Returns the outputs, the gradients and the plan."""
    device = device or cpu_device()
    memory, arena = Guarded(device), Arena(device)
    executable = compile_step(step, Options(**{"threads": 2, "memory": "keep", **options}), device)
    arena.adopt(memory.empty(TensorType((executable.plan.arena_bytes,), UINT8)))
    given, written = (
        [memory.empty(type) for _, type in slots] for slots in executable.signature[:2]
    )
    for array, values in zip(given, [*arguments, *heads], strict=True):
        array[...] = values
    frame = Frame(executable, list(map(Tensor.of, given)), list(map(Tensor.of, written)), arena)
    if step.joint:
        frame.run()
    else:
        frame.forward()
        frame.backward()
    memory.check()
    for array, values in zip(given, [*arguments, *heads], strict=True):
        expected = np.broadcast_to(np.asarray(values, array.dtype), array.shape)
        assert np.asarray(array).tobytes() == expected.tobytes(), "an argument was written"
    written = list(map(np.asarray, written))
    return written[: len(step.outputs)], written[len(step.outputs) :], executable.plan


def graph_of(function, *shapes):
    return trace(function, *[TensorType(shape, FLOAT32) for shape in shapes])


def floats_of(values):
    return tuple(position for position, value in enumerate(values) if dtype_of(value).kind == "f")


def training_step(graph, **fields):
    """Asks for the gradient of every float parameter, given that of every float result."""
    return with_gradients(
        inference_step(graph),
        floats_of(graph.parameters),
        seeded=floats_of(graph.results),
        **fields,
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
        if dtype_of(got).kind != "f":
            np.testing.assert_array_equal(got, wanted)
            continue
        tolerance = slack * TOLERANCE[got.dtype.name]
        got, wanted = got.astype(float), wanted.astype(float)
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
