"""A compiled function: the one way in which every front end calls a step.

A `CompiledFunction` keeps a `Variant` for each kind of call, such as each set of shapes. A variant
keeps its plans and their machine code. A `Call` runs one of those in an arena from a `Ledger`, and
keeps or repeats its forward pass for its backward pass.
"""

from __future__ import annotations

import gc
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Generic, Protocol, TypeVar

from refold.compiler.capacity import budget_within, shortfall
from refold.compiler.driver import (
    DeferredStep,
    PlannedStep,
    compile_step,
    recall_or_plan,
    release_memory,
)
from refold.compiler.ledger import Claim, Footprint, Lease, Ledger, footprint
from refold.errors import BudgetError
from refold.ir.step import Arguments, Results, Signature, Step
from refold.plan import Plan
from refold.runtime.arena import Arena
from refold.runtime.device import Device
from refold.runtime.executable import Executable
from refold.runtime.frame import Frame
from refold.runtime.tensors import Storage, Tensor
from refold.settings import Options
from refold.support.recent import Recent
from refold.support.text import format_bytes

MOST_VARIANTS = 64  # training and inference, on a few dozen lengths
# A plan that was made for this much less than a call may use is good enough. It keeps the number
# of plans small when each of many calls before a backward pass leaves the next a little less.
SLACK = 1 / 8
# A variant leaves space for the calls that come after it, unless they want more of the size than
# this. Repeating its forward pass is then likely to cost less than a plan that small.
MOST_LEFT_FOR_OTHERS = 1 / 4


class Definition(Protocol):
    """What a front end knows about one variant."""

    def step(self) -> Step | DeferredStep:
        """Builds the step. It is called for each plan, so no graph need be kept."""


_D = TypeVar("_D", bound=Definition)


class CompiledFunction(Generic[_D]):
    """Keeps the variants that were used last. Threads may share one."""

    def __init__(self, most_variants: int = MOST_VARIANTS) -> None:
        self._variants: Recent[Variant[_D]] = Recent(most_variants)
        self._ledger: Ledger | None = None
        self._weights: Claim | None = None
        self._lock = threading.RLock()

    def variant(self, key: Hashable, define: Callable[[], _D]) -> Variant[_D]:
        with self._lock:
            return self._variants.get(key, lambda: Variant(define()))

    def ledger(self, options: Options, device: Device, is_private: bool = False) -> Ledger:
        """Returns the ledger for a call under these options.

        A size is shared with everything else that runs under it, unless it `is_private`. With any
        other setting the function only has arenas of its own.
        """
        size, ledger = options.memory if isinstance(options.memory, int) else None, self._ledger
        if size and not is_private:
            ledger = Ledger.shared(device, size)
        elif not ledger or ledger.device is not device or ledger.size != (size or float("inf")):
            ledger = Ledger(device, size) if size else Ledger(device)
        if ledger is not self._ledger:
            self._ledger, self._weights = ledger, None
        return ledger

    def keep_between_calls(self, ledger: Ledger, weights: Footprint) -> None:
        """Counts the weights and their gradients against a size even while other calls run."""
        self._weights = ledger.claim(weights)


class PlannedVariant:
    """A variant as it was planned for one amount of memory. It compiles when it first runs."""

    def __init__(self, planned: PlannedStep, options: Options, device: Device) -> None:
        self.plan, self.signature, self.options = planned.plan, planned.signature, options
        self._step: PlannedStep | Executable = planned
        self._device, self._lock = device, threading.Lock()
        self.fits_device: bool | None = None  # as its first call found, so that the choice lasts

    @property
    def executable(self) -> Executable:
        with self._lock:
            if not isinstance(self._step, Executable):
                self._step = compile_step(self._step, self.options, self._device)
                release_memory(self.plan, self._device)  # now that the planned step is gone too
            return self._step


