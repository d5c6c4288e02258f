"""`mx.np` can be imported and its functions named, as `d2l` does when it loads, but not called."""

from functools import cache as _cache
from typing import Any as _Any
from typing import NoReturn as _NoReturn

import numpy as _numpy

from refold.mx.compat import refusals as _refusals

_AREA = "the NumPy interface"


class _Refused(type):
    """The metaclass of refused names. Its instances are classes, so that `isinstance(x,
    mx.np.ndarray)` has an answer."""

    def __call__(cls, *args: _Any, **kwargs: _Any) -> _NoReturn:
        _refusals.refuse(cls.__name__, _AREA)

    def __getattr__(cls, name: str) -> _Any:
        return _named(f"{cls.__name__}.{name}")


@_cache
def _named(path: str) -> _Any:
    namespace, _, name = path.rpartition(".")
    found: _Any = _numpy
    for part in path.split(".")[2:]:
        if part.startswith("_") or part not in dir(found):
            _refusals.refusing(namespace, _AREA)(name)
        found = getattr(found, part)
    is_dtype = isinstance(found, type) and issubclass(found, _numpy.generic)
    return found if is_dtype or isinstance(found, float | None) else _Refused(path, (), {})


def __getattr__(name: str) -> _Any:
    return _named(f"mx.np.{name}")
