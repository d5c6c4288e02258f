"""Making, loading and saving arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refold.errors import Error
from refold.ir.types import TensorType
from refold.mx.context import Context, cpu, usable
from refold.mx.dtypes import as_dtype, as_shape
from refold.mx.formats import params
from refold.mx.formats.files import FileName
from refold.mx.ndarray.ndarray import NDArray


def array(source_array: Any, ctx: Context | None = None, dtype: Any = None) -> NDArray:
    """A copy. It is float32, unless `dtype` is given or the source is an NDArray."""
    if isinstance(source_array, NDArray):
        return NDArray._holding(source_array._array, usable(ctx), dtype)
    dtype = as_dtype(dtype)
    try:
        values = np.asarray(source_array)
    except (ValueError, TypeError) as error:
        raise Error(
            f"cannot make an NDArray of this {type(source_array).__name__}: {error}"
        ) from None
    return NDArray._holding(values, usable(ctx), dtype)


def zeros(shape: Any, ctx: Context | None = None, dtype: Any = None) -> NDArray:
    return NDArray._zeros(TensorType(as_shape(shape), as_dtype(dtype)), usable(ctx))


empty = zeros  # which cost nothing until they are written


def full(shape: Any, val: float, ctx: Context | None = None, dtype: Any = None) -> NDArray:
    result = zeros(shape, ctx, dtype)
    result[...] = val
    return result


def ones(shape: Any, ctx: Context | None = None, dtype: Any = None) -> NDArray:
    return full(shape, 1, ctx, dtype)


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


def waitall() -> None:
    """Returns at once: every operation is finished when its call returns."""


def load(fname: FileName) -> Any:
    """The arrays of a parameter file, on the CPU: a dict if they have names, otherwise a list."""
    arrays, names = params.load(fname)
    loaded = [NDArray(values, cpu()) for values in arrays]
    return dict(zip(names, loaded, strict=True)) if names else loaded


def save(fname: FileName, data: NDArray | Sequence[NDArray] | Mapping[str, NDArray]) -> None:
    """Writes an array, a list or a dict of them. The file is replaced whole or not at all."""
    names = list(data) if isinstance(data, Mapping) else []
    arrays = list(data.values()) if isinstance(data, Mapping) else data
    arrays = arrays if isinstance(arrays, list | tuple) else [arrays]  # type: ignore[list-item]
    if not all(isinstance(a, NDArray) for a in arrays) or not all(
        isinstance(n, str) for n in names
    ):
        raise Error("save takes an NDArray, a list of them, or a dict from strings to them")
    params.save(fname, [values._array for values in arrays], names)
