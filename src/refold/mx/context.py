"""Devices. Every CPU context is the same memory, whatever its number."""

from __future__ import annotations

from typing import ClassVar, Self

from refold.errors import Error
from refold.mx.compat.exceptions import InvalidType, UnknownKey
from refold.mx.compat.messages import require_one_of
from refold.mx.compat.scopes import Innermost, Scope
from refold.runtime.device import Device
from refold.runtime.devices import count_gpus, find_device, has_gpu_libraries
from refold.settings import interprets_gpu, runs_gpu_on_cpu

__all__ = ["Context", "cpu", "cpu_pinned", "current_context", "gpu", "gpu_memory_info", "num_gpus"]

_TYPE_IDS = {"cpu": 1, "gpu": 2, "cpu_pinned": 3, "cpu_shared": 5}


class Context(Scope):
    """A device. In a `with` block it is the default one."""

    default_ctx = Innermost()
    devstr2type = _TYPE_IDS
    devtype2str: ClassVar = {number: name for name, number in _TYPE_IDS.items()}

    def __init__(self, device_type: str | Context, device_id: int = 0) -> None:
        if isinstance(device_type, Context):
            device_id, device_type = device_type.device_id, device_type.device_type
        require_one_of(device_type, _TYPE_IDS, "a device type", UnknownKey)
        self.device_type: str = device_type
        self.device_id: int = device_id

    @classmethod
    def _default(cls) -> Self:
        return cls("cpu")

    @property
    def device_typeid(self) -> int:
        return _TYPE_IDS[self.device_type]

    @property
    def _gpu(self) -> int | None:
        """The number of the context's GPU, or None for the host's memory."""
        return self.device_id if self.device_type == "gpu" else None

    def empty_cache(self) -> None:
        """Returns to the GPU the memory of deleted arrays. On the host that happens
        automatically."""
        if self._gpu is not None and num_gpus():
            import torch

            torch.cuda.empty_cache()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Context) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.device_type, self.device_id))

    def __repr__(self) -> str:
        return f"{self.device_type}({self.device_id})"

    def __reduce__(self) -> tuple[object, ...]:
        """Names no class, whose module differs under `refold run`, so any process can load it."""
        return _unpickled, (self.device_type, self.device_id)


def _unpickled(device_type: str, device_id: int) -> Context:
    return Context(device_type, device_id)


def cpu(device_id: int = 0) -> Context:
    return Context("cpu", device_id)


def cpu_pinned(device_id: int = 0) -> Context:
    return Context("cpu_pinned", device_id)


def gpu(device_id: int = 0) -> Context:
    """Returns the context of a GPU, which need not exist until an array is put there."""
    return Context("gpu", device_id)


def num_gpus() -> int:
    """Returns how many GPUs Refold can use."""
    return 0 if runs_gpu_on_cpu() or interprets_gpu() else count_gpus()


def gpu_memory_info(device_id: int = 0) -> tuple[int, int]:
    """Returns a GPU's free bytes and its total bytes."""
    if device_id not in range(count := num_gpus()):
        raise Error(f"there is no {gpu(device_id)}: Refold can use {count} GPUs here")
    import torch

    return torch.cuda.mem_get_info(device_id)


def current_context() -> Context:
    return Context._stack()[-1]


def usable(ctx: Context | None) -> Context:
    """Returns `ctx` or the default context. Raises if arrays cannot be put there."""
    ctx = current_context() if ctx is None else ctx
    if not isinstance(ctx, Context):
        raise InvalidType(f"ctx must be a Context such as mx.cpu(), not {ctx!r}")
    if ctx._gpu is None or interprets_gpu():
        return ctx
    if runs_gpu_on_cpu():
        return cpu(ctx.device_id)
    if ctx._gpu in range(count := count_gpus()):
        return ctx
    if count:
        cause = f"this machine has only {', '.join(str(gpu(n)) for n in range(count))}"
    elif has_gpu_libraries():
        cause = "PyTorch finds no CUDA device"
    else:
        cause = "a GPU needs the gpu extra (pip install 'refold[gpu]')"
    raise Error(
        f"{ctx} is not available: {cause}. Use mx.cpu(), or have the CPU stand in with "
        "REFOLD_GPU_AS_CPU=1 or `refold run --gpu-as-cpu`"
    )


def device_of(ctx: Context) -> Device:
    """Returns the runtime's device for a context that has passed `usable`."""
    return find_device(ctx._gpu)
