"""Nested lists of arrays or symbols, as a flat list and a form.

A form is written as in MXNet's saved models: 0 for one item, -1 for None, a larger number for a
symbol with that many outputs, and a list for a list.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

from refold.mx.compat.exceptions import InvalidValue
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.symbol.symbol import Symbol

Form: TypeAlias = "int | list[Form]"

ONE, ABSENT = 0, -1


def flatten(nested: Any, what: str) -> tuple[list[Any], Form]:
    flat: list[Any] = []
    return flat, _collect(nested, flat, what)


# A recursive closure would be a reference cycle, which keeps a call's arrays until a collection.
def _collect(item: Any, flat: list[Any], what: str) -> Form:
    """Appends the item's parts to `flat`, and returns its form."""
    if isinstance(item, list | tuple):
        return [_collect(part, flat, what) for part in item]
    if isinstance(item, Symbol) and len(item) > 1:
        flat.extend(item)
        return len(item)
    if item is not None and not isinstance(item, NDArray | Symbol):
        raise InvalidValue(
            f"an {what} of a hybridized block is an NDArray, None or a list of those, "
            f"not {type(item).__name__}"
        )
    flat.append(item)
    return ABSENT if item is None else ONE


def regroup(flat: Iterable[Any], form: Form) -> Any:
    items = iter(flat)
    if isinstance(form, list):
        return [regroup(items, part) for part in form]
    return next(items) if form in (ONE, ABSENT) else [next(items) for _ in range(form)]


def trimmed(form: Form) -> Form:
    """Without the Nones at its end, which a call may as well leave out."""
    while isinstance(form, list) and form and form[-1] == ABSENT:
        form = form[:-1]
    return form
