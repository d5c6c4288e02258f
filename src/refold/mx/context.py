"""Devices. Every CPU context is the same memory, whatever its number."""

from __future__ import annotations

from typing import Self

from refold.errors import Error
from refold.mx.scopes import Scope
from refold.settings import runs_gpu_on_cpu

__all__ = ["Context", "cpu", "cpu_pinned", "current_context", "gpu", "num_gpus"]

_TYPE_IDS = {"cpu": 1, "gpu": 2, "cpu_pinned": 3, "cpu_shared": 5}


class Context(Scope):
    """A device. In a `with` block it is the default one."""

    def __init__(self, device_type: str | Context, device_id: int = 0) -> None:
        if isinstance(device_type, Context):
            device_id, device_type = device_type.device_id, device_type.device_type
        if device_type not in _TYPE_IDS:
            raise Error(f"a device type is one of {', '.join(_TYPE_IDS)}, not {device_type!r}")
        self.device_type: str = device_type
        self.device_id: int = device_id

    @classmethod
    def _default(cls) -> Self:
        return cls("cpu")

    @property
    def device_typeid(self) -> int:
        return _TYPE_IDS[self.device_type]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Context) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.device_type, self.device_id))

    def __repr__(self) -> str:
        return f"{self.device_type}({self.device_id})"


def cpu(device_id: int = 0) -> Context:
    return Context("cpu", device_id)


def cpu_pinned(device_id: int = 0) -> Context:
    return Context("cpu_pinned", device_id)


def gpu(device_id: int = 0) -> Context:
    """A GPU can be named, but nothing can be put or run on it."""
    return Context("gpu", device_id)


def num_gpus() -> int:
    """How many GPUs Refold can use."""
    return 0


def current_context() -> Context:
    return Context._stack()[-1]


def usable(ctx: Context | None) -> Context:
    """`ctx` or the default one, if arrays can live there."""
    ctx = current_context() if ctx is None else ctx
    if not isinstance(ctx, Context):
        raise Error(f"ctx must be a Context such as mx.cpu(), not {ctx!r}")
    if ctx.device_type == "gpu":
        if runs_gpu_on_cpu():
            return cpu(ctx.device_id)
        raise Error(
            f"{ctx} is not available: Refold runs on the CPU, so use mx.cpu(), or have the CPU "
            "stand in with REFOLD_GPU_AS_CPU=1 or `refold run --gpu-as-cpu`"
        )
    return ctx
