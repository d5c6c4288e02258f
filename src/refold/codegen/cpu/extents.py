"""Shares out a product's rows, or its depth, among chunks, when only some may count.

Which do is known only at run time. A first phase lists them in a table, and gives each chunk an
equal share of that. Packing and the epilogue go through the table, so a register tile has no gaps.
"""

from collections.abc import Callable
from dataclasses import dataclass

from refold.codegen.cpu.expressions import Point
from refold.codegen.cpu.scratch import Scratch, for_each
from refold.codegen.loop_nest import Kernel, Statement, Store
from refold.codegen.scalar import Load, Lookup, Position, Scalar, apply, convert, variables_of
from refold.ir.dtypes import INT32, INT64
from refold.ir.index import ZERO, Guard, Index, Variable

SPARE = 8  # entries after a table's end, for prefetches


@dataclass(frozen=True)
class Cut:
    """An axis of `total` places, as `block` counts through pieces of at most `size`."""

    total: int
    block: Variable
    size: int


class Extent:
    """The places of one axis that the current chunk takes. Here that is a fixed block of all."""

    is_fixed = True

    def __init__(self, cut: Cut) -> None:
        self.cut = cut

    def at(self, number: Index) -> Index:
        """The place on the axis of one of the chunk's own."""
        return self.cut.block.index * self.cut.size + number

    def at_or_last(self, number: Index) -> Index:
        """As `at`, but in a share, which must not be empty, any number past the last means that."""
        return self.at(number)

    def has(self, number: Index) -> Guard:
        """The guard that the chunk has so many places."""
        return Guard(self.at(number), self.cut.total)


class Share(Extent):
    """A chunk's share of the places that count, which a phase of its own works out.

    Shares are multiples of `unit`. As few chunks get one as can hold them, in multiples of `team`.
    """

    is_fixed = False

    def __init__(self, cut: Cut, kernel: Kernel, batch: Variable, unit: int, team: int) -> None:
        super().__init__(cut)
        self._kernel, self._batch, self._unit, self._team = kernel, batch, unit, team
        self._table: Scratch | None = None
        self._firsts, self._counts = (self._shared(cut.block.extent) for _ in range(2))
        self.count = self._counts[batch.index, cut.block.index]

    def _shared(self, size: int) -> Scratch:
        return Scratch.new(self._kernel.shared, INT32, self._batch.extent, size)

    def at(self, number: Index) -> Index:
        first = self._firsts[self._batch.index, self.cut.block.index]
        place = Lookup(first, self.cut.total + 1, "first").index + number
        if self._table is None:
            return place
        return Lookup(self._table[self._batch.index, place], self.cut.total, f"[{place}]").index

    def at_or_last(self, number: Index) -> Index:
        own = apply("minimum", _number(number), self.count - 1)
        place = self._firsts[self._batch.index, self.cut.block.index] + own
        found = Lookup(place, self.cut.total, "place").index
        if self._table is None:
            return found
        return Lookup(self._table[self._batch.index, found], self.cut.total, "listed").index

    def has(self, number: Index) -> Guard:
        size = self.cut.size
        return Guard(number + size - Lookup(self.count, size + 1, "count").index, size)

    def take_where(self, counts: Callable[[Index], Scalar]) -> None:
        """Adds the phase that shares out the places for which a condition holds."""
        total, batch = self.cut.total, self._batch.index
        place = Variable("place", total)
        if place not in variables_of(condition := counts(place.index)):  # all or none
            self.take_run(_number(ZERO), convert(condition, INT32) * total)
            return
        # Packing may read a unit past the last place, so every entry must be one that exists.
        table = self._table = self._shared(total + self._unit + SPARE)
        found = self._shared(1)[batch, ZERO]
        cleared = for_each(table.shape[1:], lambda at: [table.set((batch, at), 0)])
        listing = ListWhere(place, condition, table[batch, ZERO], found)
        self._kernel.add_phase([self._batch], [cleared, listing, self._deal(_number(ZERO), found)])

    def take_run(self, start: Scalar, stop: Scalar) -> None:
        """Adds the phase that shares out a run of places, as far as it lies within the axis."""
        start = apply("minimum", apply("maximum", start, 0), self.cut.total)
        count = apply("minimum", apply("maximum", stop, start), self.cut.total) - start
        self._kernel.add_phase([self._batch], [self._deal(start, count)])

    def _deal(self, start: Scalar, count: Scalar) -> Statement:
        def stores(block: Index) -> list[Store]:
            enough = _ceil_div(count, self.cut.size * self._team) * self._team
            chunks = apply("maximum", apply("minimum", enough, self.cut.block.extent), 1)
            share = _ceil_div(count, chunks * self._unit) * self._unit
            first = apply("minimum", share * _number(block), count)
            place = self._batch.index, block
            own = apply("minimum", share, count - first)
            return [self._firsts.set(place, start + first), self._counts.set(place, own)]

        return for_each((self.cut.block.extent,), stores)


def _number(index: Index) -> Scalar:
    return Position(index, INT32)


def _ceil_div(a: Scalar, b: Scalar | int) -> Scalar:
    return (a + b - 1) / b


@dataclass(frozen=True)
class ListWhere(Statement):
    """Writes each value of `loop` at which the condition holds, from the place of `table` onwards,
    and their number to the place of `count`. The entry after the last is overwritten too."""

    loop: Variable
    condition: Scalar
    table: Load
    count: Load


def emit_list(point: Point, statement: ListWhere) -> None:
    code = point.code
    table, count = (point.address(x.buffer, x.offset) for x in (statement.table, statement.count))
    found = code.cell(code.constant(0))
    with code.loop(0, statement.loop.extent) as at:
        holds, so_far = point.bind(statement.loop, at).value(statement.condition), found.get()
        code.store(code.element(table, so_far, INT32), at.convert("trunc", INT32))
        found.set(so_far + holds.convert("zext", INT64))
    code.store(count, found.get().convert("trunc", INT32))
