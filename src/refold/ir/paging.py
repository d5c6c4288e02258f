"""Primitives that bring a weight into the arena from the file that it lies in."""

from collections.abc import Sequence
from dataclasses import dataclass

from refold.ir.dtypes import BOOL, UINT8, Array
from refold.ir.graph import Node
from refold.ir.host import HostPrimitive
from refold.ir.types import TensorType, require
from refold.support import mappings

OPERATIONS_PER_BYTE = 16  # what one thread's copy from the system's cache is worth


@dataclass(frozen=True)
class PageIn(HostPrimitive):
    """Copies a weight from its file, and has the system prefetch what is likely to follow."""

    threads: int

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Array) -> Array:
        return x

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        source, into = _bytes(inputs[0]), _bytes(outputs[0])
        coming = mappings.likely_after(source.ctypes.data, source.size)
        mappings.read_all([(source, into)], [coming], self.threads)

    def operations(self, node: Node) -> float:
        return OPERATIONS_PER_BYTE * node.outputs[0].type.nbytes

    def working_bytes(self, node: Node) -> int:
        return node.outputs[0].type.nbytes // 64  # which of its pages have been written to


@dataclass(frozen=True)
class PageRows(HostPrimitive):
    """Reads some rows of a table from its file. A number out of range reads the nearest row."""

    def infer(self, table: TensorType, numbers: TensorType) -> TensorType:
        return TensorType((numbers.size, *table.shape[1:]), table.dtype)

    def reference(self, table: Array, numbers: Array) -> Array:
        return table.take(numbers.ravel(), 0, mode="clip")

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        table, numbers = inputs
        for row, number in zip(outputs[0], numbers.flat, strict=True):
            mappings.read(_bytes(table[min(max(number, 0), len(table) - 1)]), _bytes(row))

    def operations(self, node: Node) -> float:
        return 1e6 * node.inputs[1].size

    def working_bytes(self, node: Node) -> int:
        return 0


@dataclass(frozen=True)
class PageGroups(HostPrimitive):
    """Reads the chosen matrices of a stack from its file. The others may hold anything.

    It takes a slice of a longer stack, and two bools for each matrix: whether it is chosen, and
    whether the one `ahead` places later is, which the system is then asked to prefetch.
    """

    ahead: int
    threads: int

    def infer(self, stack: TensorType, chosen: TensorType, coming: TensorType) -> TensorType:
        require(chosen == coming == TensorType(stack.shape[:1], BOOL), "needs bools for each")
        return stack

    def reference(self, stack: Array, chosen: Array, coming: Array) -> Array:
        return stack

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        stack, chosen, coming = inputs
        start, size = stack.ctypes.data, stack[0].nbytes
        spans = [(start + (n + self.ahead) * size, size) for n in coming.nonzero()[0].tolist()]
        copies = [(_bytes(stack[n]), _bytes(outputs[0][n])) for n in chosen.nonzero()[0].tolist()]
        mappings.read_all(copies, spans, self.threads)

    def operations(self, node: Node) -> float:
        return OPERATIONS_PER_BYTE * node.outputs[0].type.nbytes

    def working_bytes(self, node: Node) -> int:
        return node.outputs[0].type.nbytes // 64


def _bytes(x: Array) -> Array:
    return x.reshape(-1).view(UINT8)
