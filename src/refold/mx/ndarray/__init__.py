"""`mx.nd`: arrays, and a function for each operator."""

from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from refold.mx.calls import namespaces as _namespaces
from refold.mx.calls import operands as _operands
from refold.mx.ndarray import _internal, contrib, image, linalg, random, sparse  # noqa: F401
from refold.mx.ndarray import creation as _creation
from refold.mx.ndarray import eager as _eager
from refold.mx.ndarray import updates as _updates
from refold.mx.ndarray.cached_op import CachedOp
from refold.mx.ndarray.creation import *  # noqa: F403
from refold.mx.ndarray.ndarray import NDArray

__all__ = ["CachedOp", "NDArray", "contrib", "image", "linalg", "random", "sparse"]
__all__ += _creation.__all__

_functions = _namespaces.top_level(NDArray)
_functions |= {name: _operands.binary_function(NDArray, name) for name in _operands.BINARY}
_functions |= _eager.TOP_LEVEL | _updates.TOP_LEVEL
_functions["true_divide"] = _functions["divide"]
for _name in ("logical_and", "logical_or", "logical_xor"):
    _functions[_name] = _namespaces.commutative(NDArray, _name)
globals().update(_functions)
__all__ += _functions

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _Any: ...
