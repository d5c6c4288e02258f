"""Tensors with data, as the inputs of records. Such a snapshot is a *source*.

A source shares the user's memory, so it is *watched*: `state.watched` has a weak reference to it,
by the address of its storage and then by the id of its tensor.
"""

import weakref
from typing import Any

import torch

from refold.torch import internals
from refold.torch.layouts import layout_of
from refold.torch.memories import in_files
from refold.torch.recording.snapshots import Snapshot
from refold.torch.recording.state import state


class _Watch(weakref.ref[Snapshot]):
    __slots__ = ("address", "key", "table")
    table: dict[int, dict[int, Any]]
    address: int
    key: int


def _stop_watching(watch: Any) -> None:
    group = watch.table.get(watch.address)
    if group is not None and group.get(watch.key) is watch:
        del group[watch.key]
        if not group:
            del watch.table[watch.address]


def address_of(tensor: torch.Tensor) -> int:
    """Returns a number that is the same for all tensors on one storage."""
    storage = tensor.untyped_storage()
    return storage.data_ptr() or -id(storage)


def watch(snapshot: Snapshot) -> None:
    """Notes that the user can write to its data."""
    assert snapshot.data is not None
    snapshot.version = internals.version_of(snapshot.data)
    reference = _Watch(snapshot, _stop_watching)
    reference.table, reference.address = state.watched, address_of(snapshot.data)
    group = state.watched.setdefault(reference.address, {})
    reference.key = id(snapshot.data)
    if (earlier := group.get(reference.key)) is not None and earlier() is not snapshot:
        earlier.key = id(earlier)  # it is still watched, but no longer stands for the tensor
        group[earlier.key] = earlier
    group[reference.key] = reference


def stop_watching(tensor: torch.Tensor) -> list[Snapshot]:
    """Returns the snapshots whose data lie in the tensor's storage."""
    group = state.watched.pop(address_of(tensor), {})
    return [snapshot for watch in list(group.values()) if (snapshot := watch()) is not None]


def source_of(tensor: torch.Tensor) -> Snapshot:
    """Returns the snapshot of a tensor with data. No other view of it may have a pending write."""
    address = address_of(tensor)
    if address in state.written:
        return state.written[address].snapshot
    if (group := state.watched.get(address)) and (reference := group.get(id(tensor))):
        known: Snapshot | None = reference()
        is_same = known is not None and known.requires_grad == tensor.requires_grad
        if known and is_same and known.version == internals.version_of(tensor):
            return known
    if id(tensor) in state.copied:
        return state.copied[id(tensor)]
    snapshot = Snapshot(layout_of(tensor), tensor.requires_grad, data=tensor)
    snapshot.original = tensor
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    snapshot.is_weight = is_parameter or snapshot.requires_grad or tensor.is_meta
    if not is_parameter and _is_foreign(tensor):
        snapshot.data = tensor.detach().clone()
        snapshot.layout = layout_of(snapshot.data)
        state.copied[id(tensor)] = snapshot  # until the recording block ends
    else:
        watch(snapshot)
    return snapshot


def _is_foreign(tensor: torch.Tensor) -> bool:
    """Whether NumPy may share its memory, and so write to it unseen."""
    storage = tensor.untyped_storage()
    if storage.resizable() or not tensor.is_cpu or storage.is_shared():
        return False
    return not in_files([tensor])[0]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a step can read it: it is dense, and its elements are simply what is stored."""
    return tensor.layout is torch.strided and not (
        tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    )
