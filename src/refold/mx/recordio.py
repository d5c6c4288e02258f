"""`mx.recordio`: files of records, and the header that labels an image."""

import os
import struct
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array
from refold.mx.formats import lists, recordio
from refold.mx.formats.files import FileName
from refold.mx.pictures import codecs

__all__ = [
    "IRHeader",
    "MXIndexedRecordIO",
    "MXRecordIO",
    "pack",
    "pack_img",
    "unpack",
    "unpack_img",
]

_HEADER = struct.Struct("<IfQQ")


class MXRecordIO:
    """Reads (`flag` "r") or writes ("w") records in order. A reader can be pickled or forked."""

    def __init__(self, uri: FileName, flag: str) -> None:
        if flag not in ("r", "w"):
            raise Error(f"flag must be 'r' or 'w', not {flag!r}")
        self.uri, self.flag, self.writable, self.is_open = uri, flag, flag == "w", False
        self.open()

    def open(self) -> None:
        self.close()
        self._open_file()
        self.is_open = True

    def _open_file(self) -> None:
        try:
            self._file = cast(BinaryIO, Path(self.uri).open(self.flag + "b"))  # noqa: SIM115
        except OSError as error:
            raise Error(f"cannot open {self.uri}: {error.strerror}") from None
        self._close_file, self.pid = weakref.finalize(self, self._file.close), os.getpid()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._close_file()

    def __del__(self) -> None:
        if getattr(self, "is_open", False) and self.pid == os.getpid():
            self.close()

    def reset(self) -> None:
        """Goes back to the start. A file being written is emptied."""
        self.open()

    def __getstate__(self) -> dict[str, Any]:
        if self.writable:
            raise Error(f"{self.uri} is being written, so it cannot be pickled")
        return {k: v for k, v in vars(self).items() if k not in ("_file", "_close_file")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.is_open:
            self._open_file()

    @contextmanager
    def _using(self, flag: str) -> Iterator[BinaryIO]:
        verb = "read" if flag == "r" else "write"
        try:
            if not self.is_open or flag != self.flag:
                raise Error(f"it is not open to {verb}")
            if self.pid != os.getpid():  # a forked process would share its parent's position
                if self.writable:
                    raise Error("another process opened it")
                self._open_file()
            yield self._file
        except (Error, OSError) as error:
            raise Error(f"cannot {verb} {self.uri}: {error}") from None

    def write(self, buf: bytes) -> None:
        with self._using("w") as file:
            file.write(recordio.encode(memoryview(buf).tobytes()))

    def read(self) -> bytes | None:
        """Returns the next record, or None at the end."""
        with self._using("r") as file:
            return recordio.read(file)

    def tell(self) -> int:
        with self._using(self.flag) as file:
            return file.tell()


class MXIndexedRecordIO(MXRecordIO):
    """Records by key. The index is a text file, with a key and an offset on each line."""

    def __init__(
        self, idx_path: FileName, uri: FileName, flag: str, key_type: Callable[[Any], Any] = int
    ) -> None:
        self.idx_path, self.key_type = idx_path, key_type
        super().__init__(uri, flag)

    def open(self) -> None:
        super().open()
        self.idx: dict[Any, int] = {}
        self.keys: list[Any] = []
        self._entries: list[lists.Indexed] = []
        self._repeated: set[Any] = set()
        for entry in [] if self.writable else lists.read_index(self.idx_path, self.key_type):
            self._note(entry)

    def _note(self, entry: lists.Indexed) -> None:
        if self.idx.setdefault(entry.key, entry.offset) != entry.offset:
            self._repeated.add(entry.key)
        self.keys.append(entry.key)
        self._entries.append(entry)

    def close(self) -> None:
        written = self.is_open and self.writable
        super().close()
        if written:
            lists.write_index(self.idx_path, self._entries)

    def seek(self, idx: Any) -> None:
        with self._using("r") as file:
            if idx not in self.idx:
                raise Error(f"its index has no key {idx!r}")
            if idx in self._repeated:
                lines = ", ".join([str(line) for line, key, _ in self._entries if key == idx][:5])
                raise Error(f"its index repeats the key {idx!r}, on lines {lines}")
            file.seek(self.idx[idx])

    def read_idx(self, idx: Any) -> bytes | None:
        self.seek(idx)
        if (record := self.read()) is None:
            raise Error(f"cannot read {self.uri}: it ends before the record of key {idx!r}")
        return record

    def write_idx(self, idx: Any, buf: bytes) -> None:
        key, start = self.key_type(idx), self.tell()
        self.write(buf)
        self._note(lists.Indexed(len(self._entries) + 1, key, start))


class IRHeader(NamedTuple):
    flag: int  # how many labels follow the header; 0 if `label` is one number
    label: Any
    id: int
    id2: int


def pack(header: Any, s: bytes) -> bytes:
    """Returns a record of a header, whose label is a number or an array, and any bytes."""
    _, label, *ids = header
    if np.ndim(label) == 0:
        return _HEADER.pack(0, label, *ids) + s
    labels = np.asarray(label, "<f4")
    return _HEADER.pack(labels.size, 0, *ids) + labels.tobytes() + s


def unpack(s: bytes) -> tuple[IRHeader, bytes]:
    header = IRHeader(*_HEADER.unpack_from(s[: _HEADER.size].ljust(_HEADER.size, b"\0")))
    if len(s) < (start := _HEADER.size + 4 * header.flag):
        raise Error(f"a record of {len(s)} bytes is too short for its header and labels")
    if header.flag:
        header = header._replace(label=np.frombuffer(s, "<f4", header.flag, _HEADER.size))
    return header, s[start:]


def pack_img(header: Any, img: Any, quality: int = 95, img_fmt: str = ".jpg") -> bytes:
    """Encodes a picture, and packs it with its header. `img` is height x width x channels, in
    OpenCV's order: blue, green, red."""
    return pack(header, codecs.encode(codecs.swap_red_and_blue(np.asarray(img)), img_fmt, quality))


def unpack_img(s: bytes, iscolor: int = -1) -> tuple[IRHeader, Array]:
    """Returns a record's header and its picture, with blue as the first channel. `iscolor` is 1 for
    colour, 0 for grey and -1 for the image as stored."""
    header, content = unpack(s)
    pixels = codecs.swap_red_and_blue(codecs.decode(content, codecs.channels_for(iscolor)))
    return header, pixels[..., 0] if pixels.shape[2] == 1 else pixels
