"""A launch in the making: its text, and where its pointers point."""

from collections.abc import Callable
from dataclasses import dataclass

from refold.codegen.loop_nest import Kernel, Statement
from refold.codegen.scalar import MemRef, Space
from refold.codegen.triton.expressions import PointBlock, stored_type
from refold.codegen.triton.source import TritonSource
from refold.codegen.triton.stages import Launch, Place
from refold.ir.dtypes import INT32
from refold.ir.index import ZERO, Index


def locate(buffer: MemRef, arguments: int) -> tuple[int, int]:
    """The argument that holds a buffer, and the offset in it. Scratch is argument `arguments`."""
    return (buffer.at, 0) if buffer.space is Space.ARGUMENT else (arguments, buffer.at)


class TritonFunction:
    def __init__(self, kernel: Kernel) -> None:
        self.code, self._kernel = TritonSource(), kernel
        self.program = self.code.let("tl.program_id(0)", INT32)
        self._pointers: dict[Place, str] = {}

    def block(self, private_bytes: int = 0, owner: Index = ZERO) -> PointBlock:
        """Starts a block of points, with so much private memory for each value of `owner`."""

        def base(buffer: MemRef) -> tuple[str, Index]:
            argument, at = locate(buffer, self._kernel.arguments)
            start = ZERO
            if buffer.space is Space.PRIVATE:
                at += self._kernel.shared_bytes
                start = owner * (private_bytes // buffer.dtype.itemsize)
            size = start.high + buffer.size
            place = Place(argument, at, stored_type(buffer.dtype).name, (size,), (1,))
            return self._pointers.setdefault(place, f"p{len(self._pointers)}"), start

        return PointBlock(self.code, base)

    def launch(self, programs: int) -> Launch:
        return Launch(list(self._pointers), self.code.text(len(self._pointers)), programs)


@dataclass(frozen=True)
class OwnLaunch(Statement):
    """A launch that is no loop nest. It has a program for each point of its phase's grid, and
    `write` writes that, given a block in which the grid's variables are known."""

    write: Callable[[PointBlock], None]
