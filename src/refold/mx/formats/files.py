"""Opening files so that errors name them, and writing them atomically."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

from refold.errors import Error
from refold.mx.compat.exceptions import InvalidType
from refold.mx.formats import drafts

FileName: TypeAlias = str | os.PathLike[str]

PARAMS_MAGIC = (0x112).to_bytes(8, "little")
_GZIP_MAGIC = b"\x1f\x8b"

# What people have in place of the file they meant, by its first bytes in lower case.
_IMPOSTORS = {
    (b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<!--", b"<error"): (
        "it is an HTML or XML page, probably from a failed download"
    ),
    (b"version https://git-lfs",): "it is a Git LFS pointer; fetch the file with `git lfs pull`",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "it is a pickle, which is never loaded",
    (_GZIP_MAGIC,): "it is compressed with gzip; unpack it first",
    (b"\x89hdf",): "it is an HDF5 file, as Keras writes",
    (b"\x00\x05\x16\x07",): "it is a macOS companion file; load the one without '._' in its name",
}


def as_path(name: FileName) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise InvalidType(f"a file name must be a string or a path, not {type(name).__name__}")
    return Path(name)


@contextmanager
def reading(name: FileName, unzip: bool = False) -> Iterator[BinaryIO]:
    """Opens a file that can seek. An `Error` raised in the block gains the file's name. With
    `unzip`, the file may be compressed with gzip."""
    path = as_path(name)
    with _blaming(f"load {path}", Error), path.open("rb") as opened:
        if unzip and opened.peek(2).startswith(_GZIP_MAGIC):
            yield _checked(_unzipped(opened.read()))
        else:
            yield _checked(opened if opened.seekable() else io.BytesIO(opened.read()))


def _unzipped(content: bytes) -> BinaryIO:
    try:
        return io.BytesIO(gzip.decompress(content))
    except (EOFError, zlib.error) as error:
        raise Error(f"its compressed data is damaged: {error}") from None


@contextmanager
def reading_bytes(content: bytes) -> Iterator[BinaryIO]:
    """Like `reading`, for a file that is in memory."""
    with _blaming("load the buffer", Error):
        yield _checked(io.BytesIO(content))


def _checked(file: BinaryIO) -> BinaryIO:
    _refuse_impostor(file.read(256))
    file.seek(0)
    return file


def _refuse_impostor(start: bytes) -> None:
    if not start:
        raise Error("it is empty")
    if not start.strip(b"\0"):
        raise Error("it begins with nothing but zeros, as an unfinished download does")
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for signatures, description in _IMPOSTORS.items():
        if text.startswith(signatures):
            raise Error(description)


class _Save(NamedTuple):
    held: ExitStack
    complete: list[drafts.Draft]


_SAVE: ContextVar[_Save | None] = ContextVar("save", default=None)


@contextmanager
def together() -> Iterator[_Save]:
    """Makes the files that `writing` creates in the block replace the old ones together, if the
    block succeeds. A nested block is part of the outer one."""
    if outer := _SAVE.get():
        yield outer
        return
    with ExitStack() as held:
        token = _SAVE.set(save := _Save(held, []))
        try:
            yield save
        finally:
            _SAVE.reset(token)
        if save.complete:
            with _blaming("save " + ", ".join(str(draft.target) for draft in save.complete)):
                drafts.publish(save.complete)


@contextmanager
def writing(name: FileName) -> Iterator[BinaryIO]:
    """Opens a draft, which replaces the file when the block and any enclosing `together`
    succeed."""
    path = as_path(name).resolve()
    with together() as save, _blaming(f"save {name}"):
        if path.exists() and not path.is_file():  # a pipe or a device, which must stay what it is
            with path.open("wb") as stream:
                yield stream
            return
        drafts.sweep(path.parent)
        draft, file = save.held.enter_context(drafts.claimed(path.parent))
        yield file
        file.flush()
        os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            draft.chmod(path.stat().st_mode)
        save.complete.append(drafts.Draft(draft, path, file))


@contextmanager
def _blaming(action: str, *others: type[Exception]) -> Iterator[None]:
    caught: tuple[type[Exception], ...] = (OSError, *others)
    try:
        yield
    except caught as error:
        raise Error(f"cannot {action}: {getattr(error, 'strerror', None) or error}") from None
