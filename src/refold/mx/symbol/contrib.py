"""`mx.sym.contrib`: the operators for detection, resizing and attention."""

from refold.mx.calls import namespaces as _namespaces
from refold.mx.symbol.control_flow import foreach as _foreach
from refold.mx.symbol.symbol import Symbol as _Symbol

_functions = _namespaces.prefixed(_Symbol, "_contrib_") | {"foreach": _foreach}
globals().update(_functions)
__all__ = list(_functions)
