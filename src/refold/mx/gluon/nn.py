"""`gluon.nn` has `SymbolBlock`, and no layers."""

from refold.mx import refusals as _refusals
from refold.mx.gluon.block import SymbolBlock

__all__ = ["SymbolBlock"]

__getattr__ = _refusals.refusing("gluon.nn", _refusals.GLUON)
