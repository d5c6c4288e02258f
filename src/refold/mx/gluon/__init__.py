"""Of Gluon, only what runs an exported model."""

from refold.mx.gluon import nn
from refold.mx.gluon.block import SymbolBlock
from refold.mx.refusals import refusing as _refusing

__all__ = ["SymbolBlock", "nn"]

__getattr__ = _refusing("gluon", "Gluon's layers or training")
