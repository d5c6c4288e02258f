"""What one graph cannot stand for."""

import inspect
import traceback
from pathlib import Path
from typing import Any, NoReturn

import torch

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[2]


class Uncapturable(BaseException):
    """Passes any handler of the model's own. Its text starts with the user's file and line."""


def refuse(cause: str, culprit: Any = None) -> NoReturn:
    raise Uncapturable(located(cause, culprit))


def located(cause: str, culprit: Any = None) -> str:
    """Blames a function, or else the line of the model that is running."""
    if code := getattr(inspect.unwrap(getattr(culprit, "func", culprit)), "__code__", None):
        return f"{code.co_filename}, line {code.co_firstlineno}: {cause}"
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if not any(map((file := Path(frame.f_code.co_filename)).is_relative_to, _LIBRARIES)):
            return f"{file}, line {line}: {cause}"
    return cause
