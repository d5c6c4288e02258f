"""Lists within lists, as their leaves and a form from which the nesting can be rebuilt.

A form is written as in MXNet's saved models: 0 for one item, -1 for None, a larger number for a
leaf that stands for that many items, and a list for a list or a tuple.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

Form: TypeAlias = "int | list[Form]"

ONE, ABSENT = 0, -1


def leaves(nested: Any) -> Iterator[Any]:
    """Yields all that is not a list or a tuple, depth first."""
    if isinstance(nested, list | tuple):
        for item in nested:
            yield from leaves(item)
    else:
        yield nested


def present_leaves(nested: Any) -> list[Any]:
    """Returns the leaves that are not None."""
    return [leaf for leaf in leaves(nested) if leaf is not None]


def form_of(nested: Any, count_items: Callable[[Any], int] = lambda _: 1) -> Form:
    """Returns the form of a nesting. `count_items` says how many items a leaf stands for."""
    if isinstance(nested, list | tuple):
        return [form_of(part, count_items) for part in nested]
    if nested is None:
        return ABSENT
    count = count_items(nested)
    return count if count > 1 else ONE


def regroup(flat: Iterable[Any], form: Form) -> Any:
    """Nests the first items of `flat` in that form. A None takes an item too."""
    items = iter(flat)
    if isinstance(form, list):
        return [regroup(items, part) for part in form]
    return next(items) if form in (ONE, ABSENT) else [next(items) for _ in range(form)]


def trimmed(form: Form) -> Form:
    """Returns the form without the Nones at its end, which a call may as well leave out."""
    while isinstance(form, list) and form and form[-1] == ABSENT:
        form = form[:-1]
    return form
