"""What one thread is recording, and what it has pending.

While anything is pending, a dispatch mode stays at the bottom of the thread's stack of modes. It
sees every write, so that a value can be computed, or its input copied, before that input changes.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from refold.torch import internals
from refold.torch.preparation import Scope
from refold.torch.recording.snapshots import Record, Snapshot


class PendingWrite(NamedTuple):
    """A tensor with data, such as a running mean, whose new value is yet to be computed."""

    tensor: torch.Tensor
    snapshot: Snapshot
    cls: type  # its own. Until the write, it has a subclass that notices any reading.


class ThreadState(threading.local):
    def __init__(self) -> None:
        # What is running
        self.scope: Scope | None = None  # None unless operators are being recorded
        self.module: torch.nn.Module | None = None
        self.is_in_model = False  # and not in one operator on what a model has returned
        self.is_going_back = False
        self.is_passing_by = False  # a prepared model runs as if it were not
        self.spared_types: frozenset[torch.dtype] | None = None  # by a cast that the user wrote
        # What is pending
        self.live: dict[int, Any] = {}  # the handle of each deferred tensor, by the tensor's id
        self.watched: dict[int, dict[int, Any]] = {}  # see `sources`
        self.copied: dict[int, Snapshot] = {}  # see `sources`
        self.written: dict[int, PendingWrite] = {}  # by the address of the tensor's storage
        self.unchecked: list[Record] = []  # those that may have a fault to raise
        self.fresh: list[Any] = []  # the handles whose values were known as they were made
        self.records_since_run = 0
        # In a transaction: what takes back the changes to each tensor or module, by its id.
        self.undo: dict[int, Callable[[], None]] | None = None

    @property
    def needs_mode(self) -> bool:
        return bool(self.scope or self.watched or self.written)


state = ThreadState()


class Hooks:
    """What the modules above this one do on its behalf. They cannot be imported from here."""

    mode: Any  # the dispatch mode
    after_recording: Callable[[], None]  # runs as the outermost recording block ends


def has_mode() -> bool:
    return internals.mode_count() > 0 and internals.mode_at(0) is Hooks.mode


def update_mode() -> None:
    """Adds or removes the dispatch mode, as is needed now. This may not be called by a handler.

    The mode goes below any other, so that the user's `with` blocks go on nesting properly.
    """
    if state.needs_mode != has_mode():
        modes = [internals.pop_mode() for _ in range(internals.mode_count())]
        modes = [mode for mode in modes if mode is not Hooks.mode]
        for mode in reversed([*modes, Hooks.mode] if state.needs_mode else modes):
            internals.push_mode(mode)


@contextmanager
def recording(scope: Scope, is_model: bool = False) -> Iterator[None]:
    """A block whose operators are recorded. Inside another, that one's scope holds."""
    outer, was_in_model = state.scope, state.is_in_model
    state.scope, state.is_in_model = outer or scope, was_in_model or is_model
    try:
        update_mode()
        with internals.below_autograd():
            yield
    finally:
        state.scope, state.is_in_model = outer, was_in_model
        if outer is None:
            Hooks.after_recording()
            update_mode()


@contextmanager
def suspended() -> Iterator[None]:
    """A block of ordinary PyTorch, with gradients off, wherever it is entered."""
    before = state.scope, state.is_in_model, state.is_passing_by
    state.scope, state.is_in_model, state.is_passing_by = None, False, True
    try:
        with internals.ordinary_dispatch(), torch.no_grad():
            yield
    finally:
        state.scope, state.is_in_model, state.is_passing_by = before
