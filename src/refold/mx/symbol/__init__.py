"""`mx.sym`: symbols, and a function for each operator."""

from refold.mx import operands as _operands
from refold.mx.symbol import _internal  # noqa: F401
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
    "fromjson",
    "full",
    "load",
    "load_json",
    "ones",
    "var",
    "zeros",
]

_functions = _operands.operator_functions(Symbol, internal=False)
_functions |= {n: _operands.binary_function(Symbol, n) for n in ("maximum", "minimum", "power")}
_functions["pow"] = _functions["power"]
globals().update(_functions)
__all__ += _functions
__getattr__ = _operands.unsupported("mx.sym")
