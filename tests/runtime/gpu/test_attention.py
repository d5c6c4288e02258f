"""Which kernel runs an attention on a GPU, and which tiles it skips."""

import numpy as np
import pytest
import torch
from native import (
    assert_close,
    assert_matches_reference,
    draw,
    inference_step,
    kernels_of,
    run_step,
    training_step,
)

from refold.codegen.triton import plain_attention
from refold.codegen.triton.kernels import TritonKernels
from refold.codegen.triton.stages import LibraryAttention, parse_stages
from refold.ir.composites import Softmax
from refold.ir.contractions import matmul, swap_last
from refold.ir.dtypes import BFLOAT16, FLOAT32
from refold.ir.elementwise import select, tanh
from refold.ir.factorizations import diagonal_numbers
from refold.ir.graph import trace
from refold.ir.types import TensorType
from refold.mx.context import device_of
from refold.ops.attention import attention
from refold.runtime.gpu import attention as library
from refold.runtime.reference import evaluate
from refold.settings import Options


def graph_of(function, queries=40, keys=40, width=8, dtype=BFLOAT16, heads=4, batch=2):
    shapes = (batch, heads, queries, width), *[(batch, -(-heads // 2), keys, width)] * 2
    return trace(function, *[TensorType(shape, dtype) for shape in shapes])


def library_calls(graph):
    kernels = TritonKernels(options := Options("keep"))
    fused = kernels_of(training_step(graph), options, kernels)
    stages = [stage for x in fused for stage in parse_stages(kernels.emit(x).kernel)]
    return [stage for stage in stages if isinstance(stage, LibraryAttention)]


def causal(q, k, v):
    return attention(q, k, v, causal=True)


def changed(change):
    return lambda q, k, v: matmul(Softmax(3)(change(matmul(q, swap_last(k)))), v)


def hidden_above(diagonal, filler=-np.inf):
    return changed(lambda x: select(diagonal_numbers(*x.shape[2:]) <= diagonal, x / 4, filler))


def test_the_library_gets_just_what_its_kernels_can_do():
    def found(*given, **sizes):
        return {call[2:4] for call in library_calls(graph_of(*given, **sizes))}

    assert found(attention, keys=50, width=16) == {(0.25, False)}
    assert found(causal, width=16) == found(hidden_above(0), heads=1) == {(0.25, True)}
    assert not found(causal, keys=50)  # which the library aligns at the other corner
    assert not found(causal, width=12)
    for function in hidden_above(1), hidden_above(0, -9), changed(tanh), changed(lambda x: x * -1):
        assert not found(function, heads=1)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_the_library_takes_a_large_attention_in_parts(dtype, gpu, monkeypatch):
    monkeypatch.setenv("REFOLD_CACHE", "")
    monkeypatch.setattr(plain_attention, "MOST_WORKING_BYTES", 1)
    graph = graph_of(causal, dtype=dtype)
    assert {(x.samples, x.key_heads) for x in library_calls(graph)} == {(1, 1)}
    assert_matches_reference(graph, device=device_of(gpu))


@pytest.mark.parametrize("method", ["flash_attention", "efficient_attention"])
def test_cuda_s_kernels_are_called_as_their_schemas_ask(method, monkeypatch):
    """On the meta device, which checks the arguments and gives the results' shapes."""
    monkeypatch.setattr(library, "_method", lambda _: method)
    calls = library_calls(graph_of(causal))
    assert [call.is_gradient for call in calls] == [False, True]
    for call in calls:
        arrays = [
            torch.empty_strided(x.shape, x.strides, dtype=getattr(torch, x.dtype), device="meta")
            for x in call.places
        ]
        with monkeypatch.context() as patch:
            patch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())
            library.run_attention(call, arrays)


@pytest.mark.parametrize("filler", [-np.inf, float(BFLOAT16.lowest)])
def test_masked_tiles_are_skipped(filler, gpu):
    """A NaN would spread from any tile that is multiplied."""
    graph = graph_of(hidden_above(3, filler), 130, 130, heads=1, batch=1)
    q, k, v = (draw(np.random.default_rng(n), x.type) for n, x in enumerate(graph.parameters))
    (expected,) = evaluate(graph, [q, k, v])
    v[:, :, 128:] = np.nan
    (y,), _, _ = run_step(inference_step(graph), [q, k, v], device=device_of(gpu))
    assert_close([y[:, :, :64]], [expected[:, :, :64]])
    assert np.isnan(y[:, :, 128:].astype(float)).all()


@pytest.mark.parametrize("filler", [float(BFLOAT16.lowest), -30])
def test_skipping_changes_no_gradient(filler, gpu):
    """The first queries see no key at all."""
    graph = graph_of(hidden_above(-70, filler), 150, 140, heads=1, batch=1)
    assert_matches_reference(graph, device=device_of(gpu))
