"""`mx.nd`: arrays, and a function for each operator."""

from refold.mx import operands as _operands
from refold.mx.ndarray import _internal  # noqa: F401
from refold.mx.ndarray.cached_op import CachedOp
from refold.mx.ndarray.creation import arange, array, empty, full, load, ones, save, waitall, zeros
from refold.mx.ndarray.ndarray import NDArray

__all__ = [
    "CachedOp",
    "NDArray",
    "arange",
    "array",
    "empty",
    "full",
    "load",
    "ones",
    "save",
    "waitall",
    "zeros",
]

_functions = _operands.operator_functions(NDArray, internal=False)
_functions |= {name: _operands.binary_function(NDArray, name) for name in _operands.BINARY}
globals().update(_functions)
__all__ += _functions
__getattr__ = _operands.unsupported("mx.nd")
