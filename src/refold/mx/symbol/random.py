"""`mx.sym.random`: draws from distributions."""

from refold.mx.calls import namespaces as _namespaces
from refold.mx.symbol.symbol import Symbol as _Symbol

_functions = _namespaces.Samplers(_Symbol).functions()
globals().update(_functions)
__all__ = list(_functions)
