"""AOTAutograd's graph of the forward and backward passes, and the roles of its nodes."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule, Node

from refold.errors import Error
from refold.torch.internals import is_opaque_node, position_of
from refold.torch.rescheduling.names import name_of
from refold.torch.rescheduling.operators import is_builtin, mutated_by
from refold.torch.rescheduling.values import (
    is_symbolic,
    operands_of,
    storage_of,
    tensors_in,
    type_text,
    value_of,
)

BACKWARD_TAGS = ("is_backward", "must_be_in_backward")


class JointGraph:
    """Sorts the nodes of AOTAutograd's graph by their roles.

    `outputs` counts the forward pass's results, and is None if there is no backward pass.
    The cached properties describe the graph as it is once it has been rewritten.
    """

    def __init__(self, module: GraphModule, outputs: int | None, names: Sequence[str]) -> None:
        self.module, self.graph, self.trains = module, module.graph, outputs is not None
        inputs = self.graph.find_nodes(op="placeholder")
        self.tangents = [node for node in inputs if node.name.startswith("tangents")]
        self.primals = [node for node in inputs if not node.name.startswith("tangents")]
        self.optional_tangents: set[Node] = set()  # may be None at run time
        for node, tensor in self._tensors():
            if tensor.layout is not torch.strided:
                raise Error(f"{name_of(node)!r} is {tensor.layout}; only dense tensors are planned")
        self.has_fixed_shapes = self._first_symbolic() is None
        self.devices = {tensor.device.type for _, tensor in self._tensors()}
        self._outputs = outputs
        for primal in self.primals:
            if (position := position_of(primal)) is not None:
                primal.meta["refold_name"] = names[position]

    @property
    def outputs(self) -> list[Any]:
        return self._results[: self._outputs]

    @property
    def gradients(self) -> list[Any]:
        """The gradient of each primal, or None where it has none."""
        return self._results[len(self.outputs) :]

    @property
    def _results(self) -> list[Any]:
        results: Any = self.graph.output_node().args[0]
        return list(results)

    @cached_property
    def views(self) -> set[Node]:
        """Nodes that cost nothing, and so are made anew from their operands wherever needed."""
        found: set[Node] = set()
        for node in self.graph.nodes:
            picks = node.target is operator.getitem
            if node.op == "get_attr" or (node.args[0] in found if picks else is_view(node)):
                found.add(node)
        return found

    @cached_property
    def kernels(self) -> list[Node]:
        """The nodes that do work, those of the forward pass first."""
        calls = (node for node in self.graph.nodes if node.op == "call_function")
        working = [n for n in calls if n not in self.views and n.target is not operator.getitem]
        return sorted(working, key=self.backward.__contains__)

    @cached_property
    def backward(self) -> set[Node]:
        return self.find_backward()

    def find_backward(self) -> set[Node]:
        """The nodes that wait for the backward pass."""
        early = _ancestors(node for node in self.outputs if isinstance(node, Node))
        found = set(self.tangents)
        for node in self.graph.nodes:
            tagged = node.meta.get("partitioner_tag") in BACKWARD_TAGS and node not in early
            # A size is better taken early than from a tensor that is kept for no other reason.
            free = node.op == "get_attr" or node.target is operator.getitem or _is_number(node)
            if not found.isdisjoint(node.all_input_nodes) or (
                tagged and not free and not is_view(node)
            ):
                found.add(node)
        return found

    @cached_property
    def saved_numbers(self) -> list[Node]:
        """Every symbolic size and scalar that backward could need, whatever it recomputes."""
        return [n for n in self.graph.nodes if _is_number(n) and n.users and n not in self.backward]

    @cached_property
    def saved_objects(self) -> list[Node]:
        """What backward needs that is neither tensor nor number, such as a process group."""
        early = (n for n in self.graph.nodes if n not in self.backward and n not in self.views)
        return [n for n in early if is_opaque_node(n) and not self.backward.isdisjoint(n.users)]

    def require_fixed_shapes(self) -> None:
        if not (found := self._first_symbolic()):
            return
        node, tensor = found
        advice = (
            "pass dynamic=False to torch.compile, and mark no dimension as dynamic"
            if any(map(is_symbolic, tensors_in([value_of(x) for x in self.primals])))
            or any(map(_is_number, self.primals))
            else 'its size depends on the data; give it a fixed size, or use memory="sublinear"'
        )
        raise Error(
            f"a memory budget needs fixed shapes, but {name_of(node)!r} has the symbolic shape "
            f"{type_text(tensor)}: {advice}"
        )

    def _first_symbolic(self) -> tuple[Node, torch.Tensor] | None:
        return next(((node, x) for node, x in self._tensors() if is_symbolic(x)), None)

    def _tensors(self) -> Iterator[tuple[Node, torch.Tensor]]:
        return ((node, x) for node in self.graph.nodes for x in tensors_in(value_of(node)))


def is_view(node: Node) -> bool:
    """Compares the storages of the traced tensors, since schemas leave some views undeclared."""
    if not is_builtin(node) or mutated_by(node):
        return False
    results = {storage_of(tensor) for tensor in tensors_in(value_of(node))}
    return bool(results) and results <= {storage_of(tensor) for tensor in operands_of(node)}


def _is_number(node: Node) -> bool:
    return isinstance(value_of(node), torch.SymInt | torch.SymFloat | torch.SymBool)


def _ancestors(nodes: Iterable[Node]) -> set[Node]:
    waiting = list(nodes)
    found = set(waiting)
    while waiting:
        earlier = set(waiting.pop().all_input_nodes) - found
        found |= earlier
        waiting += earlier
    return found
