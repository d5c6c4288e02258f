"""`mx.viz`: a network as a table."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from refold.errors import Error
from refold.mx.graph.inference import Inference
from refold.mx.graph.labels import label_names
from refold.mx.graph.nodes import Output, SymbolNode
from refold.mx.symbol.symbol import Symbol

__all__ = ["print_summary"]

_PARAMETER_ENDINGS = ("weight", "bias", "gamma", "beta", "_mean", "_var", "parameters")


class _Outline:
    """Which variables are parameters, and the shape of each value if the inputs' are given."""

    def __init__(self, symbol: Symbol, shape: Mapping[str, Any] | None) -> None:
        if not isinstance(symbol, Symbol):
            raise Error(f"expected a Symbol, not {type(symbol).__name__}")
        net = symbol._net
        self.nodes, self._inference = net.nodes, Inference(net)
        if shape is None:
            self.parameters = {n for n in net.variables if n.name.endswith(_PARAMETER_ENDINGS)}
        else:
            self._inference = symbol._infer_all(shape, None)
            inputs = {*shape, *label_names(net)}
            self.parameters = {n for n in net.variables if n.name not in inputs}

    def size(self, output: Output) -> int:
        shape = self._inference.slot(output).shape
        return 0 if shape is None else math.prod(filter(None, shape))

    def sample_shape(self, output: Output) -> str:
        return "x".join(map(str, (self._inference.slot(output).shape or ())[1:]))


def print_summary(
    symbol: Symbol,
    shape: Mapping[str, Any] | None = None,
    line_length: int = 120,
    positions: Sequence[float] = (0.44, 0.64, 0.74, 1.0),
) -> None:
    """Prints each layer with its output shape and, counted once, its trainable parameters.
    `positions` are where the columns end."""
    outline, labels = _Outline(symbol, shape), label_names(symbol._net)
    ends = [int(line_length * end) if positions[-1] <= 1 else int(end) for end in positions]
    uncounted, total = outline.parameters - set(symbol._net.states), 0

    def row(*fields: object) -> None:
        line = ""
        for field, end in zip(fields, ends, strict=False):
            line = f"{line}{field}"[:end].ljust(end)
        print(line)

    print("_" * line_length)
    row("Layer (type)", "Output Shape", "Param #", "Previous Layer")
    print("=" * line_length)
    layers = [n for n in outline.nodes if n not in outline.parameters and n.name not in labels]
    shown = set(layers)
    for node in layers:
        count = sum(outline.size(x) for x in set(node.inputs) if x.node in uncounted)
        uncounted.difference_update(x.node for x in node.inputs)
        total += count
        first, *others = [x.node.name for x in node.inputs if x.node in shown] or [""]
        row(f"{node.name}({_kind(node)})", outline.sample_shape(Output(node)), count, first)
        for name in others:
            row("", "", "", name)
        print(("=" if node is layers[-1] else "_") * line_length)
    print(f"Total params: {total}")
    print("_" * line_length)


def _kind(node: SymbolNode) -> str:
    return node.op.name if node.op else "null"
