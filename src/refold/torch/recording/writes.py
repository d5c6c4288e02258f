"""Writes in place. A record changes nothing, so a write gives the tensor's base a new snapshot."""

import torch

from refold.errors import Error
from refold.torch import internals
from refold.torch.preparation import Scope
from refold.torch.recording import pending
from refold.torch.recording.backward import with_history
from refold.torch.recording.deferred import Base, Deferred, apply, deferred, handles
from refold.torch.recording.operations import write_back
from refold.torch.recording.snapshots import RETAINING, Snapshot
from refold.torch.recording.state import state, suspended


def assign(tensor: torch.Tensor, new: Snapshot, scope: Scope, is_tracked: bool) -> None:
    """Writes a value of the same shape into a tensor. Autograd knows of it if it `is_tracked`."""
    handle = handles.get(id(tensor))
    base, views = (handle.base, handle.views) if handle else (Base(None, home=tensor), ())
    old, own = base.current(), handle.current() if handle else None
    if is_tracked and not all(view.is_tracked for view in views):
        if new.requires_grad and not isinstance(base.home, torch.Tensor) and base.count == 1:
            handles[id(tensor)].move_to(Base(new))  # a detached tensor that outlived its original
            return
        if new.requires_grad:
            raise Error("Refold cannot pass a gradient through a write to a detached tensor")
        is_tracked = False
    is_leaf = old.leaf is not None or (old.original is not None and old.original.is_leaf)
    if is_tracked and old.requires_grad and is_leaf:
        raise Error("a leaf that requires grad, or a view of one, is used in an in-place operation")
    if views or (old.requires_grad and not is_tracked):
        learning = old.requires_grad and base.home is None, new.requires_grad
        if is_tracked:
            learning = old.requires_grad, new.requires_grad
        (new,) = apply(write_back(old.layout, views, is_tracked, learning), [old, new], (), scope)
    if base.home is None:
        base.snapshot, base.was_declined = new, False
    else:
        _assign_to_data(base.home, new, scope)
    if handle and is_tracked and own and own.hooks and RETAINING in own.hooks:
        handle.current().add_hook(RETAINING, own.hooks.pop(RETAINING))  # as PyTorch moves it


def _assign_to_data(tensor: torch.Tensor, new: Snapshot, scope: Scope) -> None:
    if new.requires_grad:  # the tensor itself has to join autograd's graph
        value = with_history(new, scope)
        pending.before_write(tensor, always_copies=True)
        with suspended(), torch.enable_grad():
            tensor.copy_(value)
    elif new.holder() is None and state.is_in_model and not tensor.requires_grad:
        pending.write_later(tensor, new)
    else:
        pending.copy_into(tensor, *pending.values_of([new], scope))


def replace(tensor: torch.Tensor, new: Snapshot, scope: Scope, is_tracked: bool) -> None:
    """Does as `assign`, but the new value may have another shape, as with `out=`."""
    if tensor.shape == new.layout.shape:
        assign(tensor, new, scope, is_tracked)
    elif isinstance(tensor, Deferred):
        rebind(tensor, deferred(new, scope))
    else:
        pending.before_write(tensor, always_copies=False)
        with suspended():
            tensor.resize_(new.layout.shape)
        _assign_to_data(tensor, new, scope)


def rebind(tensor: Deferred, other: Deferred) -> None:
    """Makes a deferred tensor another name for what the other is, with its shape and strides."""
    handle, source = handles[id(tensor)], handles[id(other)]
    internals.take_layout(tensor, other)
    handle.move_to(source.base, source.views)
    handle.layout, handle.offset, handle.viewed = source.layout, source.offset, source.viewed
