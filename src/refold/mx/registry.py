"""Classes that users may ask for by name: optimizers, initializers and metrics."""

import json
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from refold.errors import Error
from refold.mx.messages import require_known

_T = TypeVar("_T")
_Class = TypeVar("_Class", bound=type)


class Registry(Generic[_T]):
    def __init__(self, base: type[_T], what: str) -> None:
        self._base, self._what = base, what
        self.classes: dict[str, Any] = {}

    def register(self, klass: _Class, name: str | None = None) -> _Class:
        """A class decorator. Names are not case-sensitive."""
        self.classes[(name or klass.__name__).lower()] = klass
        return klass

    def alias(self, *names: str) -> Callable[[_Class], _Class]:
        """A class decorator that gives further names."""

        def add(klass: _Class) -> _Class:
            for name in names:
                self.register(klass, name)
            return klass

        return add

    def create(self, given: Any, /, *args: Any, **kwargs: Any) -> _T:
        """From a name, or from the JSON of `[name, keywords]`. An instance is returned as it is."""
        if isinstance(given, self._base):
            return given
        if not isinstance(given, str):
            raise Error(f"expected an {self._base.__name__} or the name of one, not {given!r}")
        try:
            name, stored = json.loads(given) if given.startswith("[") else (given, kwargs)
            name, kwargs = name.lower(), {**stored, **kwargs}
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise Error(f"{given!r} does not describe any {self._what}") from None
        require_known([name], self.classes, self._what)
        try:
            made: _T = self.classes[name](*args, **kwargs)
        except TypeError as error:
            raise Error(f"{self._what} {name!r}: {error}") from error
        return made
