"""What is recorded: the value of a tensor at one moment, and the call that makes it.

Neither points forwards, so a record is freed with the last tensor that needs it.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from refold.torch.layouts import Layout
from refold.torch.preparation import Scope
from refold.torch.recording.operations import Numbers, Operation

serials = itertools.count()
RETAINING = -1  # the key of the hook that `retain_grad` adds


class Record:
    """One call of an operation, on snapshots and on Python `numbers` that may differ between calls.

    A `serial` tells the order in which records and snapshots were made.
    """

    __slots__ = (
        "early",
        "inputs",
        "is_backward",
        "is_checked",
        "module",
        "numbers",
        "operation",
        "scope",
        "serial",
    )

    def __init__(
        self,
        operation: Operation,
        inputs: Sequence[Snapshot],
        numbers: Numbers,
        scope: Scope,
        module: torch.nn.Module | None,
        is_backward: bool,
    ) -> None:
        self.operation, self.inputs, self.numbers = operation, inputs, numbers
        self.scope = scope
        self.module = module  # the innermost that was running
        self.is_backward = is_backward  # it was made during a backward pass
        self.is_checked = not operation.faults  # none of its faults remains to be looked for
        self.early: Any = None  # the last run that computed it early, and its position in that
        self.serial = next(serials)


class Snapshot:
    """The value of a tensor at one moment. A write in place gives the tensor another.

    It has `data`, or a `record` by which it can be computed, or both. With neither, it is lost.
    `number` says which of the record's results it is.
    """

    __slots__ = (
        "__weakref__",
        "call",
        "data",
        "has_failed",
        "hooks",
        "is_freed",
        "is_weight",
        "layout",
        "leaf",
        "number",
        "original",
        "record",
        "requires_grad",
        "serial",
        "version",
    )

    def __init__(
        self,
        layout: Layout,
        requires_grad: bool = False,
        record: Record | None = None,
        number: int = 0,
        data: torch.Tensor | None = None,
    ) -> None:
        self.layout, self.requires_grad = layout, requires_grad
        self.record, self.number, self.data = record, number, data
        self.serial = next(serials)
        # It is a parameter, or needs a gradient, or is on the meta device. So only a step reads it.
        self.is_weight = False
        self.has_failed = False  # a step for it raised, so no other computes it unless asked to
        self.version: int | None = None  # of its data, if the user can write to that
        # Where its gradient goes, if not through its record:
        self.original: torch.Tensor | None = None  # to this tensor, in autograd's own graph
        self.call: PythonCall | None = None
        self.leaf: Callable[[], Any] | None = None  # a weak reference to what keeps it as `grad`
        self.hooks: OrderedDict[int, Callable[[torch.Tensor], Any]] | None = None
        self.is_freed = False  # a backward pass has let go of its history

    def add_hook(self, key: int, hook: Callable[[torch.Tensor], Any]) -> None:
        """A gradient is retained as all the other hooks have left it."""
        self.hooks = self.hooks if self.hooks is not None else OrderedDict()
        self.hooks[key] = hook
        if RETAINING in self.hooks:
            self.hooks.move_to_end(RETAINING)

    def predecessors(self) -> Sequence[Snapshot]:
        """Returns the snapshots that its gradient goes on to."""
        if self.call is not None:
            return self.call.inputs
        if self.record is None or not self.record.operation.learns:
            return ()
        return list(itertools.compress(self.record.inputs, self.record.operation.learns_from))

    def holder(self) -> Snapshot | None:
        """Returns the snapshot with data of which this is a view, or itself, if there is one."""
        snapshot = self
        while snapshot.data is None:
            if snapshot.record is None or not snapshot.record.operation.is_view:
                return None
            snapshot = snapshot.record.inputs[0]
        return snapshot

    def tensor(self) -> torch.Tensor:
        """Returns its value, given that it has a `holder`. Recording must be suspended."""
        if self.data is not None:
            return self.data
        assert self.record is not None
        given = self.record.inputs[0].tensor()
        try:
            return self.record.operation.eagerly([given], ())[self.number]
        except RuntimeError:  # the data have other strides than the view was made for
            return self.record.operation.eagerly([given.contiguous()], ())[self.number]


class PythonCall:
    """A call whose backward pass is PyTorch's to run: an `autograd.Function`, or an operator that
    no graph can stand for."""

    def __init__(self, inputs: Sequence[Snapshot]) -> None:
        self.inputs = inputs  # those that need a gradient
        self.serial = next(serials)
        self.positions: dict[int, int] = {}  # of each output among all, by its snapshot's serial

    def pull_back(
        self, gradients: Mapping[int, torch.Tensor], retain: bool
    ) -> Sequence[torch.Tensor | None]:
        """Returns the gradient of each input, given those of some outputs by their positions."""
        raise NotImplementedError

    def eagerly(self, inputs: Sequence[torch.Tensor]) -> Sequence[Any]:
        """Makes the call again, under autograd, and returns all its outputs."""
        raise NotImplementedError

    def node(self) -> Any:
        """Returns the node that autograd made for it."""
        raise NotImplementedError
