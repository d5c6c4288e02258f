"""Device memory, behind the part of NumPy's interface that Refold uses on an array's memory."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from refold.errors import Error
from refold.ir.types import DTYPES, Array, DType, Shape


class DeviceArray:
    """Integers and forward slices index it in place. Any other index goes through the host."""

    __slots__ = ("__weakref__", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    @classmethod
    def from_dlpack(cls, exporter: Any) -> DeviceArray:
        try:
            array = cls(from_dlpack(exporter))
            if array.dtype not in DTYPES:
                raise TypeError(f"{array.dtype} is not supported")
        except (BufferError, RuntimeError, TypeError) as error:
            raise Error(
                f"from_dlpack cannot take this {type(exporter).__name__}: {error}"
            ) from None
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
    def dtype(self) -> DType:
        return np.dtype(str(self.tensor.dtype).removeprefix("torch."))

    @property
    def flags(self) -> Any:
        return SimpleNamespace(c_contiguous=self.tensor.is_contiguous())

    @property
    def address(self) -> int:
        return self.tensor.data_ptr()

    def reshape(self, *shape: Any) -> DeviceArray:
        return DeviceArray(self.tensor.reshape(*shape))

    def view(self, dtype: DType) -> DeviceArray:
        """Of contiguous elements on one axis."""
        to, flat = getattr(torch, dtype.name), self.tensor
        return DeviceArray(flat.as_strided(flat.shape, [1]).view(to) if self.size else flat.to(to))

    def fill(self, value: float) -> None:
        self.tensor.fill_(value)

    def shares_memory(self, other: object) -> bool:
        """Whether they are views of one allocation."""
        return isinstance(other, DeviceArray) and self._allocation == other._allocation

    @property
    def _allocation(self) -> int:
        return self.tensor.untyped_storage().data_ptr()

    def __len__(self) -> int:
        return len(self.tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a GPU cannot be read without a copy")
        return np.asarray(self.tensor.to("cpu", copy=True).numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.tensor.__dlpack_device__()

    def __getitem__(self, key: Any) -> Any:
        return DeviceArray(self.tensor[key]) if _is_plain(key) else np.asarray(self)[key]

    def __setitem__(self, key: Any, values: Any) -> None:
        if not _is_plain(key):
            whole = np.asarray(self)
            whole[key] = values
            key, values = ..., whole
        target = self.tensor[key]
        if isinstance(values, DeviceArray) and values.dtype == self.dtype:
            source = values.tensor.clone() if self.shares_memory(values) else values.tensor
        else:  # NumPy converts, so that the result is the same on any device
            source = torch.from_numpy(np.require(values, self.dtype, ["C", "A", "W"]))
        try:
            target[...] = source
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                raise
            raise ValueError(f"could not broadcast shape {tuple(source.shape)} to it") from None


def _is_plain(key: Any) -> bool:
    def is_whole(part: object) -> bool:
        return isinstance(part, int | np.integer) and not isinstance(part, bool)

    def is_forward(part: slice) -> bool:
        given = [x for x in (part.start, part.stop, part.step) if x is not None]
        return all(map(is_whole, given)) and (part.step is None or part.step > 0)

    return all(
        is_forward(part)
        if isinstance(part, slice)
        else part is None or part is ... or is_whole(part)
        for part in (key if isinstance(key, tuple) else (key,))
    )
