"""`mx.onnx`: export with MXNet's arguments."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from refold.errors import Error
from refold.mx import ndarray, symbol
from refold.mx.compat.messages import listing
from refold.mx.formats.files import FileName
from refold.mx.graph.nodes import names_of
from refold.mx.symbol.exporting import as_arrays, without_labels
from refold.onnx import export
from refold.onnx.exporter.proto import extra

__all__ = ["export_model"]


def export_model(
    sym: symbol.Symbol | FileName,
    params: Any,
    in_shapes: Sequence[Any] | None = None,
    in_types: Any = None,
    onnx_file_path: FileName = "model.onnx",
    verbose: bool = False,
    dynamic: bool = False,
    dynamic_input_shapes: Sequence[Sequence[int | None]] | None = None,
    run_shape_inference: bool = False,
    input_type: Any = None,
    input_shape: Sequence[Any] | None = None,
) -> FileName:
    """Exports a symbol, or its file, and returns `onnx_file_path`.

    `params` is a file, a dict, or the pair of argument and auxiliary dicts. `in_shapes` and
    `in_types` follow the arguments that are not parameters; labels may be left out. With
    `dynamic`, the batch axis is left open: the first, or where `dynamic_input_shapes` has None.
    """
    net = symbol.load(sym) if isinstance(sym, str | os.PathLike) else sym
    if not isinstance(net, symbol.Symbol):
        raise Error(f"export_model takes a Symbol or its file, not {type(sym).__name__}")
    if isinstance(params, str | os.PathLike):
        params = ndarray.load(params)
    elif isinstance(params, list | tuple) and all(isinstance(p, Mapping) for p in params):
        params = {name: array for part in params for name, array in part.items()}
    weights, given = as_arrays(params), in_shapes if input_shape is None else input_shape
    if not isinstance(given, list | tuple):
        raise Error(f"in_shapes must be a list with a shape for each input, not {given!r}")
    names = _input_names(net, weights, len(given))
    types = in_types if input_type is None else input_type
    types = types if isinstance(types, list | tuple) else [types] * len(names)
    axes: bool | dict[str, int] = dynamic
    if dynamic and dynamic_input_shapes is not None:
        axes = _batch_axes(_by_input(names, dynamic_input_shapes, "dynamic_input_shapes"))
    shapes, dtypes = _by_input(names, given, "in_shapes"), _by_input(names, types, "in_types")
    export(net, weights, shapes, onnx_file_path, dtypes=dtypes, dynamic_batch=axes)
    if run_shape_inference:
        extra("onnx").shape_inference.infer_shapes_path(os.fspath(onnx_file_path))
    if verbose:
        logging.getLogger(__name__).info("exported %s with inputs %s", onnx_file_path, shapes)
    return onnx_file_path


def _input_names(net: symbol.Symbol, weights: Mapping[str, Any], count: int) -> list[str]:
    """Returns the names of the inputs. Labels are among them only if `count` shapes are enough to
    cover them."""
    free = [name for name in net.list_arguments() if name not in weights]
    needed = names_of(without_labels(net._net).variables)
    return free if len(free) == count else [name for name in free if name in needed]


def _by_input(names: Sequence[str], items: Sequence[Any], what: str) -> dict[str, Any]:
    if len(items) != len(names):
        raise Error(f"{what} has {len(items)} items for the inputs {listing(names)}")
    return dict(zip(names, items, strict=True))


def _batch_axes(shapes: Mapping[str, Sequence[int | None]]) -> dict[str, int]:
    for name, shape in shapes.items():
        if list(shape).count(None) > 1:
            raise Error(f"only one axis of {name!r}, the batch, can be dynamic, not {tuple(shape)}")
    return {name: list(shape).index(None) for name, shape in shapes.items() if None in shape}
