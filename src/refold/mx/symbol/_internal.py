"""The operators whose names begin with an underscore."""

from refold.mx.calls import operands as _operands
from refold.mx.symbol.symbol import Symbol as _Symbol

globals().update(_operands.operator_functions(_Symbol, internal=True))
