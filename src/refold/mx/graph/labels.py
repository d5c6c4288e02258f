"""Which arguments of a net are labels."""

from refold.mx.graph.nodes import Net, SymbolNode


def label_position(node: SymbolNode) -> int | None:
    """Where a loss head takes its label. Its output never depends on it."""
    is_head = node.op is not None and node.op.name.endswith("Output") and "label" in node.op.inputs
    return node.op.inputs.index("label") if node.op and is_head else None


def label_names(net: Net) -> list[str]:
    """The arguments that are labels by their name or their use."""
    read = {n.inputs[at].node for n in net.nodes if (at := label_position(n)) is not None}
    return [node.name for node in net.arguments if node in read or node.name.endswith("label")]
