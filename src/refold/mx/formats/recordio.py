"""RecordIO: byte strings one after another.

A record is one or more pieces. Each has the magic number, a word that holds its place in the record
(3 bits) and its length (29 bits), and its bytes, padded to a multiple of 4. A record is cut
wherever it holds the magic number on a word boundary.
"""

import os
import struct
from typing import BinaryIO

from refold.errors import Error

_MAGIC = struct.pack("<I", 0xCED7230A)
_LENGTH_BITS = 29
_ONLY, _FIRST, _MIDDLE, _LAST = range(4)


def encode(record: bytes) -> bytes:
    if len(record) >> _LENGTH_BITS:
        raise Error(f"a record must be under 512 MiB, but this one has {len(record)} bytes")
    pieces, start, found = [], 0, -1
    while (found := record.find(_MAGIC, found + 1)) >= 0:
        if found % 4 == 0:
            pieces.append(record[start:found])
            start = found + 4
    places = [_FIRST, *[_MIDDLE] * (len(pieces) - 1), _LAST] if pieces else [_ONLY]
    return b"".join(
        _MAGIC
        + struct.pack("<I", place << _LENGTH_BITS | len(piece))
        + piece
        + bytes(-len(piece) % 4)
        for place, piece in zip(places, [*pieces, record[start:]], strict=True)
    )


def _spans(file: BinaryIO) -> list[tuple[int, int]]:
    """Passes over one record, and gives the start and length of each piece; none at the end."""
    spans: list[tuple[int, int]] = []
    size = os.fstat(file.fileno()).st_size
    while True:
        start = file.tell()
        if not (head := file.read(8)) and not spans:
            return spans
        place, length = divmod(int.from_bytes(head[4:], "little"), 1 << _LENGTH_BITS)
        expected = (_MIDDLE, _LAST) if spans else (_ONLY, _FIRST)
        if len(head) == 8 and (head[:4] != _MAGIC or place not in expected):
            raise Error(f"there is no RecordIO record at byte {start}")
        if start + 8 + length > size:
            raise Error(f"it is cut short, in the record at byte {start}")
        spans.append((start + 8, length))
        file.seek(length + -length % 4, os.SEEK_CUR)
        if place in (_ONLY, _LAST):
            return spans


def read(file: BinaryIO) -> bytes | None:
    """Returns the next record, or None at the end."""
    spans, pieces = _spans(file), []
    end = file.tell()
    for start, length in spans:
        file.seek(start)
        pieces.append(file.read(length))
    file.seek(end)
    return _MAGIC.join(pieces) if pieces else None


def offsets(file: BinaryIO) -> list[int]:
    """Finds the offset at which each record starts."""
    return [spans[0][0] - 8 for spans in iter(lambda: _spans(file), [])]
