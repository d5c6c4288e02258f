"""Attributes are text, in a symbol as in its file. An annotation says how to read each one."""

import re
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, Literal, TypeAlias, Union, get_args, get_origin

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import DType
from refold.ir.types import Count
from refold.mx.compat.dtypes import CODED

Bounds: TypeAlias = tuple[int | None, ...]

_PLAIN = {int, float, bool, NoneType}
_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_INTEGER = re.compile(r"([+-]?\d{1,19})(?:L|\.0*)?")  # Python 2 wrote 3L
_INNER = re.compile(r"[(\[][^()\[\]]*[)\]]")  # a tuple within a tuple


def spell(value: Any) -> str:
    """Returns the text of a Python or NumPy value."""
    if type(value) in _PLAIN:
        return str(value)
    if isinstance(value, str):
        return value
    if isinstance(value, np.ndarray):
        return spell(value.tolist())
    if isinstance(value, tuple | list | range):
        items = ", ".join(map(spell, value))
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    return np.dtype(value).name if isinstance(value, type) else str(value)


def read(kind: Any, text: str, name: str) -> Any:
    """Returns the value of type `kind` that `text` spells. `name` is for the error."""
    description, reader = _reader(kind)
    try:
        return reader(text.strip())
    except (ValueError, KeyError):
        raise Error(f"{name} must be {description}, not {text[:80]!r}") from None


def _reader(kind: Any) -> tuple[str, Callable[[str], Any]]:
    origin, members = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        description, present = _reader(next(m for m in members if m is not NoneType))
        return f"{description} or None", lambda text: None if text == "None" else present(text)
    if origin is Literal:
        return f"one of {', '.join(members)}", {name: name for name in members}.__getitem__
    if origin is tuple:
        description, item = _reader(members[0])
        return f"a tuple, each item {description}", lambda text: tuple(map(item, _items(text)))
    return _SIMPLE[kind]


def _items(text: str) -> list[str]:
    if text[:1] + text[-1:] in ("()", "[]"):
        text = text[1:-1].strip()
    if text[:1] in ("(", "["):
        if _INNER.sub("", text).strip(", "):
            raise ValueError(text)
        return _INNER.findall(text)
    return [item.strip() for item in text.removesuffix(",").split(",")] if text else []


def _integer(text: str) -> int:
    if not (match := _INTEGER.fullmatch(text)):
        raise ValueError(text)
    return int(match[1])


def _number(text: str) -> float:
    """Reads a number. A 64-bit integer that a float would round stays an integer."""
    number = float(_TRUTH.get(text.lower(), text))
    if re.fullmatch(r"[+-]?\d{16,20}", text) and -(2**63) <= int(text) < 2**64:
        return number if number == int(text) else int(text)
    return number


def _count(text: str) -> int:
    if (count := _integer(text)) < 1:
        raise ValueError(text)
    return count


_DTYPES = {dtype.name: dtype for dtype in sorted(CODED, key=lambda t: (t.kind, t.itemsize))}
_SIMPLE: dict[Any, tuple[str, Callable[[str], Any]]] = {
    int: ("a whole number", _integer),
    Count: ("a whole number above 0", _count),
    float: ("a number", _number),
    bool: ("True or False", lambda text: _TRUTH[text.lower()]),
    str: ("text", str),
    DType: (f"one of {', '.join(_DTYPES)}", _DTYPES.__getitem__),
}


class Settings:
    """The typed attributes of one use of an operator, defaults included."""

    def __init__(self, values: dict[str, Any]) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)
