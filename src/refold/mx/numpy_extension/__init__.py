"""`mx.npx`: what neural networks need beyond NumPy, on `mx.np` arrays."""

from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from refold.mx.context import (
    Context,
    cpu,
    cpu_pinned,
    current_context,
    gpu,
    gpu_memory_info,
    num_gpus,
)
from refold.mx.ndarray.creation import waitall
from refold.mx.ndarray.sharing import to_dlpack_for_read, to_dlpack_for_write
from refold.mx.numpy.creation import from_dlpack
from refold.mx.numpy.random import seed
from refold.mx.numpy_extension import layers as _layers
from refold.mx.numpy_extension import random
from refold.mx.numpy_extension.control_flow import cond, foreach, while_loop
from refold.mx.numpy_extension.files import from_numpy, load, save, savez
from refold.mx.util import (
    is_np_array,
    is_np_default_dtype,
    is_np_shape,
    np_array,
    np_shape,
    reset_np,
    set_np,
    set_np_default_dtype,
    use_np,
    use_np_array,
    use_np_shape,
)

Device, current_device = Context, current_context

__all__ = [
    "Context",
    "Device",
    "cond",
    "cpu",
    "cpu_pinned",
    "current_context",
    "current_device",
    "foreach",
    "from_dlpack",
    "from_numpy",
    "gpu",
    "gpu_memory_info",
    "is_np_array",
    "is_np_default_dtype",
    "is_np_shape",
    "load",
    "np_array",
    "np_shape",
    "num_gpus",
    "random",
    "reset_np",
    "save",
    "savez",
    "seed",
    "set_np",
    "set_np_default_dtype",
    "to_dlpack_for_read",
    "to_dlpack_for_write",
    "use_np",
    "use_np_array",
    "use_np_shape",
    "waitall",
    "while_loop",
]
__all__ += _layers.FUNCTIONS
globals().update(_layers.FUNCTIONS)

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _Any: ...
