"""PyTorch's tensors as memory for a step. Nothing is copied that lies together."""

import itertools
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from refold.compiler.ledger import Footprint
from refold.ir.dtypes import BFLOAT16, Array, DType, widened
from refold.ir.types import Axes, TensorType
from refold.runtime.device import Device
from refold.runtime.device_array import DeviceArray
from refold.runtime.devices import cpu_device, gpu_device
from refold.runtime.tensors import Tensor
from refold.support import mappings, placeholders

FEWEST_PAGED_BYTES = 2**16


@cache
def dtype_from(dtype: torch.dtype) -> DType:
    return DType.of(str(dtype).removeprefix("torch."))


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def working_type(dtype: torch.dtype, device: torch.device) -> DType:
    """Returns the type in which a step holds such numbers. A CPU holds 16-bit floats in 32 bits."""
    own = dtype_from(dtype.to_real() if dtype.is_complex else dtype)
    return own if is_gpu(device) else widened(own)


def device_for(device: torch.device) -> Device:
    return gpu_device(str(device)) if is_gpu(device) else cpu_device()


def axis_order(tensor: torch.Tensor) -> Axes:
    """That of its memory, as for channels last. Their own order, if it has gaps or overlaps."""
    own = tuple(range(tensor.ndim))
    if tensor.is_contiguous():
        return own
    order = tuple(sorted(own, key=lambda axis: -tensor.stride()[axis]))
    sizes, strides = [tensor.shape[a] for a in order], [tensor.stride(a) for a in order]
    return order if torch.empty_strided(sizes, strides, device="meta").is_contiguous() else own


def in_order(tensor: torch.Tensor) -> torch.Tensor:
    """A view of real numbers, with its axes in `axis_order`."""
    real = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return real if real.is_contiguous() else real.permute(axis_order(real))


def empty(type: TensorType, device: torch.device) -> torch.Tensor:
    return torch.empty(type.shape, dtype=getattr(torch, type.dtype.name), device=device)


def shared(tensor: torch.Tensor, device: torch.device | None = None) -> Tensor:
    """The memory of a contiguous tensor, for a step to read or write. `device` is the step's, which
    only for a placeholder may differ from the tensor's own."""
    # NumPy holds what it is given out of the collector's sight. An output's place in autograd's
    # graph leads back to its step, so holding the output itself would keep both for ever.
    tensor = tensor.detach()
    memory: Any
    if is_gpu(device or tensor.device):
        memory = DeviceArray(tensor)
    elif tensor.dtype is torch.bfloat16:
        memory = np.from_dlpack(tensor.view(torch.int16)).view(BFLOAT16)
    else:
        memory = np.from_dlpack(tensor)
    return Tensor.of(memory)


def tensor_from(array: Array) -> torch.Tensor:
    """Returns a tensor on the memory of a contiguous array."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def array_from(tensor: torch.Tensor) -> Array:
    """Returns its values on the host."""
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
    return tensor.numpy(force=True)


def footprint_of(tensors: Iterable[torch.Tensor]) -> Footprint:
    return {x.data_ptr(): x.nbytes for x in tensors if not x.is_meta}


def gradient_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Returns the size of the gradients that earlier backward passes have left."""
    return sum(x.grad.nbytes for x in tensors if x.is_leaf and x.grad is not None)


def is_placeholder(tensor: torch.Tensor | None) -> bool:
    """Whether it only stands for bytes in files, and has no memory that could be read."""
    return type(tensor) is torch.nn.Parameter and bool(placeholders.find(tensor.data_ptr()))


def in_files(tensors: Sequence[torch.Tensor]) -> list[bool]:
    """Which are worth paging, and lie in a file. One on the meta device is taken to if it has 16
    bits, as published weights do."""
    large = [x for x in tensors if x.nbytes >= FEWEST_PAGED_BYTES and in_order(x).is_contiguous()]
    loaded = [x for x in large if x.is_cpu]
    spans = [(x.data_ptr(), x.nbytes) for x in loaded]
    found = {*map(id, itertools.compress(loaded, mappings.in_files(spans) if spans else ()))}
    found |= {id(x) for x in large if x.is_meta and x.itemsize == 2}
    return [id(x) in found for x in tensors]
