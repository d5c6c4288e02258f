"""From a built graph to ONNX's own classes."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from refold.errors import needs_extra
from refold.ir.dtypes import Array, DType
from refold.onnx.exporter.builder import GraphBuilder, ValueInfo

OPSET = 21
IR_VERSION = 10  # the one that came with that opset; runtimes refuse any later than their own
MOST_INLINE_BYTES = 2**31 - 2**26  # a protocol buffer holds 2 GiB, the operators included
_LEAST_EXTERNAL_BYTES = 1024  # shapes must stay where shape inference can read them

# Takes a constant out of the model, and returns the entries that tell where it is.
Store = Callable[[str, Array], Mapping[str, object]]


def extra(module: str) -> Any:
    """Imports `onnx` or `onnxruntime`, or raises an Error that says how to install it."""
    with needs_extra("onnx", "ONNX"):
        return importlib.import_module(module)


def is_large(built: GraphBuilder) -> bool:
    """Whether the constants are too large to lie inside the model."""
    return sum(array.nbytes for array in built.constants.values()) > MOST_INLINE_BYTES


def to_model(built: GraphBuilder, store: Store | None = None) -> Any:
    """Converts a built graph to a ModelProto. With `store`, its weights are external data."""
    onnx = extra("onnx")
    helper = onnx.helper

    def described(port: ValueInfo) -> Any:
        code = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
        return helper.make_tensor_value_info(port.name, code, port.shape)

    def attribute(value: Any) -> Any:
        return helper.np_dtype_to_tensor_dtype(value.dtype) if isinstance(value, DType) else value

    nodes = [
        helper.make_node(
            operation.type,
            operation.inputs,
            operation.outputs,
            name=operation.outputs[0],
            **{key: attribute(value) for key, value in operation.attributes.items()},
        )
        for operation in built.operations
    ]
    ports = [list(map(described, side)) for side in (built.inputs, built.outputs)]
    model = helper.make_model(
        helper.make_graph(nodes, "refold", *ports),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="refold",
    )
    for name, array in built.constants.items():
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = model.graph.initializer.add(name=name, dims=array.shape, data_type=code)
        if store is None or array.nbytes < _LEAST_EXTERNAL_BYTES:
            tensor.raw_data = little_endian(array).tobytes()
            continue
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in store(name, array).items():
            tensor.external_data.add(key=key, value=str(value))
    return model


def little_endian(array: Array) -> Array:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
