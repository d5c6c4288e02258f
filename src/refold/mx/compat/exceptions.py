"""Refold's errors that are also what MXNet raises in the same place, since scripts catch that.

`Error` itself serves where MXNet raises `MXNetError` or `RuntimeError`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from refold.errors import Error, OutOfRange


class InvalidValue(Error, ValueError):
    pass


class InvalidType(Error, TypeError):
    pass


class InvalidIndex(OutOfRange, InvalidValue, InvalidType):
    """A bad index. MXNet raises an IndexError, a ValueError or a TypeError, by the form of the
    index."""


class UnknownName(InvalidValue, InvalidType):
    """A name that is not among those expected. MXNet raises a TypeError for some keywords, and a
    ValueError elsewhere."""


class UnknownKey(Error, KeyError):
    __str__ = Error.__str__  # KeyError would put the message in quotes


class FailedCheck(Error, AssertionError):
    pass


class Unimplemented(Error, NotImplementedError):
    pass


class Misuse(Error, UserWarning):
    pass


class Withdrawn(Error, DeprecationWarning):
    pass


class NotImplementedForSymbol(Error):
    """The operation needs a value, and a Symbol has none."""


class MissingName(Error, AttributeError):
    pass


class MissingImport(ImportError, Error):
    pass


class MissingModule(ModuleNotFoundError, MissingImport):
    pass


@contextmanager
def raising(kind: type[Error]) -> Iterator[None]:
    """Re-raises any `Error` from the block as `kind`."""
    try:
        yield
    except Error as error:
        raise kind(str(error)) from None
