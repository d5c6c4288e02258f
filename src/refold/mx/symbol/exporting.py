"""Exports a symbol and its parameters to an ONNX file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array, DType, dtype_of
from refold.ir.graph import Graph
from refold.ir.types import Shape, replaced
from refold.mx import binding
from refold.mx.compat.dtypes import as_dtype, as_shape
from refold.mx.compat.messages import listing, require_known
from refold.mx.formats.files import FileName, together, writing
from refold.mx.graph.inference import infer_all
from refold.mx.graph.lowering import lower_natively
from refold.mx.graph.missing import by_cause, require_operators
from refold.mx.graph.nodes import Net, Output, SymbolNode, names_of
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.symbol.symbol import Symbol
from refold.onnx import write_model
from refold.onnx.exporter.batch import trial_sizes, with_free_batch
from refold.onnx.exporter.builder import GraphBuilder
from refold.onnx.exporter.graph import translate
from refold.onnx.exporter.half import in_half_precision
from refold.onnx.exporter.proto import is_large, little_endian, to_model

_PAGE_BYTES = 2**16  # external weights that begin on a page can be mapped into memory


@write_model.register
def _export(
    symbol: Symbol,
    params: Mapping[str, Any],
    shapes: Mapping[str, Any],
    path: FileName,
    dtypes: Mapping[str, Any] | None,
    dynamic_batch: bool | Mapping[str, int],
    fp16: bool,
) -> None:
    if not isinstance(shapes, Mapping):
        raise Error(f"shapes must be a dict by input name, not {type(shapes).__name__}")
    require_operators(symbol._net)
    require_known([*shapes, *(dtypes or {})], symbol.list_inputs(), "input")
    net = without_labels(symbol._net)
    kept = set(names_of(net.variables))
    arrays = {name: x for name, x in as_arrays(params).items() if name not in shapes}
    weights = {node: arrays[node.name] for node in net.variables if node.name in arrays}
    types = binding.given_dtypes(net, (), {n: t for n, t in (dtypes or {}).items() if n in kept})
    given = {n: as_shape(s, f"the shape of {n!r}") for n, s in shapes.items() if n in kept}
    built = _translated(net, weights, given, types)
    if dynamic_batch:
        axes = dynamic_batch if isinstance(dynamic_batch, Mapping) else dict.fromkeys(shapes, 0)
        require_known(axes, shapes, "input")
        built = _for_any_batch(net, weights, given, types, axes)
    _save(in_half_precision(built) if fp16 else built, path)


def without_labels(net: Net) -> Net:
    """Returns a copy of the net whose loss heads, which predict without their labels, read nameless
    ones."""
    net = net.copy({})
    for node in net.nodes:
        if node.op and node.op.name.endswith("Output") and node.op.inputs[1:] == ("label",):
            node.inputs = (node.inputs[0], Output(SymbolNode(None, "", {})))
    return Net(net.heads)


def as_arrays(params: Mapping[str, Any]) -> dict[str, Array]:
    """Returns the caller's parameters, not copied, by their names without "arg:" or "aux:"."""
    if not isinstance(params, Mapping):
        raise Error(f"parameters must be a dict by name, not {type(params).__name__}")
    arrays = {}
    for key, value in params.items():
        if not isinstance(value, NDArray | np.ndarray):
            raise Error(f"parameter {key!r} must be an array, not {type(value).__name__}")
        array = value._values if isinstance(value, NDArray) else value
        as_dtype(array.dtype)
        arrays[key[4:] if str(key).startswith(("arg:", "aux:")) else key] = array
    return arrays


def _translated(
    net: Net,
    weights: Mapping[SymbolNode, Array],
    shapes: Mapping[str, Any],
    dtypes: Mapping[SymbolNode, DType],
) -> GraphBuilder:
    inference = infer_all(
        net,
        {node: x.shape for node, x in weights.items()} | binding.given_shapes(net, (), shapes),
        {node: dtype_of(x) for node, x in weights.items()} | dict(dtypes),
    )
    step = lower_natively(inference, training=False)
    graph, variables = Graph(step.graph.parameters, step.outputs), net.arguments + net.states
    given = dict(zip(variables, graph.parameters, strict=False))
    keys = graph.parameters[len(variables) :]
    built, refused = translate(
        graph,
        names_of(variables) + ["random key"] * len(keys),
        net.output_names,
        {given[node]: array for node, array in weights.items()},
    )
    reasons = {
        node.origin.name: ""
        if dtype is None
        else f" on {dtype}, for which ONNX Runtime has no kernel"
        for node, (_, dtype) in refused.items()
    } | {node.origin.name: ", which is random" for key in keys for node in graph.readers[key]}
    if reasons:
        causes: dict[str, list[str]] = {}
        for node in net.nodes:
            if node.op and node.name in reasons:
                causes.setdefault(node.op.name + reasons[node.name], []).append(node.name)
        raise Error(
            f"these cannot be exported to ONNX: {by_cause(causes)}. To export the part before "
            "them, choose an output of get_internals()"
        )
    if absent := [port.name for port in built.inputs if port.name not in shapes]:
        raise Error(f"there is no parameter and no input shape for {listing(absent)}")
    order = list(shapes)
    built.inputs.sort(key=lambda port: order.index(port.name))
    return built


def _for_any_batch(
    net: Net,
    weights: Mapping[SymbolNode, Array],
    shapes: dict[str, Shape],
    dtypes: Mapping[SymbolNode, DType],
    axes: Mapping[str, int],
) -> GraphBuilder:
    axes = {name: axis for name, axis in axes.items() if name in shapes}
    for name, axis in axes.items():
        if axis not in range(len(shapes[name])):
            raise Error(f"input {name!r} of shape {shapes[name]} has no batch axis {axis!r}")
    batches = {shapes[name][axis] for name, axis in axes.items()}
    if len(batches) != 1:
        raise Error(f"the batch axes of {listing(axes)} must have one size, not {sorted(batches)}")
    sizes = trial_sizes(batches.pop())
    trials = [shapes | {n: replaced(shapes[n], a, size) for n, a in axes.items()} for size in sizes]
    try:
        return with_free_batch(
            [_translated(net, weights, trial, dtypes) for trial in trials], sizes
        )
    except Error as error:
        raise Error(f"the batch size cannot be left open; with other sizes, {error}") from None


def _save(built: GraphBuilder, path: FileName) -> None:
    if not is_large(built):
        with writing(path) as file:
            file.write(to_model(built).SerializeToString())
        return
    apart = Path(f"{Path(path)}.data")
    with together(), writing(path) as file, writing(apart) as data:

        def store(name: str, array: Array) -> dict[str, object]:
            data.write(bytes(-data.tell() % _PAGE_BYTES))
            entries = {"location": apart.name, "offset": data.tell(), "length": array.nbytes}
            data.write(little_endian(array).reshape(-1).data)
            return entries

        file.write(to_model(built, store).SerializeToString())
