"""Device memory, behind the part of NumPy's interface that Refold uses on an array's memory."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from refold.ir.dtypes import DTYPES, Array, DType
from refold.ir.types import Shape, span

MOST_PINNED_BYTES = 2**28

# Arrays pass between PyTorch and NumPy as integers, since neither knows the other's bfloat16.
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def made_current(device: torch.device) -> AbstractContextManager[object]:
    """Makes `device` the thread's current one, on which Triton works wherever its arguments are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def upload(source: torch.Tensor, target: torch.Tensor) -> None:
    """Copies `source` to `target`, through pinned memory if that saves a wait.

    A copy from ordinary memory waits for all that the device has yet to do. PyTorch never frees
    pinned memory, so the largest arrays do wait.
    """
    is_fill = source.ndim == 0 < target.ndim  # which passes the number to a kernel
    if source.is_cpu and target.is_cuda and target.nbytes <= MOST_PINNED_BYTES and not is_fill:
        staged = torch.empty(target.shape, dtype=target.dtype, device="cpu", pin_memory=True)
        staged[...] = source
        target.copy_(staged, non_blocking=True)
    else:
        target[...] = source


class DeviceArray:
    """A PyTorch tensor with NumPy's interface.

    Integers and forward slices index it in place. Any other index goes through the host.
    """

    __slots__ = ("__weakref__", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    @classmethod
    def from_dlpack(cls, exporter: Any) -> DeviceArray:
        array = cls(from_dlpack(exporter))
        if array.dtype not in DTYPES:
            raise TypeError(f"{array.dtype} is not supported")
        return array

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    @property
    def size(self) -> int:
        return self.tensor.numel()

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    @property
    def dtype(self) -> np.dtype[Any]:
        return _in_numpy(self.tensor.dtype)

    @property
    def flags(self) -> Any:
        return SimpleNamespace(c_contiguous=self.tensor.is_contiguous())

    @property
    def address(self) -> int:
        return self.tensor.data_ptr()

    def reshape(self, *shape: Any) -> DeviceArray:
        return DeviceArray(self.tensor.reshape(*shape))

    def view(self, dtype: DType) -> DeviceArray:
        """Reinterprets the bytes as another type. The array must be contiguous, with one axis."""
        to, flat = getattr(torch, dtype.name), self.tensor
        return DeviceArray(flat.as_strided(flat.shape, [1]).view(to) if self.size else flat.to(to))

    def fill(self, value: float) -> None:
        self.tensor.fill_(value)

    def shares_memory(self, other: object) -> bool:
        """Whether their spans overlap, as NumPy's `may_share_memory` has it."""
        if not isinstance(other, DeviceArray) or self.tensor.device != other.tensor.device:
            return False
        return max(self.address, other.address) < min(self._end, other._end)

    @property
    def _end(self) -> int:
        return self.address + span(self.shape, self.tensor.stride()) * self.tensor.itemsize

    def __len__(self) -> int:
        return len(self.tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a GPU cannot be read without a copy")
        bits = self.tensor.to("cpu", copy=True).view(_BITS[self.tensor.itemsize])
        return np.asarray(bits.numpy().view(self.dtype), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        with made_current(self.tensor.device):
            return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.tensor.__dlpack_device__()

    def __getitem__(self, key: Any) -> Any:
        return DeviceArray(self.tensor[key]) if _is_basic_index(key) else np.asarray(self)[key]

    def __setitem__(self, key: Any, values: Any) -> None:
        if not _is_basic_index(key):
            on_host = np.asarray(self)
            on_host[key] = values
            key, values = ..., on_host
        target = self[key]
        if isinstance(values, DeviceArray) and values.dtype == self.dtype:
            source = values.tensor.clone() if target.shares_memory(values) else values.tensor
        else:  # NumPy converts, so that the result is the same on any device
            staged = np.require(values, self.dtype, ["C", "A", "W"])
            staged = staged.copy() if min(staged.strides, default=0) < 0 else staged
            source = torch.from_numpy(staged.view(f"i{staged.itemsize}")).view(self.tensor.dtype)
        try:
            upload(source, target.tensor)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                raise
            raise ValueError(f"could not broadcast shape {tuple(source.shape)} to it") from None


@cache
def _in_numpy(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))


def _is_basic_index(key: Any) -> bool:
    """Whether an index has only integers, forward slices, None and `...`, and so gives a view."""

    def is_integer(part: object) -> bool:
        return isinstance(part, int | np.integer) and not isinstance(part, bool)

    def is_forward(part: slice) -> bool:
        given = [x for x in (part.start, part.stop, part.step) if x is not None]
        return all(map(is_integer, given)) and (part.step is None or part.step > 0)

    def is_basic(part: object) -> bool:
        if isinstance(part, slice):
            return is_forward(part)
        return part is None or part is ... or is_integer(part)

    return all(map(is_basic, key if isinstance(key, tuple) else (key,)))
