"""`mx.nd.random`: draws from distributions."""

from refold.mx.calls import namespaces as _namespaces
from refold.mx.ndarray.ndarray import NDArray as _NDArray

_functions = _namespaces.Samplers(_NDArray).functions()
globals().update(_functions)
__all__ = list(_functions)
