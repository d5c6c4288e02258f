"""The structure of the records that some values need, apart from any tensor.

A value in a trace is named by a *reference*: -1 for the first input, -2 for the second, and 0, 1,
... for the results of the calls in order.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import torch

from refold.errors import Error
from refold.extents.analysis import Analysis, Sizing
from refold.extents.outlines import Outline
from refold.ir.types import Shape
from refold.torch import memories
from refold.torch.faults import Fault
from refold.torch.layouts import Layout
from refold.torch.recording.operations import (
    BackwardOperation,
    Numbers,
    Operation,
    backward_operation,
)
from refold.torch.recording.snapshots import Record, Snapshot

_SEED = backward_operation("seed")


class Lost(Error):
    """A value can no longer be computed."""

    def __init__(self) -> None:
        super().__init__(
            "this needs a value that Refold did not keep, and a weight that it is computed from "
            "has been modified by an inplace operation since. Read it, or call backward, before "
            "the optimizer's step; or name the output in prepare's `keep`, or allow more memory"
        )


class Gathered(NamedTuple):
    """The records that some values need, in order, and the snapshots with data that those read."""

    inputs: list[Snapshot]
    records: list[Record]
    key: Hashable  # equal for records of the same structure, whatever their numbers
    references: list[tuple[int, ...]]  # of each record's inputs
    results: tuple[int, ...]


def needed_records(values: Iterable[Snapshot], records: Iterable[Record] = ()) -> set[Record]:
    """Finds the records that compute these values, and those that any gradient passes through."""
    found, differentiated = set(records), set[Record]()
    pending = [*values, *[x for record in found for x in record.inputs]]
    histories: list[Snapshot] = []
    while pending or histories:
        if histories:
            record = histories.pop().record
            if record is None or record in differentiated or not record.operation.learns:
                continue
            differentiated.add(record)
            pairs = zip(record.inputs, record.operation.learns_from, strict=True)
            histories += [x for x, learns in pairs if learns]
        else:
            snapshot = pending.pop()
            if snapshot.data is not None:
                continue
            if (record := snapshot.record) is None:
                raise Lost
        if record not in found:
            found.add(record)
            pending += record.inputs
            if record.operation is _SEED:
                histories.append(record.inputs[1])
    return found


def gather(values: Sequence[Snapshot], records: Iterable[Record] = ()) -> Gathered:
    ordered = sorted(needed_records(values, records), key=attrgetter("serial"))
    firsts: dict[Record | None, int] = {}  # the reference of each record's first result
    inputs: dict[Snapshot, int] = {}

    def references_of(snapshots: Sequence[Snapshot]) -> tuple[int, ...]:
        found = []
        for snapshot in snapshots:
            if (first := firsts.get(snapshot.record)) is not None:
                found.append(first + snapshot.number)
            else:
                found.append(inputs.setdefault(snapshot, -1 - len(inputs)))
        return tuple(found)

    references, count = [], 0
    for record in ordered:
        references.append(references_of(record.inputs))
        firsts[record] = count
        count += len(record.operation.results)
    results = references_of(values)
    key = (
        tuple([(x.layout, x.requires_grad, x.is_weight) for x in inputs]),
        tuple([(x.operation, x.is_backward, x.is_checked) for x in ordered]),
        tuple(references),
        results,
    )
    return Gathered(list(inputs), ordered, key, references, results)


class Input(NamedTuple):
    name: str
    layout: Layout
    requires_grad: bool = False
    is_weight: bool = False
    sizing: Sizing = Sizing.UNKNOWN


class TracedCall(NamedTuple):
    operation: Operation
    inputs: tuple[int, ...]
    numbers: Numbers
    name: str  # of the module that made it
    is_backward: bool
    is_checked: bool

    @property
    def role(self) -> str | None:
        """What it does in the chain of a backward pass, if it is part of one."""
        return self.operation.role if isinstance(self.operation, BackwardOperation) else None


class Pause(NamedTuple):
    """How many of a trace's inputs, calls and results belong to its forward pass."""

    inputs: int
    calls: int
    results: int


