"""Operators that a file uses and Refold does not have. Their nodes load, and can be cut off."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from refold.errors import Error
from refold.ir.graph import Value
from refold.mx.compat.messages import listing
from refold.mx.graph.nodes import Net
from refold.mx.ops.registry import Operator


@dataclass(frozen=True, eq=False)
class Missing(Operator):
    subgraphs: Any = None  # what the file nests in the node, kept so that saving loses nothing


def missing_operator(name: str, outputs: int, subgraphs: Any) -> Missing:
    def lowering(*inputs: Value) -> NoReturn:
        raise Error("Refold does not have this operator")

    names = ["output"] if outputs == 1 else [f"output{port}" for port in range(outputs)]
    return Missing(name, (), lowering, outputs=lambda _: names, subgraphs=subgraphs)


def require_operators(net: Net) -> None:
    users: dict[str, list[str]] = {}
    for node in net.nodes:
        if node.op and (isinstance(node.op, Missing) or node.is_unregistered):
            kind = node.attrs.get("op_type")
            users.setdefault(node.op.name + (f" {kind!r}" if kind else ""), []).append(node.name)
    if users:
        message = (
            f"the graph uses operators that Refold does not have: {by_cause(users)}. To run the "
            "part before them, choose an output of get_internals()"
        )
        if any(cause.startswith("Custom") for cause in users):
            message += ". A Custom operator needs mx.operator.register first"
        raise Error(message)


def by_cause(nodes: Mapping[str, Collection[str]]) -> str:
    """Describes every cause, with the names of some of its nodes."""
    return "; ".join(f"{cause} (at {listing(names)})" for cause, names in sorted(nodes.items()))
