"""The CPU, as the compiler sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from refold.codegen.cpu import llvm as jit
from refold.codegen.cpu.kernels import CpuKernels, LoadedKernel, load_kernels
from refold.ir.host import HostPrimitive
from refold.ir.types import UINT8, Array
from refold.limits import usable_memory
from refold.planner import ALIGNMENT
from refold.runtime.cpu.launcher import CpuLauncher
from refold.runtime.device import Device, address
from refold.settings import Options


class CpuDevice(Device):
    name, program = "this machine", CpuLauncher

    def catalogue(self, options: Options) -> CpuKernels:
        return CpuKernels(replace(jit.host(), threads=options.threads), jit.VERSION)

    def load(self, compiled: Mapping[str, bytes]) -> dict[str, LoadedKernel]:
        return load_kernels(compiled)

    def _run_host(
        self, op: HostPrimitive, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> None:
        op.run(inputs, outputs)

    def usable_bytes(self) -> float:
        return usable_memory()

    def release_memory(self) -> None:
        jit.release_memory()

    def _allocate(self, size: int) -> Array:
        block = np.empty(size + ALIGNMENT, UINT8)
        start = -address(block) % ALIGNMENT
        return block[start : start + size]
