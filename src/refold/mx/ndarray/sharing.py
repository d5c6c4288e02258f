"""Arrays that share their memory with another library's."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array
from refold.mx.compat.dtypes import as_dtype
from refold.mx.context import cpu, gpu, usable
from refold.mx.ndarray.ndarray import NDArray
from refold.runtime.devices import count_gpus
from refold.runtime.tensors import Storage, address


def to_dlpack_for_write(data: NDArray) -> Any:
    """Returns a DLPack capsule on the array's own memory."""
    return data.__dlpack__()


to_dlpack_for_read = to_dlpack_for_write


def from_dlpack(dlpack: Any) -> NDArray:
    """Returns an array on the memory of a DLPack capsule, or of any object that can make one."""
    try:
        try:
            values = np.from_dlpack(dlpack) if hasattr(dlpack, "__dlpack__") else _opened(dlpack)
        except (BufferError, RuntimeError):
            if not count_gpus():
                raise
            return _on_gpu(dlpack)  # a bare capsule does not tell where it is until it is opened
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"from_dlpack cannot take this {type(dlpack).__name__}: {error}") from None
    return from_numpy(values)


def _on_gpu(dlpack: Any) -> NDArray:
    from refold.runtime.device_array import DeviceArray

    values = DeviceArray.from_dlpack(dlpack)
    device = values.tensor.device
    context = usable(gpu(device.index)) if device.type == "cuda" else cpu()
    if context._gpu is None:
        return NDArray._holding(values, context)
    return NDArray(values, context, Storage(exposed=True))


def _opened(capsule: Any) -> Array:
    """Wraps a DLPack capsule as a writable NumPy array. NumPy itself takes no bare capsule, and
    assumes that its memory is read-only."""
    exporter = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (1, 0))
    values = np.from_dlpack(exporter)
    interface = values.__array_interface__ | {"data": (address(values), False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=values))


def from_numpy(ndarray: Array, zero_copy: bool = True) -> NDArray:
    """Wraps a NumPy array, keeping its element type. Memory that is read-only or misaligned is
    copied all the same."""
    as_dtype(ndarray.dtype)
    if zero_copy and ndarray.flags.writeable and ndarray.flags.aligned:
        return NDArray(ndarray.view(), cpu(), Storage(exposed=True))
    return NDArray._holding(ndarray, cpu())
