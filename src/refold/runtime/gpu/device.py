"""A GPU, as the compiler sees it."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from refold.codegen.kernel_cache import Compiled
from refold.codegen.triton.kernels import TritonKernels, ring_bytes
from refold.codegen.triton.stages import KernelStage, Launch, LibraryAttention, parse_stages
from refold.ir.host import ArgSort, HostPrimitive
from refold.ir.paging import Paging
from refold.ir.scans import RunningSum
from refold.runtime.device import Device, Linked
from refold.runtime.device_array import DeviceArray
from refold.runtime.gpu import jit
from refold.runtime.gpu.aten import SORTED, run_product, run_sort
from refold.runtime.gpu.attention import run_attention
from refold.runtime.gpu.graphs import Recorder
from refold.runtime.gpu.launcher import GpuProgram, LoadedStage, is_recordable
from refold.runtime.gpu.paging import Ring
from refold.runtime.program import Program
from refold.settings import Options, records_cuda_graphs
from refold.system import usable_memory


class GpuDevice(Device):
    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self._interprets = self.device.type == "cpu"
        self.name = "Triton's interpreter" if self._interprets else f"gpu({self.device.index})"
        self.recorder = None if self._interprets else Recorder(self.device)

    def kernel_cache(self, options: Options) -> TritonKernels:
        return TritonKernels(options, interprets=self._interprets)

    def load(self, compiled: Compiled, threads: int) -> dict[str, list[LoadedStage]]:
        kernels = {key: parse_stages(stored) for key, stored in compiled.kernels.items()}
        if not self._interprets:
            stages = [stage for kernel in kernels.values() for stage in kernel]
            jit.compile_ahead([x for x in stages if isinstance(x, Launch)], self.device, threads)
        return {key: list(map(self._load, kernel)) for key, kernel in kernels.items()}

    def _load(self, stage: KernelStage) -> LoadedStage:
        if isinstance(stage, Launch):
            return LoadedStage(jit.launcher(stage, self._interprets), stage.places)
        run: Any = run_attention if isinstance(stage, LibraryAttention) else run_product
        return LoadedStage(partial(run, stage), stage.places, stage.working_bytes > 0)

    def link(self, program: Program, kernels: Mapping[str, list[LoadedStage]]) -> Linked:
        return GpuProgram(program, kernels, self.recorder if records_cuda_graphs() else None)

    def run_host(self, op: HostPrimitive, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if isinstance(op, Paging):
            self._ring.page(op, inputs, outputs[0])
            return
        if isinstance(op, ArgSort) and inputs[0].tensor.dtype in SORTED:
            run_sort(inputs[0].tensor, op.axis, outputs[0].tensor)
            return
        if is_recordable(op, outputs):
            assert isinstance(op, RunningSum)
            x, y = inputs[0].tensor, outputs[0].tensor
            torch.cumsum(x, op.axis, dtype=y.dtype, out=y)
            return
        if op.takes_tensors:
            op.run([array.tensor for array in inputs], [array.tensor for array in outputs])
            return
        results = [np.empty(array.shape, array.dtype) for array in outputs]
        op.run([np.asarray(array) for array in inputs], results)
        for array, result in zip(outputs, results, strict=True):
            array[...] = result

    @cached_property
    def _ring(self) -> Ring:
        return Ring(self.device, ring_bytes(self._interprets))

    def usable_bytes(self, held: float = math.inf) -> float:
        if self._interprets:
            return usable_memory(held)
        return int(torch.cuda.get_device_properties(self.device).total_memory)

    def release_memory(self) -> None:
        torch.cuda.empty_cache()  # blocks that PyTorch keeps for reuse; nothing without CUDA

    def wait(self) -> None:
        """Blocks until the device has finished all its work."""
        if not self._interprets:
            torch.cuda.synchronize(self.device)

    def _allocate(self, size: int) -> DeviceArray:
        try:
            # What is made in inference mode could not be written outside it.
            with torch.inference_mode(False):
                return DeviceArray(torch.empty(size, dtype=torch.uint8, device=self.device))
        except torch.AcceleratorError:
            raise
        except (RuntimeError, TypeError) as error:
            raise MemoryError from error
