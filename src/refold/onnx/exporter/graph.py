"""The translation of a whole graph."""

from collections.abc import Mapping, Sequence

from refold.ir.dtypes import Array
from refold.ir.graph import Graph, Node, Value
from refold.onnx.exporter.builder import GraphBuilder
from refold.onnx.exporter.fallbacks import FALLBACKS
from refold.onnx.exporter.patterns import PATTERNS
from refold.onnx.exporter.primitives import by_expansion, by_primitive
from refold.onnx.exporter.writer import Refusal, Writer


def translate(
    graph: Graph,
    parameter_names: Sequence[str],
    result_names: Sequence[str],
    weights: Mapping[Value, Array],
) -> tuple[GraphBuilder, dict[Node, Refusal]]:
    """The model, and the nodes that are missing from it, each with the cause.

    Parameters are inputs unless they are among `weights`; those that nothing needs are dropped.
    """
    writer = Writer(graph, weights, (*PATTERNS, by_primitive, *FALLBACKS, by_expansion))
    return writer.write(parameter_names, result_names), writer.refused
