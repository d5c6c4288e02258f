"""The errors that users can catch."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(RuntimeError):
    """Base of every error that Refold raises."""


class BudgetError(Error):
    """No plan fits the memory budget.

    `smallest_bytes` is enough for what has been asked so far. Later calls that share the budget
    may need more.
    """

    def __init__(self, message: str, smallest_bytes: int) -> None:
        super().__init__(message)
        self.smallest_bytes = smallest_bytes

    def __reduce__(self) -> tuple[type["BudgetError"], tuple[str, int]]:
        return type(self), (str(self), self.smallest_bytes)


class OutOfRange(Error, IndexError):
    """An index lies outside its axis."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Goes round the imports of an optional library."""
    try:
        yield
    except ImportError as error:
        raise Error(
            f"{purpose} needs the {extra} extra: pip install 'refold[{extra}]' ({error})"
        ) from error
