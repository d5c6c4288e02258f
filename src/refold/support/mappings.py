"""Reads memory that maps a file from the file itself, so that its pages never become resident.

Nothing here writes to a file or loses a page. A page that the process has written to is no longer
the file's, and is copied from memory. It needs Linux's /proc; elsewhere nothing counts as mapped.
"""

import ctypes
import mmap
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from refold.support import placeholders
from refold.support.placeholders import Bytes, File
from refold.support.threads import call_all
from refold.system import kernel_lines

MOST_WRITTEN = 2  # pages of a clean array: those at its ends, which it shares with its neighbours
MOST_REMEMBERED = 2**16  # reads
LEAST_SHARED = 2**20  # bytes, which take longer to read than a thread takes to start
_LARGE_PAGE = 2**21
_PAGE_OUT = 21  # MADV_PAGEOUT
_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))  # in `pagemap`


class _Mapping(NamedTuple):
    """A range of addresses that maps a file: a line of /proc/self/maps."""

    start: int
    stop: int
    offset: int  # in the file
    inode: int
    path: str


_opened: dict[_Mapping, File] = {}


def in_files(spans: Sequence[tuple[int, int]]) -> list[bool]:
    """For each address and size, whether a file holds those bytes. Readies them for `read`."""
    try:
        mappings = _mappings()
        probe = np.ones(1)
        if not _written(probe.ctypes.data, 1).size:  # as under some sandboxes
            return [False] * len(spans)
    except OSError:
        return [False] * len(spans)
    for gone in _opened.keys() - set(mappings):
        _opened.pop(gone, None)

    def is_in_file(address: int, size: int) -> bool:
        mapping = _find(address, size) or _open(mappings, address, size)
        return mapping is not None and _written(address, size).size <= MOST_WRITTEN

    return [is_in_file(*span) for span in spans]


def read_all(
    copies: Sequence[tuple[Bytes, Bytes]], coming: Sequence[tuple[int, int]], threads: int
) -> None:
    """Does `read` for each pair, and `prefetch` for each address and size, on several threads."""
    calls = [partial(prefetch, *span) for span in coming]
    for source, into in copies:
        size = max(-(-source.size * len(copies) // threads), LEAST_SHARED)
        parts = [slice(start, start + size) for start in range(0, source.size, size)]
        calls += [partial(read, source[part], into[part]) for part in parts]
    call_all(calls, min(threads, sum(into.size for _, into in copies) // LEAST_SHARED))


def read(source: Bytes, into: Bytes) -> None:
    """Copies `source` into `into`, from its file if it maps one or is a placeholder."""
    address = source.ctypes.data
    if found := placeholders.find(address):
        pieces, start = found
        pieces.read(start, into)
    elif mapping := _find(address, source.size):
        _opened[mapping].read(mapping.offset + address - mapping.start, into)
        for page in _written(address, source.size):
            part = slice(max(page - address, 0), page - address + mmap.PAGESIZE)
            into[part] = source[part]
    else:
        into[...] = source


def prefetch(address: int, size: int) -> None:
    """Has the system start to read the bytes that `read` would give, if a file holds them."""
    if found := placeholders.find(address):
        pieces, start = found
        for file, offset, length in pieces.within(start, size):
            file.prefetch(offset, length)
    elif mapping := _find(address, 1):
        _opened[mapping].prefetch(mapping.offset + address - mapping.start, size)


def page_out(spans: Sequence[tuple[int, int]]) -> None:
    """Asks the system to take back the pages of these addresses and sizes, which loading a model
    may have left resident. It keeps whatever the process has written."""
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    merged: list[list[int]] = []  # the system skips a large page that is only partly named
    for address, size in sorted(spans):
        if (
            merged
            and address - merged[-1][1] < _LARGE_PAGE
            and _find(merged[-1][0], 1) == _find(address, 1)
        ):
            merged[-1][1] = max(merged[-1][1], address + size)
        else:
            merged.append([address - address % mmap.PAGESIZE, address + size])
    for start, stop in merged:
        advise(start, stop - start, _PAGE_OUT)


class _Predictor:
    """Predicts the next read.

    Steps repeat, so what followed two reads last time will follow them again. The first time, the
    best guess is what comes next in the file.
    """

    def __init__(self) -> None:
        self._last_two = (0, 0)  # the addresses of the latest reads
        self._next: dict[tuple[int, int], tuple[int, int]] = {}  # the address and size after them

    def after(self, address: int, size: int) -> tuple[int, int]:
        """Notes a read, and returns the address and size of the likely next one."""
        if len(self._next) > MOST_REMEMBERED:
            self._next.clear()
        self._next[self._last_two] = address, size
        self._last_two = self._last_two[1], address
        return self._next.get(self._last_two, (address + size, size))


likely_after = _Predictor().after


def _find(address: int, size: int) -> _Mapping | None:
    """The opened mapping that holds these bytes, if there is one."""
    return next((x for x in list(_opened) if x.start <= address <= x.stop - size), None)


def _open(mappings: Sequence[_Mapping], address: int, size: int) -> _Mapping | None:
    """Opens the file of the mapping that holds these bytes.

    Returns None if there is none, or if the file has been deleted or replaced since it was mapped.
    """
    for mapping in [x for x in mappings if x.start <= address <= x.stop - size]:
        with suppress(OSError):
            file = File(mapping.path)
            if os.fstat(file.descriptor).st_ino == mapping.inode:
                _opened[mapping] = file
                return mapping
    return None


def _mappings() -> list[_Mapping]:
    """The process's mappings of data files. An opened one keeps its path if the file is renamed."""
    found = []
    known = {(x.start, x.stop, x.offset, x.inode): x for x in list(_opened)}
    for line in kernel_lines(Path("/proc/self/maps")):
        span, permissions, offset, _, inode, *path = line.split(maxsplit=5)
        if path and inode != "0" and "x" not in permissions and not path[0].startswith("/dev/zero"):
            start, stop = (int(end, 16) for end in span.split("-"))
            place = start, stop, int(offset, 16), int(inode)
            found.append(known.get(place) or _Mapping(*place, path[0]))
    return found


def _written(address: int, size: int) -> NDArray[np.int64]:
    """The addresses of the pages that this process has its own copy of."""
    first, last = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE
    with Path("/proc/self/pagemap").open("rb", buffering=0) as table:
        entries = os.pread(table.fileno(), 8 * (last + 1 - first), 8 * first)
    flags = np.frombuffer(entries, np.uint64)
    is_own = ((flags & (_PRESENT | _SWAPPED)) != 0) & ((flags & _OF_A_FILE) == 0)
    return (np.flatnonzero(is_own) + first) * mmap.PAGESIZE
