"""Arrays whose bytes stay in files, in any number of pieces.

A *placeholder* has an address and a size, so a step can take it and slice it as it does any array.
But it has no memory, and must never be touched: `read` is the only way to its bytes.
"""

import bisect
import itertools
import mmap
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from refold.errors import Error

MOST_ADVISED = 2**17  # bytes. Linux may drop what one request to read ahead has beyond so many

Bytes = NDArray[np.uint8]


class File:
    """A file that is open for reading until this object is collected."""

    def __init__(self, path: str | Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._stamp = self._stamp_now()

    def _stamp_now(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def read(self, offset: int, into: Bytes) -> None:
        done = 0
        while done < into.size:
            if not (count := os.preadv(self.descriptor, [into[done:].data], offset + done)):
                raise Error(f"{self.path}, which holds weights of this model, has been cut short")
            done += count

    def require_unchanged(self) -> None:
        if self._stamp_now() != self._stamp:
            raise Error(
                f"{self.path}, which holds weights of this model, has changed since it was "
                "loaded; load the model again"
            )

    def prefetch(self, offset: int, size: int) -> None:
        """Has the system start to bring these bytes into its cache, and does not wait."""
        if hasattr(os, "posix_fadvise"):
            for start in range(offset, offset + size, MOST_ADVISED):
                length = min(MOST_ADVISED, offset + size - start)
                os.posix_fadvise(self.descriptor, start, length, os.POSIX_FADV_WILLNEED)


class HostMemory:
    """Stands in for a file, for a weight that a GPU pages from the memory of its host."""

    path = "host memory"

    def __init__(self, content: Bytes) -> None:
        self._content = content

    def read(self, offset: int, into: Bytes) -> None:
        into[...] = self._content[offset : offset + into.size]

    def require_unchanged(self) -> None:
        """It is the program's own to change."""

    def prefetch(self, offset: int, size: int) -> None:
        """It is there already."""


class Piece(NamedTuple):
    file: File | HostMemory
    offset: int
    size: int


class Pieces:
    """A run of bytes, as the pieces of files that hold it."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self.pieces = tuple(pieces)
        self._starts = list(itertools.accumulate([x.size for x in self.pieces], initial=0))
        self.size = self._starts[-1]

    def within(self, start: int, size: int) -> Iterator[Piece]:
        """Yields the pieces of some of the bytes, as far as there are any."""
        stop, number = min(start + size, self.size), bisect.bisect(self._starts, start) - 1
        while start < stop:
            piece, end = self.pieces[number], min(stop, self._starts[number + 1])
            yield Piece(piece.file, piece.offset + start - self._starts[number], end - start)
            start, number = end, number + 1

    def read(self, start: int, into: Bytes) -> None:
        for file, offset, size in self.within(start, into.size):
            file.read(offset, into[:size])
            file.require_unchanged()
            into = into[size:]


class _Reservation:
    """Addresses that nothing else may have, as NumPy's source of an array."""

    def __init__(self, pieces: Pieces) -> None:
        self.pieces = pieces
        self._mapping = mmap.mmap(-1, pieces.size, flags=mmap.MAP_PRIVATE, prot=0)
        self.start: int = np.frombuffer(self._mapping, np.uint8).ctypes.data
        self.__array_interface__ = {
            "version": 3,
            "shape": (pieces.size,),
            "typestr": "|u1",
            "data": (self.start, False),
        }


_reserved: list[tuple[int, weakref.ref[_Reservation]]] = []  # by their starts
_lock = threading.Lock()


def placeholder(pieces: Pieces) -> Bytes:
    """Returns an array that stands for the pieces, for as long as it or a view of it lives."""
    reservation = _Reservation(pieces)
    with _lock:
        _reserved[:] = [entry for entry in _reserved if entry[1]() is not None]
        bisect.insort(_reserved, (reservation.start, weakref.ref(reservation)), key=_start)
    return np.asarray(reservation)


def find(address: int) -> tuple[Pieces, int] | None:
    """If the address is in a placeholder, returns its pieces and the offset into those."""
    with _lock:
        number = bisect.bisect(_reserved, address, key=_start)
        found = _reserved[number - 1][1]() if number else None
    if found is None or address >= found.start + found.pieces.size:
        return None
    return found.pieces, address - found.start


def _start(entry: tuple[int, object]) -> int:
    return entry[0]
