"""Dividing a batch among contexts, and putting their results together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, chain, pairwise, repeat
from numbers import Real
from typing import Any, NamedTuple

from refold.errors import Error
from refold.ir.types import Shape, TensorType, replaced
from refold.mx import binding
from refold.mx.context import cpu
from refold.mx.executor_manager import _shares
from refold.mx.graph.inference import Inference, infer_all
from refold.mx.graph.nodes import Net, Output, names_of
from refold.mx.io.batches import DataDesc
from refold.mx.ndarray.ndarray import NDArray


def checked_loads(work_load_list: Any, contexts: int) -> list[float]:
    if work_load_list is None or contexts == 1:
        return [1.0] * contexts
    loads = list(work_load_list) if hasattr(work_load_list, "__iter__") else []
    numbers = [float(load) for load in loads if isinstance(load, Real) and float(load) >= 0]
    if not (len(loads) == len(numbers) == contexts and 0 < sum(numbers) < math.inf):
        raise Error(
            f"work_load_list must have a share of the batch for each of the {contexts} contexts, "
            f"not {work_load_list!r}"
        )
    return numbers


class Cut(NamedTuple):
    """How an array is made of the contexts' parts. With no axis, each part is the full array."""

    axis: int | None
    sizes: Sequence[int]

    def joined_shape(self, part: Shape) -> Shape:
        return part if self.axis is None else replaced(part or (1,), self.axis, sum(self.sizes))

    def fits(self, array: Any) -> bool:
        """Returns whether the array can be split."""
        shape = getattr(array, "shape", ())
        return self.axis is None or shape[self.axis : self.axis + 1] == (sum(self.sizes),)

    def split(self, array: Any) -> list[Any]:
        if self.axis is None:
            return [array] * len(self.sizes)
        return [array[index] for index in self._indices(self.axis)]

    def _indices(self, axis: int) -> list[tuple[slice, ...]]:
        ends = pairwise(accumulate(self.sizes, initial=0))
        return [(*[slice(None)] * axis, slice(*end)) for end in ends]

    def joined(self, parts: Sequence[NDArray]) -> NDArray:
        first = parts[0]
        if self.axis is None:
            return first
        full = NDArray._zeros(
            TensorType(self.joined_shape(first.shape), first._type.dtype), first.context
        )
        for index, part in zip(self._indices(self.axis), parts, strict=True):
            full[index] = part
        return full


def batch_axis(layout: str | None) -> int | None:
    return axis if (axis := DataDesc.get_batch_axis(layout)) >= 0 else None


class BatchSplit:
    """Which contexts get how many samples, and the types of the net on each.

    A context whose share rounds to nothing sits the batch out. A batch that the net cannot take in
    parts goes unsplit to the first context, and `obstacle` says why.
    """

    def __init__(self, net: Net, inputs: Sequence[DataDesc], loads: Sequence[float]) -> None:
        self._net, self._inputs = net, inputs
        self._unsplit: Inference | None = None
        self.obstacle: str | None = None
        first = inputs[0] if inputs else DataDesc("", ())
        axis = batch_axis(first.layout) or 0
        self.batch_size = int(first.shape[axis]) if axis < len(first.shape) else 1
        self.rows = {i: rows for i, rows in enumerate(_shares(self.batch_size, loads)) if rows}
        if len(self.rows) > 1:
            self.rows = {0: self.rows.pop(min(self.rows)), **self.rows}  # it has the weights
            with suppress(Error):  # the net may be written for one context's share
                self._unsplit = _inferred(net, inputs)
            try:
                self.inferences = self._parts()
                return
            except Error as error:
                if self._unsplit is None:
                    raise
                self.obstacle = str(error)
        self.rows = {0: self.batch_size}
        self.inferences = [self._unsplit or _inferred(net, inputs)]

    def _parts(self) -> list[Inference]:
        for desc in self._inputs:
            if not self.of_input(desc).fits(desc):
                raise Error(
                    f"{desc.name!r} of shape {desc.shape} does not have the batch's "
                    f"{self.batch_size} samples"
                )
        by_rows = {rows: self._part(rows) for rows in set(self.rows.values())}
        if self._unsplit is not None:
            # A Reshape to the full batch's size passes a part off as samples with fewer features.
            rows, head = self.rows[0], self._net.heads[0]
            full, part = self._unsplit.type_of(head).shape, by_rows[rows].type_of(head).shape
            follows = (self.batch_size, rows) in zip(full, part, strict=False)
            if full[:1] == part[:1] == (self.batch_size,) and not follows:
                raise Error("the network fixes the size of the batch")
            for head in self._net.heads:
                shapes = self._unsplit.type_of(head).shape, by_rows[rows].type_of(head).shape
                if sum(a != b for a, b in zip(*shapes, strict=False)) > 1:
                    raise Error(f"{head.node.name!r} pairs the samples of the batch")
        return [by_rows[rows] for rows in self.rows.values()]

    def _part(self, rows: int) -> Inference:
        def cut(desc: DataDesc) -> DataDesc:
            axis = batch_axis(desc.layout)
            shape = desc.shape if axis is None else replaced(desc.shape, axis, rows)
            return DataDesc(desc.name, shape, desc.dtype, desc.layout)

        return _inferred(self._net, [cut(desc) for desc in self._inputs])

    def of_input(self, desc: DataDesc) -> Cut:
        axis = batch_axis(desc.layout) if len(self.rows) > 1 else None
        return Cut(axis, list(self.rows.values()))

    def of_value(self, value: Output) -> Cut:
        """Returns how a value is cut: along the N of its `__layout__`, else the axis that grows
        with the batch, else the first."""
        shapes = [inference.type_of(value).shape or (1,) for inference in self.inferences]
        axis: int | None = 0
        if len(shapes) == 1:
            axis = None
        elif len(layout := value.node.attrs.get("__layout__", "")) == len(shapes[0]):
            axis = batch_axis(layout)
        elif self._unsplit is not None:
            pairs = zip(self._unsplit.type_of(value).shape, shapes[0], strict=False)
            axis = next((i for i, (full, part) in enumerate(pairs) if full != part), 0)
        if axis is not None and len({replaced(shape, axis, 0) for shape in shapes}) > 1:
            raise Error(
                f"the contexts' parts of {value.node.name!r}, of shapes {shapes}, cannot be "
                "joined; pass merge_multi_context=False"
            )
        return Cut(axis, [shape[axis or 0] for shape in shapes])


def _inferred(net: Net, inputs: Sequence[DataDesc]) -> Inference:
    used = [desc for desc in inputs if desc.name in names_of(net.arguments)]
    shapes = binding.given_shapes(net, (), {desc.name: desc.shape for desc in used})
    return infer_all(net, shapes, binding.given_dtypes(net, (), {d.name: d.dtype for d in used}))


def rejoined(parts: Sequence[Sequence[Any]], descs: Sequence[DataDesc]) -> list[Any]:
    """Joins a list of inputs for each context into the inputs of the full batch."""
    axes = chain((batch_axis(desc.layout) for desc in descs), repeat(0))
    return [
        Cut(axis, [array.shape[axis or 0] for array in arrays]).joined(
            [x if isinstance(x, NDArray) else NDArray._holding(x, cpu()) for x in arrays]
        )
        for arrays, axis in zip(zip(*parts, strict=False), axes, strict=False)
    ]
