"""Hands recorded work over to PyTorch, for a gradient that is to be differentiated again."""

from collections.abc import Sequence
from operator import attrgetter

import torch

from refold.errors import Error
from refold.torch.layouts import layout_of
from refold.torch.preparation import Scope
from refold.torch.recording import pending
from refold.torch.recording.operations import AtenOperation
from refold.torch.recording.running import budget_of
from refold.torch.recording.snapshots import PythonCall, Record, Snapshot
from refold.torch.recording.state import suspended

aten = torch.ops.aten


def hand_over(roots: Sequence[Snapshot], scope: Scope) -> list[torch.Tensor]:
    """Computes all that the roots learn from again, under autograd, and returns their tensors.

    Each of those snapshots becomes a source, so what is recorded later still finds its way back.
    Raises BudgetError if a size has no space for what autograd will keep.
    """
    history = _history(roots)
    _require_space(history, scope)
    records = dict.fromkeys(x.record for x in history if x.record and x.record.operation.learns)
    masks = {record: _dropout_mask(record) for record in records if _is_dropout(record)}
    constants = [
        x
        for record in records
        for x, learns in zip(record.inputs, record.operation.learns_from, strict=True)
        if not learns
    ]
    leaves = [x for x in history if x.call is None and x.record not in records]
    needed = [*constants, *leaves, *masks.values()]
    values = dict(zip(needed, pending.values_of(needed, scope), strict=True))

    made: dict[Record | PythonCall, Sequence[torch.Tensor]] = {}
    with suspended(), torch.enable_grad():
        for snapshot in history:
            record, call = snapshot.record, snapshot.call
            if call is not None:
                if call not in made:
                    made[call] = call.eagerly([_original(x) for x in call.inputs])
                tensor = made[call][call.positions[snapshot.serial]]
            elif record is not None and record in records:
                if record not in made:
                    made[record] = _eagerly(record, values, masks.get(record))
                tensor = made[record][snapshot.number]
            else:
                tensor = values[snapshot].requires_grad_()
            _make_source(snapshot, tensor)
    return [_original(root) for root in roots]


def _history(roots: Sequence[Snapshot]) -> list[Snapshot]:
    """Returns the snapshots between the sources and the roots, from the earliest."""
    found, waiting = set[Snapshot](), list(roots)
    while waiting:
        snapshot = waiting.pop()
        if snapshot.is_freed:
            raise Error("an earlier backward pass has freed this graph; give it retain_graph=True")
        if snapshot not in found and snapshot.original is None:
            found.add(snapshot)
            waiting += snapshot.predecessors()
    return sorted(found, key=attrgetter("serial"))


def _require_space(history: Sequence[Snapshot], scope: Scope) -> None:
    made = [x for x in history if not (x.record and x.record.operation.is_view)]
    if made:
        _, ledger = budget_of([scope], made[0].layout.device)
        # Autograd keeps each value, its gradient, and the gradient of that.
        needed = 3 * sum(snapshot.layout.nbytes for snapshot in made)
        ledger.admit({}, needed, "a gradient with create_graph=True, which runs in PyTorch")


def _is_dropout(record: Record) -> bool:
    operation = record.operation
    return isinstance(operation, AtenOperation) and operation.call.op is aten.dropout.default


def _dropout_mask(record: Record) -> Snapshot:
    """Returns what a dropout multiplied its input by, which PyTorch could not draw again."""
    layout, key = record.inputs[0].layout, record.inputs[-1]
    with suspended():
        ones = torch.ones(layout.shape, dtype=layout.dtype, device=layout.device)
    inputs = Snapshot(layout_of(ones), data=ones), key
    again = Record(record.operation, inputs, record.numbers, record.scope, record.module, False)
    return Snapshot(layout, False, again)


def _eagerly(
    record: Record, values: dict[Snapshot, torch.Tensor], mask: Snapshot | None
) -> Sequence[torch.Tensor]:
    pairs = zip(record.inputs, record.operation.learns_from, strict=True)
    inputs = [_original(x) if learns else values[x] for x, learns in pairs]
    if mask is not None:
        return [inputs[0] * values[mask]]
    if record.operation.is_random and record.early is not None:
        raise Error(
            f"create_graph=True needs to draw the random numbers of {record.operation} again, but "
            "a value made from them has been read; ask for the gradient before reading any"
        )
    return record.operation.eagerly(inputs, record.numbers)


def _original(snapshot: Snapshot) -> torch.Tensor:
    assert snapshot.original is not None
    return snapshot.original


def _make_source(snapshot: Snapshot, tensor: torch.Tensor) -> None:
    for hook in (snapshot.hooks or {}).values():
        tensor.register_hook(hook)  # type: ignore[no-untyped-call]
    snapshot.original, snapshot.data, snapshot.layout = tensor, tensor.detach(), layout_of(tensor)
    snapshot.record, snapshot.call, snapshot.hooks, snapshot.version = None, None, None, None
