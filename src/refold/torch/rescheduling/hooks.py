"""Keeps the saved tensors right under saved-tensor hooks, such as those of a checkpoint.

Hooks bring two dangers. Autograd no longer notices a saved tensor that is changed in place, and a
plan may save an input or an output that eager PyTorch would not. And a checkpoint runs the forward
pass again, when another plan may be the one that fits, yet insists on saved tensors of the same
number and shapes.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from refold.torch import internals


class _Stamp:
    """The version at which a tensor was saved. It does not keep the tensor's memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage = weakref.ref(tensor.untyped_storage())
        self._version = internals.version_of(tensor)

    def checked(self, tensor: Tensor) -> Tensor:
        """Raises as autograd does if the tensor has been written since. A copy cannot have been."""
        is_original = tensor.untyped_storage() is self._storage()
        if is_original and internals.version_of(tensor) > self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(tensor.shape)}, which a graph "
                "compiled by Refold saved for its backward pass"
            )
        return tensor


@contextmanager
def checking_versions() -> Iterator[None]:
    """Adds autograd's check for changes in place to whichever hooks the user has set."""
    hooks = internals.saved_tensor_hooks()
    if hooks is None or internals.is_in_a_checkpoint():  # where `bundle` does the checking
        yield
        return
    pack, unpack = hooks

    def pack_with_stamp(tensor: Tensor) -> tuple[Any, _Stamp]:
        return pack(tensor), _Stamp(tensor)

    def unpack_and_check(packed: tuple[Any, _Stamp]) -> Tensor:
        contents, stamp = packed
        return stamp.checked(unpack(contents))

    with torch.autograd.graph.saved_tensors_hooks(pack_with_stamp, unpack_and_check):
        yield


# By the storage of a bundle, which is all of it that is sure to come back from autograd unchanged.
_contents: "weakref.WeakKeyDictionary[object, list[tuple[Tensor, _Stamp]]]"
_contents = weakref.WeakKeyDictionary()


def bundle(saved: Sequence[Tensor]) -> Tensor:
    """Returns one empty tensor that keeps all of these alive, for a checkpoint to save.

    It looks the same under every plan. The checkpoint drops the bundle of the first call, and gives
    the backward pass that of the recomputation.
    """
    handle = torch.empty(0, device="cpu")
    # An output is detached, or it would come to hold the autograd node that holds the bundle.
    _contents[handle.untyped_storage()] = [(x.detach(), _Stamp(x)) for x in saved]
    return handle


def unbundle(first: Tensor) -> list[Tensor]:
    """Returns the tensors that a bundle stands for, or `[first]` if it is no bundle."""
    storage = first.untyped_storage()
    if storage not in _contents:
        return [first]
    # Unless backward may run again, the bundle lets go, so each tensor is freed at its last use.
    contents = _contents[storage] if internals.retains_graph() else _contents.pop(storage)
    return [stamp.checked(tensor) for tensor, stamp in contents]
