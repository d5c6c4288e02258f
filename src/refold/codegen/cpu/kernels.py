"""From a fused node to loaded machine code."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from refold.codegen.cpu import llvm as jit
from refold.codegen.cpu.contraction import describe_contraction
from refold.codegen.cpu.emit import emit_kernel, phase_name
from refold.codegen.cpu.winograd import describe_winograd, suits_winograd
from refold.codegen.loop_nest import Kernel
from refold.codegen.tiled_groups import describe_tiled_group, lay_out_storage
from refold.ir.fused import Fused
from refold.ir.graph import Kind
from refold.runtime.device import KernelCache
from refold.target import CpuTarget, Resources


def describe(fused: Fused, target: CpuTarget) -> Kernel:
    kernel, storage = lay_out_storage(fused)
    for tiled_group in fused.tiled_groups:
        if suits_winograd(tiled_group.values[0].node):
            describe_winograd(tiled_group, kernel, storage, target)
        elif tiled_group.values[0].op.kind is Kind.CONTRACTION:
            describe_contraction(tiled_group, kernel, storage, target)
        else:
            describe_tiled_group(tiled_group, kernel, storage)
    return kernel


class LoadedKernel(NamedTuple):
    functions: list[int]  # the address of each phase
    chunks: list[int]
    library: jit.Library  # which they keep loaded


def load_kernels(compiled: Mapping[str, bytes]) -> dict[str, LoadedKernel]:
    """From what `KernelCache.compile` gave for each key."""
    parts = {key: stored.partition(b"\n") for key, stored in compiled.items()}
    library = jit.Library(code for _, _, code in parts.values())
    loaded = {}
    for key, (header, _, _) in parts.items():
        chunks = json.loads(header)
        functions = [library.address(phase_name(key, number)) for number in range(len(chunks))]
        loaded[key] = LoadedKernel(functions, chunks, library)
    return loaded


class CpuKernels(KernelCache[CpuTarget]):
    def _measure(self, fused: Fused) -> Resources:
        kernel = describe(fused, self.target)
        return Resources(kernel.scratch_bytes(self.target.threads), kernel.multiply_adds)

    def _emit(self, fused: Fused, key: str) -> bytes:
        """A line with the number of chunks of each phase, then an object file."""
        kernel = describe(fused, self.target)
        header = json.dumps([phase.chunks for phase in kernel.phases]).encode()
        code = jit.compile_module(emit_kernel(kernel, self.target, key), self.target)
        return header + b"\n" + code
