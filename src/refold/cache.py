"""Keeps plans and machine code on disk. A damaged or read-only cache costs time, and no more."""

import hashlib
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from refold.settings import cache_folder

MOST_BYTES = 512 * 2**20
_DIGEST_BYTES = 16


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest()


def _version() -> bytes:
    """Follows the source itself, so that an edited compiler never meets its older output. With
    no source to read, as in a frozen program, nothing is shared between processes."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    source = b"".join(_digest(file.read_bytes()) for file in files) or os.urandom(_DIGEST_BYTES)
    return _digest(sys.version.encode() + source)


_VERSION = _version()  # now, before an upgrade can change the files under this process


def key_for(*parts: object) -> str:
    return _digest(_VERSION + repr(parts).encode()).hex()


def fetch(key: str) -> bytes | None:
    if folder := cache_folder():
        with suppress(OSError):
            whole = (folder / key).read_bytes()
            if whole[:_DIGEST_BYTES] == _digest(key.encode() + whole[_DIGEST_BYTES:]):
                return whole[_DIGEST_BYTES:]
    return None


def keep(key: str, content: bytes) -> None:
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
            if key.endswith("00"):  # now and then
                _trim(folder)


def _trim(folder: Path) -> None:
    """Drops the oldest entries, and never a file that is not an entry."""
    entries = [(path.stat(), path) for path in folder.glob("[0-9a-f]" * 2 * _DIGEST_BYTES)]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > MOST_BYTES and fetch(path.name) is not None:
            path.unlink()
