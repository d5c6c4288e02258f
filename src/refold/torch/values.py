"""What tracing recorded of the value of a node."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils._pytree import tree_leaves

UNKNOWN_EXTENT = 1024  # the guess for a size that depends on the data


def value_of(node: Node) -> Any:
    """A fake tensor, a symbolic number, a tuple of those, or None."""
    return node.meta.get("val")


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def operands_of(node: Node) -> list[torch.Tensor]:
    return tensors_in([value_of(operand) for operand in node.all_input_nodes])


def concrete(size: int | torch.SymInt) -> int:
    """For a symbolic size, what it was in the call that was traced."""
    return optimization_hint(size, fallback=UNKNOWN_EXTENT)


def is_symbolic(tensor: torch.Tensor) -> bool:
    sizes = (*tensor.shape, *tensor.stride())
    return any(isinstance(n, torch.SymInt) and not n.node.expr.is_number for n in sizes)


def storage_of(tensor: torch.Tensor) -> Hashable:
    """Equal for a tensor and its views, for as long as they live."""
    return int(tensor.untyped_storage()._cdata)


def storage_bytes(tensor: torch.Tensor) -> int:
    return concrete(tensor.untyped_storage().nbytes())


def own_bytes(tensor: torch.Tensor) -> int:
    """Of the elements that it shows, which for a slice are fewer than its storage holds."""
    return min(concrete(tensor.numel()) * tensor.itemsize, storage_bytes(tensor))


def layout_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that can stand in for each other. Adds no guard on a symbolic size."""
    axes = zip(map(str, tensor.shape), map(str, tensor.stride()), strict=True)
    placed = tuple((size, None if size == "1" else stride) for size, stride in axes)
    return tensor.dtype, tensor.device, placed, tensor.is_conj(), tensor.is_neg()


def type_text(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}[{', '.join(map(str, tensor.shape))}]"
