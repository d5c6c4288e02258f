"""Copies a block of one factor of a product into the order in which the register tile reads it.

A *line* is a row of the left factor or a column of the right one. A block has some *sets* of lines,
which are strips or panels. Packing follows views and evaluates cheap producers as it goes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from refold.codegen.cpu.tiles import Matrix
from refold.codegen.loop_nest import Counters, Kernel, LoopNest, Store
from refold.codegen.scalar import MemRef, Scalar, load
from refold.ir.dtypes import DType
from refold.ir.index import ZERO, Guard, Index

ROWS_AHEAD = 6  # packing reads short pieces of distant rows, which no processor foresees


def _always(_: Index) -> Sequence[Guard]:
    return ()


@dataclass(frozen=True)
class Block:
    """`element` takes a set, a line within that, and a term."""

    element: Callable[[Index, Index, Index], Scalar]
    sets: int
    lines: int  # in a set
    depth: int
    is_right: bool
    lines_adjacent: bool  # neighbours in memory are in different lines, and not different terms
    needs: Callable[[Index], Sequence[Guard]] = _always  # the guards that a term is worth packing

    def part(self, set: Index) -> Block:
        """Returns one set."""
        return replace(self, element=lambda _, line, k: self.element(set, line, k), sets=1)


class Packed(NamedTuple):
    """A block in a thread's scratch. The last three are strides."""

    buffer: MemRef
    set: int
    line: int
    term: int

    def offset(self, set: Index, line: Index, term: Index) -> Index:
        return set * self.set + line * self.line + term * self.term

    def element(self, set: Index, line: Index, term: Index) -> Scalar:
        return load(self.buffer, self.offset(set, line, term))

    def left(self, strip: Index) -> Matrix:
        return Matrix(self.buffer, strip * self.set, self.line, self.term)

    def right(self, panel: Index) -> Matrix:
        return Matrix(self.buffer, panel * self.set, self.term)


def place_for(block: Block, kernel: Kernel, dtype: DType) -> Packed:
    """The tile takes vectors along the lines of the right factor. The left one keeps its order."""
    # A cache line between the panels keeps their rows from competing for one set of the cache.
    size = block.lines * (block.depth + block.is_right)
    strides = (1, block.lines) if block.is_right or block.lines_adjacent else (block.depth, 1)
    return Packed(kernel.private(dtype, block.sets * size), size, *strides)


def filling(packed: Packed, block: Block, ahead: int, first_set: Index = ZERO) -> LoopNest:
    def stores(counters: Counters) -> list[Store]:
        extents = {"set": block.sets, "line": block.lines, "k": block.depth}
        order = ("k", "set", "line") if block.lines_adjacent else ("set", "line", "k")
        at = {name: counters.count(name, extents[name]) for name in order}
        counters.guards += block.needs(at["k"])
        offset = packed.offset(first_set + at["set"], at["line"], at["k"])
        return [Store(packed.buffer, offset, block.element(at["set"], at["line"], at["k"]))]

    return LoopNest(stores, ahead=ahead if block.lines_adjacent else 0)


def pack(
    block: Block, kernel: Kernel, dtype: DType, ahead: int = ROWS_AHEAD
) -> tuple[Packed, LoopNest]:
    """Returns a place for the block, and the loop nest that fills it."""
    packed = place_for(block, kernel, dtype)
    return packed, filling(packed, block, ahead)
