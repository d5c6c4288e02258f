"""`mx.nd.linalg`: products, parts and factorizations of matrices."""

from refold.mx.calls import namespaces as _namespaces
from refold.mx.ndarray.ndarray import NDArray as _NDArray

_functions = _namespaces.prefixed(_NDArray, "_linalg_")
globals().update(_functions)
__all__ = list(_functions)
