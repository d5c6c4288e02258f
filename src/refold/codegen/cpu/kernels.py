"""From a fused node to machine code."""

import json

from refold.codegen.cpu import llvm
from refold.codegen.cpu.attention import describe_attention
from refold.codegen.cpu.contraction import describe_contraction
from refold.codegen.cpu.emit import emit_kernel
from refold.codegen.cpu.winograd import describe_winograd, suits_winograd
from refold.codegen.kernel_cache import KernelCache
from refold.codegen.loop_nest import Kernel
from refold.codegen.tiled_groups import describe_tiled_group, lay_out_storage
from refold.ir.fused import Fused
from refold.ir.graph import Kind
from refold.target import CpuTarget, Resources


def describe(fused: Fused, target: CpuTarget) -> Kernel:
    kernel, storage = lay_out_storage(fused)
    for tiled_group in fused.tiled_groups:
        if suits_winograd(tiled_group.values[0].node):
            describe_winograd(tiled_group, kernel, storage, target)
        elif tiled_group.values[0].op.kind is Kind.ATTENTION:
            describe_attention(tiled_group.values[0].node, kernel, storage, target)
        elif tiled_group.values[0].op.kind is Kind.CONTRACTION:
            describe_contraction(tiled_group, kernel, storage, target)
        else:
            describe_tiled_group(tiled_group, kernel, storage)
    return kernel


class CpuKernels(KernelCache[CpuTarget]):
    def _measure(self, fused: Fused) -> Resources:
        kernel = describe(fused, self.target)
        return Resources(kernel.scratch_bytes(self.target.threads), kernel.multiply_adds)

    def _emit(self, fused: Fused, key: str) -> bytes:
        """A line with the number of chunks of each phase, then an object file."""
        kernel = describe(fused, self.target)
        header = json.dumps([phase.chunks for phase in kernel.phases]).encode()
        code = llvm.compile_module(emit_kernel(kernel, self.target, key), self.target)
        return header + b"\n" + code
