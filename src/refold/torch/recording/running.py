"""Finds the compiled step for some records, and runs it on their tensors.

A value that is read before `backward` would cost a second forward pass. So the form of its trace
remembers the backward pass that followed it last time. The next time, the two run as one step that
pauses between them, and its second half is used if that same backward pass does come.
"""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import torch

from refold.compiler.driver import DeferredStep
from refold.compiler.function import Call
from refold.compiler.ledger import Ledger
from refold.errors import BudgetError, Error
from refold.extents.families import Family, Fit, Member
from refold.extents.outlines import Form
from refold.ir.step import Arguments, Results, Role, Step
from refold.ir.types import TensorType, inverse
from refold.runtime.device_array import upload
from refold.runtime.tensors import Tensor
from refold.settings import Options
from refold.support import mappings, placeholders
from refold.torch import internals, memories
from refold.torch.faults import raise_fault
from refold.torch.layouts import Layout
from refold.torch.memories import (
    empty,
    footprint_of,
    gradient_bytes,
    in_order,
    is_placeholder,
    shared,
)
from refold.torch.plans import stops_at_the_plan
from refold.torch.preparation import Scope
from refold.torch.recording import fitting
from refold.torch.recording.accumulation import Accumulating
from refold.torch.recording.dropped_layers import Completion
from refold.torch.recording.lowering import Lowering, gradient_key
from refold.torch.recording.snapshots import Record, Snapshot
from refold.torch.recording.structures import Structure
from refold.torch.recording.traces import Trace, gather

MOST_STANDING = 16  # elements of a tensor that has a lasting place on a GPU
MOST_DOUBLED = 1 / 16  # of a size, that new gradients may take beside those they are added to
NONE: Mapping[Any, Any] = MappingProxyType({})

_finding = threading.Lock()


class Ending(Protocol):
    """Adds to a step, as an optimizer does. As a cache key, it needs `__eq__` and a stable repr."""

    def __call__(self, lowering: Lowering) -> Step: ...

    def overwrites(self, trace: Trace) -> Iterable[int]:
        """Returns the references of the values whose tensors it changes, so that none is padded."""


@dataclass(frozen=True)
class _Definition:
    member: Member[Trace]
    mapped: tuple[int, ...]  # the inputs that lie in files
    placeholders: tuple[int, ...]  # those that lie nowhere else
    ending: Ending | None = None

    def step(self) -> Step | DeferredStep:
        if self.member.padding:  # its graph is the same whichever sizes came first
            return self._built()
        key = self.member.program.text(), self.mapped, self.placeholders, self.ending
        return DeferredStep(key, self._built)

    def _built(self) -> Step:
        lowering = Lowering(self.member.program, self.member.padding)
        lowering.step = lowering.step.with_role(Role.MAPPED, set(self.mapped))
        lowering.step = lowering.step.with_role(Role.PAGED, set(self.placeholders))
        return self.ending(lowering) if self.ending else lowering.step


class Updating(NamedTuple):
    """What a step that ends in an optimizer's update takes beside its inputs."""

    gradient_count: int = 0  # of its first values, which it uses up
    states: Sequence[torch.Tensor] = ()
    settings: Sequence[torch.Tensor] = ()


@dataclass
class _Sequel:
    """What has followed the early runs of one form."""

    form: Form | None = None  # of the two joined, last time
    expected: Family[Trace] | None = None  # that form's family, if it is likely to come again

    def note(self, form: Form, family: Family[Trace]) -> None:
        """A wrong guess costs time, so after one it waits until a sequel comes twice in a row."""
        self.expected = family if self.form in (None, form) else None
        self.form = form


@dataclass(eq=False)
class _EarlyRun:
    """A step that computed records before their backward pass. It is freed with them."""

    trace: Trace
    inputs: Sequence[Snapshot]
    sequel: _Sequel
    # If it has paused for a backward pass:
    call: Call | None = None
    outputs: list[torch.Tensor] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)

    def close(self) -> None:
        if self.call:
            self.call.close()
        self.call, self.outputs = None, []


class _Resuming(NamedTuple):
    early: _EarlyRun
    late_inputs: Sequence[int]  # the positions of those that the early run lacks


