"""Arrays that are part of a graph."""

import hashlib
from dataclasses import dataclass

import numpy as np

from refold.ir.dtypes import Array
from refold.ir.graph import Kind, Primitive, Value
from refold.ir.types import TensorType, type_of


@dataclass(frozen=True, repr=False)
class Constant(Primitive):
    """An array in the graph.

    The compiler makes it a parameter that the executable provides, so kernels read it as they do a
    weight.
    """

    kind = Kind.CONSTANT
    data: bytes
    type: TensorType

    def infer(self) -> TensorType:
        return self.type

    def reference(self) -> Array:
        return np.frombuffer(self.data, self.type.dtype).reshape(self.type.shape)

    def __repr__(self) -> str:
        return f"Constant({hashlib.blake2b(self.data, digest_size=16).hexdigest()})"


def constant(array: Array) -> Value:
    return Constant(array.tobytes(), type_of(array))()
