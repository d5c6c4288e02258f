"""`mx.np`: NumPy's names for MXNet's operators."""

from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

import numpy as _onp

from refold.mx.numpy import (
    creation,
    elementwise,
    fallback,
    inspection,
    joining,
    linalg,
    methods,
    products,
    random,
    reductions,
    shaping,
)
from refold.mx.numpy.multiarray import ndarray

_FROM_NUMPY = """
    bool_ float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 dtype finfo
    iinfo integer floating number e euler_gamma inf nan newaxis pi get_printoptions set_printoptions
    printoptions isscalar issubdtype min_scalar_type promote_types
"""

_functions = fallback.FUNCTIONS | elementwise.FUNCTIONS | reductions.FUNCTIONS
for _module in (creation, inspection, joining, products, shaping):
    _functions |= {name: getattr(_module, name) for name in _module.__all__}
methods.install(_functions, {name: getattr(linalg, name) for name in linalg.__all__})

_constants = {name: getattr(_onp, name) for name in _FROM_NUMPY.split()}
_constants |= {"bool": _onp.bool_, "NAN": _onp.nan, "NaN": _onp.nan, "PZERO": 0.0, "NZERO": -0.0}
_constants |= {"Inf": _onp.inf, "PINF": _onp.inf, "NINF": -_onp.inf}
_integers = [_onp.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)]
_floats = [_onp.dtype(f"f{size}") for size in (2, 4, 8)]
_constants |= {"integer_dtypes": _integers, "floating_dtypes": _floats}
_constants |= {"numeric_dtypes": _integers + _floats, "boolean_dtypes": [_onp.dtype(bool)]}

__all__ = ["linalg", "ndarray", "random"]
__all__ += [*_functions, *_constants]
globals().update(_functions | _constants)

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _Any: ...