class Run:
    """The step that computes some values and looks for the faults of some records."""

    def __init__(self, values: Sequence[Snapshot], records: Iterable[Record], scope: Scope) -> None:
        gathered = gather(values, records)
        self.values, self.inputs, self.records = values, gathered.inputs, gathered.records
        self._scopes = list(dict.fromkeys([x.scope for x in self.records])) or [scope]
        self._preparations = list(dict.fromkeys(x.preparation for x in self._scopes))
        self._owner = self._preparations[0]
        with _finding:
            self._structure: Structure = self._owner.structures.get(
                gathered.key, lambda: Structure(gathered, self._preparations)
            )
            self.trace = self._structure.trace_for(self.records)
        self.options, self.ledger = budget_of(self._scopes, self.trace.device)
        self._tensors = _tensors_of(self.inputs)
        self.is_half_done = False  # it failed after it had begun to change weights
        # What `choose` decides:
        self._fit: Fit[Trace]
        self._mapped: Sequence[Snapshot | None] = ()
        self._completion = Completion.of(self.trace)
        self._resuming: _Resuming | None = None
        self._accumulators: dict[int, torch.Tensor] = {}  # by the position of a result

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
        if self.trace.has_backward and (call := self._resumed(reserved, may_resume=not ending)):
            return call
        if self._precedes_a_backward_pass and (family := self._sequel.expected):
            with suppress(BudgetError):  # the two may fit one after the other
                if call := self._call(family.existing(self.trace.outline), self.inputs, reserved):
                    return call
        if self.trace.has_backward and not ending:
            with _finding:
                self._completion = self._structure.completion(self.trace)
        # Accumulating takes a step of its own, which is worth compiling only to save much memory.
        saved = sum(x.nbytes for x in accumulators.values())
        if saved <= self.ledger.size * MOST_DOUBLED:
            try:
                return self._whole_call(reserved, ending)
            except BudgetError:
                if not saved:
                    raise
        positions = dict(zip(self.values, self._completion.results, strict=True))
        self._accumulators = {positions[x]: grad for x, grad in accumulators.items()}
        return self._whole_call(reserved - saved, Accumulating(tuple(sorted(self._accumulators))))

    def _whole_call(self, reserved: int, ending: Ending | None) -> Call:
        trace, sources, _ = self._completion
        inputs = [self.inputs[x] if isinstance(x, int) else None for x in sources]
        fits = self._owner.families.of(trace).fits(trace)
        if ending:
            written = set(ending.overwrites(trace))
            fits = (fit for fit in fits if written.isdisjoint(fit.member.padded_references))
        call = self._call(fits, inputs, reserved, ending)
        assert call is not None  # the last has no padding
        return call

    def _call(
        self,
        fits: Iterable[Fit[Trace]],
        inputs: Sequence[Snapshot | None],
        reserved: int,
        ending: Ending | None = None,
    ) -> Call | None:
        """Returns a call of the first of these that there is memory for, if any are given."""
        function, refusal = self._owner.function, None
        placeholders = tuple(at for at, x in enumerate(inputs) if x and is_placeholder(x.data))
        spared = self._optimizer_bytes() if placeholders else 0
        for fit in fits:
            mapped, arrays = tuple[int, ...](), None
            if self.ledger.has_size:
                mapped = _in_files(inputs, fit)
                paged = {inputs[at] for at in (*mapped, *placeholders)}
                resident = _tensors_of([x for x in self.inputs if x not in paged])
                arrays = footprint_of(resident)
                if weights := [x for x in resident if isinstance(x, torch.nn.Parameter)]:
                    function.keep_between_calls(self.ledger, footprint_of(weights))
            definition = _Definition(fit.member, mapped, placeholders, ending)
            variant = function.variant(definition, lambda: definition)  # noqa: B023
            copies = fit.member.copied_bytes
            try:
                call = Call(
                    variant, self.options, self.ledger, arrays, reserved + copies, spared=spared
                )
                if not (self.ledger.has_size or stops_at_the_plan()) and call.exceeds_the_device:
                    mapped = self._page(call, fit, inputs)
            except BudgetError as error:
                refusal = error
                continue
            if not (copies and call.exceeds_the_device):
                self._fit, self._mapped = fit, [inputs[at] for at in mapped]
                return call
        if refusal:
            raise refusal
        return None

    def _optimizer_bytes(self) -> int:
        """Guesses what the user's own optimizer holds: two states for each weight, as Adam has."""
        if not any(scope.preparation.leaves_room for scope in self._scopes):
            return 0
        weights = {x.original for x in self.inputs if x.is_weight and x.original is not None}
        return 2 * sum(x.nbytes for x in weights if x.requires_grad)

    def _page(
        self, call: Call, fit: Fit[Trace], inputs: Sequence[Snapshot | None]
    ) -> tuple[int, ...]:
        """Has a call that is too large for the machine take a budget, with its frozen weights left
        in their files. Returns their positions. Without any, the call is left as it is."""
        if mapped := _in_files(inputs, fit):
            definition = replace(call.variant.definition, mapped=mapped)
            variant = self._owner.function.variant(definition, lambda: definition)
            call.take_a_budget(
                variant, sum(x.nbytes for x in _tensors_of([inputs[n] for n in mapped]))
            )
        return mapped

    @cached_property
    def _precedes_a_backward_pass(self) -> bool:
        """Whether a gradient may yet pass through its records, and through none of its inputs."""
        if self.trace.has_backward or not any(x.operation.learns for x in self.records):
            return False
        return not any(x.record is not None and x.record.operation.learns for x in self.inputs)

    @cached_property
    def _sequel(self) -> _Sequel:
        with _finding:
            sequel: _Sequel = self._owner.sequels.get(self.trace.outline.form, _Sequel)
        return sequel

    def _resumed(self, reserved: int, may_resume: bool) -> Call | None:
        """Tells the run that computed most of these records what has followed it. Returns a call
        that does both, if that run has paused for just this backward pass, or will next time."""
        counts = Counter(record.early[0] for record in self.records if record.early)
        early: _EarlyRun | None = counts.most_common(1)[0][0] if counts and may_resume else None
        for run in counts:
            if run is not early:  # its arena is of no more use
                run.close()
        if early is None:
            return None
        positions = {snapshot: at for at, snapshot in enumerate(early.inputs)}
        inputs = [(at, positions[x]) for at, x in enumerate(self.inputs) if x in positions]
        marks = [(at, record.early) for at, record in enumerate(self.records) if record.early]
        calls = [(at, position) for at, (run, position) in marks if run is early]
        with _finding:
            both = self._structure.joined(early.trace, self.trace, tuple(inputs), tuple(calls))
        family = self._owner.families.of(both)
        early.sequel.note(both.outline.form, family)
        if any(snapshot.data is None for snapshot in early.inputs) or not early.sequel.expected:
            early.close()
            return None
        late_inputs = [at for at, x in enumerate(self.inputs) if x not in positions]
        fits = family.fits(both)
        first = next(fits)  # so the family sees every call, and has a member for the next
        member = early.call.variant.definition.member if early.call else None
        is_same = member and member.program.outline.form is both.outline.form
        if early.call and member and is_same and (fit := member.fit(both.outline)):
            self._fit, self._mapped = fit, []
            early.call.reserved = reserved + fit.member.copied_bytes
        else:
            early.close()
            with suppress(BudgetError):
                early.call = self._call(itertools.chain([first], fits), early.inputs, reserved)
        self._resuming = _Resuming(early, late_inputs) if early.call else None
        return early.call

    # Running

    def execute(self, call: Call, updating: Updating | None = None) -> dict[int, torch.Tensor]:
        """Runs the step, and returns the values by their positions."""
        if any(x.is_meta for x in self._tensors):
            raise Error("a model on the meta device can be planned, but not run")
        call.compile()
        if call.plan.paged_bytes and call.variant not in self._owner.paged:
            self._owner.paged.add(call.variant)
            mappings.page_out(list(footprint_of(_tensors_of(self._mapped)).items()))
        learnt = (x.original for x in self.inputs if x.requires_grad and x.is_weight)
        witness = next(learnt, None) if self.trace.has_backward else None
        for preparation in self._preparations:
            preparation.note_plan(call.plan, witness)
        is_pausing = self._fit.member.program.pause is not None and not self._resuming
        try:
            for snapshot in self.values:
                snapshot.has_failed = True  # until the end
            if self._resuming:
                made = self._resume(call, *self._resuming)
            elif is_pausing:
                made = self._pause(call)
            else:
                made = self._run_through(call, updating or Updating())
        finally:
            self.is_half_done = call.is_half_done
            if not is_pausing:
                call.close()
        trace, _, positions = self._completion
        if trace.faults:
            raise_fault(trace.faults, made[len(trace.results)])
        for snapshot in self.values:
            snapshot.has_failed = False
        return {
            at: _arranged(made[position], trace.layouts[trace.results[position]])
            for at, position in enumerate(positions)
            if position in made
        }

    def _run_through(self, call: Call, updating: Updating) -> dict[int, torch.Tensor]:
        slots, first = call.signature, gradient_key(0)
        given = [self._tensors[x] if isinstance(x, int) else x for x in self._completion.inputs]
        views = Arguments(
            fitting.arguments(self._fit, given, fitting.EARLY),
            accumulators={first + at: in_order(x) for at, x in self._accumulators.items()},
            optimizer=[*updating.states, *updating.settings],
        )
        arguments = self._placed(views, call)
        results = slots.results.map(lambda slot: empty(slot.type, self.trace.device))
        call.run(arguments.map(self._shared), results.map(self._shared))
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
        return fitting.cropped(self._fit, made | dict(zip(free, results.outputs, strict=False)))

    def _pause(self, call: Call) -> dict[int, torch.Tensor]:
        slots, device = call.signature, self.trace.device
        # Memory that is never touched costs nothing, and these only hold their places.
        late = {at: empty(slot.type, device) for at, slot in slots.arguments.seeds.items()}
        given = fitting.arguments(self._fit, self._tensors, fitting.EARLY)
        arguments = self._placed(Arguments(given, seeds=late), call)
        results = slots.results.map(lambda slot: empty(slot.type, device))
        call.forward(arguments.map(self._shared), results.map(self._shared))
        early = self._mark_records()
        early.call, early.outputs = call, list(results.outputs)
        early.versions = list(map(internals.version_of, early.outputs))
        made = dict(enumerate(early.outputs[: len(self.values)]))
        return dict(enumerate(early.outputs)) | fitting.cropped(self._fit, made)

    def _resume(
        self, call: Call, early: _EarlyRun, late_inputs: Sequence[int]
    ) -> dict[int, torch.Tensor]:
        slots, device, outputs = call.signature.results, self.trace.device, early.outputs
        if not outputs or early.versions != list(map(internals.version_of, outputs)):
            call.forget_forward()  # if it has run, the user has changed its outputs
            outputs = [empty(slot.type, device) for slot in slots.outputs]
        early.call, early.outputs = None, []
        first = fitting.arguments(self._fit, _tensors_of(early.inputs), fitting.EARLY)
        late = fitting.arguments(self._fit, [self._tensors[at] for at in late_inputs], fitting.LATE)
        arguments = self._placed(Arguments(first, seeds=dict(enumerate(late))), call)
        gradients = {key: empty(slot.type, device) for key, slot in slots.gradients.items()}
        call.backward(
            arguments.map(self._shared), Results(outputs, gradients=gradients).map(self._shared)
        )
        made = dict(enumerate(gradients.values()))
        return fitting.cropped(self._fit, made, first=len(early.trace.results))

    def _shared(self, tensor: torch.Tensor) -> Tensor:
        return shared(tensor, self.trace.device)

    def _mark_records(self) -> _EarlyRun:
        early = _EarlyRun(self.trace, self.inputs, self._sequel)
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
            if placeholders.find(view.data_ptr()):  # the step pages it
                return view
            if view.device == device and not (view.is_cpu and view.numel() <= MOST_STANDING):
                return view.contiguous()
            type = TensorType(tuple(view.shape), memories.dtype_from(view.dtype))
            if view.numel() > MOST_STANDING:
                target = empty(type, device)
            else:
                standing: Any = call.arena.standing(next(places), type)
                target = standing.tensor
            upload(view.contiguous(), target)
            return target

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


