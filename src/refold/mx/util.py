"""The switch between MXNet's notation for shapes and NumPy's, and small helpers.

In MXNet's, a size of 0 is unknown and () is an unknown rank. In NumPy's those are an empty array
and a scalar, and -1 and None are the unknowns.
"""

import functools
import inspect
import os
import threading
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

from refold.mx.compat.exceptions import InvalidType
from refold.mx.compat.refusals import refuse
from refold.mx.context import num_gpus as get_gpu_count

__all__ = [
    "get_gpu_count",
    "getenv",
    "is_np_array",
    "is_np_shape",
    "np_array",
    "np_shape",
    "reset_np",
    "set_np",
    "set_np_shape",
    "setenv",
    "use_np",
    "use_np_array",
    "use_np_shape",
]

_Decorated = TypeVar("_Decorated", bound=Callable[..., Any])


class _Notation(threading.local):
    is_numpy = False


_notation = _Notation()


def is_np_shape() -> bool:
    return _notation.is_numpy


def set_np_shape(active: bool) -> bool:
    """Chooses NumPy's notation or MXNet's for this thread, and returns the previous choice."""
    previous, _notation.is_numpy = _notation.is_numpy, bool(active)
    return previous


class np_shape:
    """Chooses the notation inside a `with` block."""

    def __init__(self, active: bool = True) -> None:
        self._active = active
        self._outer: list[bool] = []

    def __enter__(self) -> Self:
        self._outer.append(set_np_shape(self._active))
        return self

    def __exit__(self, *exception: object) -> None:
        set_np_shape(self._outer.pop())


def use_np_shape(func: _Decorated) -> _Decorated:
    """Makes a function, or the methods and properties of a class, run in NumPy's notation."""
    return cast(_Decorated, _inside(np_shape, func))


def _inside(scope: Callable[[], np_shape], target: Any) -> Any:
    if isinstance(target, type):
        for name in dir(target):
            member = inspect.getattr_static(target, name)
            if inspect.isfunction(member):
                setattr(target, name, _inside(scope, member))
            elif isinstance(member, staticmethod | classmethod):
                if inspect.isfunction(member.__func__):
                    setattr(target, name, type(member)(_inside(scope, member.__func__)))
            elif isinstance(member, property) and member.fget:
                setattr(target, name, member.getter(_inside(scope, member.fget)))
        return target
    if not callable(target):
        raise InvalidType(f"only a function or a class can be decorated, not {target!r}")

    @functools.wraps(target)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        with scope():
            return target(*args, **kwargs)

    return scoped


def is_np_array() -> bool:
    """Returns False, since Refold has no `mx.np` arrays."""
    return False


def np_array(active: bool = True) -> np_shape:
    """Returns a `with` block that changes nothing. `active=True` is refused."""
    if active:
        refuse("np_array", "the NumPy interface")
    return np_shape(is_np_shape())


def use_np_array(func: _Decorated) -> _Decorated:
    """Wraps a function that needs `mx.np` arrays. Only a call of it is refused, so that the rest of
    its module can be used."""
    return cast(_Decorated, _inside(np_array, func))


use_np = use_np_array


def set_np(shape: bool = True, array: bool = True) -> None:
    if array:
        refuse("set_np(array=True)", "the NumPy interface")
    set_np_shape(shape)


def reset_np() -> None:
    set_np_shape(False)


def getenv(name: str) -> str | None:
    return os.environ.get(name)


def setenv(name: str, value: str | None) -> None:
    """Sets an environment variable. None unsets it."""
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