class Variant(Generic[_D]):
    """One kind of call, with its plans."""

    def __init__(self, definition: _D) -> None:
        self.definition = definition
        self.crowding = 0  # what other calls wanted of the size while its last call was open
        self._plans: dict[tuple[Options, Device], list[PlannedVariant]] = {}
        self.own_budgets: dict[tuple[Options, Device], int] = {}  # taken where no size was given
        self._refusals: dict[tuple[Options, Device], BudgetError] = {}
        self._lock = threading.RLock()

    def planned(self, options: Options, ledger: Ledger, taken: int = 0) -> PlannedVariant:
        """Returns the fastest plan that leaves `taken` bytes of a size. Raises BudgetError."""
        device = ledger.device
        with self._lock:
            if budget := self.own_budgets.get((options, device)):
                options, taken = replace(options, memory=budget), 0
            plans = self._plans.setdefault((options, device), [])
            if not isinstance(options.memory, int):
                return plans[0] if plans else self._plan(options, options.memory, ledger)
            allowed = max(options.memory - taken, 1)
            for planned in plans:
                is_recent = int(planned.options.memory) >= allowed * (1 - SLACK)
                if planned.plan.peak_bytes <= allowed and is_recent:
                    return planned
            if len(plans) > 1:
                try:
                    return self._plan(options, max(int(allowed * (1 - SLACK / 2)), 1), ledger)
                except BudgetError:
                    pass
            return self._plan(options, allowed, ledger)

    def _plan(self, options: Options, memory: str | int, ledger: Ledger) -> PlannedVariant:
        device = ledger.device
        refusal = self._refusals.get((options, device))
        if refusal and int(memory) < refusal.smallest_bytes:
            raise BudgetError(str(refusal), refusal.smallest_bytes)
        if isinstance(memory, int):  # planning and compiling then use the budget's own memory
            ledger.drop_idle_arenas()
        own = replace(options, memory=memory)
        try:
            step = recall_or_plan(self.definition.step(), own, device.kernel_cache(own))
        except BudgetError as error:
            # A copy, without the frames that hold the whole graph.
            self._refusals[options, device] = BudgetError(str(error), error.smallest_bytes)
            raise
        plans = self._plans[options, device]
        plans.append(planned := PlannedVariant(step, own, device))
        plans.sort(key=lambda x: -x.plan.peak_bytes)  # the largest is the fastest
        return planned


