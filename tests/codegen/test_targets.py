"""Other processors: their code must compile, and their vector widths must work on this one."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from native import assert_matches_reference, draw, kernels_of, training_step
from samples import SAMPLES

import refold
from refold.codegen.cpu import llvm
from refold.codegen.cpu.kernels import CpuKernels
from refold.runtime.cpu.library import Library
from refold.runtime.cpu.pool import pool_module
from refold.settings import Options
from refold.target import CpuTarget

FAMILIES = (
    "convolve",
    "matmul(",
    "dense",
    "sum(",
    "max pool",
    "Softmax",
    "transpose",
    "pad",
    "take",
)
CHOSEN = [
    s for s in SAMPLES if s.name.startswith(FAMILIES) or s.name in ("erf", "log", "batch norm")
]
TARGETS = {
    "avx512": CpuTarget("x86_64-unknown-linux-gnu", "skylake-avx512", "", 64, 32, True, 2),
    "aarch64": CpuTarget("aarch64-unknown-linux-gnu", "neoverse-n1", "", 16, 32, True, 2),
}


@pytest.mark.parametrize(("vector_bytes", "registers"), [(16, 32), (32, 16), (64, 32)])
@pytest.mark.parametrize("sample", CHOSEN, ids=lambda sample: sample.name)
def test_kernels_at_each_vector_width(sample, vector_bytes, registers, monkeypatch):
    target = replace(llvm.host(), vector_bytes=vector_bytes, registers=registers)
    monkeypatch.setattr(llvm, "host", lambda: target)
    graph, rng = sample.graph(sample.dtypes[0]), np.random.default_rng(0)
    assert_matches_reference(graph, [draw(rng, x.type, sample.low) for x in graph.parameters])


@pytest.mark.parametrize("name", TARGETS)
def test_kernels_compile_for_other_processors(name):
    kernels, sources = CpuKernels(target := TARGETS[name]), {}
    for sample in CHOSEN[::3]:
        step = training_step(sample.graph(sample.dtypes[0]))
        for fused in kernels_of(step, Options("keep"), kernels):
            sources |= kernels.emit(fused).sources
    assert all(kernels.build(*item).startswith(b"\x7fELF") for item in sources.items())
    assert f"@llvm.fma.v{target.vector_bytes // 4}f32" in "".join(sources.values())
    assert llvm.compile_module(pool_module(target.triple), target)


@pytest.mark.parametrize("bits", [128, 256])
def test_vectors_can_be_kept_narrower_than_the_processors(bits, monkeypatch):
    monkeypatch.setenv("REFOLD_VECTOR_BITS", str(bits))
    target = llvm.host.__wrapped__()
    assert target.vector_bytes <= bits // 8
    assert "+avx512" not in target.features
    monkeypatch.setattr(llvm, "host", lambda: target)
    assert_matches_reference(CHOSEN[0].graph("float32"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF")
def test_a_function_that_no_library_has_is_an_error():
    text = "declare void @{0}()\ndefine void @f() {{\ncall void @{0}()\nret void\n}}"
    assert Library([llvm.compile_module(text.format("getpid"), llvm.host())]).address("f")
    with pytest.raises(refold.Error, match="calls nowhere_to_be_found"):
        Library([llvm.compile_module(text.format("nowhere_to_be_found"), llvm.host())])
