"""Checks what every pass may assume of a graph."""

from refold.errors import Error
from refold.ir.dtypes import DType
from refold.ir.graph import Graph, Kind
from refold.ir.loop import Loop


def verify(graph: Graph) -> None:
    """Raises Error if the graph is malformed."""
    defined = set(graph.parameters)
    if len(defined) < len(graph.parameters):
        raise Error("a parameter is listed twice")
    if any(value.op.kind is not Kind.PARAMETER for value in graph.parameters):
        raise Error("a listed parameter is computed")
    for node in graph.nodes:
        if node.op.kind is Kind.PARAMETER:
            raise Error(f"{node} is used, but is not among the graph's parameters")
        if not defined.issuperset(node.inputs):
            raise Error(f"{node} comes before one of its inputs")
        inferred = node.op.infer(*[value.type for value in node.inputs])
        types = tuple(value.type for value in node.outputs)
        if types != (inferred if isinstance(inferred, tuple) else (inferred,)):
            raise Error(f"{node} has types {types}, but its inputs give {inferred}")
        for type in types:
            if not isinstance(type.dtype, DType) or any(
                not isinstance(n, int) or n < 0 for n in type.shape
            ):
                raise Error(f"{node} has the impossible type {type}")
        for value in node.inputs:
            if value.node.origin.stage > node.origin.stage:
                raise Error(f"{node} is in the forward stage, but reads the backward {value.node}")
        if isinstance(node.op, Loop):
            for body, _ in node.op.iterations:
                verify(body)
        defined.update(node.outputs)
