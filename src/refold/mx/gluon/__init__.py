"""Of Gluon, only what runs an exported model, and the helpers on arrays."""

from refold.mx import refusals as _refusals
from refold.mx.gluon import nn, utils
from refold.mx.gluon.block import SymbolBlock

__all__ = ["SymbolBlock", "nn", "utils"]

__getattr__ = _refusals.refusing("gluon", _refusals.GLUON)
