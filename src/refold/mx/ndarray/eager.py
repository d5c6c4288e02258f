"""Functions of `mx.nd` that are more than one operator: they read values to find a shape, or
read the array that they write."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refold.errors import Error
from refold.mx.calls import namespaces
from refold.mx.ndarray.ndarray import NDArray


def _require_arrays(function: str, **given: Any) -> None:
    for name, array in given.items():
        if not isinstance(array, NDArray):
            raise Error(f"{name} of {function} must be an NDArray, not {type(array).__name__}")


def histogram(a: NDArray, bins: Any = 10, range: Any = None) -> Any:
    """Returns the counts and the edges. Without a range, the bins span the data and both are
    float32."""
    if range is not None or isinstance(bins, NDArray):
        return namespaces.histogram(NDArray, a, bins, range)
    _require_arrays("histogram", a=a)
    span = (a._values.min(), a._values.max()) if a.size else (0, 1)
    real = a if a._type.dtype.kind == "f" else a.astype("float64")
    found = namespaces.histogram(NDArray, real, bins, tuple(map(float, span)))
    return tuple(array.astype("float32") for array in found)


def onehot_encode(indices: NDArray, out: NDArray) -> Any:
    _require_arrays("onehot_encode", indices=indices, out=out)
    if out.ndim != 2:
        raise Error(f"onehot_encode writes to a matrix, not to shape {out.shape}")
    return NDArray._call("one_hot", indices, out.shape[1], dtype=out.dtype, out=out)


def _finiteness(name: str) -> Callable[..., Any]:
    def check(*args: Any, init_output: bool = True, out: Any = None, **kwargs: Any) -> Any:
        """With `init_output=False`, a 0 that `out` already holds stays."""
        finite = NDArray._call(name, *args, **kwargs)
        if out is None:
            return finite
        return (finite if init_output else finite * out).copyto(out)

    return check


def boolean_mask(
    data: NDArray, index: NDArray, axis: int = 0, out: Any = None, name: str | None = None
) -> Any:
    """Returns the slices of `data` at which `index` is not 0."""
    _require_arrays("boolean_mask", data=data, index=index)
    if not -data.ndim <= axis < data.ndim or index.shape != (data.shape[axis],):
        raise Error(
            f"boolean_mask needs one flag for each slice on axis {axis} of shape {data.shape}, "
            f"but index has shape {index.shape}"
        )
    chosen = data[(*[slice(None)] * (axis % data.ndim), np.flatnonzero(index._values))]
    chosen = chosen._depending_on(index)
    return chosen if out is None else chosen.copyto(out)


def _test(name: str) -> Callable[[NDArray], Any]:
    """Returns a function that tests each element, and gives 0 or 1 in the type of the data."""
    return lambda data: NDArray._call(f"_npi_{name}", data).astype(data.dtype)


TOP_LEVEL: namespaces.Functions = {"histogram": histogram, "onehot_encode": onehot_encode}
TOP_LEVEL |= {name: _finiteness(name) for name in ("all_finite", "multi_all_finite")}
CONTRIB: namespaces.Functions = {"boolean_mask": boolean_mask}
CONTRIB |= {name: _test(name) for name in ("isnan", "isinf", "isfinite")}
