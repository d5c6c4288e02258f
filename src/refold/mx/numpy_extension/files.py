"""Saving and loading `mx.np` arrays, and sharing memory with NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as onp

from refold.mx.compat.exceptions import InvalidType, InvalidValue
from refold.mx.context import cpu
from refold.mx.formats import params
from refold.mx.formats.files import FileName, reading, writing
from refold.mx.ndarray import creation, sharing
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.numpy.multiarray import ndarray
from refold.mx.util import np_shape


def save(file: FileName, arr: Any) -> None:
    """Writes one array as a NumPy file, and a list or a dict of them as `mx.nd.save` does."""
    if not isinstance(arr, NDArray):
        with np_shape():
            creation.save(file, arr)
        return
    with writing(file) as stream:
        onp.lib.format.write_array(stream, arr._values, allow_pickle=False)


def savez(file: FileName, *args: Any, **kwds: Any) -> None:
    """Writes an archive that NumPy reads too. Arrays without names are arr_0, arr_1 and so on."""
    if len(args) == 1 and isinstance(args[0], Mapping):
        return savez(file, **args[0], **kwds)
    numbered = {f"arr_{number}": array for number, array in enumerate(args)}
    if twice := numbered.keys() & kwds.keys():
        raise InvalidValue(f"the name {min(twice)} is taken by an array without a name")
    if not all(isinstance(array, NDArray) for array in (*args, *kwds.values())):
        raise InvalidType("savez takes only mx.np arrays")
    return params.save_zip(file, {name: x._values for name, x in (numbered | kwds).items()})


def load(file: FileName) -> Any:
    """Returns what `save` or `savez` wrote, on the CPU. It reads any parameter file."""
    with reading(file) as stream:
        start = stream.read(2)
        stream.seek(0)
        values, names = params.read(stream)
    is_single, is_archive = start == b"\x93N", start == b"PK"
    arrays = [ndarray(array, cpu()) for array in values]
    if is_archive and not names:
        names = [f"arr_{number}" for number in range(len(arrays))]
    if names or is_archive:
        return dict(zip(names, arrays, strict=True))
    return arrays[0] if is_single else arrays


def from_numpy(ndarray: Any, zero_copy: bool = True) -> Any:
    """Wraps a NumPy array, keeping its element type."""
    return sharing.from_numpy(ndarray, zero_copy).as_np_ndarray()
