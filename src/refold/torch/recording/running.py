"""Finds the compiled step for some records, and runs it on their tensors.

A value that is read before `backward` would cost a second forward pass. So a structure remembers
the backward pass that followed it last time. The next time, the two run as one step that pauses
between them, and its second half is used if that same backward pass does come.
"""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import torch

from refold.compiler.driver import DeferredStep
from refold.compiler.function import Call
from refold.compiler.ledger import Ledger
from refold.errors import BudgetError, Error
from refold.ir.step import Arguments, Results, Role, Step
from refold.ir.types import TensorType, inverse
from refold.runtime.device_array import upload
from refold.settings import Options
from refold.support import mappings
from refold.support.recent import Recent
from refold.torch import internals, memories
from refold.torch.layouts import CPU, Layout, layout_of
from refold.torch.memories import empty, footprint_of, gradient_bytes, in_order, shared
from refold.torch.plans import stops_at_the_plan
from refold.torch.preparation import Preparation, Scope
from refold.torch.recording.accumulation import Accumulating
from refold.torch.recording.lowering import Lowering, gradient_key
from refold.torch.recording.operations import AtenOperation, Numbers
from refold.torch.recording.snapshots import Record, Snapshot
from refold.torch.recording.traces import Gathered, Input, Trace, TracedCall, gather, joined

MOST_STANDING = 16  # elements of a tensor that has a lasting place on a GPU
MOST_DOUBLED = 1 / 16  # of a size, that new gradients may take beside those they are added to
NONE: Mapping[Any, Any] = MappingProxyType({})

_finding = threading.Lock()


class Ending(Protocol):
    """Adds to a step, as an optimizer does. As a cache key, it needs `__eq__` and a stable repr."""

    def __call__(self, lowering: Lowering) -> Step: ...


@dataclass(frozen=True)
class _Definition:
    trace: Trace
    mapped: tuple[int, ...]  # the inputs that lie in files
    ending: Ending | None = None

    def step(self) -> DeferredStep:
        return DeferredStep((self.trace.text(), self.mapped, self.ending), self._built)

    def _built(self) -> Step:
        lowering = Lowering(self.trace)
        lowering.step = lowering.step.with_role(Role.MAPPED, set(self.mapped))
        return self.ending(lowering) if self.ending else lowering.step


class _Sequel(NamedTuple):
    """A trace with a backward pass, and what it shared with one that ran before it."""

    early: Trace
    late: Trace
    inputs: tuple[tuple[int, int], ...]  # positions in the late trace, and in the early one
    calls: tuple[tuple[int, int], ...]


class Updating(NamedTuple):
    """What a step that ends in an optimizer's update takes beside its inputs."""

    gradient_count: int = 0  # of its first values, which it uses up
    states: Sequence[torch.Tensor] = ()
    settings: Sequence[torch.Tensor] = ()


class Structure:
    """What is known about the records of one outline. Only their Python numbers can differ."""

    def __init__(self, gathered: Gathered, preparations: Iterable[Preparation]) -> None:
        names: dict[int, str] = {}
        for model in [preparation.model for preparation in preparations]:
            named = itertools.chain(model.named_buffers(), model.named_parameters())
            names |= {id(x): name for name, x in (*named, *model.named_modules())}
            names[id(model)] = type(model).__name__
        self._inputs = [
            Input(names.get(id(x.original), "input"), x.layout, x.requires_grad, x.is_weight)
            for x in gathered.inputs
        ]
        self._calls = [
            TracedCall(
                x.operation,
                inputs,
                (),
                names.get(id(x.module), "loss"),
                x.is_backward,
                x.is_checked,
            )
            for x, inputs in zip(gathered.records, gathered.references, strict=True)
        ]
        self._results = gathered.results
        self._numbered = [at for at, record in enumerate(gathered.records) if record.numbers]
        self._first_numbers = {at: repr(gathered.records[at].numbers) for at in self._numbered}
        self._varying: set[int] = set()  # the calls whose numbers are inputs
        self._traces: Recent[Trace] = Recent()
        self.has_paged = False  # one of its steps has read weights from their files
        self.sequel: _Sequel | None = None  # what followed it last time
        self.paused: Trace | None = None  # both as one, if the sequel is expected again

    def trace_for(self, records: Sequence[Record]) -> tuple[Trace, list[torch.Tensor]]:
        """Returns the trace, and its further inputs: the numbers that have been seen to change."""
        fixed: dict[int, Numbers] = {}
        tensors = []
        for at in self._numbered:
            numbers, operation = records[at].numbers, records[at].operation
            assert isinstance(operation, AtenOperation)
            has_changed = at not in self._varying and repr(numbers) != self._first_numbers[at]
            if has_changed and operation.with_numbers_as_inputs:
                self._varying.add(at)
            if at in self._varying:
                tensors += [torch.tensor(x, dtype=operation.number_type) for x in numbers]
            else:
                fixed[at] = numbers
        return self._traces.get(repr(fixed), lambda: self._trace(fixed, records, tensors)), tensors

    def _trace(
        self, fixed: dict[int, Numbers], records: Sequence[Record], tensors: Sequence[torch.Tensor]
    ) -> Trace:
        inputs = (*self._inputs, *[Input("number", layout_of(x)) for x in tensors])
        calls, references = list(self._calls), itertools.count(-1 - len(self._inputs), -1)
        for at in self._numbered:
            if at in fixed:
                calls[at] = calls[at]._replace(numbers=fixed[at])
            else:
                further = itertools.islice(references, len(records[at].numbers))
                calls[at] = calls[at]._replace(inputs=(*calls[at].inputs, *further), numbers=None)
        made = [y.layout.device for call in calls for y in call.operation.results]
        devices = {*made, *[x.layout.device for x in inputs]} - {CPU}
        if len(devices) > 1:
            raise Error(f"a step runs on one device, not on {', '.join(sorted(map(str, devices)))}")
        return Trace(inputs, tuple(calls), self._results, devices.pop() if devices else CPU)

    def note_sequel(self, sequel: _Sequel) -> None:
        """A wrong guess costs time, so after one it waits until a sequel comes twice in a row."""
        if self.sequel not in (None, sequel):
            self.paused = None
        elif self.paused is None:
            self.paused = joined(sequel.early, sequel.late, dict(sequel.inputs), dict(sequel.calls))
        self.sequel = sequel


