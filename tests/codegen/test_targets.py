"""Other processors: their code must compile, and their vector widths must work on this one."""

import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from native import assert_matches_reference, draw, kernels_of, training_step
from samples import SAMPLES

import refold
from refold.codegen.cpu import llvm, tiles
from refold.codegen.cpu.kernels import CpuKernels
from refold.ir.dtypes import FLOAT32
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
    "macos": CpuTarget("arm64-apple-darwin23.0.0", "apple-m1", "", 16, 32, True, 2),
    "windows": CpuTarget("x86_64-pc-windows-msvc-elf", "haswell", "+f16c", 32, 16, True, 2),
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
    for sample in CHOSEN[:: 3 if "linux" in target.triple else 9]:
        step = training_step(sample.graph(sample.dtypes[0]))
        for fused in kernels_of(step, Options("keep"), kernels):
            sources |= kernels.emit(fused).sources
    magic = b"\xcf\xfa\xed\xfe" if name == "macos" else b"\x7fELF"
    assert all(kernels.build(*item).startswith(magic) for item in sources.items())
    assert f"@llvm.fma.v{target.vector_bytes // 4}f32" in "".join(sources.values())
    pool = llvm.compile_module(pool_module(target.triple), target)
    assert (b"usleep" in pool, b"SwitchToThread" in pool) == (name != "windows", name == "windows")


@pytest.mark.parametrize("sample", CHOSEN[:12:2], ids=lambda sample: sample.name)
def test_products_with_neon_s_tile(sample, monkeypatch):
    target = replace(llvm.host(), vector_bytes=16, registers=32)
    monkeypatch.setattr(llvm, "host", lambda: target)
    monkeypatch.setattr(CpuTarget, "multiplies_by_lane", True)
    monkeypatch.setattr(tiles, "_tile", tiles._tile.__wrapped__)
    monkeypatch.setenv("REFOLD_CACHE", "")
    assert_matches_reference(sample.graph(sample.dtypes[0]))


@pytest.mark.parametrize("columns", [8, 12, 16])
def test_neon_s_tile_fills_the_registers_and_loads_four_steps_at_once(columns):
    target = TARGETS["macos"]
    rows, vectors = max(tiles.tile_heights(840, columns, FLOAT32, target)), columns // 4
    assert 30 <= rows * (vectors + 1) + 2 <= 32
    strides = 256, 1, columns, 512, 0
    source = tiles._tile((rows, columns, 256), strides, FLOAT32, None, True, target).source
    assert len(re.findall(r"= load .*float.*align 4", source)) == rows + 4 * vectors
    assert source.count("= call <4 x float> @llvm.fma") == 4 * rows * vectors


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
