"""Settings that hold inside a `with` block, in one thread."""

import threading
from typing import Any, ClassVar, Self

from refold.mx.compat.refusals import Counterpart


class Innermost:
    """A class attribute that reads as the scope in force."""

    def __get__(self, instance: object, owner: type["Scope"]) -> Any:
        return owner._stack()[-1]


class Scope(Counterpart):
    """A setting that is entered with `with`. Each direct subclass has its own stack of entered
    instances, above a default one."""

    _local: ClassVar[threading.local]

    def __init_subclass__(cls) -> None:
        if Scope in cls.__bases__:
            cls._local = threading.local()

    @classmethod
    def _default(cls) -> Self:
        return cls()

    @classmethod
    def _stack(cls) -> list[Self]:
        if not hasattr(cls._local, "stack"):
            family: Any = next(base for base in cls.__mro__ if Scope in base.__bases__)
            cls._local.stack = [family._default()]
        stack: list[Self] = cls._local.stack
        return stack

    def __enter__(self) -> Self:
        self._stack().append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack().pop()
