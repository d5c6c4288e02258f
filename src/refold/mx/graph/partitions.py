"""Offloaded regions of a net.

A region is a name that its nodes carry as an attribute. The net underneath is unchanged, so it has
the same arguments, infers the same shapes, trains, and saves to a file that MXNet can load. Only
the methods that look inside a symbol, and lowering for inference, treat a region as one node.
"""

from collections.abc import Iterable, Mapping
from typing import Literal

from refold.ir.dtypes import Array
from refold.mx.graph.nodes import Net, Output, SymbolNode
from refold.mx.ops.attributes import read
from refold.onnx.engine.primitive import EngineOptions
from refold.onnx.engine.subgraphs import Subgraph
from refold.settings import current_options

REGION, BACKEND, PRECISION, LEFT_OUT = "__region__", "__backend__", "__precision__", "__left_out__"
TENSORRT = "TensorRT"

Precision = Literal["fp32", "fp16"]


def region_of(node: SymbolNode) -> str | None:
    return node.attrs.get(REGION) if node.op else None


def visible_outputs(net: Net) -> list[Output]:
    """Returns all outputs except absorbed weights and the values that stay inside a region."""
    leaving = set(net.heads)
    for node in net.nodes:
        leaving.update(x for x in node.inputs if region_of(x.node) != region_of(node))
    return [
        output
        for node in net.nodes
        for output in node.outputs
        if node.value is None and (output in leaving or not region_of(node))
    ]


def visible_inputs(net: Net, nodes: Iterable[SymbolNode]) -> list[Output]:
    """Returns what the nodes read. For a node of a region, that is what the region reads."""
    found: list[Output] = []
    regions = set()
    for node in nodes:
        if region := region_of(node):
            regions.add(region)
        else:
            found += node.inputs
    members = (node for node in net.nodes if region_of(node) in regions) if regions else ()
    entering = {x: 0 for n in members for x in n.inputs if region_of(x.node) != region_of(n)}
    return [source for source in (*found, *entering) if source.node.value is None]


def absorbed(net: Net, arrays: Mapping[str, Array]) -> Net:
    """Returns a copy in which the variables that only TensorRT reads are constants, if they have
    arrays."""
    shared = {head.node for head in net.heads}
    for node in net.nodes:
        if not region_of(node) or node.attrs.get(BACKEND) != TENSORRT:
            shared.update(source.node for source in node.inputs)
    return net.copy(
        {
            node: Output(SymbolNode(None, node.name, node.attrs, arrays[node.name].copy()))
            for node in net.variables
            if node not in shared and node.name in arrays
        }
    )


class Switches:
    """The settings of engines, as they are when a graph is bound."""

    use_fp16 = False  # for the whole process, as in MXNet

    def __init__(self) -> None:
        self._tensorrt_half, self._threads = Switches.use_fp16, current_options().threads

    def region(self, node: SymbolNode, gpu: int | None) -> Subgraph | None:
        if not (name := region_of(node)):
            return None
        half = self._tensorrt_half and node.attrs.get(BACKEND) == TENSORRT
        if PRECISION in node.attrs:
            half = (
                read(Precision, node.attrs[PRECISION], f"the precision of {node.name!r}") == "fp16"
            )
        return Subgraph(name, EngineOptions(gpu, half, self._threads))
