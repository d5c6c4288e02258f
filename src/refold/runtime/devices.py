"""Finds a device's runtime. Each is imported on first use: neither needs the other's libraries."""

from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from refold.errors import needs_extra
from refold.runtime.device import Device

if TYPE_CHECKING:
    from refold.runtime.gpu.device import GpuDevice

_gpus: dict[str, "GpuDevice"] = {}


@cache
def cpu_device() -> Device:
    from refold.runtime.cpu.device import CpuDevice

    return CpuDevice()


def gpu_device(device: str) -> "GpuDevice":
    """`device` is PyTorch's name for it. On "cpu", Triton's interpreter runs the kernels."""
    if device not in _gpus:
        with needs_extra("gpu", "a GPU"):
            from refold.runtime.gpu.device import GpuDevice

        _gpus.setdefault(device, GpuDevice(device))
    return _gpus[device]


def wait_for_gpus() -> None:
    for runtime in list(_gpus.values()):
        runtime.wait()


def has_gpu_libraries() -> bool:
    return all(map(find_spec, ("torch", "triton")))


@cache
def count_gpus() -> int:
    """Those that can be used."""
    if not has_gpu_libraries():
        return 0
    import torch

    return torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0
