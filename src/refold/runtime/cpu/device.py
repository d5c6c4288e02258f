"""The CPU, as the compiler sees it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from refold.codegen.cpu import llvm
from refold.codegen.cpu.kernels import CpuKernels
from refold.codegen.kernel_cache import Compiled
from refold.ir.dtypes import UINT8, Array
from refold.ir.host import HostPrimitive
from refold.ir.types import TensorType
from refold.memory import ALIGNMENT
from refold.runtime.cpu import pool
from refold.runtime.cpu.launcher import link
from refold.runtime.cpu.library import LoadedKernel, load_kernels
from refold.runtime.device import Device, Linked
from refold.runtime.program import Program
from refold.runtime.tensors import address, allocate
from refold.settings import Options
from refold.system import release_code, trim_heap, usable_memory


class CpuDevice(Device):
    name = "this machine"

    def kernel_cache(self, options: Options) -> CpuKernels:
        target = replace(llvm.host(), threads=options.threads, is_half=options.precision == "half")
        return CpuKernels(target, llvm.VERSION)

    def load(self, compiled: Compiled, threads: int) -> dict[str, LoadedKernel]:
        pool.native()  # now, so that nothing needs LLVM after `release_memory`
        return load_kernels(compiled)

    def link(self, program: Program, kernels: Mapping[str, LoadedKernel]) -> Linked:
        return link(program, kernels)

    def run_host(
        self, op: HostPrimitive, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> None:
        op.run(inputs, outputs)

    def usable_bytes(self, held: float = math.inf) -> float:
        return usable_memory(held)

    def release_memory(self) -> None:
        trim_heap()
        release_code("libllvmlite")

    def _allocate(self, size: int) -> Array:
        block = np.empty(size + ALIGNMENT, UINT8)
        start = -address(block) % ALIGNMENT
        return block[start : start + size]

    def zeros(self, type: TensorType) -> Array:
        return allocate(type.shape, type.dtype)
