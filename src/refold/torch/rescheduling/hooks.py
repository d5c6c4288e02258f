"""Keeps the saved tensors right under saved-tensor hooks, such as `torch.utils.checkpoint`'s.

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
    """A tensor's version, PyTorch's count of its writes in place, at the time that it was saved.
    The stamp does not keep the tensor's memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage = weakref.ref(tensor.untyped_storage())
        self._version = internals.version_of(tensor)

    def checked(self, tensor: Tensor) -> Tensor:
        """Returns the tensor, or raises as autograd does if it has been written since it was saved.

        If a hook gives back a copy, in another storage, it is not checked: writes cannot reach it.
        """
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


# The tensors in each bundle. The key is the bundle's storage, since autograd may give the bundle
# back as another tensor object.
_contents: "weakref.WeakKeyDictionary[object, list[tuple[Tensor, _Stamp]]]"
_contents = weakref.WeakKeyDictionary()


def bundle(saved: Sequence[Tensor]) -> Tensor:
    """Returns a *bundle*: one empty tensor that keeps all of these alive, for a checkpoint to save.

    It looks the same under every plan. The checkpoint drops the bundle of the first call, and gives
    the backward pass that of the recomputation.
    """
    handle = torch.empty(0, device="cpu")
    # An output is detached, or it would come to hold the autograd node that holds the bundle.
    _contents[handle.untyped_storage()] = [(x.detach(), _Stamp(x)) for x in saved]
    return handle


def unbundle(first: Tensor) -> list[Tensor]:
    """Given the first tensor that autograd saved, returns the tensors that it stands for if it is a
    bundle, and otherwise `[first]`."""
    storage = first.untyped_storage()
    if storage not in _contents:
        return [first]
    # Unless backward may run again, the bundle lets go, so each tensor is freed at its last use.
    contents = _contents[storage] if internals.retains_graph() else _contents.pop(storage)
    return [stamp.checked(tensor) for tensor, stamp in contents]
