"""The parts of MXNet that Refold leaves out, and what to do instead of each."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from refold.errors import Error
from refold.mx.compat.exceptions import MissingName

_ADVICE = {
    "sparse storage": "use dense arrays",
    "asynchronous distributed training": "use the 'dist_sync' kvstore",
    "other libraries for distributed training": "use the 'dist_sync' kvstore under torchrun",
    "a precision for each operator": 'use amp.init() or refold.options(precision="half")',
    "gradient compression": "leave it out, and gradients are summed exactly",
}


def refuse(what: str, area: str) -> NoReturn:
    raise Error(refusal(what, area))


def refusal(what: str, area: str) -> str:
    return f"{what}: Refold does not support {area}; {_ADVICE[area]}"


def refusing(namespace: str, area: str) -> Callable[[str], NoReturn]:
    """Returns a `__getattr__` for a module that scripts may import, as long as they do not use
    it."""

    def lookup(name: str) -> NoReturn:
        raise MissingName(refusal(f"{namespace}.{name}", area))

    return lookup


class Counterpart:
    """A base for Refold's versions of MXNet's classes. A missing attribute is reported as one that
    Refold lacks."""

    __slots__ = ()

    if not TYPE_CHECKING:  # or any name would pass the type checker

        def __getattr__(self, name):
            kind = type(self)
            if hasattr(kind, name) or not kind.__module__.startswith(("refold.", "mxnet.")):
                return object.__getattribute__(self, name)  # a property's error, or a subclass's
            raise MissingName(f"Refold has no {kind.__name__}.{name}")
