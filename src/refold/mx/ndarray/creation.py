"""Making, loading and saving arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refold.ir.dtypes import INT64, Array
from refold.ir.types import TensorType
from refold.mx.compat.dtypes import as_dtype, as_shape
from refold.mx.compat.exceptions import FailedCheck, InvalidType, InvalidValue, raising
from refold.mx.context import Context, cpu, usable
from refold.mx.formats import params
from refold.mx.formats.files import FileName, reading, reading_bytes
from refold.mx.ndarray.ndarray import NDArray, require_dense
from refold.mx.ndarray.sharing import (
    from_dlpack,
    from_numpy,
    to_dlpack_for_read,
    to_dlpack_for_write,
)
from refold.runtime.devices import wait_for_gpus

__all__ = [
    "arange",
    "array",
    "concatenate",
    "empty",
    "from_dlpack",
    "from_numpy",
    "full",
    "linspace",
    "load",
    "load_frombuffer",
    "moveaxis",
    "ones",
    "save",
    "to_dlpack_for_read",
    "to_dlpack_for_write",
    "waitall",
    "zeros",
]


def array(source_array: Any, ctx: Context | None = None, dtype: Any = None) -> NDArray:
    """Copies the source to a new array, which is float32 unless `dtype` is given or the source is
    an NDArray."""
    if isinstance(source_array, NDArray):
        copy = NDArray._holding(source_array._array, usable(ctx), dtype)
        return copy._noting("Cast", source_array, dtype=copy._array.dtype.name)
    dtype = as_dtype(dtype)
    try:
        values = np.asarray(source_array)
        if isinstance(source_array, list | tuple) and dtype == INT64 and values.dtype.kind == "f":
            values = np.asarray(source_array, object)  # integers among floats keep every digit
    except (ValueError, TypeError) as error:
        raise InvalidType(
            f"cannot make an NDArray of this {type(source_array).__name__}: {error}"
        ) from None
    return NDArray._holding(values, usable(ctx), dtype)


def zeros(
    shape: Any,
    ctx: Context | None = None,
    dtype: Any = None,
    stype: str | None = None,
    out: NDArray | None = None,
    name: str | None = None,
    __layout__: str | None = None,
) -> NDArray:
    """Returns an array of zeros. `name` and `__layout__` are ignored: recurrent cells pass them for
    their states."""
    require_dense(stype)
    result = NDArray._zeros(TensorType(as_shape(shape), as_dtype(dtype)), usable(ctx))
    return result if out is None else result.copyto(out)


empty = zeros  # which cost nothing until they are written


def full(
    shape: Any,
    val: float,
    ctx: Context | None = None,
    dtype: Any = None,
    out: NDArray | None = None,
) -> NDArray:
    result = zeros(shape, ctx, dtype, out=out)
    result[...] = val
    return result


def ones(
    shape: Any,
    ctx: Context | None = None,
    dtype: Any = None,
    out: NDArray | None = None,
    name: str | None = None,
    __layout__: str | None = None,
) -> NDArray:
    return full(shape, 1, ctx, dtype, out)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1.0,
    repeat: int = 1,
    infer_range: bool | None = None,
    ctx: Context | None = None,
    dtype: Any = None,
) -> Any:
    settings = (start, stop, step, repeat, infer_range)
    return NDArray._call("_arange", *settings, ctx=ctx, dtype=as_dtype(dtype))


def linspace(
    start: float,
    stop: float,
    num: int,
    endpoint: bool = True,
    ctx: Context | None = None,
    dtype: Any = None,
) -> NDArray:
    return array(np.linspace(start, stop, num, endpoint), ctx, dtype)


def concatenate(arrays: Sequence[NDArray], axis: int = 0, always_copy: bool = True) -> Any:
    if len(arrays) == 1 and not always_copy:
        return arrays[0]
    with raising(FailedCheck):
        return NDArray._call("Concat", *arrays, dim=axis)


def moveaxis(tensor: NDArray, source: Any, destination: Any) -> Any:
    try:
        # The length of each axis of this stand-in is the axis's number.
        order = np.moveaxis(np.empty(range(tensor.ndim)), source, destination).shape
    except ValueError as error:
        raise InvalidValue(f"moveaxis: {error}") from None
    return NDArray._call("transpose", tensor, axes=order)


def waitall() -> None:
    """Waits for the GPUs. Work on the CPU has always finished when its call returns."""
    wait_for_gpus()


def load(fname: FileName) -> Any:
    """Returns the arrays of a parameter file, on the CPU: a dict if they have names, otherwise a
    list."""
    with reading(fname) as file:
        return _loaded(*params.read(file))


def load_frombuffer(buf: bytes | bytearray | memoryview) -> Any:
    """Like `load`, from the bytes of the file."""
    if not isinstance(buf, bytes | bytearray | memoryview):
        raise InvalidType(f"load_frombuffer takes the bytes of a file, not {type(buf).__name__}")
    with reading_bytes(bytes(buf)) as file:
        return _loaded(*params.read(file))


def _loaded(arrays: Sequence[Array], names: Sequence[str]) -> Any:
    loaded = [NDArray(values, cpu()) for values in arrays]
    return dict(zip(names, loaded, strict=True)) if names else loaded


def save(fname: FileName, data: NDArray | Sequence[NDArray] | Mapping[str, NDArray]) -> None:
    """Writes an array, a list or a dict of them. The file is replaced atomically."""
    if not isinstance(data, NDArray | Mapping | list | tuple):
        raise InvalidValue(f"save takes an NDArray, a list or a dict, not {type(data).__name__}")
    names = list(data) if isinstance(data, Mapping) else []
    arrays = list(data.values()) if isinstance(data, Mapping) else data
    arrays = arrays if isinstance(arrays, list | tuple) else [arrays]
    if not all(isinstance(a, NDArray) for a in arrays) or not all(
        isinstance(n, str) for n in names
    ):
        raise InvalidType("save takes an NDArray, a list of them, or a dict from strings to them")
    params.save(fname, [values._values for values in arrays], names)
