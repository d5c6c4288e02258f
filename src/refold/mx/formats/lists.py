"""The text files beside pictures: a list (`.lst`) of their labels, an index (`.idx`) of records."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import FLOAT32, INT64, UINT64, Array, DType
from refold.mx.formats import tables
from refold.mx.formats.files import FileName, as_path, reading, writing
from refold.mx.formats.numerals import Numerals, integer
from refold.mx.formats.tables import Row


class Listed(NamedTuple):
    line: int
    id: int
    label: Array
    name: str


class Indexed(NamedTuple):
    line: int
    key: Any
    offset: int


def read_list(path: FileName, dtype: DType = FLOAT32) -> list[Listed]:
    listed, numerals = [], Numerals(dtype)
    with reading(path) as file:
        for line, cells in tables.rows(file, named=True):
            if not cells:
                continue
            key = _id(cells[0], line)
            if len(cells) < 3:
                raise Error(f"line {line} must be an id, labels and a file name, with tabs between")
            label = numerals.read([Row(line, cells[1:-1])])
            listed.append(Listed(line, key, label, cells[-1].strip()))
        numerals.finish()
        if not listed:
            raise Error("it has no rows")
    return listed


def _id(cell: str, line: int) -> int:
    return integer(cell, line, INT64 if re.match(r"\s*-", cell) else UINT64)


def labels_by_id(listed: Sequence[Listed], source: FileName) -> dict[int, Array]:
    first: dict[int, Listed] = {}
    for row in listed:
        earlier = first.setdefault(row.id, row)
        if earlier is not row and not np.array_equal(earlier.label, row.label):
            raise Error(
                f"cannot load {source}: lines {earlier.line} and {row.line} give the id {row.id} "
                "different labels, and records are matched by id"
            )
    return {key: row.label for key, row in first.items()}


def read_index(path: FileName, key_type: Callable[[Any], Any] = int) -> list[Indexed]:
    if as_path(path).is_file() and not as_path(path).stat().st_size:  # of a file with no records
        return []
    with reading(path) as file:
        if key_type is int:
            rows = tables.rows(file)
        else:  # any text can be a key, so none is a comment or a heading
            rows = (Row(n, text.rstrip().split("\t")) for n, text in tables.lines(file))
        return [_indexed(row, key_type) for row in rows if any(row.cells)]


def _indexed(row: Row, key_type: Callable[[Any], Any]) -> Indexed:
    try:
        key = _id(row.cells[0], row.line) if key_type is int else key_type(row.cells[0])
    except ValueError as error:
        raise Error(f"line {row.line}: {error}") from None
    if len(row.cells) != 2:
        raise Error(f"line {row.line} must be a key, a tab and an offset")
    if (offset := integer(row.cells[1], row.line, INT64)) < 0:
        raise Error(f"line {row.line}: the offset {offset} is negative")
    return Indexed(row.line, key, offset)


def write_index(path: FileName, entries: Iterable[Indexed]) -> None:
    with writing(path) as file:
        file.write("".join(f"{key}\t{offset}\n" for _, key, offset in entries).encode())
