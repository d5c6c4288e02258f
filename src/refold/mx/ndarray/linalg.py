"""`mx.nd.linalg`: products and diagonals of matrices."""

from refold.mx import namespaces as _namespaces
from refold.mx import operands as _operands
from refold.mx.ndarray.ndarray import NDArray as _NDArray

_functions = _namespaces.prefixed(_NDArray, "_linalg_")
globals().update(_functions)
__all__ = list(_functions)
__getattr__ = _operands.unsupported("mx.nd.linalg")
