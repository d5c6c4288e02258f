"""Attributes for every symbol made inside a block."""

from collections.abc import Mapping

from refold.errors import Error
from refold.mx.scopes import Scope

__all__ = ["AttrScope"]


class AttrScope(Scope):
    """Gives its attributes to the symbols made inside its `with` block. Inner blocks win."""

    def __init__(self, **attrs: str) -> None:
        self._attrs = as_text(attrs)


def as_text(attrs: Mapping[str, str]) -> dict[str, str]:
    for key, value in attrs.items():
        if not isinstance(value, str):
            raise Error(f"attribute {key!r} must be a string, not {value!r}")
    return dict(attrs)


def scoped(attrs: Mapping[str, str] | None) -> dict[str, str]:
    """Those of the enclosing blocks, then `attrs`."""
    inherited = {key: text for scope in AttrScope._stack() for key, text in scope._attrs.items()}
    return inherited | as_text(attrs or {})