@dataclass(frozen=True, eq=False)
class Trace:
    """All that decides a step. With a `pause`, that runs as a forward pass and a backward pass."""

    inputs: tuple[Input, ...]
    calls: tuple[TracedCall, ...]
    results: tuple[int, ...]
    device: torch.device
    pause: Pause | None = None

    @cached_property
    def has_backward(self) -> bool:
        return any(call.operation is _SEED for call in self.calls)

    @cached_property
    def faults(self) -> list[Fault]:
        """The faults that a step looks for, which it reports by their numbers from 1."""
        return [x for call in self.calls if not call.is_checked for x in call.operation.faults]

    @cached_property
    def firsts(self) -> list[int]:
        """The reference of each call's first result, and then the number of all results."""
        firsts = [0]
        for call in self.calls:
            firsts.append(firsts[-1] + len(call.operation.results))
        return firsts

    @cached_property
    def layouts(self) -> list[Layout]:
        """The layout of each value, which its reference indexes."""
        made = [y.layout for call in self.calls for y in call.operation.results]
        return [*made, *[x.layout for x in reversed(self.inputs)]]

    # As a program whose sizes may vary

    @property
    def computes_padding(self) -> bool:
        return memories.is_gpu(self.device)

    @property
    def data_shapes(self) -> list[Shape]:
        return [tuple(x.layout.shape) for x in self.inputs if x.sizing is Sizing.DATA]

    @property
    def item_sizes(self) -> dict[int, int]:
        references = [*range(-len(self.inputs), 0), *self.results]
        return {x: self.layouts[x].stored.dtype.itemsize for x in references}

    def _halves(self) -> list[tuple[range, range]]:
        """Returns the positions of its inputs and its calls: before the pause, and after it."""
        inputs, calls = range(len(self.inputs)), range(len(self.calls))
        if (pause := self.pause) is None:
            return [(inputs, calls)]
        early = inputs[: pause.inputs], calls[: pause.calls]
        return [early, (inputs[pause.inputs :], calls[pause.calls :])]

    @cached_property
    def outline(self) -> Outline:
        """That of a trace with a pause starts with that of its forward pass."""
        parts = []
        for inputs, calls in self._halves():
            parts.append(Outline.of_shapes(self.inputs[at].layout.working.shape for at in inputs))
            for call in self.calls[calls.start : calls.stop]:
                if not isinstance(call.operation, BackwardOperation):
                    parts.append(call.operation.lowered(call.numbers).outline)
        connections = (
            tuple([(x.layout.form, x.requires_grad, x.is_weight) for x in self.inputs]),
            tuple([(x.operation.form, x.inputs, x.is_backward, x.is_checked) for x in self.calls]),
            tuple([(reference, self.layouts[reference].form) for reference in self.results]),
            self.device,
            self.pause,
        )
        return Outline.joined(parts, connections)

    def describe(self, analysis: Analysis) -> None:
        for number, (inputs, calls) in enumerate(self._halves()):
            if number:
                analysis.add_pause()
            for at in inputs:
                given = self.inputs[at]
                analysis.add_input(-1 - at, given.layout.working.shape, given.sizing)
            for at in calls:
                call, made = self.calls[at], range(*self.firsts[at : at + 2])
                if call.role is None:
                    graph = call.operation.lowered(call.numbers).graph
                    analysis.add_graph(at, graph, call.inputs, made)
                    continue
                gradients = call.inputs[2:] if call.role == "seed" else made[1:]
                for gradient, value in zip(gradients, call.inputs[1:], strict=False):
                    analysis.add_alike(gradient, value)

    def text(self) -> str:
        """Describes it so that equal traces read alike, in any process."""
        numbers: dict[Operation, int] = {}
        calls = [(numbers.setdefault(x.operation, len(numbers)), *x[1:]) for x in self.calls]
        return repr(
            (torch.__version__, list(numbers), self.inputs, calls, self.results, self.pause)
        )


def joined(
    early: Trace, late: Trace, shared_inputs: Mapping[int, int], shared_calls: Mapping[int, int]
) -> Trace:
    """Returns one trace that computes `early`, pauses, and then computes the rest of `late`.

    The mappings lead from positions in `late` to those in `early` that are the same. The other
    inputs of `late` follow those of `early`, in order.
    """
    inputs, calls, count = list(early.inputs), list(early.calls), early.firsts[-1]
    new: dict[int, int] = {}
    for position, given in enumerate(late.inputs):
        if position not in shared_inputs:
            inputs.append(given)
        new[-1 - position] = -1 - shared_inputs.get(position, len(inputs) - 1)
    for position, call in enumerate(late.calls):
        size = len(call.operation.results)
        if position in shared_calls:
            first = early.firsts[shared_calls[position]]
        else:
            calls.append(call._replace(inputs=tuple(new[x] for x in call.inputs)))
            first, count = count, count + size
        new.update({late.firsts[position] + number: first + number for number in range(size)})
    results = *early.results, *[new[x] for x in late.results]
    pause = Pause(len(early.inputs), len(early.calls), len(early.results))
    return Trace(tuple(inputs), tuple(calls), results, late.device, pause)
