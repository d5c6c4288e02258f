"""Attributes for every symbol made inside a block."""

from collections.abc import Mapping

from refold.mx.compat.exceptions import InvalidValue
from refold.mx.compat.scopes import Innermost, Scope

__all__ = ["AttrScope"]


class AttrScope(Scope):
    """Gives its attributes to the symbols made inside its `with` block. Inner blocks win."""

    current = Innermost()

    def __init__(self, **attrs: str) -> None:
        self._attrs = as_text(attrs)

    def get(self, attr: Mapping[str, str] | None) -> dict[str, str]:
        """Returns this scope's attributes, overridden by `attr`. The scope in force also includes
        those of the scopes around it."""
        stack = self._stack()
        scopes = stack if self is stack[-1] else [self]
        inherited = {key: text for scope in scopes for key, text in scope._attrs.items()}
        return inherited | as_text(attr or {})


def as_text(attrs: Mapping[str, str]) -> dict[str, str]:
    for key, value in attrs.items():
        if not isinstance(value, str):
            raise InvalidValue(f"attribute {key!r} must be a string, not {value!r}")
    return dict(attrs)


def scoped(attrs: Mapping[str, str] | None) -> dict[str, str]:
    """Returns the attributes of the enclosing scopes, overridden by `attrs`."""
    return AttrScope._stack()[-1].get(attrs)
