"""Exposes the gradient on each edge of a net, by adding a variable of zeros to that edge."""

from collections.abc import Collection
from typing import NamedTuple

from refold.ir.types import TensorType
from refold.mx.graph.inference import Inference
from refold.mx.graph.nodes import Net, Output, SymbolNode
from refold.mx.ops.registry import OPERATORS


class Tapped(NamedTuple):
    net: Net  # has the variables of the original, and the taps
    taps: dict[
        SymbolNode, TensorType
    ]  # named as MXNet names gradients, in the order of a backward pass


def tapped(inference: Inference, learnt: Collection[SymbolNode]) -> Tapped:
    """Taps the inputs of each operator that a gradient passes through to reach `learnt`."""
    new: dict[Output, Output] = {}
    downstream = set(learnt)
    groups: list[dict[SymbolNode, TensorType]] = []
    for node in inference.net.nodes:
        if node.op is None:
            new[Output(node)] = Output(node)
            continue
        inputs = [new[source] for source in node.inputs]
        if any(source in downstream for source, _ in node.inputs):
            downstream.add(node)
            groups.append({})
            for place, source in enumerate(node.inputs):
                type = inference.type_of(source)
                if type.dtype.kind == "f" and source not in node.states:
                    name = f"{node.name}_backward_output{place if len(inputs) > 1 else ''}"
                    tap, total = (
                        SymbolNode(None, name, {}),
                        SymbolNode(OPERATORS["elemwise_add"], name, {}),
                    )
                    total.inputs = inputs[place], Output(tap)
                    inputs[place], groups[-1][tap] = Output(total), type
        twin = SymbolNode(node.op, node.name, node.attrs)
        twin.inputs = tuple(inputs)
        new.update(zip(node.outputs, twin.outputs, strict=True))
    taps = {tap: type for group in reversed(groups) for tap, type in group.items()}
    return Tapped(Net(new[head] for head in inference.net.heads), taps)
