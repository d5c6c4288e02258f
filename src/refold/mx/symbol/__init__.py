"""`mx.sym`: symbols, and a function for each operator."""

from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from refold.mx.calls import namespaces as _namespaces
from refold.mx.calls import operands as _operands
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

_functions = _namespaces.top_level(Symbol)
_functions |= {n: _operands.binary_function(Symbol, n) for n in ("maximum", "minimum", "power")}
_functions["pow"] = _functions["power"]
_functions["hypot"] = _namespaces.commutative(Symbol, "hypot")
_functions["linspace"] = vars(_internal)["_linspace"]
globals().update(_functions)
__all__ += _functions

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _Any: ...
