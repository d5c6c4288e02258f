"""`mx.npx` has its names for devices, which `d2l` uses as it loads, and nothing for arrays."""

from refold.mx.compat.refusals import refusing as _refusing
from refold.mx.context import Context, cpu, cpu_pinned, current_context, gpu, num_gpus

__all__ = ["Context", "cpu", "cpu_pinned", "current_context", "gpu", "num_gpus"]

__getattr__ = _refusing("mx.npx", "the NumPy interface")
