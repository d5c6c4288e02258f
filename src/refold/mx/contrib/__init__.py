"""`mx.contrib`. Each part is imported when it is first used."""

from importlib import import_module as _import_module
from operator import attrgetter as _attrgetter
from typing import Any as _Any

from refold import mx as _mx

_OPERATORS = {"nd": "nd", "ndarray": "nd", "sym": "sym", "symbol": "sym"}


def __getattr__(name: str) -> _Any:
    if name in ("onnx", "tensorrt"):
        return _import_module(f"{__name__}.{name}")
    if name in _OPERATORS:
        return _attrgetter(f"{_OPERATORS[name]}.contrib")(_mx)
    raise AttributeError(f"Refold has no mx.contrib.{name}")
