"""`mx.sym`: symbols, and a function for each operator."""

import sys as _sys

from refold.mx import namespaces as _namespaces
from refold.mx import operands as _operands
from refold.mx.symbol import _internal, contrib, image, linalg, random
from refold.mx.symbol.creation import (
    Group,
    Variable,
    arange,
    fromjson,
    full,
    load,
    load_json,
    ones,
    var,
    zeros,
)
from refold.mx.symbol.symbol import Symbol

__all__ = [
    "Group",
    "Symbol",
    "Variable",
    "arange",
    "contrib",
    "fromjson",
    "full",
    "image",
    "linalg",
    "load",
    "load_json",
    "ones",
    "random",
    "var",
    "zeros",
]

_functions = _namespaces.plain(Symbol)
_functions |= {n: _operands.binary_function(Symbol, n) for n in ("maximum", "minimum", "power")}
_functions["pow"] = _functions["power"]
_functions["hypot"] = _namespaces.commutative(Symbol, "hypot")
_functions["linspace"] = _internal._linspace
globals().update(_functions)
__all__ += _functions
op = _sys.modules[__name__]
__getattr__ = _operands.unsupported("mx.sym")
