"""Writes the text of a Triton function. It holds only numbers, and names of our own."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np

from refold.ir.dtypes import BFLOAT16, BOOL, INT32, DType, dtype_of, index_type

FUNCTION = "kernel"
POINTS, LANES = 1, 2  # the axes of a block, as bits


class Term(NamedTuple):
    """A value that has a name in the function."""

    name: str
    dtype: DType
    axes: int = 0  # those of the block along which it varies; with none it is a scalar

    def __str__(self) -> str:
        return self.name


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


class TritonSource:
    """A Triton function that is being written, in which equal expressions share a name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._known: list[dict[str, Term]] = [{}]  # what is already computed, in each open loop

    def write(self, statement: str) -> None:
        self._lines.append("    " * len(self._known) + statement)

    def variable(self, expression: str, dtype: DType, axes: int) -> Term:
        """Assigns an expression to a new name.

        Once that name is assigned again it must not be passed to `let`, which would recall old
        results.
        """
        term = Term(f"v{len(self._lines)}", dtype, axes)
        self.write(f"{term} = {expression}")
        return term

    def let(self, expression: str, dtype: DType, *operands: Term, axes: int = 0) -> Term:
        """Names an expression, unless it has a name already."""
        for known in self._known:
            if expression in known:
                return known[expression]
        for operand in operands:
            axes |= operand.axes
        term = self._known[-1][expression] = self.variable(expression, dtype, axes)
        return term

    def constant(self, value: Any, dtype: DType) -> Term:
        with np.errstate(all="ignore"):
            number = np.asarray(value).astype(dtype)
        is_special = dtype.kind == "f" and (
            not math.isfinite(number) or (number == 0 and np.signbit(number))
        )
        if is_special or dtype == BFLOAT16:
            bits = number.view(f"i{dtype.itemsize}")  # Python's literals would not do
            integer = self.constant(bits, dtype_of(bits))
            return self.let(f"{integer}.to({type_name(dtype)}, bitcast=True)", dtype)
        return self.let(f"tl.full([], {number.item()!r}, {type_name(dtype)})", dtype)

    @contextmanager
    def loop(self, count: int) -> Iterator[Term]:
        """Opens a loop, and gives its counter. One iteration needs no loop."""
        if count == 1:
            yield self.constant(0, INT32)
            return
        with self._loop(str(count), index_type(count)) as counter:
            yield counter

    def loop_between(self, start: Term, stop: Term) -> AbstractContextManager[Term]:
        """Opens a loop whose ends are known only as it runs."""
        return self._loop(f"{start}, {stop}", INT32)

    @contextmanager
    def _loop(self, ends: str, dtype: DType) -> Iterator[Term]:
        counter = f"i{len(self._lines)}"
        self.write(f"for {counter} in range({ends}):")
        self._known.append({})
        # The interpreter's counter is a Python int.
        yield self.let(f"tl.cast({counter}, {type_name(dtype)})", dtype)
        self._known.pop()

    def barrier(self) -> None:
        """Makes what the program's threads have stored visible to them all."""
        self.write("tl.debug_barrier()")
        for known in self._known:
            known.clear()

    def text(self, pointers: int) -> str:
        parameters = ", ".join(f"p{number}" for number in range(pointers))
        return "\n".join([f"def {FUNCTION}({parameters}):", *self._lines, ""])
