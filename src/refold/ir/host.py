"""Primitives that run in Python, between native kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from refold.ir.dtypes import INT64, Array
from refold.ir.graph import AxisMap, Kind, Node, Primitive, alike
from refold.ir.types import Axes, TensorType, require


@dataclass(frozen=True)
class HostPrimitive(Primitive):
    kind = Kind.HOST
    repeatable: ClassVar[bool] = True  # False if a second run might differ, or be noticed
    takes_tensors: ClassVar[bool] = False  # on a GPU, `run` gets its memory and not NumPy copies

    @property
    def provider(self) -> str | None:
        """The engine that does its work, if one does."""
        return None

    @property
    def fallback(self) -> str | None:
        """The name of the framework's operator that does its work, if one does."""
        return None

    def works_for(self, node: Node) -> Sequence[Node]:
        """The nodes whose names a plan shows for it."""
        return [node]

    @property
    def overwrites(self) -> tuple[tuple[int, int], ...]:
        """The (output, input) pairs that `run` may be given in the same memory."""
        return ()

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Fills `outputs`. All the arrays are C-contiguous, and valid only during the call."""
        results = self.reference(*inputs)
        if not isinstance(results, tuple):
            results = (results,)
        for output, result in zip(outputs, results, strict=True):
            output[...] = result

    def working_bytes(self, node: Node) -> int:
        """The most bytes that `run` allocates."""
        raise NotImplementedError


@dataclass(frozen=True)
class ArgSort(HostPrimitive):
    """The indices that sort an axis, ascending. Equal elements keep their order."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < x.rank, f"has no axis {self.axis}")
        return TensorType(x.shape, INT64)

    def reference(self, x: Array) -> Array:
        return np.argsort(x, self.axis, kind="stable")

    def permuted(self, order: Axes) -> Primitive:
        return replace(self, axis=order.index(self.axis))

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return alike(node, set(range(node.outputs[0].rank)) - {self.axis})

    def operations(self, node: Node) -> float:
        x = node.inputs[0]
        return 100 * x.size * x.shape[self.axis].bit_length()

    def working_bytes(self, node: Node) -> int:
        one_row = 3 * INT64.itemsize * node.inputs[0].shape[self.axis]
        return node.outputs[0].type.nbytes + one_row
