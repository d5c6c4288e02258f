"""From a fused node to machine code."""

from typing import NamedTuple

from refold.codegen.cpu import llvm
from refold.codegen.cpu.attention import describe_attention
from refold.codegen.cpu.builder import NAME, Closure
from refold.codegen.cpu.contraction import describe_contraction
from refold.codegen.cpu.emit import emit_phase
from refold.codegen.cpu.winograd.describe import describe_winograd, suits_winograd
from refold.codegen.kernel_cache import Emitted, KernelCache
from refold.codegen.loop_nest import Kernel
from refold.codegen.tiled_groups import describe_tiled_group, lay_out_storage
from refold.ir.fused import Fused
from refold.ir.graph import Kind
from refold.target import CpuTarget, Resources


def describe(fused: Fused, target: CpuTarget) -> Kernel:
    """Describes a fused node as phases of loop nests and register tiles."""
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


class NamedClosure(NamedTuple):
    """A `Closure` that holds its function's name in place of the source."""

    name: str
    numbers: tuple["int | NamedClosure", ...]


class CpuKernels(KernelCache[CpuTarget]):
    """The code generator for a CPU."""

    def measure(self, fused: Fused) -> Resources:
        kernel = describe(fused, self.target)
        return Resources(kernel.scratch_bytes(self.target.threads), kernel.multiply_adds)

    def emit(self, fused: Fused) -> Emitted:
        """Emits a kernel as the closure of each phase, with its number of chunks."""
        kernel = describe(fused, self.target)
        sources = {}

        def named(closure: Closure) -> NamedClosure:
            name = self.key(closure.source)
            sources[name] = closure.source
            numbers = [x if isinstance(x, int) else named(x) for x in closure.numbers]
            return NamedClosure(name, tuple(numbers))

        phases = [(named(emit_phase(x, kernel, self.target)), x.chunks) for x in kernel.phases]
        return Emitted(phases, sources)

    def build(self, name: str, source: str) -> bytes:
        return llvm.compile_module(source.replace(NAME, f"@{symbol(name)}"), self.target)


def symbol(name: str) -> str:
    """The name that a function has in its object file."""
    return f"refold_{name}"
