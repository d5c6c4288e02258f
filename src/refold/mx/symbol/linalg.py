"""`mx.sym.linalg`: products, parts and factorizations of matrices."""

from refold.mx.calls import namespaces as _namespaces
from refold.mx.symbol.symbol import Symbol as _Symbol

_functions = _namespaces.prefixed(_Symbol, "_linalg_")
globals().update(_functions)
__all__ = list(_functions)