class Call:
    """One call, from its forward pass to its last backward pass. It may also be run again.

    Making one chooses its plan, and raises BudgetError. `arrays` are those that exist already and
    that the plan counts. `reserved` bytes of the size are left for something outside the ledger,
    and so are `spared` bytes more if any plan then fits.
    """

    def __init__(
        self,
        variant: Variant[Any],
        options: Options,
        ledger: Ledger,
        arrays: Footprint | None = None,
        reserved: int = 0,
        can_replay: bool = True,
        spared: int = 0,
    ) -> None:
        self.variant, self.ledger, self.reserved = variant, ledger, reserved
        self.frame: Frame | None = None
        self._options, self._arrays, self._can_replay = options, arrays or {}, can_replay
        self._lease: Lease | None = None
        self._claim: Claim | None = None
        self._bound: tuple[object, object] = None, None
        self._taken = 0  # of the size, by all that is not in the plan and cannot be freed
        with ledger.turn():
            self._planned = self._choose(max(variant.crowding, spared))

    @property
    def plan(self) -> Plan:
        """The plan, with all else that the size must hold added to its peak."""
        plan = self._planned.plan
        return replace(plan, peak_bytes=plan.peak_bytes + self._taken) if self._taken else plan

    @property
    def signature(self) -> Signature:
        return self._planned.signature

    @property
    def holds_forward(self) -> bool:
        """Whether `backward` would find the forward pass's values still in the arena."""
        return self.frame is not None and self.frame.holds_forward

    @property
    def is_half_done(self) -> bool:
        """Whether a run failed after it had begun to change weights."""
        return self.frame is not None and self.frame.is_half_done

    @property
    def arena(self) -> Arena:
        return self._leased().arena

    def compile(self) -> Executable:
        """Makes the machine code now, and not when the call first runs. If no size was given and
        the device lacks the memory, the call first takes a budget, or raises BudgetError."""
        if not isinstance(self._planned.options.memory, int) and self.exceeds_the_device:
            self.take_a_budget(self.variant)
        return self._planned.executable

    def run(self, arguments: Arguments[Tensor], results: Results[Tensor]) -> None:
        """Runs the whole step."""
        with self._running(arguments, results) as frame:
            frame.run()

    def forward(
        self, arguments: Arguments[Tensor], results: Results[Tensor], update_states: bool = True
    ) -> None:
        """Runs the forward pass. The seeds and the gradients may be left out until `backward`."""
        with self._running(*self._completed(arguments, results)) as frame:
            frame.forward(update_states=update_states)
            if self.ledger.has_size:
                tensors = [*arguments.inputs, *results.outputs]
                self._claim = self.ledger.claim(footprint(x.memory for x in tensors))

    def backward(
        self,
        arguments: Arguments[Tensor],
        results: Results[Tensor],
        variant: Variant[Any] | None = None,
    ) -> None:
        """Runs the backward pass, of this call's variant or of another with the same forward pass.

        If the arena has lost the forward pass, that runs again first. It then changes no state, and
        writes the outputs again with the same values.
        """
        with self.ledger.turn():
            if self.ledger.has_size:
                self._arrays = footprint(x.memory for x in (*arguments, *results))
            if variant not in (None, self.variant) or not self._fits():
                self.variant = variant or self.variant
                self._planned = self._choose()
            executable = self.compile()
            if not (self.frame and self.frame.executable is executable and self.holds_forward):
                unseen = [Tensor(y.memory, Storage()) for y in results.outputs]
                with self._running(arguments, replace(results, outputs=unseen)) as frame:
                    frame.forward(update_states=False)
            with self._running(arguments, results) as frame:
                frame.backward()

    def forget_forward(self) -> None:
        """Has `backward` repeat the forward pass, as it must if an output has been overwritten."""
        self.frame, self._bound = None, (None, None)

    def close(self) -> None:
        """Gives back the arena, and lets go of the tensors."""
        if self._lease and self.ledger.has_size:
            own = self._planned.plan.arena_bytes + sum(self._arrays.values())
            self.variant.crowding = max(self.ledger.most_wanted - own, 0)
        if self._lease:
            self.ledger.end(self._lease)
        self._lease, self._claim, self.frame, self._bound = None, None, None, (None, None)

    # Fitting the device

    @property
    def exceeds_the_device(self) -> bool:
        planned = self._planned
        if planned.fits_device is None:
            planned.fits_device = planned.plan.peak_bytes <= self._usable_bytes()
        return not planned.fits_device

    def take_a_budget(self, variant: Variant[Any], paged_bytes: int = 0) -> None:
        """Changes to a plan that the device has the memory for, or raises BudgetError.

        `variant` is the call's own, or the same step with `paged_bytes` of its inputs in files.
        """
        ledger, key = self.ledger, (self._options, self.ledger.device)
        if key not in variant.own_budgets:
            usable = self._usable_bytes(paged_bytes)
            budget, reason = budget_within(usable), shortfall(self.plan, ledger.device, usable)
            try:
                variant.planned(replace(self._options, memory=budget), ledger)
            except BudgetError as refusal:
                message = f"{reason}, and no budget helps: {refusal}"
                raise BudgetError(message, refusal.smallest_bytes) from None
            variant.own_budgets[key] = budget
            if not ledger.has_warned:
                ledger.has_warned = True
                message = f"{reason}, so it takes a budget of {format_bytes(budget)}"
                warnings.warn(f"{message}. Set `memory` to choose another", stacklevel=2)
        self.variant = variant
        self._planned = self._choose()

    def _usable_bytes(self, paged_bytes: int = 0) -> float:
        """Of what the process holds, only the step's tensors and an idle arena are of use to it."""
        plan = self._planned.plan
        tensors = max(plan.peak_bytes - plan.arena_bytes - paged_bytes, 0)
        return self.ledger.device.usable_bytes(tensors + self.ledger.reusable_bytes)

    # Choosing the plan

    def _fits(self) -> bool:
        """Whether the plan fits beside what the ledger holds now."""
        self._taken = self.reserved
        if self.ledger.has_size:
            self._taken += self.ledger.fixed_bytes(self._arrays, self._lease)
        return self._planned.plan.peak_bytes + self._taken <= self.ledger.size

    def _choose(self, crowding: int = 0) -> PlannedVariant:
        """Leaves `crowding` bytes too if it can, so that later calls need not take its arena."""
        ledger, options = self.ledger, self._options
        self._taken = self.reserved
        if not ledger.has_size:
            return self.variant.planned(options, ledger, self.reserved)
        others = ledger.fixed_bytes(self._arrays, self._lease)
        self._taken += others
        if others < crowding <= MOST_LEFT_FOR_OTHERS * ledger.size:
            try:
                return self.variant.planned(options, ledger, self.reserved + crowding)
            except BudgetError:
                pass
        try:
            return self.variant.planned(options, ledger, self._taken)
        except BudgetError as refusal:
            if others:
                gc.collect()  # a dead cycle may hold claims
                if ledger.fixed_bytes(self._arrays, self._lease) < others:
                    return self._choose()
            raise self._explained(refusal) from None

    def _explained(self, refusal: BudgetError) -> BudgetError:
        """Adds what else takes the size to a refusal of the step alone."""
        if not self._taken:
            return refusal
        smallest = refusal.smallest_bytes + self._taken
        message = (
            f"the budget of {format_bytes(int(self.ledger.size))} is too small. Allow at least "
            f"{smallest} bytes in all, since {format_bytes(self._taken)} are taken by earlier "
            "gradients, an optimizer, or other calls and their weights"
        )
        if not self._lease and (waiting := self.ledger.open_calls):
            message += (
                f". This is call {waiting + 1} since a backward pass, and each keeps its inputs "
                "and outputs until then, so allow more in proportion if more calls follow"
            )
        return BudgetError(f"{message}. For this call alone, {refusal}", smallest)

    # Running

    def _completed(
        self, arguments: Arguments[Tensor], results: Results[Tensor]
    ) -> tuple[Arguments[Tensor], Results[Tensor]]:
        """A forward pass touches no gradient, so any tensor of the same type holds its place."""
        slots = self.signature
        if results.gradients or arguments.accumulators or not slots.writes.gradients:
            return arguments, results
        seeds = {at: results.outputs[at] for at in slots.arguments.seeds}
        added = {at: arguments.inputs[at] for at in slots.arguments.accumulators}
        written = {at: arguments.inputs[at] for at in slots.results.gradients}
        return (
            replace(arguments, seeds=seeds, accumulators=added),
            replace(results, gradients=written),
        )

    def _leased(self) -> Lease:
        if self._lease is None:
            self._lease = self.ledger.lease(self._planned.plan.arena_bytes)
        return self._lease

    @contextmanager
    def _running(self, arguments: Arguments[Tensor], results: Results[Tensor]) -> Iterator[Frame]:
        """Yields a frame that is bound to these tensors, once the ledger has space for it."""
        ledger = self.ledger
        with ledger.turn():
            if ledger.has_size and not self._fits():  # another thread has called since it chose
                self._planned = self._choose()
            executable = self.compile()
            lease = self._leased()
            if ledger.has_size:
                spare = ledger.size - self._taken - executable.plan.peak_bytes
                ledger.make_space(lease, executable, spare)
            if self.frame is None or self.frame.executable is not executable:
                self.frame = Frame(executable, arguments, results, lease.arena)
            elif self._bound[0] is not arguments or self._bound[1] is not results:
                self.frame.bind(arguments, results)
            self._bound = arguments, results
            ledger.pin(lease, True)  # an operator written in Python may make calls of its own
            try:
                yield self.frame
            finally:
                ledger.pin(lease, not self._can_replay)
