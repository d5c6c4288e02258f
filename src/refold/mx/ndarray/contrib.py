"""`mx.nd.contrib`: the operators for detection, resizing and attention."""

from refold.mx import namespaces as _namespaces
from refold.mx.ndarray.ndarray import NDArray as _NDArray

_functions = _namespaces.prefixed(_NDArray, "_contrib_")
globals().update(_functions)
__all__ = list(_functions)
