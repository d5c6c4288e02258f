"""`gluon.block`: the three kinds of block."""

from refold.mx.gluon.block.base import Block
from refold.mx.gluon.block.hybrid import HybridBlock
from refold.mx.gluon.block.symbolic import SymbolBlock
from refold.mx.gluon.parameter import DeferredInitializationError, Parameter, ParameterDict

__all__ = [
    "Block",
    "DeferredInitializationError",
    "HybridBlock",
    "Parameter",
    "ParameterDict",
    "SymbolBlock",
]
