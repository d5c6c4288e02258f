"""`mx.nd.contrib`: the operators for detection, resizing and attention."""

from refold.mx.calls import namespaces as _namespaces
from refold.mx.ndarray import eager as _eager
from refold.mx.ndarray import updates as _updates
from refold.mx.ndarray.control_flow import foreach as _foreach
from refold.mx.ndarray.ndarray import NDArray as _NDArray

_functions = _namespaces.prefixed(_NDArray, "_contrib_") | _eager.CONTRIB | _updates.CONTRIB
_functions["foreach"] = _foreach
globals().update(_functions)
__all__ = list(_functions)
