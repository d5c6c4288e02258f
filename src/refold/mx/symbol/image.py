"""`mx.sym.image`: preparing images for a network."""

from refold.mx.calls import namespaces as _namespaces
from refold.mx.symbol.symbol import Symbol as _Symbol

_functions = _namespaces.prefixed(_Symbol, "_image_")
globals().update(_functions)
__all__ = list(_functions)
