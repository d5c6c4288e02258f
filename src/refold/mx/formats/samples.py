"""CSV files with one sample on each line."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array, DType
from refold.ir.types import Shape
from refold.mx.formats import tables
from refold.mx.formats.files import FileName, as_path, reading
from refold.mx.formats.numerals import Numerals

_CELLS_AT_ONCE = 2**14


class Gap(NamedTuple):
    """An empty row."""

    samples_before: int
    path: Path
    line: int


class Samples(NamedTuple):
    name: FileName
    values: Array
    gaps: list[Gap]


def load(name: FileName, shape: Shape, dtype: DType) -> Samples:
    """Reads samples from a file, or from the files of a folder in the order of their names."""
    given, width = as_path(name), math.prod(shape)
    blocks, gaps, count = list[Array](), list[Gap](), 0
    for path in sorted(given.iterdir()) if given.is_dir() else [given]:
        with reading(path) as file:
            numerals, waiting = Numerals(dtype), list[tables.Row]()
            for row in tables.rows(file):
                if not row.cells:
                    gaps.append(Gap(count, path, row.line))
                    continue
                waiting.append(row)
                count += 1
                if len(row.cells) != width or len(waiting) * width >= _CELLS_AT_ONCE:
                    blocks.append(numerals.read(waiting))  # a bad cell is the likelier cause
                    waiting.clear()
                if len(row.cells) != width:
                    raise Error(
                        f"line {row.line} has {len(row.cells)} values, "
                        f"but shape {shape} needs {width}"
                    )
            blocks.append(numerals.read(waiting))
            numerals.finish()
    if not count:
        raise Error(f"cannot load {name}: it has no rows")
    return Samples(name, np.concatenate(blocks).reshape(count, *shape), gaps)


def require_paired(data: Samples, labels: Samples) -> None:
    """Raises if the empty rows make it unclear which label belongs to which sample. An empty row
    may be spacing or a missing value. If both files have some, in different places, leaving them
    out could give samples the labels of others."""
    count = len(data.values)
    if len(labels.values) != count:
        gaps = data.gaps if count < len(labels.values) else labels.gaps
        hint = f"; line {gaps[0].line} of {gaps[0].path} is empty" if gaps else ""
        raise Error(
            f"{data.name} has {count} samples, but {labels.name} has {len(labels.values)}{hint}"
        )
    places = [{gap.samples_before for gap in table.gaps} for table in (data, labels)]
    inner = [found - {0, count} for found in places]
    if len(data.gaps) == len(labels.gaps):  # then the files match line for line
        unmatched = places[0] ^ places[1]
    else:
        unmatched = inner[0] ^ inner[1] if all(inner) else set()
    if unmatched:
        gap = min(gap for gap in data.gaps + labels.gaps if gap.samples_before in unmatched)
        raise Error(
            f"line {gap.line} of {gap.path} is empty, and the other file's empty rows are "
            "elsewhere, so samples and labels may not match; fill them in or remove them"
        )
