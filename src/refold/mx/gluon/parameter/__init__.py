"""`gluon.parameter`: a network's named arrays."""

from refold.mx.gluon.parameter.base import Constant, DeferredInitializationError, Parameter
from refold.mx.gluon.parameter.dictionary import ParameterDict
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.symbol.symbol import Symbol

__all__ = ["Constant", "DeferredInitializationError", "Parameter", "ParameterDict", "tensor_types"]

tensor_types = (Symbol, NDArray)
