"""Finds a device. Each is imported on first use: neither needs the other's libraries."""

from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from refold.codegen.kernel_cache import KernelCache
from refold.errors import needs_extra
from refold.runtime.device import Device
from refold.settings import Options, interprets_gpu, runs_gpu_on_cpu

if TYPE_CHECKING:
    from refold.runtime.gpu.device import GpuDevice

_gpus: dict[str, "GpuDevice"] = {}


@cache
def cpu_device() -> Device:
    from refold.runtime.cpu.device import CpuDevice

    return CpuDevice()


def gpu_device(device: str) -> "GpuDevice":
    """The GPU that PyTorch calls `device`. On "cpu", Triton's interpreter runs the kernels."""
    if device not in _gpus:
        with needs_extra("gpu", "a GPU"):
            from refold.runtime.gpu.device import GpuDevice

        _gpus.setdefault(device, GpuDevice(device))
    return _gpus[device]


def find_device(gpu: int | None) -> Device:
    """The GPU of this number, which must exist, or the CPU for None."""
    if gpu is None:
        return cpu_device()
    return gpu_device("cpu" if interprets_gpu() else f"cuda:{gpu}")


def kernels_for(gpu: int | None, options: Options) -> KernelCache[Any]:
    """The code generator to plan with. It needs no device, so a GPU can be planned for anywhere."""
    if gpu is None or runs_gpu_on_cpu():
        return cpu_device().kernel_cache(options)
    from refold.codegen.triton.kernels import TritonKernels

    return TritonKernels(options, interprets=interprets_gpu())


def wait_for_gpus() -> None:
    for device in list(_gpus.values()):
        device.wait()


def has_gpu_libraries() -> bool:
    return all(map(find_spec, ("torch", "triton")))


@cache
def count_gpus() -> int:
    """The number of GPUs that Refold can use."""
    if not has_gpu_libraries():
        return 0
    import torch

    return torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0
