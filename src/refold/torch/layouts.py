"""All that is known about a tensor without its data."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property

import torch

from refold.ir.types import Axes, TensorType, span
from refold.torch.memories import axis_order, dtype_from, working_type

CPU, META = torch.device("cpu"), torch.device("meta")
MOST_LAYOUTS = 2**13

_known: dict[tuple[object, ...], Layout] = {}


class Layout:
    """A shape, strides, type and device. Equal layouts are one object, so they compare quickly."""

    def __init__(
        self, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.shape, self.strides, self.dtype, self.device = shape, strides, dtype, device
        self.size = shape.numel()
        self.nbytes = self.size * dtype.itemsize

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)} by {list(self.strides)} on {self.device}"

    def meta(self) -> torch.Tensor:
        """Returns a new tensor like this on the meta device."""
        memory = torch.empty(max(span(self.shape, self.strides), 0), dtype=self.dtype, device=META)
        return memory.as_strided(self.shape, self.strides)

    @cached_property
    def order(self) -> Axes:
        """The order of its axes in memory. A complex tensor has a further last axis, of size 2."""
        order = axis_order(self.meta())
        return (*order, len(order)) if self.dtype.is_complex else order

    @cached_property
    def pattern(self) -> tuple[bool, ...]:
        """Which of its axes have size 1."""
        return tuple([size == 1 for size in self.shape])

    @cached_property
    def form(self) -> Hashable:
        """All that a step depends on, but for the sizes."""
        return self.order, self.dtype, self.device

    @cached_property
    def working(self) -> TensorType:
        """The type of the value that stands for it in a graph."""
        shape = (*self.shape, 2) if self.dtype.is_complex else tuple(self.shape)
        return TensorType(shape, working_type(self.dtype, self.device))

    @cached_property
    def stored(self) -> TensorType:
        """The type of the array that a step reads or writes for it."""
        shape = (*self.shape, 2)
        real = self.dtype.to_real() if self.dtype.is_complex else self.dtype
        return TensorType(tuple(shape[axis] for axis in self.order), dtype_from(real))


def layout_of(tensor: torch.Tensor, device: torch.device | None = None) -> Layout:
    """A tensor on the meta device counts as one on the CPU, for which it is planned."""
    if device is None:
        device = CPU if tensor.is_meta else tensor.device
    key = tensor.shape, tensor.stride(), tensor.dtype, device
    if (layout := _known.get(key)) is None:
        if len(_known) >= MOST_LAYOUTS:
            _known.clear()  # which costs only time: their operations are traced again
        layout = _known[key] = Layout(*key)
    return layout
