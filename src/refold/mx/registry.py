"""Classes that users may ask for by name: optimizers, initializers, metrics and their own."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from refold.errors import Error
from refold.mx.compat.exceptions import FailedCheck, InvalidType, InvalidValue
from refold.mx.compat.messages import require_known

_T = TypeVar("_T")
_Class = TypeVar("_Class", bound=type)

_BY_BASE: dict[type, dict[str, Any]] = {}


class Registry(Generic[_T]):
    """The subclasses of `base`, by name. All registries of one base share their classes."""

    def __init__(self, base: type[_T], what: str, unknown: type[Error] = FailedCheck) -> None:
        """`unknown` is raised for a name that is not there."""
        self._base, self._what, self._unknown = base, what, unknown
        self.classes = _BY_BASE.setdefault(base, {})

    def register(self, klass: _Class, name: str | None = None) -> _Class:
        """Registers a class, and can decorate it. Names are not case-sensitive."""
        self.classes[(name or klass.__name__).lower()] = klass
        return klass

    def alias(self, *names: str) -> Callable[[_Class], _Class]:
        """Returns a class decorator that gives further names."""

        def add(klass: _Class) -> _Class:
            for name in names:
                self.register(klass, name)
            return klass

        return add

    def create(self, given: Any, /, *args: Any, **kwargs: Any) -> _T:
        """Makes an instance from a name, `[name, keywords]` as JSON, or keywords that hold the name
        under `what`, as a dict or as JSON. An instance is returned as it is."""
        if isinstance(given, self._base):
            return given
        if not isinstance(given, str | Mapping):
            raise FailedCheck(
                f"expected an {self._base.__name__} or the name of one, not {given!r}"
            )
        try:
            name, stored = self._described(given)
            name, kwargs = name.lower(), {**stored, **kwargs}
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise InvalidValue(f"{given!r} does not describe any {self._what}") from None
        try:
            require_known([name], self.classes, self._what)
        except Error as error:
            raise self._unknown(str(error)) from None
        try:
            made: _T = self.classes[name](*args, **kwargs)
        except TypeError as error:
            raise InvalidType(f"{self._what} {name!r}: {error}") from error
        return made

    def _described(self, given: Any) -> Any:
        """Returns the name and the keywords that a description holds."""
        if isinstance(given, str):
            given = json.loads(given) if given.startswith(("[", "{")) else (given, {})
        if not isinstance(given, Mapping):
            return given
        keywords = dict(given)
        return keywords.pop(self._what), keywords


def get_registry(base_class: type) -> dict[str, Any]:
    """Returns a copy of the table of registered subclasses."""
    return dict(_BY_BASE.get(base_class, {}))


def get_register_func(base_class: type, nickname: str) -> Callable[..., Any]:
    return Registry(base_class, nickname).register


def get_alias_func(base_class: type, nickname: str) -> Callable[..., Any]:
    return Registry(base_class, nickname).alias


def get_create_func(base_class: type, nickname: str) -> Callable[..., Any]:
    """Returns `Registry.create`, which also takes the name as the keyword `nickname`."""
    registry = Registry[Any](base_class, nickname)

    def create(*args: Any, **kwargs: Any) -> Any:
        return registry.create(*args, **kwargs) if args else registry.create(kwargs)

    return create
