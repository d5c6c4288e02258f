"""Evaluates a graph in NumPy, one primitive at a time. It defines what every device must give."""

from collections.abc import Sequence

import numpy as np

from refold.ir.composites import Composite, definition
from refold.ir.dtypes import Array
from refold.ir.fused import Fused
from refold.ir.graph import Graph, Node
from refold.ir.loop import Loop


def evaluate(graph: Graph, arguments: Sequence[Array]) -> list[Array]:
    """The graph's results. They may be read-only, or views of the arguments."""
    arrays = dict(zip(graph.parameters, arguments, strict=True))
    kept = set(graph.results)
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            results = _evaluate_node(node, [arrays[value] for value in node.inputs])
            arrays.update(zip(node.outputs, results, strict=True))
            for value in set(node.inputs) - kept:
                if graph.readers[value][-1] is node:
                    del arrays[value]
    return [arrays[value] for value in graph.results]


def _evaluate_node(node: Node, inputs: Sequence[Array]) -> Sequence[Array]:
    """The node's outputs. A primitive that stands for a graph is evaluated through that graph."""
    op = node.op
    if isinstance(op, Composite):
        return evaluate(definition(op, tuple(value.type for value in node.inputs)), inputs)
    if isinstance(op, Fused):
        return evaluate(op.body, inputs)
    if isinstance(op, Loop):
        return op.iterate(evaluate, inputs)
    results = op.reference(*inputs)
    return results if isinstance(results, tuple) else [np.asarray(results)]
