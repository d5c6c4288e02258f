"""Export to ONNX."""

from functools import singledispatch
from typing import Any

from refold.errors import Error

__all__ = ["export"]


def export(symbol: Any, *args: Any, **kwargs: Any) -> None:
    translate_model(symbol, *args, **kwargs)


@singledispatch
def translate_model(model: object, *args: Any, **kwargs: Any) -> None:
    raise Error(f"export takes a Symbol, not {type(model).__name__}")