class _EarlyRun:
    """A step that computed records before their backward pass. It is freed with them."""

    def __init__(self, run: Run) -> None:
        self.structure, self.trace, self.inputs = run.structure, run.trace, run.inputs
        self.numbers = run.numbers
        self.expected: _Sequel | None = None
        self.call: Call | None = None  # which has paused, if a sequel is expected
        self.outputs: list[torch.Tensor] = []
        self.versions: list[int] = []


class Run:
    """The step that computes some values and looks for the faults of some records."""

    def __init__(self, values: Sequence[Snapshot], records: Iterable[Record], scope: Scope) -> None:
        gathered = gather(values, records)
        self.values, self.inputs, self.records = values, gathered.inputs, gathered.records
        self._scopes = list(dict.fromkeys([x.scope for x in self.records])) or [scope]
        self._preparations = list(dict.fromkeys(x.preparation for x in self._scopes))
        with _finding:
            self.structure: Structure = self._preparations[0].structures.get(
                gathered.outline, lambda: Structure(gathered, self._preparations)
            )
            self.trace, self.numbers = self.structure.trace_for(self.records)
        self.options, self.ledger = budget_of(self._scopes, self.trace.device)
        self._tensors = _tensors_of(self.inputs, self.numbers)
        self._early: _EarlyRun | None = None  # whose paused call this one completes
        self._is_pausing = False
        self._accumulators: dict[int, torch.Tensor] = {}  # by the position of a value
        self.is_half_done = False  # it failed after it had begun to change weights

    # Choosing the call

    def choose(
        self, ending: Ending | None = None, accumulators: Mapping[Snapshot, torch.Tensor] = NONE
    ) -> Call:
        """Returns the call that fits beside the gradients of earlier steps. Raises BudgetError.

        If memory is short, it adds values to their `accumulators` and does not return them.
        """
        weights = [x.original for x in self.inputs if x.original is not None and x.requires_grad]
        reserved = sum(scope.reserved for scope in self._scopes)
        if not stops_at_the_plan():  # which is for a step that starts without gradients
            reserved += gradient_bytes(weights)
        if self.trace.has_backward and (early := self._note_early_run(may_resume=not ending)):
            assert early.call is not None
            self._early, early.call.reserved = early, reserved
            return early.call
        sequel, paused = self.structure.sequel, self.structure.paused
        if paused and sequel and sequel.early is self.trace and self._precedes_a_backward_pass:
            try:
                call, self._is_pausing = self._call(paused, None, reserved), True
            except BudgetError:
                pass  # the two may fit one after the other
            else:
                return call
        # Accumulating takes a step of its own, which is worth compiling only to save much memory.
        saved = sum(x.nbytes for x in accumulators.values())
        if saved <= self.ledger.size * MOST_DOUBLED:
            try:
                return self._call(self.trace, ending, reserved)
            except BudgetError:
                if not saved:
                    raise
        positions = {snapshot: at for at, snapshot in enumerate(self.values)}
        self._accumulators = {positions[x]: grad for x, grad in accumulators.items()}
        return self._call(self.trace, Accumulating(tuple(self._accumulators)), reserved - saved)

    def _call(self, trace: Trace, ending: Ending | None, reserved: int) -> Call:
        function, mapped, arrays = self._preparations[0].function, self._mapped, None
        if self.ledger.has_size:
            paged = set(mapped)
            resident = [at for at in range(len(self.inputs)) if at not in paged]
            arrays = footprint_of(self._tensors[at] for at in resident)
            weights = [
                x for at in resident if isinstance(x := self._tensors[at], torch.nn.Parameter)
            ]
            if weights:
                function.keep_between_calls(self.ledger, footprint_of(weights))
        definition = _Definition(trace, mapped, ending)
        variant = function.variant(definition, lambda: definition)
        return Call(variant, self.options, self.ledger, arrays, reserved)

    @cached_property
    def _mapped(self) -> tuple[int, ...]:
        if not self.ledger.has_size:
            return ()
        frozen = [at for at, snapshot in enumerate(self.inputs) if not snapshot.requires_grad]
        in_files = memories.in_files([self._tensors[at] for at in frozen])
        return tuple(itertools.compress(frozen, in_files))

    @cached_property
    def _precedes_a_backward_pass(self) -> bool:
        """Whether a gradient may yet pass through its records, and through none of its inputs."""
        if self.trace.has_backward or not any(x.operation.learns for x in self.records):
            return False
        return not any(x.record is not None and x.record.operation.learns for x in self.inputs)

    def _note_early_run(self, may_resume: bool) -> _EarlyRun | None:
        """Tells the run that computed most of these records what has followed it. Returns that run
        if it has paused for just this backward pass."""
        counts = Counter(record.early[0] for record in self.records if record.early)
        if not counts:
            return None
        early: _EarlyRun = counts.most_common(1)[0][0]
        positions = {snapshot: at for at, snapshot in enumerate(early.inputs)}
        inputs = [(at, positions[x]) for at, x in enumerate(self.inputs) if x in positions]
        marks = [(at, record.early) for at, record in enumerate(self.records) if record.early]
        calls = [(at, position) for at, (run, position) in marks if run is early]
        sequel = _Sequel(early.trace, self.trace, tuple(inputs), tuple(calls))
        is_intact = all(snapshot.data is not None for snapshot in early.inputs)
        if may_resume and is_intact and early.call and early.expected == sequel:
            return early
        if may_resume:
            early.structure.note_sequel(sequel)
        for run in counts:  # their arenas are of no more use
            if run.call:
                run.call.close()
                run.call, run.outputs = None, []
        return None

    # Running

    def execute(self, call: Call, updating: Updating | None = None) -> dict[int, torch.Tensor]:
        """Runs the step, and returns the values by their positions."""
        if any(x.is_meta for x in self._tensors):
            raise Error("a model on the meta device can be planned, but not run")
        call.compile()
        if call.plan.paged_bytes and not self.structure.has_paged:
            self.structure.has_paged = True
            mappings.page_out(list(footprint_of(self._tensors[at] for at in self._mapped).items()))
        learnt = (x.original for x in self.inputs if x.requires_grad and x.is_weight)
        witness = next(learnt, None) if self.trace.has_backward else None
        for preparation in self._preparations:
            preparation.note_plan(call.plan, witness)
        try:
            for snapshot in self.values:
                snapshot.has_failed = True  # until the end
            if self._early:
                made = self._resume(call, self._early)
            elif self._is_pausing:
                made = self._pause(call)
            else:
                made = self._run_through(call, updating or Updating())
        finally:
            self.is_half_done = call.is_half_done
            if not self._is_pausing:
                call.close()
        if self.trace.faults and (number := int(made.pop(len(self.values)))):
            fault = self.trace.faults[number - 1]
            raise fault.kind(fault.message)
        for snapshot in self.values:
            snapshot.has_failed = False
        layouts = [self.trace.layouts[reference] for reference in self.trace.results]
        return {at: _arranged(stored, layouts[at]) for at, stored in made.items()}

    def _run_through(self, call: Call, updating: Updating) -> dict[int, torch.Tensor]:
        slots = call.signature
        own = [*updating.states, *updating.settings]
        first = gradient_key(self.trace, 0)
        added = {first + at: in_order(x) for at, x in self._accumulators.items()}
        views = Arguments([in_order(x) for x in self._tensors], accumulators=added, optimizer=own)
        arguments = self._placed(views, call)
        results = slots.results.map(lambda slot: empty(slot.type, self.trace.device))
        call.run(arguments.map(shared), results.map(shared))
        written = set(slots.writes)
        for home, (view, used) in enumerate(zip(views, arguments, strict=True)):
            if home in written:
                if used is not view:
                    view.copy_(used)
                torch.autograd.graph.increment_version(view)
        if self._precedes_a_backward_pass:
            self._mark_records()
        made = {key - first: x for key, x in results.gradients.items()}
        taken = {*made, *self._accumulators}
        free = (at for at in itertools.count(updating.gradient_count) if at not in taken)
        return made | dict(zip(free, results.outputs, strict=False))

    def _pause(self, call: Call) -> dict[int, torch.Tensor]:
        slots, device = call.signature, self.trace.device
        # Memory that is never touched costs nothing, and these only hold their places.
        late = {at: empty(slot.type, device) for at, slot in slots.arguments.seeds.items()}
        arguments = self._placed(Arguments([in_order(x) for x in self._tensors], seeds=late), call)
        results = slots.results.map(lambda slot: empty(slot.type, device))
        call.forward(arguments.map(shared), results.map(shared))
        early = self._mark_records()
        early.call, early.expected = call, self.structure.sequel
        early.outputs = list(results.outputs)
        early.versions = list(map(internals.version_of, early.outputs))
        return dict(enumerate(early.outputs))

    def _resume(self, call: Call, early: _EarlyRun) -> dict[int, torch.Tensor]:
        assert early.expected is not None
        shared_inputs, outputs = dict(early.expected.inputs), early.outputs
        if early.versions != list(map(internals.version_of, outputs)):
            call.forget_forward()
            outputs = list(map(torch.empty_like, outputs))  # the user has changed the first ones
        early.call, early.outputs = None, []
        late = [in_order(x) for at, x in enumerate(self._tensors) if at not in shared_inputs]
        first = [in_order(x) for x in _tensors_of(early.inputs, early.numbers)]
        arguments = self._placed(Arguments(first, seeds=dict(enumerate(late))), call)
        slots = call.signature.results.gradients
        gradients = {key: empty(slot.type, self.trace.device) for key, slot in slots.items()}
        call.backward(arguments.map(shared), Results(outputs, gradients=gradients).map(shared))
        return dict(enumerate(gradients.values()))

    def _mark_records(self) -> _EarlyRun:
        early = _EarlyRun(self)
        for position, record in enumerate(self.records):
            record.early = early, position
        return early

    def _placed(self, views: Arguments[torch.Tensor], call: Call) -> Arguments[torch.Tensor]:
        """Makes each tensor contiguous, and on the step's device. A few numbers from the CPU go
        where they went the last time, so that a GPU's recording of the step still serves."""
        device, places = self.trace.device, itertools.count()
        if not memories.is_gpu(device):
            return views.map(torch.Tensor.contiguous)

        @cache
        def place(view: torch.Tensor) -> torch.Tensor:
            if not view.is_cpu or view.numel() > MOST_STANDING:
                return view.to(device).contiguous()
            type = TensorType(tuple(view.shape), memories.dtype_from(view.dtype))
            standing: Any = call.arena.standing(next(places), type)
            upload(view.contiguous(), standing.tensor)
            return standing.tensor  # type: ignore[no-any-return]

        return views.map(place)


