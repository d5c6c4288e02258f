"""Loads the real NumPy in its own place, and gives it back what old scripts use.

A script may use them before it imports MXNet, and may set NumPy's threads before it imports NumPy,
so this is the one moment for it.
"""

import builtins
import ctypes
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

_BUILTINS = {
    name: getattr(builtins, name) for name in ["bool", "complex", "float", "int", "object", "str"]
}
_RENAMED = {
    "Inf": "inf",
    "Infinity": "inf",
    "NAN": "nan",
    "NaN": "nan",
    "PINF": "inf",
    "alltrue": "all",
    "bool8": "bool_",
    "cfloat": "complex128",
    "complex_": "complex128",
    "cumproduct": "cumprod",
    "float_": "float64",
    "infty": "inf",
    "int0": "intp",
    "longfloat": "longdouble",
    "mat": "asmatrix",
    "product": "prod",
    "round_": "round",
    "row_stack": "vstack",
    "sometrue": "any",
    "string_": "bytes_",
    "trapz": "trapezoid",
    "uint0": "uintp",
    "unicode_": "str_",
}

_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)  # of a type's `tp_flags`
_IMMUTABLE = 1 << 8


def _real_numpy() -> Any:
    elsewhere = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    spec = PathFinder.find_spec("numpy", elsewhere)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("No module named 'numpy'", name="numpy")
    sys.modules["numpy"] = module_from_spec(spec)  # an import gives what it finds there at its end
    spec.loader.exec_module(sys.modules["numpy"])
    return sys.modules["numpy"]


def _restore(np: Any) -> None:
    def asfarray(a: Any, dtype: Any = float) -> Any:
        return np.asarray(a, dtype if np.issubdtype(dtype, np.inexact) else float)

    names = vars(np)  # asking the module itself would warn
    exported = {old: names[new] for old, new in _RENAMED.items() if new in names} | {
        "NINF": -np.inf,
        "NZERO": -0.0,
        "PZERO": 0.0,
        "asfarray": asfarray,
        "asscalar": lambda a: a.item(),
        "in1d": lambda *args, **kwargs: np.isin(*args, **kwargs).ravel(),
    }
    np.__all__ += [name for name in exported if name not in names]
    for name, value in (exported | _BUILTINS | {"long": int, "unicode": str}).items():
        names.setdefault(name, value)


def _allow_single_elements(np: Any) -> None:
    """Lets `float` and `int` take any array of one element, which NumPy refuses from 2.4 on.

    MXNet's scalars have shape (1,), so `float(loss.asnumpy())` is common, and Sockeye needs it. The
    array type is made mutable for a moment; on a Python that lays types out otherwise, it stays.
    """
    flags = ctypes.c_ulong.from_address(id(np.ndarray) + _FLAGS_OFFSET)
    if np.lib.NumpyVersion(np.__version__) < "2.4.0" or flags.value != np.ndarray.__flags__:
        return

    def lenient(convert: Any) -> Any:
        return lambda array: convert(np.asarray(array).reshape(()) if array.size == 1 else array)

    flags.value &= ~_IMMUTABLE
    for name in ("__float__", "__int__"):
        setattr(np.ndarray, name, lenient(getattr(np.ndarray, name)))
    flags.value |= _IMMUTABLE


_numpy = _real_numpy()
_restore(_numpy)
_allow_single_elements(_numpy)
