"""Nested lists of arrays or symbols, as a flat list and a form.

A form is written as in MXNet's saved models: 0 for one item, -1 for None, a larger number for a
symbol with that many outputs, and a list for a list.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from refold.mx.exceptions import InvalidValue
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.symbol.symbol import Symbol

Form: TypeAlias = "int | list[Form]"

ONE, ABSENT = 0, -1


def flatten(nested: Any, what: str) -> tuple[list[Any], Form]:
    flat: list[Any] = []

    def form_of(item: Any) -> Form:
        if isinstance(item, list | tuple):
            return list(map(form_of, item))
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

    return flat, form_of(nested)


def regroup(flat: Sequence[Any], form: Form) -> Any:
    items = iter(flat)

    def filled(part: Form) -> Any:
        if isinstance(part, list):
            return list(map(filled, part))
        return next(items) if part in (ONE, ABSENT) else [next(items) for _ in range(part)]

    return filled(form)


def trimmed(form: Form) -> Form:
    """Without the Nones at its end, which a call may as well leave out."""
    while isinstance(form, list) and form and form[-1] == ABSENT:
        form = form[:-1]
    return form
