"""A GPU's kernels, as far as planning and the cache go. None of that needs PyTorch or Triton."""

from refold.codegen.kernel_cache import Emitted, KernelCache
from refold.codegen.triton.describe import describe, needs
from refold.codegen.triton.emit import emit_kernel
from refold.codegen.triton.stages import dump_stages
from refold.ir.fused import Fused
from refold.ir.graph import Node
from refold.ir.host import ArgSort, HostPrimitive
from refold.ir.paging import Paging
from refold.settings import Options
from refold.target import PAGED_BYTES_PER_SECOND, GpuTarget, Resources

# PyTorch gives cuBLAS and cuBLASLt up to 33 MiB for each thread and stream. A step may run on the
# caller's thread and on autograd's, and on the caller's stream and on the one that records graphs.
BLAS_WORKSPACE = 2 * 2 * 33 * 2**20
SORTING_COPIES = 4  # of the keys and their indices, which ATen's radix sort passes between


def ring_bytes(interprets: bool) -> int:
    """The size of the ring that paged weights pass through. On a GPU it holds two panels, so that
    one arrives while another is in use. The interpreter's steps are tiny, and so is its ring."""
    return 2**15 if interprets else 2**26


class TritonKernels(KernelCache[GpuTarget]):
    """The code generator for a GPU."""

    def __init__(self, options: Options, interprets: bool = False) -> None:
        tf32 = options.tf32 or options.precision == "half"
        workspace = 0 if interprets else BLAS_WORKSPACE
        super().__init__(GpuTarget(tf32, workspace, ring_bytes(interprets), options.threads))

    def measure(self, fused: Fused) -> Resources:
        return needs(describe(fused, self.target), self.target)

    def measure_host(self, op: HostPrimitive, node: Node) -> Resources:
        if isinstance(op, Paging):
            return Resources(extra_seconds=node.outputs[0].type.nbytes / PAGED_BYTES_PER_SECOND)
        if not isinstance(op, ArgSort):
            return super().measure_host(op, node)
        pairs = sum(x.type.nbytes for x in (*node.inputs, *node.outputs))
        return Resources(working_bytes=SORTING_COPIES * pairs)

    def emit(self, fused: Fused) -> Emitted:
        return Emitted(dump_stages(list(emit_kernel(describe(fused, self.target)))), {})

    def build(self, name: str, source: str) -> bytes:
        raise NotImplementedError("Triton compiles a kernel when the device loads it")
