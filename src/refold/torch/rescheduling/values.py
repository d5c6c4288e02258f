"""What tracing recorded of the value of a node."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from refold.torch.internals import optimization_hint

UNKNOWN_EXTENT = 1024  # the guess for a size that depends on the data


def value_of(node: Node) -> Any:
    """A fake tensor, a symbolic number, a tuple of those, or None."""
    return node.meta.get("val")


def leaves_of(value: Any) -> list[Any]:
    """What nested tuples, lists and dicts hold, in order."""
    leaves: list[Any] = []
    map_aggregate(value, leaves.append)
    return leaves


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor)]


def operands_of(node: Node) -> list[torch.Tensor]:
    return tensors_in([value_of(operand) for operand in node.all_input_nodes])


def concrete(size: int | torch.SymInt) -> int:
    """Returns the value that a symbolic size had in the call that was traced."""
    return optimization_hint(size, fallback=UNKNOWN_EXTENT)


def is_symbolic(tensor: torch.Tensor) -> bool:
    sizes = (*tensor.shape, *tensor.stride())
    return any(isinstance(n, torch.SymInt) and not n.node.expr.is_number for n in sizes)


def storage_of(tensor: torch.Tensor) -> Hashable:
    """Returns a key that is equal for a tensor and its views."""
    return tensor.untyped_storage()


def storage_bytes(tensor: torch.Tensor) -> int:
    return concrete(tensor.untyped_storage().nbytes())


def own_bytes(tensor: torch.Tensor) -> int:
    """Returns the size of the tensor's elements, which for a slice is less than its storage."""
    return min(concrete(tensor.numel()) * tensor.itemsize, storage_bytes(tensor))


def layout_of(tensor: torch.Tensor) -> Hashable:
    """Returns a key that is equal for interchangeable tensors. It adds no guard on a size."""
    axes = zip(map(str, tensor.shape), map(str, tensor.stride()), strict=True)
    placed = tuple((size, None if size == "1" else stride) for size, stride in axes)
    return tensor.dtype, tensor.device, placed, tensor.is_conj(), tensor.is_neg()


def type_text(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}[{', '.join(map(str, tensor.shape))}]"
