"""A GPU, as the compiler sees it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from refold.ir.graph import Node
from refold.ir.host import HostPrimitive
from refold.limits import usable_memory
from refold.progress import progress
from refold.runtime.base import HostStep, Runtime, typed
from refold.runtime.gpu import jit
from refold.runtime.gpu.arrays import DeviceArray
from refold.runtime.gpu.aten import run_product
from refold.runtime.gpu.catalogue import GpuCatalogue
from refold.runtime.gpu.program import GpuProgram, LoadedStage, made_current
from refold.runtime.gpu.stages import Launch, Stage, parse_stages
from refold.settings import Options


class GpuRuntime(Runtime):
    program = GpuProgram

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self._interprets = self.device.type == "cpu"
        self.name = "Triton's interpreter" if self._interprets else f"gpu({self.device.index})"

    def catalogue(self, options: Options) -> GpuCatalogue:
        return GpuCatalogue(options, has_cublas=not self._interprets)

    def load(self, compiled: Mapping[str, bytes]) -> dict[str, list[LoadedStage]]:
        loaded = {}
        with made_current(self.device), progress(f"Compiling for {self.name}") as advance:
            for key, stored in compiled.items():
                loaded[key] = list(map(self._load, parse_stages(stored)))
                advance(len(loaded) / len(compiled))
        return loaded

    def _load(self, stage: Stage) -> LoadedStage:
        if not isinstance(stage, Launch):
            return LoadedStage(partial(run_product, stage), stage.places)
        if not self._interprets:
            jit.compile_ahead(stage)
        return LoadedStage(jit.launcher(stage, self._interprets), stage.places)

    def host_step(self, node: Node) -> HostStep:
        op, types = node.op, [value.type for value in (*node.inputs, *node.outputs)]
        assert isinstance(op, HostPrimitive)
        count = len(node.inputs)

        def run(memory: Sequence[DeviceArray]) -> None:
            arrays = list(map(typed, memory, types))
            if op.takes_tensors:
                tensors: list[Any] = [array.tensor for array in arrays]
                op.run(tensors[:count], tensors[count:])
                return
            results = [np.empty(type.shape, type.dtype) for type in types[count:]]
            with np.errstate(all="ignore"):
                op.run([np.asarray(array) for array in arrays[:count]], results)
            for array, result in zip(arrays[count:], results, strict=True):
                array[...] = result

        return run

    def usable_bytes(self) -> float:
        if self._interprets:
            return usable_memory()
        return int(torch.cuda.get_device_properties(self.device).total_memory)

    def release_memory(self) -> None:
        torch.cuda.empty_cache()  # blocks that PyTorch keeps for reuse; nothing without CUDA

    def wait(self) -> None:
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
