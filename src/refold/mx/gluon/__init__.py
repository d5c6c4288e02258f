"""Of Gluon, only what runs an exported model."""

from refold.mx import refusals as _refusals
from refold.mx.gluon import nn
from refold.mx.gluon.block import SymbolBlock

__all__ = ["SymbolBlock", "nn"]

__getattr__ = _refusals.refusing("gluon", _refusals.GLUON)