def _in_files(inputs: Sequence[Snapshot | None], fit: Fit[Trace]) -> tuple[int, ...]:
    """Returns the positions of the inputs that the step may read from their files."""
    if memories.is_gpu(fit.member.program.device):  # which pages only placeholders
        return ()
    frozen = [
        at
        for at, snapshot in enumerate(inputs)
        if snapshot and not snapshot.requires_grad and not fitting.is_padded(fit, -1 - at)
    ]
    found = memories.in_files(_tensors_of([inputs[at] for at in frozen]))
    return tuple(itertools.compress(frozen, found))


def _tensors_of(inputs: Sequence[Snapshot | None]) -> list[torch.Tensor]:
    tensors = []
    for snapshot in filter(None, inputs):
        assert snapshot.data is not None
        if snapshot.version not in (None, internals.version_of(snapshot.data)):
            raise Error(
                f"a tensor of {snapshot.layout} has been modified by an inplace operation, on "
                "another thread, since a prepared model read it and before its result was computed"
            )
        tensors.append(snapshot.data)
    return tensors


def _arranged(stored: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Returns the tensor of that layout, which a step has stored with its axes in order."""
    if layout.order != tuple(range(stored.ndim)):
        stored = stored.permute(inverse(layout.order))
    return (torch.view_as_complex(stored) if layout.dtype.is_complex else stored).to(layout.device)
