"""Tiles of two axes, for the kernels that multiply them on tensor cores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from refold.codegen.reader import BufferMap, Place, Reader
from refold.codegen.scalar import MemRef
from refold.codegen.triton.arithmetic import cast
from refold.codegen.triton.expressions import PointBlock, stored_type
from refold.codegen.triton.source import LANES, POINTS, Term
from refold.ir.dtypes import FLOAT32, INT32
from refold.ir.graph import Value
from refold.ir.index import Access, Guard, Index, Variable
from refold.ir.types import power_of_two

SHORTEST_SIDE = 16  # that `tl.dot` takes
WHOLE = POINTS | LANES


def side(size: int, most: int) -> int:
    """The side of the tiles that cover an axis of that size."""
    return max(min(power_of_two(size), most), SHORTEST_SIDE)


class Tile:
    """A block with a row for each value of one variable, and a column for each of another."""

    def __init__(
        self,
        block: PointBlock,
        storage: Mapping[Value, BufferMap],
        rows: Variable,
        columns: Variable,
    ) -> None:
        self.code, self._storage = block.code, storage
        down = self.code.let(f"tl.arange(0, {rows.extent})[:, None]", INT32, axes=POINTS)
        across = self.code.let(f"tl.arange(0, {columns.extent})[None, :]", INT32, axes=LANES)
        block = replace(block, shape=(rows.extent, columns.extent))
        self.block = block.bind(rows, down).bind(columns, across)

    def zeros(self) -> Term:
        """A new variable, to add to."""
        return self.code.variable(
            f"tl.full({list(self.block.shape)}, 0, tl.float32)", FLOAT32, WHOLE
        )

    def element(self, x: Value, place: Place, guards: Sequence[Guard] = ()) -> Term:
        """Reads x, or 0 beyond its ends and where a guard fails. It may vary along fewer axes."""
        source = Access(place, (*map(Guard, place, x.shape), *guards))
        return self.block.value(Reader(self._storage).read_or(0, x, source))

    def read(self, x: Value, place: Place, guards: Sequence[Guard] = ()) -> Term:
        return self.block.repeated(self.element(x, place, guards), WHOLE)

    def write(self, y: Value, place: Place, value: Term, guards: Sequence[Guard] = ()) -> None:
        home = self._storage[y]
        guards = *map(Guard, place, y.shape), *guards
        store(self.block, home.buffer, home.offset(place, y.shape), value, guards)

    def only_where(self, guards: Sequence[Guard], x: Term, otherwise: Any) -> Term:
        """Gives all of x, with a number in its place where a guard fails."""
        if inside := self.block.holds(self.block.resolve_guards(guards)):
            x = self.block.apply(
                "select", [inside, x, self.code.constant(otherwise, x.dtype)], x.dtype
            )
        return self.block.repeated(x, WHOLE)

    def each_row(self, x: Term, combine: str) -> Term:
        """Reduces each row, with ADD, MAXIMUM or MINIMUM."""
        return self.code.variable(f"tl.reduce({x}, 1, {combine}, keep_dims=True)", x.dtype, POINTS)

    def product(self, a: Term, b: Term, tf32: bool, onto: Term | None = None) -> Term:
        """Multiplies two tiles in the type of the second, and sums in float32."""
        precision = "tf32" if tf32 else "ieee"
        call = f'tl.dot({cast(self.code, a, b.dtype)}, {b}, {onto}, input_precision="{precision}")'
        return self.code.variable(call, FLOAT32, WHOLE)


def store(
    block: PointBlock, buffer: MemRef, offset: Index, value: Term, guards: Sequence[Guard] = ()
) -> None:
    """Stores a term where the guards hold."""
    mask = block.holds(block.resolve_guards(guards))
    pointer, at = block.address(
        buffer, block.resolve(offset), value.axes | (mask.axes if mask else 0)
    )
    block.code.write(
        f"tl.store({pointer} + {at}, {cast(block.code, value, stored_type(buffer.dtype))}, {mask})"
    )
