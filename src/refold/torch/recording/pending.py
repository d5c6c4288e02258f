"""When recorded arithmetic runs, and what is kept of it.

It runs when a value is needed, or before something that it reads is changed. The same step then
makes the pending writes, looks for faults, and keeps every value that Python still refers to, as
far as the size allows. A value that is not kept can be computed until a large weight changes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from refold.compiler.function import Call
from refold.errors import BudgetError
from refold.torch import internals
from refold.torch.layouts import layout_of
from refold.torch.preparation import Scope
from refold.torch.recording.deferred import Base, Deferred, Handle, handles, settle
from refold.torch.recording.running import Run
from refold.torch.recording.snapshots import Snapshot
from refold.torch.recording.sources import address_of, is_plain, source_of, stop_watching, watch
from refold.torch.recording.state import Hooks, PendingWrite, state, suspended, update_mode
from refold.torch.recording.traces import Lost, needed_records

TINY_BYTES = 2**12  # a value up to this size is always kept
SMALL_BYTES = 2**18  # one up to this size is kept if any plan then fits, and a weight is copied
KEPT_SHARE = 1 / 4  # of a size, which larger values may take if a plan then still fits
MOST_RECORDS = 100_000  # after so many, a recording runs although nothing needs it yet


class Candidate(NamedTuple):
    """A value that Python still refers to, and that is yet to be computed."""

    snapshot: Snapshot
    base: Base


class Chosen(NamedTuple):
    run: Run
    call: Call
    declined: Sequence[Candidate]


def candidates() -> list[Candidate]:
    found: dict[Snapshot, Candidate] = {}
    handle: Handle
    for handle in list(state.live.values()):
        base = handle.base
        if base.home is not None or (base.was_declined and not handle.views):
            continue
        whole, own = base.current(), handle.current()
        if whole.holder() is not None:
            continue
        # Views that share memory need their base. A small one is worth having without it.
        snapshots = [own] if base.count == 1 else [whole]
        if whole.layout.nbytes > SMALL_BYTES >= own.layout.nbytes:
            snapshots.append(own)
        for snapshot in snapshots:
            is_large = snapshot is whole or snapshot.layout.nbytes > SMALL_BYTES
            is_declined = snapshot.has_failed or (base.was_declined and is_large)
            if snapshot.record is not None and snapshot.holder() is None and not is_declined:
                found[snapshot] = Candidate(snapshot, base)
    return list(found.values())


def choose(
    wanted: Sequence[Snapshot], scope: Scope, call_for: Callable[[Run], Call] = Run.choose
) -> Chosen:
    """Finds the step for these values and all else that is due. Raises BudgetError.

    The wanted values come first among the step's. This must be called with recording suspended.
    """
    torch.clear_autocast_cache()  # or its casts of the weights would count as referred to
    required = [*wanted, *[x.snapshot for x in state.written.values()]]
    found = candidates()
    records = [x.snapshot.record for x in found]
    if any(x and x.scope.preparation is not scope.preparation for x in records):
        # Another model's values wait for a step of its own.
        owners = {x.scope.preparation for x in needed_records(required)} | {scope.preparation}
        found = [
            x for x in found if x.snapshot.record and x.snapshot.record.scope.preparation in owners
        ]
    optional = [x for x in found if x.snapshot.layout.nbytes > SMALL_BYTES and not x.base.must_keep]
    size = scope.options.memory
    space = size * KEPT_SHARE if isinstance(size, int) else math.inf
    too_large = []
    for candidate in sorted(optional, key=lambda x: x.snapshot.layout.nbytes):
        space -= candidate.snapshot.layout.nbytes
        if space < 0:
            too_large.append(candidate)

    def without(declined: Sequence[Candidate]) -> Chosen:
        left_out = {x.snapshot for x in declined}
        kept = [x.snapshot for x in found if x.snapshot not in left_out]
        run = Run(list(dict.fromkeys([*required, *kept])), state.unchecked, scope)
        return Chosen(run, call_for(run), declined)

    all_but_numbers = [
        x for x in found if x.snapshot.layout.nbytes > TINY_BYTES and not x.base.must_keep
    ]
    for declined in {len(x): x for x in (too_large, optional)}.values():
        if len(declined) < len(all_but_numbers):
            with suppress(BudgetError):
                return without(declined)
    try:
        return without(all_but_numbers)
    except BudgetError:
        # The caller may try again with a smaller batch, while it still refers to this one's loss.
        for candidate in found if wanted else ():
            candidate.snapshot.has_failed = True
        raise


def accept(chosen: Chosen, results: dict[int, torch.Tensor]) -> None:
    """Takes what a step has computed. This must be called with recording suspended."""
    for position, tensor in results.items():
        snapshot = chosen.run.values[position]
        if snapshot.data is None:
            snapshot.data, snapshot.layout = tensor, layout_of(tensor)
        if not snapshot.requires_grad:
            snapshot.record = None
    for record in state.unchecked:
        record.is_checked = True
    for candidate in chosen.declined:
        candidate.base.was_declined = True
    state.unchecked, state.records_since_run = [], 0
    for write in _take_writes():
        copy_into(write.tensor, write.snapshot.tensor())


def compute(
    wanted: Sequence[Snapshot], scope: Scope, call_for: Callable[[Run], Call] = Run.choose
) -> None:
    """Computes these values, and whatever else is due."""
    wanted = [snapshot for snapshot in wanted if snapshot.holder() is None]
    if not (wanted or state.written or state.unchecked or candidates()):
        return
    with suspended():
        try:
            chosen = choose(wanted, scope, call_for)
            results = chosen.run.execute(chosen.call)
        except Exception:
            discard_effects()  # or they would raise the same again, at some unrelated line
            raise
        accept(chosen, results)


def values_of(snapshots: Sequence[Snapshot], scope: Scope) -> list[torch.Tensor]:
    """Returns tensors with these values, which the user may write to."""
    if any(snapshot.holder() is None for snapshot in snapshots):
        compute(snapshots, scope)
    with suspended():
        for holder in [snapshot.holder() for snapshot in snapshots]:
            if holder is not None and holder.version is None:
                watch(holder)
        return [snapshot.tensor().detach() for snapshot in snapshots]


def compute_effects() -> None:
    """Makes the pending writes, and raises any pending fault."""
    records = [*[x.snapshot.record for x in state.written.values()], *state.unchecked]
    if records:
        assert records[0] is not None
        compute([], records[0].scope)


def compute_if_possible() -> None:
    """Computes the values that Python refers to, if the size has space for any."""
    for candidate in candidates():
        record = candidate.snapshot.record
        if record and candidate.snapshot.holder() is None and not candidate.base.was_declined:
            try:
                compute([], record.scope)
            except (BudgetError, Lost):
                candidate.base.was_declined = True


def before_a_call() -> None:
    """Runs what earlier calls have left, unless a backward pass may yet join it to this one."""
    if not state.records_since_run:
        return
    found = candidates()
    awaits_backward = any(candidate.snapshot.requires_grad for candidate in found)
    if not awaits_backward or state.records_since_run > MOST_RECORDS:
        compute_effects()
        if any(candidate.snapshot.layout.nbytes <= SMALL_BYTES for candidate in found):
            compute_if_possible()


def after_a_call(scope: Scope) -> None:
    """A call that needs no gradient runs as it returns, if there is space for all its outputs."""
    found = [x.snapshot for x in candidates() if x.snapshot.record.scope is scope]  # type: ignore[union-attr]
    if not any(snapshot.requires_grad for snapshot in found):
        size, needed = scope.options.memory, sum(snapshot.layout.nbytes for snapshot in found)
        if not found:
            compute_effects()
        elif needed <= SMALL_BYTES or not isinstance(size, int) or needed <= size * KEPT_SHARE:
            compute([], scope)
        settle_all()
    update_mode()


def discard_effects() -> None:
    _take_writes()
    state.unchecked = []


def settle_all() -> None:
    """Turns every deferred tensor that can be into an ordinary one."""
    if state.live:
        with suspended():
            settle(list(state.live.values()))
            for key, handle in list(state.live.items()):
                snapshot = handle.base.snapshot
                if (
                    snapshot
                    and snapshot.is_freed
                    and snapshot.data is not None
                    and not handle.views
                ):
                    del state.live[key]  # a loss that is kept for a log needs no more looking at


def _after_recording() -> None:
    fresh, state.fresh = state.fresh, []
    state.copied.clear()
    fresh = [handle for handle in fresh if handles.get(id(handle.tensor())) is handle]
    if fresh:
        with suspended():
            settle(fresh)


Hooks.after_recording = _after_recording


# Writes to tensors with data


def before_write(tensor: torch.Tensor, always_copies: bool) -> None:
    """Saves what is pending from a write to this tensor.

    Records get a copy of the old value. For a large weight that would double the memory of a model
    at each update, so unless it `always_copies`, what reads it is computed now or else is lost.
    """
    if address_of(tensor) in state.written:
        compute_effects()
    state.copied.pop(id(tensor), None)
    if state.undo is not None and always_copies and id(tensor) not in state.undo:
        with suspended():
            state.undo[id(tensor)] = partial(copy_into, tensor, tensor.clone())
    if address_of(tensor) not in state.watched:
        return
    is_large = tensor.untyped_storage().nbytes() > SMALL_BYTES
    if is_large and not always_copies:
        compute_effects()
        compute_if_possible()
    has_lost = False
    with suspended():
        for snapshot in stop_watching(tensor):
            if snapshot.data is None:
                continue
            is_parameter = isinstance(snapshot.original, torch.nn.Parameter)
            if is_parameter and snapshot.layout.nbytes > SMALL_BYTES and not always_copies:
                snapshot.data, has_lost = None, True
            else:
                snapshot.data = snapshot.data.detach().clone()
                snapshot.layout, snapshot.version = layout_of(snapshot.data), None
    if has_lost:
        let_go_of_lost_values()


def before_replacing(tensor: torch.Tensor) -> None:
    """Leaves what is pending with the old memory of a tensor that is about to get other memory."""
    with suspended():
        if not is_plain(tensor) or internals.is_wrapper(type(tensor)):
            return
        if address_of(tensor) in state.written:
            compute_effects()
        state.copied.pop(id(tensor), None)
        for snapshot in stop_watching(tensor):
            if snapshot.data is not None:
                snapshot.data = snapshot.data.detach()
                watch(snapshot)


def after_an_update(weights: Sequence[torch.Tensor]) -> None:
    """Notes that a step has overwritten these weights, so that nothing reads them as they were."""
    with suspended():
        for weight in weights:
            for snapshot in stop_watching(weight):
                snapshot.data = None
    let_go_of_lost_values()
    settle_all()


def let_go_of_lost_values() -> None:
    """Frees the records of each value that can no longer be computed."""
    for handle in list(state.live.values()):
        for snapshot in (handle.base.snapshot, handle.viewed[1] if handle.viewed else None):
            if snapshot is not None and snapshot.data is None and snapshot.record is not None:
                try:
                    needed_records([snapshot])
                except Lost:
                    snapshot.record = None


def copy_into(tensor: torch.Tensor, value: torch.Tensor) -> None:
    before_write(tensor, always_copies=True)
    with suspended():
        tensor.detach().copy_(value)


def write_later(tensor: torch.Tensor, snapshot: Snapshot) -> None:
    """Gives a tensor with data a value that is yet to be computed."""
    earlier = state.written.get(address_of(tensor))
    cls = earlier.cls if earlier else type(tensor)
    state.written[address_of(tensor)] = PendingWrite(tensor, snapshot, cls)
    tensor.__class__ = _awaiting(cls)


def _take_writes() -> list[PendingWrite]:
    writes, state.written = list(state.written.values()), {}
    for write in writes:
        write.tensor.__class__ = write.cls
    return writes


_LAYOUT_GETTERS = {getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device")}


@cache
def _awaiting(cls: type) -> type:
    """Returns a subclass that makes the pending writes before anything is done with the tensor. No
    dispatch mode would see `tolist`, or `torch.save`."""

    def handler(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_ours = state.scope is not None or state.is_passing_by
        if not is_ours and func not in _LAYOUT_GETTERS and state.written:
            with internals.without_subclass_handlers():
                compute_effects()
            return func(*args, **kwargs or {})
        with internals.without_subclass_handlers():
            return func(*args, **kwargs or {})

    return type(cls.__name__, (cls,), {"__torch_function__": classmethod(handler)})


def snapshot_of(tensor: torch.Tensor) -> Snapshot:
    """Returns the value that any tensor has now."""
    if isinstance(tensor, Deferred):
        return handles[id(tensor)].current()
    write = state.written.get(address_of(tensor)) if state.written else None
    if write is not None and write.tensor is not tensor:  # it is another view of the same memory
        compute_effects()
    return source_of(tensor)


def current(tensor: torch.Tensor) -> Snapshot:
    """Does as `snapshot_of`, for callers other than the dispatch mode's handler."""
    handle = handles.get(id(tensor))
    if handle is not None and handle.base.home is None:
        return handle.current()
    with internals.without_subclass_handlers(), internals.without_dispatch():
        return snapshot_of(tensor)


@contextmanager
def transaction(always_undoes: bool = False) -> Iterator[None]:
    """A block whose recorded code leaves every tensor and module as it was, if it raises."""
    compute_effects()
    outer, state.undo = state.undo, {}
    undo, has_failed = state.undo, True
    earlier = {candidate.snapshot for candidate in candidates()}
    try:
        yield
        has_failed = False
    finally:
        state.undo = outer
        if has_failed or always_undoes:
            discard_effects()
            # A traceback may still refer to the block's values, but no later step should have them.
            for candidate in candidates():
                candidate.snapshot.has_failed |= candidate.snapshot not in earlier
            for take_back in reversed(undo.values()):
                take_back()
