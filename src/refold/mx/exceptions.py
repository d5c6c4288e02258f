"""Refold's errors that are also what MXNet raises in the same place, since scripts catch that.

A plain `Error` serves where MXNet raises `MXNetError` or `RuntimeError`.
"""

from refold.errors import Error


class InvalidValue(Error, ValueError):
    pass


class InvalidType(Error, TypeError):
    pass


class OutOfRange(Error, IndexError):
    pass


class UnknownKey(Error, KeyError):
    __str__ = Error.__str__  # KeyError would put the message in quotes


class FailedCheck(Error, AssertionError):
    pass


class Unimplemented(Error, NotImplementedError):
    pass


class Misuse(Error, UserWarning):
    pass


class MissingName(Error, AttributeError):
    pass


class MissingImport(ImportError, Error):
    pass


class MissingModule(ModuleNotFoundError, MissingImport):
    pass
