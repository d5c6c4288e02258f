"""`mx.device`: MXNet 2's names for `mx.context`."""

from refold.mx.context import Context as Device
from refold.mx.context import cpu, cpu_pinned, gpu, gpu_memory_info, num_gpus
from refold.mx.context import current_context as current_device

__all__ = ["Device", "cpu", "cpu_pinned", "current_device", "gpu", "gpu_memory_info", "num_gpus"]
