"""`mx.nd.contrib`: the operators for detection, resizing and attention."""

from refold.mx.calls import namespaces as _namespaces
from refold.mx.ndarray import control_flow as _control_flow
from refold.mx.ndarray import eager as _eager
from refold.mx.ndarray import updates as _updates
from refold.mx.ndarray.ndarray import NDArray as _NDArray

_functions = _namespaces.prefixed(_NDArray, "_contrib_") | _eager.CONTRIB | _updates.CONTRIB
_functions |= {name: getattr(_control_flow, name) for name in ("cond", "foreach", "while_loop")}
globals().update(_functions)
__all__ = list(_functions)
