"""MXNet's symbolic API, in its 1.x and 2.0 spellings, on Refold's compiler.

Symbols and arrays, and with them the compiler, are imported at once; any other submodule when it is
first used.
"""

import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from refold.mx import ndarray, symbol
from refold.mx.attribute import AttrScope
from refold.mx.base import MXNetError
from refold.mx.compat import importing as _importing
from refold.mx.compat.importing import install
from refold.mx.context import Context, cpu, cpu_pinned, current_context, gpu
from refold.mx.device import Device, current_device
from refold.mx.graph import branches as _branches  # noqa: F401 (declares an operator)
from refold.mx.graph import loops as _loops  # noqa: F401 (declares an operator)
from refold.mx.recurrent import packing as _packing
from refold.mx.symbol import exporting as _exporting  # noqa: F401 (lets refold.onnx export symbols)
from refold.mx.util import (
    is_np_array,
    is_np_shape,
    np_array,
    np_shape,
    set_np_shape,
    use_np,
    use_np_array,
    use_np_shape,
)

__all__ = [
    "AttrScope",
    "Context",
    "Device",
    "MXNetError",
    "cpu",
    "cpu_pinned",
    "current_context",
    "current_device",
    "gpu",
    "install",
    "is_np_array",
    "is_np_shape",
    "ndarray",
    "np_array",
    "np_shape",
    "set_np_shape",
    "symbol",
    "use_np",
    "use_np_array",
    "use_np_shape",
]

__version__ = "1.9.1"  # the release whose results are the reference; scripts test it

# Stored pickles of a fused RNN's cell or initializer find the class `Packing` under this name.
_sys.modules[f"{__name__}.rnn_packing"] = _packing

_importing.explain_missing(_sys.modules[__name__])

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _Any: ...
