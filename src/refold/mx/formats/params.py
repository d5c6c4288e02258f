"""Parameter files: MXNet 1's container in its four array layouts, and MXNet 2's NumPy files."""

import io
import math
import struct
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import FLOAT32, Array, DType
from refold.ir.types import Shape
from refold.mx.compat.dtypes import CODED, as_dtype, from_code
from refold.mx.compat.messages import listing
from refold.mx.formats.files import PARAMS_MAGIC, FileName, writing
from refold.mx.formats.limits import MOST_ARRAYS, MOST_AXES, require_at_most
from refold.mx.util import is_np_shape
from refold.runtime.tensors import allocate

# An array begins with one of these or, in the oldest layout, with its rank.
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE, _CPU = 0, 1
_NPY_MAGIC = b"\x93NUMPY"
_MOST_INFLATION = 1032  # of the deflate format
_CHUNK_BYTES = 2**20


class _ParamsFile:
    """Checks every size against what is left of the file before it reads or allocates."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size = file, size

    def require(self, count: int) -> None:
        if count > (left := self._size - self._file.tell()):
            raise Error(f"it is truncated or damaged: {count} more bytes are needed, {left} remain")

    def bytes(self, count: int) -> bytes:
        self.require(count)
        if len(data := self._file.read(count)) < count:
            raise Error("it is truncated")
        return data

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack("<" + layout, self.bytes(struct.calcsize("<" + layout)))

    def shape(self, rank: int, size_layout: str) -> Shape:
        if not 0 <= rank <= MOST_AXES:
            raise Error(
                f"it is damaged: an array claims {rank} dimensions, and the limit is {MOST_AXES}"
            )
        return self.numbers(size_layout * rank)

    def array(self, shape: Shape, dtype: DType, swapped: bool = sys.byteorder == "big") -> Array:
        if min(shape, default=0) < 0:
            raise Error(f"it is damaged: an array claims the shape {shape}")
        self.require(math.prod(shape) * dtype.itemsize)
        array = allocate(shape, dtype)
        raw = array.reshape(-1).view(np.uint8)
        for start in range(0, raw.size, _CHUNK_BYTES):
            chunk = raw[start : start + _CHUNK_BYTES]
            chunk[:] = np.frombuffer(self.bytes(chunk.size), np.uint8)
        if dtype.kind == "b":  # kernels rely on 0 and 1
            np.minimum(raw, 1, out=raw)
        return array.byteswap(inplace=True) if swapped else array


def read(file: IO[bytes]) -> tuple[list[Array], list[str]]:
    """Returns a file's arrays and their names. A saved list has no names."""
    start, size = file.read(8), file.seek(0, io.SEEK_END)
    file.seek(0)
    if PARAMS_MAGIC.startswith(start):
        return _read_container(_ParamsFile(file, size))
    if start.startswith(_NPY_MAGIC):
        return [_read_npy(file, size)], []
    if start.startswith(b"PK"):
        return _read_zip(file, size)
    if start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith(b"{"):
        raise Error("it is JSON, not a parameter file; a symbol is loaded by mx.sym.load")
    raise Error(f"it is not a parameter file: it begins with {start!r}")


def _read_container(reader: _ParamsFile) -> tuple[list[Array], list[str]]:
    _, _, count = reader.numbers("QQQ")
    reader.require(4 * count)
    require_at_most(count, MOST_ARRAYS, "arrays")
    arrays = [_read_array(reader) for _ in range(count)]
    (named,) = reader.numbers("Q")
    if named not in (0, count):
        raise Error(f"it is damaged: it has {named} names for {count} arrays")
    try:
        names = [reader.bytes(*reader.numbers("Q")).decode() for _ in range(named)]
    except UnicodeDecodeError:
        raise Error("it is damaged: the name of an array is not UTF-8") from None
    return arrays, _distinct(names)


def _distinct(names: list[str]) -> list[str]:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise Error(f"more than one array is named {listing(repeated)}")
    return names


