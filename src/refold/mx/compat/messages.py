"""Wording that several errors share."""

import difflib
from collections.abc import Collection, Iterable

from refold.mx.compat.exceptions import UnknownName

_MOST_LISTED = 8


def listing(names: Collection[str]) -> str:
    shown = ", ".join(repr(name) for name in list(names)[:_MOST_LISTED]) or "none"
    return shown + f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)


def require_known(names: Iterable[str], known: Collection[str], what: str) -> None:
    allowed = set(known)
    for name in names:
        if name not in allowed:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are {listing(known)}"
            raise UnknownName(f"there is no {what} {name!r}; {hint}")
