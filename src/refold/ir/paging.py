"""Primitives that bring a weight into the arena from the file that it lies in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from refold.ir.dtypes import BOOL, UINT8, Array
from refold.ir.graph import Node
from refold.ir.host import HostPrimitive
from refold.ir.types import TensorType, require
from refold.support import mappings

OPERATIONS_PER_BYTE = 16  # what one thread's copy from the system's cache is worth


@dataclass(frozen=True)
class Paging(HostPrimitive):
    """Its first input is a weight that stays outside the step. Any others choose among its bytes.

    It only says what to read, so that a device may take those bytes by a way of its own.
    """

    threads: int = field(default=1, kw_only=True)

    def parts(self, *inputs: Array) -> Iterator[tuple[Array, int]]:
        """Yields the runs of bytes to read, each with its offset in the result."""
        raise NotImplementedError

    def coming(self, *inputs: Array) -> list[tuple[int, int]]:
        """Returns the address and the size of what is likely to be read later."""
        return []

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        into = _bytes(outputs[0])
        copies = [(source, into[at : at + source.size]) for source, at in self.parts(*inputs)]
        mappings.read_all(copies, self.coming(*inputs), self.threads)

    def operations(self, node: Node) -> float:
        return OPERATIONS_PER_BYTE * node.outputs[0].type.nbytes

    def working_bytes(self, node: Node) -> int:
        return node.outputs[0].type.nbytes // 64  # which of its pages have been written to


@dataclass(frozen=True)
class PageIn(Paging):
    """Copies a weight from its file, and has the system prefetch what is likely to follow."""

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Array) -> Array:
        return x

    def parts(self, *inputs: Array) -> Iterator[tuple[Array, int]]:
        yield _bytes(inputs[0]), 0

    def coming(self, *inputs: Array) -> list[tuple[int, int]]:
        return [mappings.likely_after(inputs[0].ctypes.data, inputs[0].nbytes)]


@dataclass(frozen=True)
class PageRows(Paging):
    """Reads some rows of a table from its file. A number out of range reads the nearest row."""

    def infer(self, table: TensorType, numbers: TensorType) -> TensorType:
        return TensorType((numbers.size, *table.shape[1:]), table.dtype)

    def reference(self, table: Array, numbers: Array) -> Array:
        return table.take(numbers.ravel(), 0, mode="clip")

    def parts(self, *inputs: Array) -> Iterator[tuple[Array, int]]:
        table, numbers = inputs
        for position, number in enumerate(numbers.flat):
            row = _bytes(table[min(max(number, 0), len(table) - 1)])
            yield row, position * row.size

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """A list of all the rows would take memory that no plan counts."""
        into = _bytes(outputs[0])
        for row, at in self.parts(*inputs):
            mappings.read(row, into[at : at + row.size])

    def operations(self, node: Node) -> float:
        return 1e6 * node.inputs[1].size

    def working_bytes(self, node: Node) -> int:
        return 0


@dataclass(frozen=True)
class PageGroups(Paging):
    """Reads the chosen matrices of a stack from its file. The others may hold anything.

    It takes a slice of a longer stack, and two bools for each matrix: whether it is chosen, and
    whether the one `ahead` places later is, which the system is then asked to prefetch.
    """

    ahead: int

    def infer(self, stack: TensorType, chosen: TensorType, coming: TensorType) -> TensorType:
        require(chosen == coming == TensorType(stack.shape[:1], BOOL), "needs bools for each")
        return stack

    def reference(self, stack: Array, chosen: Array, coming: Array) -> Array:
        return stack

    def parts(self, *inputs: Array) -> Iterator[tuple[Array, int]]:
        stack, chosen, _ = inputs
        return ((_bytes(stack[n]), n * stack[0].nbytes) for n in chosen.nonzero()[0].tolist())

    def coming(self, *inputs: Array) -> list[tuple[int, int]]:
        stack, _, coming = inputs
        start, size = stack.ctypes.data, stack[0].nbytes
        return [(start + (n + self.ahead) * size, size) for n in coming.nonzero()[0].tolist()]


def _bytes(x: Array) -> Array:
    return x.reshape(-1).view(UINT8)
