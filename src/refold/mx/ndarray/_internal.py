"""The operators whose names begin with an underscore."""

from refold.mx.calls import operands as _operands
from refold.mx.ndarray import updates as _updates
from refold.mx.ndarray.ndarray import NDArray as _NDArray

globals().update(_operands.operator_functions(_NDArray, internal=True), **_updates.INTERNAL)
