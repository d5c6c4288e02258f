"""How the tracer says that no graph can stand for an operator."""

from typing import NoReturn


class Uncapturable(BaseException):
    """The operator has to run in PyTorch. This passes any handler inside a decomposition."""


def refuse(cause: str) -> NoReturn:
    raise Uncapturable(cause)
