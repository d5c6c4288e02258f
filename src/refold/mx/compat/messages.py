"""Wording that several errors share."""

import difflib
from collections.abc import Collection, Iterable
from typing import Any

from refold.errors import Error
from refold.mx.compat.exceptions import UnknownName

_MOST_LISTED = 8


def listing(names: Collection[str]) -> str:
    shown = ", ".join(repr(name) for name in list(names)[:_MOST_LISTED]) or "none"
    if len(names) > _MOST_LISTED:
        return f"{shown} and {len(names) - _MOST_LISTED} more"
    return shown


def require_one_of(given: object, choices: Collection[Any], what: str, kind: type[Error]) -> None:
    """Checks a setting that has a few fixed values. `kind` is the error that scripts written for
    MXNet catch there."""
    if given not in choices:
        # Quotes show that a choice is text, where the caller gave a number that reads the same.
        shown = ", ".join(map(str if isinstance(given, str) else repr, choices))
        raise kind(f"{what} is one of {shown}, not {given!r}")


def require_known(names: Iterable[str], known: Collection[str], what: str) -> None:
    """Checks names that a user may misspell, and suggests the nearest."""
    allowed = set(known)
    for name in names:
        if name not in allowed:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are {listing(known)}"
            raise UnknownName(f"there is no {what} {name!r}; {hint}")
