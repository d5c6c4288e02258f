"""The kinds of value that options take. A name left out is "", and means the model's one input."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from refold.errors import Error
from refold.settings import parse_memory


class _Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """An option's type, whose text a function parses."""

    def __init__(self, form: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = form, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except Error as error:
            self.fail(str(error), param, ctx)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    parts = re.split(r"\s*[,x]\s*", sizes.strip("()[], "))
    if not all(re.fullmatch(r"[1-9][0-9]{0,17}", part) for part in parts):
        raise Error(f"expected sizes above zero, such as data=16,3,224,224, not {text!r}")
    return name, tuple(map(int, parts))


def _input(text: str) -> tuple[str, Path]:
    name, equals, file = text.partition("=")
    return (name, Path(file)) if equals and not Path(text).exists() else ("", Path(text))


def _memory(text: str) -> str | int:
    return parse_memory(text, "it")


SHAPE = _Parsed("name=sizes", _shape)
TYPE = _Parsed("name=type", lambda text: text.rpartition("=")[::2])
INPUT = _Parsed("[name=]file", _input)
MEMORY = _Parsed("setting", _memory)
SETTINGS = _Parsed("settings", lambda text: [_memory(part) for part in text.split(",")])