def _read_array(reader: _ParamsFile) -> Array:
    (layout,) = reader.numbers("I")
    if layout in (_V2, _V3) and reader.numbers("i") != (_DENSE,):
        raise Error("it holds a sparse array; in MXNet, save array.tostype('default') instead")
    (rank,) = reader.numbers("i") if layout in (_V1, _V2, _V3) else (layout,)
    if rank == (-1 if layout == _V3 else 0):  # saved before it had a shape
        return allocate((0,), FLOAT32)
    shape = reader.shape(rank, "q" if layout in (_V1, _V2, _V3) else "I")
    if layout == _V3 and -1 in shape:
        return allocate((0,), FLOAT32)
    _, _, code = reader.numbers("iii")  # the device it was saved from is of no matter
    return reader.array(shape, from_code(code))


def _read_npy(file: IO[bytes], size: int) -> Array:
    npy = np.lib.format
    try:
        first = npy.read_magic(file) == (1, 0)
        shape, by_column, dtype = (
            npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        )(file)
    except Exception as error:  # NumPy's parser raises many kinds
        raise Error(f"a NumPy header is truncated or damaged: {error}") from None
    require_at_most(len(shape), MOST_AXES, "dimensions in one array")
    native = as_dtype(dtype.newbyteorder("="))
    stored = _ParamsFile(file, size).array(
        shape[::-1] if by_column else shape, native, native != dtype
    )
    if not by_column:
        return stored
    array = allocate(shape, native)
    array[...] = stored.T
    return array


def _read_zip(file: IO[bytes], size: int) -> tuple[list[Array], list[str]]:
    import zipfile  # slow to import, and seldom needed
    import zlib

    arrays = []
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.namelist()
            require_at_most(len(members), MOST_ARRAYS, "arrays")
            if any(member.endswith(".pkl") for member in members):
                raise Error("it is a PyTorch checkpoint, a pickle, which is never loaded")
            # Members can overlap, so it is their sum that the size of the file must bound.
            if sum(member.compress_size for member in archive.infolist()) > size:
                raise zipfile.BadZipFile("its members are larger than the file")
            for member in archive.infolist():
                if not member.filename.endswith(".npy"):
                    raise Error(f"it is a zip archive that holds {member.filename!r}; unpack it")
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise Error("it is a zip archive compressed in a way that NumPy never uses")
                most = member.compress_size * (_MOST_INFLATION if member.compress_type else 1)
                with archive.open(member) as stream:
                    arrays.append(_read_npy(stream, min(member.file_size, most)))
    except Error:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise Error(f"it is a truncated or damaged zip archive: {error}") from None
    names = [member.removesuffix(".npy") for member in members]
    is_list = names == [f"arr_{number}" for number in range(len(names))]
    return arrays, [] if is_list else _distinct(names)


def save(name: FileName, arrays: Sequence[Array], names: Sequence[str]) -> None:
    """Writes the layout that every MXNet from 1.0 reads. In it, a scalar has shape (1,).
    Under `np_shape` it writes the layout that has scalars, as MXNet does."""
    layout = _V3 if is_np_shape() else _V2
    with writing(name) as file:
        file.write(PARAMS_MAGIC + struct.pack("<QQ", 0, len(arrays)))
        for array in arrays:
            shape = array.shape if layout == _V3 else array.shape or (1,)
            header = (layout, _DENSE, len(shape), *shape, _CPU, 0, CODED.index(array.dtype))
            file.write(struct.pack(f"<Iii{len(shape)}qiii", *header))
            file.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).data)
        file.write(struct.pack("<Q", len(names)))
        for encoded in map(str.encode, names):
            file.write(struct.pack("<Q", len(encoded)) + encoded)


def save_zip(name: FileName, arrays: Mapping[str, Array]) -> None:
    """Writes NumPy's archive, as MXNet 2 does. Unlike `numpy.savez`, it takes any names."""
    import zipfile

    with writing(name) as file, zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=array.nbytes > 2**30) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
