"""Gives `ndarray` the methods that are also functions, and has NumPy's functions call ours."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as onp

from refold.mx.compat.exceptions import MissingName
from refold.mx.numpy.fallback import in_numpy
from refold.mx.numpy.multiarray import ndarray

Functions = Mapping[str, Callable[..., Any]]

_SAME_NAME = """
    all any argmax argmin argsort broadcast_to cumsum diag diagonal dot expand_dims flip max mean
    min nonzero prod ravel repeat round sort squeeze std sum swapaxes take tile trace var
"""
_OTHER_NAME = {
    "flatten": "ravel",
    "__abs__": "abs",
    "__ceil__": "ceil",
    "__floor__": "floor",
    "__invert__": "invert",
    "__matmul__": "matmul",
    "__neg__": "negative",
    "__pos__": "positive",
    "__round__": "round",
    "__trunc__": "trunc",
}
# NDArray's methods whose conventions are not NumPy's.
_WITHHELD = "split split_v2 pad norm nansum nanprod argmax_channel broadcast_axes"


def _withheld(name: str) -> property:
    def refuse(self: ndarray) -> Any:
        raise MissingName(f"mx.np.ndarray has no {name}; as_nd_ndarray() gives an array that has")

    return property(refuse)


def _accepts(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def install(functions: Functions, linalg: Functions) -> None:
    """Completes the class, given the functions of `mx.np` and of `mx.np.linalg`."""

    def call(theirs: Any, ours: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(kwargs.get("out"), onp.ndarray):  # as in `numpy_array += array`
            in_numpy(theirs, *args, **kwargs)
            return kwargs["out"]
        if ours and _accepts(ours, args, kwargs):
            return ours(*args, **kwargs)
        return in_numpy(theirs, *args, **kwargs)

    def array_function(self: ndarray, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        known = {"numpy": functions, "numpy.linalg": linalg}.get(function.__module__, {})
        return call(function, known.get(function.__name__), args, kwargs)

    def array_ufunc(self: ndarray, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if len(kwargs.get("out", ())) == 1:
            (kwargs["out"],) = kwargs["out"]
        if method != "__call__":
            return call(getattr(ufunc, method), None, args, kwargs)
        return call(ufunc, functions.get(ufunc.__name__), args, kwargs)

    def transpose(self: ndarray, *axes: Any) -> Any:
        return functions["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    methods: dict[str, Any] = {name: functions[name] for name in _SAME_NAME.split()}
    methods |= {name: functions[function] for name, function in _OTHER_NAME.items()}
    methods |= {name: _withheld(name) for name in _WITHHELD.split()}
    methods |= {"__array_function__": array_function, "__array_ufunc__": array_ufunc}
    methods["__rmatmul__"] = lambda self, other: functions["matmul"](other, self)
    methods["clip"] = lambda x, min=None, max=None, out=None: functions["clip"](x, min, max, out)
    methods["transpose"] = transpose
    for name, method in methods.items():
        setattr(ndarray, name, method)
