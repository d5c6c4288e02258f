"""Keeps plans and machine code on disk. A damaged or read-only cache costs time, and no more."""

import hashlib
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from refold.settings import cache_folder

_T = TypeVar("_T")

MOST_BYTES = 512 * 2**20
TRIMS = 16  # how often the folder is trimmed, on average, while MOST_BYTES are written
WORTH_KEEPING = 0.01  # seconds of work
_PAGE_BYTES = 4096  # the least that a file takes
_DIGEST_BYTES = 16


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest()


def _version() -> bytes:
    """A digest of Refold's source, so that an edited compiler never meets its older output.

    With no source to read, as in a frozen program, it is random, and processes share nothing.
    """
    files = sorted(Path(__file__).parent.rglob("*.py"))
    source = b"".join(_digest(file.read_bytes()) for file in files) or os.urandom(_DIGEST_BYTES)
    return _digest(sys.version.encode() + source)


_VERSION = _version()  # now, before an upgrade can change the files under this process


def key_for(*parts: object) -> str:
    """The key of an entry that depends on these parts, each of which needs a stable `repr`."""
    return key_for_text(repr(parts))


def key_for_text(text: str) -> str:
    return _digest(_VERSION + text.encode(errors="surrogatepass")).hex()


def recall(
    key: str,
    work: Callable[[], _T],
    dumps: Callable[[Any], bytes] = pickle.dumps,
    loads: Callable[[bytes], Any] = pickle.loads,
    always: bool = False,
) -> _T:
    """Returns the result stored under `key`, or calls `work` and stores what it returns.

    The result of quick work is stored only with `always`.
    """
    if stored := fetch(key):
        found: _T = loads(stored)
        return found
    start = time.perf_counter()
    found = work()
    if cache_folder() and (always or time.perf_counter() - start >= WORTH_KEEPING):
        keep(key, dumps(found))
    return found


def fetch(key: str) -> bytes | None:
    """Returns the entry stored under `key`, or None if it is missing or damaged."""
    content = None
    if folder := cache_folder():
        with suppress(OSError):
            if (content := _read(folder / key)) is not None:
                os.utime(folder / key)  # so that what is in use is dropped last
    return content


def keep(key: str, content: bytes) -> None:
    """Stores an entry atomically, so that any number of processes may write."""
    if folder := cache_folder():
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # what is in it gets run
            handle, name = tempfile.mkstemp(dir=folder)
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(_digest(key.encode() + content) + content)
                Path(name).replace(folder / key)
            finally:
                Path(name).unlink(missing_ok=True)
            # The key serves as a random number, since no process knows what the others wrote.
            if int(key, 16) % MOST_BYTES < TRIMS * (len(content) + _PAGE_BYTES):
                _trim(folder)


def _read(path: Path) -> bytes | None:
    """Returns a file's content, or None if its checksum is wrong."""
    stored = path.read_bytes()
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if digest == _digest(path.name.encode() + content) else None


def _trim(folder: Path) -> None:
    """Drops the entries longest unused, and never a file that is not an entry."""
    entries = []
    for path in folder.glob("[0-9a-f]" * 2 * _DIGEST_BYTES):
        with suppress(OSError):  # another process is trimming too
            entries.append((path.stat(), path))
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += max(status.st_size, _PAGE_BYTES)
        with suppress(OSError):
            if total > MOST_BYTES and _read(path) is not None:
                path.unlink()
