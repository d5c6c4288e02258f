"""Steps that run in Python, between native kernels."""

from collections.abc import Sequence

import numpy as np

from refold.ir.graph import Node
from refold.ir.host import HostPrimitive
from refold.ir.types import Array
from refold.runtime.cpu.program import HostStep


def host_step(node: Node) -> HostStep:
    op, types = node.op, [value.type for value in (*node.inputs, *node.outputs)]
    assert isinstance(op, HostPrimitive)
    inputs = len(node.inputs)

    def run(memory: Sequence[Array]) -> None:
        pairs = zip(memory, types, strict=False)
        arrays = [
            block[: type.nbytes].view(type.dtype).reshape(type.shape) for block, type in pairs
        ]
        with np.errstate(all="ignore"):
            op.run(arrays[:inputs], arrays[inputs:])

    return run
