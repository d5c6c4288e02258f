"""Lists within lists of arrays or symbols."""

from collections.abc import Iterable, Iterator
from typing import Any


def leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, list | tuple):
        for item in nested:
            yield from leaves(item)
    else:
        yield nested


def nested_like(model: Any, items: Iterable[Any]) -> Any:
    """The first of `items`, in the places of the leaves of `model`."""
    rest = iter(items)
    return [nested_like(x, rest) for x in model] if isinstance(model, list | tuple) else next(rest)
