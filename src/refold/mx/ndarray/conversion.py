"""Between the two classes of arrays.

Gluon's own layers are written once, on `mx.nd` arrays. Where a caller has `mx.np` arrays, they are
converted on the way in and on the way out, which copies nothing and adds nothing to the tape.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from refold.mx.compat.nested import leaves
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.util import is_np_array

_Function = TypeVar("_Function", bound=Callable[..., Any])


def has_numpy(nested: Any) -> bool:
    """Returns whether there is an `mx.np` array among the leaves."""
    return any(type(x) is not NDArray and isinstance(x, NDArray) for x in leaves(nested))


def _converted(nested: Any, method: str) -> Any:
    if isinstance(nested, NDArray):
        return getattr(nested, method)()
    if type(nested) not in (list, tuple):
        return nested
    parts = [_converted(part, method) for part in nested]
    is_same = all(new is old for new, old in zip(parts, nested, strict=True))
    return nested if is_same else type(nested)(parts)


def as_numpy(nested: Any) -> Any:
    return _converted(nested, "as_np_ndarray")


def as_classic(nested: Any) -> Any:
    return _converted(nested, "as_nd_ndarray")


def as_chosen(nested: Any) -> Any:
    """Converts to `mx.np` arrays if `set_np` is on."""
    return as_numpy(nested) if is_np_array() else nested


def on_classic_arrays(function: _Function) -> _Function:
    """Lets a function on `mx.nd` arrays take `mx.np` arrays, and then give them."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not has_numpy([args, list(kwargs.values())]):
            return function(*args, **kwargs)
        keywords = {name: as_classic(x) for name, x in kwargs.items()}
        return as_numpy(function(*as_classic(args), **keywords))

    return cast(_Function, call)


def takes_device(function: _Function) -> _Function:
    """Lets a function take `device`, which is MXNet 2's name for `ctx`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            return function(*args, ctx=kwargs.pop("device"), **kwargs)
        return function(*args, **kwargs)

    return cast(_Function, call)