def budget_of(scopes: Sequence[Scope], device: torch.device) -> tuple[Options, Ledger]:
    """Returns the options of a step. One that spans several models has the sum of their sizes."""
    sized = [scope for scope in scopes if isinstance(scope.options.memory, int)]
    options = (sized or scopes)[0].options
    own = {x.preparation: int(x.options.memory) for x in sized if x.preparation.setting.is_pinned}
    if len(own) > 1:
        options = replace(options, memory=sum(own.values()))
    elif options.memory == "auto" and any(scope.wants_checkpoints for scope in scopes):
        options = replace(options, memory="sublinear")
    function = scopes[0].preparation.function
    return options, function.ledger(options, memories.device_for(device), is_private=bool(own))


def _tensors_of(inputs: Sequence[Snapshot], numbers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    tensors = []
    for snapshot in inputs:
        assert snapshot.data is not None
        if snapshot.version not in (None, internals.version_of(snapshot.data)):
            raise Error(
                f"a tensor of {snapshot.layout} has been modified by an inplace operation, on "
                "another thread, since a prepared model read it and before its result was computed"
            )
        tensors.append(snapshot.data)
    return [*tensors, *numbers]


def _arranged(stored: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Returns the tensor of that layout, which a step has stored with its axes in order."""
    if layout.order != tuple(range(stored.ndim)):
        stored = stored.permute(inverse(layout.order))
    return (torch.view_as_complex(stored) if layout.dtype.is_complex else stored).to(layout.device)
