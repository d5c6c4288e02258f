"""Export to ONNX."""

import os
from collections.abc import Mapping
from functools import singledispatch
from typing import Any

from refold.errors import Error

__all__ = ["export"]


def export(
    symbol: Any,
    params: Mapping[str, Any],
    shapes: Mapping[str, Any],
    path: str | os.PathLike[str],
    *,
    dtypes: Mapping[str, Any] | None = None,
    dynamic_batch: bool | Mapping[str, int] = False,
    fp16: bool = False,
) -> None:
    """Writes what `symbol` computes outside training as an ONNX model.

    `params` holds the weights, by bare or `arg:`/`aux:` name. `shapes` and `dtypes` describe the
    inputs. `dynamic_batch` frees the first axis of every input or, as a dict, the given axis of
    each input that it names. `fp16` runs products and convolutions in half precision. Weights of
    over 2 GB go into a second file, `path` + ".data".
    """
    write_model(symbol, params, shapes, path, dtypes, dynamic_batch, fp16)


@singledispatch
def write_model(model: object, *arguments: Any) -> None:
    """Exports a model. A front end registers its kind of model here, so that nothing imports it."""
    raise Error(f"export takes a Symbol, not {type(model).__name__}")
