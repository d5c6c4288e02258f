"""Which arguments of a net are labels."""

from refold.mx.graph.nodes import Net, SymbolNode


def label_position(node: SymbolNode) -> int | None:
    """Returns which input of a loss head is its label, or None for other nodes. The output never
    depends on the label."""
    is_head = node.op is not None and node.op.name.endswith("Output") and "label" in node.op.inputs
    return node.op.inputs.index("label") if node.op and is_head else None


def label_names(net: Net) -> list[str]:
    """Returns the arguments that are labels by their name or their use."""
    read = {n.inputs[at].node for n in net.nodes if (at := label_position(n)) is not None}
    return [node.name for node in net.arguments if node in read or node.name.endswith("label")]
