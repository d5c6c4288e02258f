"""`mx.sym.contrib`: the operators for detection, resizing and attention."""

from refold.mx.calls import namespaces as _namespaces
from refold.mx.symbol import control_flow as _control_flow
from refold.mx.symbol.symbol import Symbol as _Symbol

_functions = _namespaces.prefixed(_Symbol, "_contrib_")
_functions |= {name: getattr(_control_flow, name) for name in ("cond", "foreach", "while_loop")}
globals().update(_functions)
__all__ = list(_functions)
