"""The numbers in the cells of a table. One that its type cannot hold is an error."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from itertools import chain

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array, DType
from refold.mx.formats.tables import Row

_WITH_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Numerals:
    """Reads the cells of one file. A comma in a cell is a decimal mark if some cell proves it,
    as 0,5 does and 1,234 does not, and none has a point. `finish` checks that."""

    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype
        self._first_comma, self._comma_proved, self._point_seen = "", False, False
        if dtype.kind == "f":
            largest = np.finfo(dtype).max
            half_step = float(largest - np.nextafter(largest, dtype.type(0))) / 2
            self._overflow = float(largest) + half_step  # what is less rounds to a finite value

    def read(self, rows: Sequence[Row]) -> Array:
        """Returns the numbers in all cells of the rows, as a one-dimensional array."""
        cells = list(chain.from_iterable(row.cells for row in rows))
        self._point_seen = self._point_seen or "." in "".join(cells)
        with suppress(ValueError, ArithmeticError), np.errstate(over="raise"):
            if self._dtype.kind in "iu":
                return np.array(list(map(int, cells)), self._dtype)
            if self._dtype.kind == "f":
                values = np.fromiter(map(float, cells), float, len(cells)).astype(self._dtype)
                if not np.isinf(values).any():
                    return values
        return np.array(
            [self._value(cell.strip(), row.line) for row in rows for cell in row.cells], self._dtype
        )

    def _value(self, cell: str, line: int) -> float:
        text = cell.replace("\N{MINUS SIGN}", "-")
        if _WITH_COMMA.fullmatch(text):
            self._first_comma = self._first_comma or f"line {line}: {cell!r}"
            self._comma_proved |= not _THOUSANDS.fullmatch(text)
            text = text.replace(",", ".")
        if self._dtype.kind != "f":
            return integer(text, line, self._dtype)
        try:
            value = float(text)
        except ValueError:
            raise _not_a_number(cell, line) from None
        if math.fabs(value) >= self._overflow and "inf" not in text.lower():
            raise Error(f"line {line}: {cell} is out of the range of {self._dtype}")
        return value

    def finish(self) -> None:
        if self._first_comma and (self._point_seen or not self._comma_proved):
            raise Error(
                f"{self._first_comma} has a comma, which may mark decimals or thousands; "
                "save the numbers with decimal points and no thousands separator"
            )


def integer(cell: str, line: int, dtype: DType) -> int:
    """Reads an integer without losing a digit. It may be written as 3.0 or 3e2."""
    try:
        value = Decimal(cell)
    except InvalidOperation:
        raise _not_a_number(cell.strip(), line) from None
    if not value.is_finite() or value != value.to_integral_value():
        raise Error(f"line {line}: {cell} is not a whole number, as {dtype} needs")
    low, high = dtype.lowest, dtype.highest
    if not low <= value <= high:
        raise Error(f"line {line}: {cell} is out of the range of {dtype}, {low} to {high}")
    return int(value)


def _not_a_number(cell: str, line: int) -> Error:
    if "\0" in cell:
        return Error(f"line {line} holds zero bytes; save the file in the UTF-8 encoding")
    cause = f"{cell[:60]!r} is not a number" if cell else "a cell is empty"
    return Error(f"line {line}: {cause}")
