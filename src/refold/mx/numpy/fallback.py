"""The functions that no operator serves. As in MXNet they run in NumPy itself, on the host, and
have no gradient."""

from collections.abc import Callable
from typing import Any

import numpy as onp

from refold.mx.compat.exceptions import InvalidValue, Unimplemented
from refold.mx.compat.nested import leaves
from refold.mx.context import usable
from refold.mx.imperative.links import without_gradient
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.numpy.multiarray import default_float, ndarray

_NAMES = """
    allclose apply_along_axis apply_over_axes argpartition argwhere array_equal array_equiv bincount
    choose compress convolve corrcoef correlate count_nonzero cov cumprod diag_indices_from digitize
    divmod extract flatnonzero float_power frexp gcd heaviside histogram histogram2d
    histogram_bin_edges histogramdd i0 interp intersect1d isclose isin ix_ lcm lexsort modf
    nanargmax nanargmin nancumprod nancumsum nanmax nanmedian nanmin nanpercentile nanprod
    nanquantile nanstd nansum nanvar nonzero packbits partition piecewise poly polyadd polydiv
    polyfit polyint polymul polysub ptp real roots searchsorted select setdiff1d setxor1d signbit
    spacing trapezoid tril_indices_from trim_zeros triu_indices_from union1d unique_all
    unique_counts unique_inverse unique_values unpackbits unwrap vander
"""


def _replaced(nested: Any, kind: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(nested, list | tuple):
        items = [_replaced(item, kind, convert) for item in nested]
        return getattr(type(nested), "_make", type(nested))(items)
    return convert(nested) if isinstance(nested, kind) else nested


def in_numpy(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function of NumPy on the values of the arrays, and wraps those that it returns."""
    name = f"np.{function.__name__}"
    arrays = [x for x in leaves([args, *kwargs.values()]) if isinstance(x, NDArray)]
    context = arrays[0].context if arrays else usable(None)
    if isinstance(out := kwargs.get("out"), NDArray):
        del kwargs["out"]
        return in_numpy(function, *args, **kwargs).copyto(out)

    def wrapped(values: Any) -> Any:
        if values.dtype.kind == "c":
            raise Unimplemented(f"{name} gives complex numbers here, which mx.np cannot hold")
        if values.dtype.kind not in "biuf":
            return values
        result = ndarray._holding(onp.asarray(values), context)._tracked
        return ndarray(*without_gradient(name, result, [x._tracked for x in arrays]))

    options = {key: _replaced(x, NDArray, onp.asarray) for key, x in kwargs.items()}
    try:
        results = function(*_replaced(args, NDArray, onp.asarray), **options)
    except ValueError as error:
        raise InvalidValue(f"{name}: {error}") from None
    return _replaced(results, onp.ndarray | onp.generic, wrapped)


def made_by_numpy(name: str, is_real: bool = True) -> Callable[..., Any]:
    """Returns a function that makes constants. Real ones get the default type."""

    def make(*args: Any, dtype: Any = None, device: Any = None, ctx: Any = None, **kw: Any) -> Any:
        dtype = default_float() if is_real and dtype is None else dtype
        with usable(device or ctx):
            made = in_numpy(getattr(onp, name), *args, **kw)
        return made if dtype is None else _replaced(made, NDArray, lambda x: x.astype(dtype))

    make.__name__ = make.__qualname__ = name
    return make


def fallback(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return in_numpy(function, *args, **kwargs)

    call.__name__ = call.__qualname__ = function.__name__
    call.__doc__ = f"NumPy's `{function.__name__}`. It has no gradient, and cannot be exported."
    return call


def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
) -> Any:
    """As in MXNet, and in NumPy before 2.0, the inverse is a vector."""
    found = in_numpy(onp.unique, ar, return_index, return_inverse, return_counts, axis)
    return (found[0], *[x.reshape(-1) for x in found[1:]]) if return_inverse else found


FUNCTIONS = {name: fallback(getattr(onp, name)) for name in _NAMES.split() if hasattr(onp, name)}
FUNCTIONS["unique"] = unique
FUNCTIONS["trapz"] = FUNCTIONS["trapezoid"]
FUNCTIONS["in1d"] = lambda a, b, **options: in_numpy(onp.isin, a, b, **options).reshape(-1)
for _name in ("blackman", "genfromtxt", "hamming", "hanning", "loadtxt", "logspace", "tri"):
    FUNCTIONS[_name] = made_by_numpy(_name)
for _name in ("diag_indices", "indices", "tril_indices", "triu_indices"):
    FUNCTIONS[_name] = made_by_numpy(_name, is_real=False)
