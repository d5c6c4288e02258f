"""Tables of text as people and spreadsheets save them: which lines are rows, and their cells."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from refold.errors import Error

_SEPARATORS = "\t;|, "  # a comma can be a decimal mark, and a space padding, so they come last
_CELL = re.compile(r'[^\t;|,"]+')
_WORD = re.compile(r'[^\s;|,"]*')
_EMPTY = re.compile(r'[\s;|,"]*')
_NUMBERS = re.compile(r"([-+.\d][-+.,\deE]*\s+)*")
_QUOTED = re.compile(r'"[^"]*"')
# `#N/A`, `#VALUE!` and their like in any language, and the `####` of a narrow column.
_SPREADSHEET_ERROR = re.compile(r"#([^\sa-z\d][^\sa-z]*|\S*[!?]|(?i:n/a|error))")
_VALUE_IN_WORDS = re.compile(
    r"\W*(nan?|n[/.]a\.?|inf(inity)?|null|none|nil|missing|true|false|err:\d+)\W*", re.IGNORECASE
)


class Row(NamedTuple):
    line: int
    cells: list[str]  # none in an empty row


def lines(file: BinaryIO) -> Iterator[tuple[int, str]]:
    """Yields the file's lines without their endings, numbered from 1."""
    number = 0
    try:
        with io.TextIOWrapper(file, "utf-8-sig") as text:
            for number, line in enumerate(text, 1):
                yield number, line.rstrip("\n").lstrip("\ufeff")  # joined files have many marks
    except UnicodeDecodeError as error:
        number += len(error.object[: error.start + 1].splitlines())
        raise Error(f"line {number} is not UTF-8 text; save the file in that encoding") from None


def rows(file: BinaryIO, *, named: bool = False) -> Iterator[Row]:
    """Yields the rows of a table, skipping comments and any title or header. The first row sets the
    separator.

    A `named` row ends in a file name, which may hold spaces and `#`.
    """
    separator, above, empty = "", list[tuple[int, str]](), list[Row]()
    for number, line in lines(file):
        if "#" in line and _is_comment(line.lstrip()):
            continue
        text = (line if named else _without_comment(line)).rstrip().lstrip(" ")
        if separator:
            yield Row(number, _cells(text, separator, number, named))
        elif _EMPTY.fullmatch(text):
            empty.append(Row(number, []))
        elif _is_heading(text):
            above.append((number, text))
            empty.clear()
        else:
            separator = _separator(text)
            first = Row(number, _cells(text, separator, number, named))
            yield from _rows_among(above, separator, first, getattr(file, "name", "a table"))
            yield from [*empty, first]
    if above and not separator:
        raise Error(f"it has no row of numbers: line {above[0][0]} is {above[0][1][:60]!r}")


def _is_comment(text: str) -> bool:
    return text.startswith("#") and not _SPREADSHEET_ERROR.fullmatch(_first_word(text))


def _first_word(text: str) -> str:
    return next(_WORD.finditer(text))[0]


def _without_comment(line: str) -> str:
    start = line.find("#")
    return line[:start] if start > 0 and _is_comment(line[start:]) else line


def _is_heading(text: str) -> bool:
    """Returns whether a line is only words, with no cell that is a value or stands for a missing
    one."""
    cells = [cell for cell in map(str.strip, _CELL.findall(text)) if cell]
    return any(map(str.isalpha, text)) and not any(
        re.match(r"\W*\d", cell)
        or _VALUE_IN_WORDS.fullmatch(_first_word(cell))
        or _SPREADSHEET_ERROR.fullmatch(_first_word(cell))
        for cell in cells
    )


def _rows_among(
    headings: list[tuple[int, str]], separator: str, first: Row, name: str
) -> Iterator[Row]:
    """Finds the lines that looked like headings but are rows. Where spaces separate the cells,
    "x 2" is a bad row and not a title."""
    for number, text in headings:
        words = text.split() if separator == " " else []
        if len(words) == len(first.cells) and any(re.match(r"\W*\d", word) for word in words):
            yield Row(number, words)
        else:
            logging.warning("%s: line %d is taken for a heading: %.60r", name, number, text)


def _separator(text: str) -> str:
    bare = _QUOTED.sub("x", text)
    bare = re.sub(r"(?<=[;|,])\s+|\s+(?=[;|,])", "", bare)  # padding
    return next((mark for mark in _SEPARATORS if mark in bare), ",")


def _cells(text: str, separator: str, line: int, named: bool) -> list[str]:
    """Splits a line into cells, dropping the empty ones at the end."""
    if _EMPTY.fullmatch(text):
        return []
    if '"' not in text and named and separator == " ":
        numbers = next(_NUMBERS.finditer(text))[0]
        cells = [*numbers.split(), text[len(numbers) :]]
    elif '"' not in text:
        cells = text.split(None if separator == " " else separator)
    else:
        try:
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise Error(f"line {line}: {error}") from None
    while cells and not cells[-1].strip():
        cells.pop()
    return cells
