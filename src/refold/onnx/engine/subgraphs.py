"""Puts engines in place of parts of a graph, and takes them out again."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from refold.ir.checks import Check
from refold.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT32, INT64
from refold.ir.graph import Graph, Kind, Node, Origin, Value, origin_scope
from refold.onnx.engine.partition import partition
from refold.onnx.engine.primitive import Engine, EngineOptions, draft_of

_ENGINE_DTYPES = {BOOL, INT32, INT64, FLOAT16, FLOAT32}  # few of an engine's kernels take others


class Subgraph(NamedTuple):
    """A region that the user asked to have run by an engine."""

    name: str
    target: EngineOptions


def with_engines(graph: Graph, regions: Mapping[Node, Subgraph | None]) -> Graph:
    """Replaces each region of nodes by an engine.

    What no engine can run stays as it is, which may cut its region into several engines.
    """
    _, refused = draft_of(graph)

    def region_of(node: Node) -> Subgraph | None:
        if isinstance(node.op, Check):  # an engine on a GPU would not raise
            return None
        values = (*node.inputs, *node.outputs)
        runs = node not in refused and all(x.dtype in _ENGINE_DTYPES and x.size for x in values)
        return regions.get(node) if runs else None

    new = {value: value for value in graph.parameters}
    results = set(graph.results)
    for group in partition(graph.nodes, lambda n: [x.node for x in n.inputs], region_of):
        region, members = region_of(group[0]), set(group)
        inputs = {x: None for node in group for x in node.inputs if x.node not in members}
        if region is None or all(node.op.kind is Kind.VIEW and not inputs for node in group):
            _replay(group, new)
            continue
        outputs = tuple(
            value
            for node in group
            for value in node.outputs
            if value in results or not members.issuperset(graph.readers[value])
        )
        with origin_scope(Origin(region.name)):
            engine = Engine(Graph(tuple(inputs), outputs), region.target)
            new.update(zip(outputs, engine.apply(*[new[x] for x in inputs]), strict=True))
    return Graph(graph.parameters, tuple(new[result] for result in graph.results))


def without_engines(graph: Graph) -> Graph:
    """Replaces each engine by the nodes of its body."""

    def visit(node: Node, inputs: tuple[Value, ...]) -> list[Value] | None:
        if not isinstance(node.op, Engine):
            return None
        new = dict(zip(node.op.body.parameters, inputs, strict=True))
        _replay(node.op.body.nodes, new)
        return [new[result] for result in node.op.body.results]

    return graph.rewrite(visit) if any(isinstance(n.op, Engine) for n in graph.nodes) else graph


def _replay(nodes: Iterable[Node], new: dict[Value, Value]) -> None:
    """Rebuilds nodes on the values that `new` maps their inputs to, and adds their outputs to
    it."""
    for node in nodes:
        with origin_scope(node.origin):
            outputs = node.op.apply(*[new[value] for value in node.inputs])
        new.update(zip(node.outputs, outputs, strict=True))
