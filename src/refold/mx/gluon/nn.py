"""`gluon.nn` has `SymbolBlock`, and no layers."""

from refold.mx.gluon.block import SymbolBlock
from refold.mx.refusals import refusing as _refusing

__all__ = ["SymbolBlock"]

__getattr__ = _refusing("gluon.nn", "Gluon's layers or training")
