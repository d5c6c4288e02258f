"""The switches between MXNet's conventions and NumPy's, and small helpers.

In MXNet's notation for shapes, a size of 0 is unknown and () is an unknown rank. In NumPy's
those are an empty array and a scalar, and -1 and None are the unknowns.
"""

import functools
import inspect
import os
import threading
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, cast

from refold.mx.compat.exceptions import InvalidType, InvalidValue
from refold.mx.context import num_gpus as get_gpu_count

__all__ = [
    "get_gpu_count",
    "getenv",
    "is_np_array",
    "is_np_default_dtype",
    "is_np_shape",
    "np_array",
    "np_default_dtype",
    "np_shape",
    "reset_np",
    "set_np",
    "set_np_default_dtype",
    "set_np_shape",
    "setenv",
    "use_np",
    "use_np_array",
    "use_np_default_dtype",
    "use_np_shape",
]

_Decorated = TypeVar("_Decorated", bound=Callable[..., Any])


class _Choices(threading.local):
    """Where this thread follows NumPy."""

    shape = array = dtype = False


_choices = _Choices()


def _choose(choice: str, active: bool) -> bool:
    previous: bool = getattr(_choices, choice)
    setattr(_choices, choice, bool(active))
    return previous


def is_np_shape() -> bool:
    return _choices.shape


def set_np_shape(active: bool) -> bool:
    """Chooses NumPy's notation or MXNet's for this thread, and returns the previous choice."""
    return _choose("shape", active)


class _Scope:
    _choice: ClassVar[str]

    def __init__(self, active: bool = True) -> None:
        self._active = active
        self._outer: list[bool] = []

    def __enter__(self) -> Self:
        self._outer.append(_choose(self._choice, self._active))
        return self

    def __exit__(self, *exception: object) -> None:
        _choose(self._choice, self._outer.pop())


class np_shape(_Scope):
    """Chooses the notation inside a `with` block."""

    _choice = "shape"


def use_np_shape(func: _Decorated) -> _Decorated:
    """Makes a function, or the methods and properties of a class, run in NumPy's notation."""
    return cast(_Decorated, _inside(np_shape, func))


def _inside(scope: Callable[[], _Scope], target: Any) -> Any:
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
    """Returns whether Gluon and the functions that load data give `mx.np` arrays on this thread."""
    return _choices.array


def is_np_default_dtype() -> bool:
    """Returns whether `mx.np` makes float64 arrays by default, as NumPy does."""
    return _choices.dtype


def set_np_default_dtype(is_np_default_dtype: bool = True) -> bool:
    """Returns the previous choice."""
    return _choose("dtype", is_np_default_dtype)


class np_array(_Scope):
    """Chooses the class of arrays inside a `with` block."""

    _choice = "array"


class np_default_dtype(_Scope):
    """Chooses the default type inside a `with` block."""

    _choice = "dtype"


def use_np_array(func: _Decorated) -> _Decorated:
    return cast(_Decorated, _inside(np_array, func))


def use_np_default_dtype(func: _Decorated) -> _Decorated:
    return cast(_Decorated, _inside(np_default_dtype, func))


def use_np(func: _Decorated) -> _Decorated:
    """Makes a function, or the methods and properties of a class, run as under `set_np()`."""
    return use_np_shape(use_np_array(func))


def set_np(shape: bool = True, array: bool = True, dtype: bool = False) -> None:
    """Chooses NumPy's notation for shapes, `mx.np` arrays, and NumPy's default type."""
    if array and not shape:
        raise InvalidValue("mx.np arrays need NumPy's notation for shapes; pass shape=True")
    _choices.shape, _choices.array, _choices.dtype = bool(shape), bool(array), bool(dtype)


def reset_np() -> None:
    set_np(False, False, False)


def getenv(name: str) -> str | None:
    return os.environ.get(name)


def setenv(name: str, value: str | None) -> None:
    """Sets an environment variable. None unsets it."""
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
