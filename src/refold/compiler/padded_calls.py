"""Calls a padded step on tensors of their true sizes, by way of padded copies."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from refold.compiler.function import Call, CompiledFunction, Variant
from refold.compiler.ledger import Footprint, Ledger
from refold.compiler.memo import foreign_primitives
from refold.errors import BudgetError
from refold.extents.families import Families, Fit, Member
from refold.extents.padding import Extents, Window
from refold.extents.steps import ForwardProgram, input_reference
from refold.ir.dtypes import Array, dtype_of
from refold.ir.step import Arguments, Results, Step
from refold.ir.types import TensorType
from refold.runtime.tensors import Tensor
from refold.settings import Options


class PaddedCall(Call):
    """It keeps the copies from a forward pass until its backward pass."""

    def __init__(
        self,
        variant: Variant[Any],
        options: Options,
        ledger: Ledger,
        fit: Fit[ForwardProgram],
        arrays: Footprint | None = None,
    ) -> None:
        assert fit.extents is not None
        self.member: Member[ForwardProgram] = fit.member
        self._extents: Extents = fit.extents
        self._device = ledger.device
        axes = fit.extents.padding.analysis.axes
        found = {x: fit.extents.window(axes[x]) for x in fit.member.padded_references}
        self._windows = {reference: window for reference, window in found.items() if window}
        self._copies: dict[Hashable, Tensor] = {}
        super().__init__(variant, options, ledger, arrays, fit.member.copied_bytes)

    def run(self, arguments: Arguments[Tensor], results: Results[Tensor]) -> None:
        super().run(*self._padded(arguments, results))
        self._read_outputs(results)
        self._read_gradients(arguments, results)
        self._let_go()

    def forward(
        self, arguments: Arguments[Tensor], results: Results[Tensor], update_states: bool = True
    ) -> None:
        super().forward(*self._padded(arguments, results), update_states)
        self._read_outputs(results)
        if not self.signature.writes.backward:
            self._let_go()

    def backward(
        self,
        arguments: Arguments[Tensor],
        results: Results[Tensor],
        variant: Variant[Any] | None = None,
    ) -> None:
        super().backward(*self._padded(arguments, results), variant)
        self._read_gradients(arguments, results)
        self._let_go()

    def close(self) -> None:
        super().close()
        self._copies = {}

    def _let_go(self) -> None:
        self.forget_forward()
        self._copies = {}

    def _padded(
        self, arguments: Arguments[Tensor], results: Results[Tensor]
    ) -> tuple[Arguments[Tensor], Results[Tensor]]:
        def copy(group: str, reference: int, true: Tensor, is_read: bool) -> Tensor:
            if (window := self._windows.get(reference)) is None:
                return true
            if (group, reference) not in self._copies:
                memory = self._device.zeros(TensorType(window.padded_shape, dtype_of(true.memory)))
                self._copies[group, reference] = Tensor.of(memory)
            padded = self._copies[group, reference]
            if is_read:
                window.write(padded.memory, true.memory)
            return padded

        def of_inputs(group: str, tensors: Iterable[tuple[int, Tensor]], is_read: bool) -> Any:
            return {at: copy(group, input_reference(at), x, is_read) for at, x in tensors}

        variables = map(self._uploaded, self._extents.arrays(self._extents.padding.groups[0]))
        given = replace(
            arguments,
            inputs=[*of_inputs("value", enumerate(arguments.inputs), True).values(), *variables],
            seeds={at: copy("gradient", at, dy, True) for at, dy in arguments.seeds.items()},
            accumulators=of_inputs("gradient", arguments.accumulators.items(), True),
        )
        outputs = [copy("value", at, y, False) for at, y in enumerate(results.outputs)]
        gradients = of_inputs("gradient", results.gradients.items(), False)
        return given, Results(outputs, gradients=gradients)

    def _uploaded(self, array: Array) -> Tensor:
        memory = self._device.zeros(TensorType(array.shape, dtype_of(array)))
        memory[...] = array
        return Tensor.of(memory)

    def _read_outputs(self, results: Results[Tensor]) -> None:
        for at, y in enumerate(results.outputs):
            self._read("value", at, y)

    def _read_gradients(self, arguments: Arguments[Tensor], results: Results[Tensor]) -> None:
        for at, dx in (*arguments.accumulators.items(), *results.gradients.items()):
            self._read("gradient", input_reference(at), dx)

    def _read(self, group: str, reference: int, true: Tensor) -> None:
        window: Window | None = self._windows.get(reference)
        if window is not None:
            window.read(self._copies[group, reference].memory, true.memory)
            true.storage.version += 1


def can_be_shared(forward: Step) -> bool:
    """Whether other shapes may share its plan. A front end's own primitive may have a state, or be
    compiled for its shapes."""
    return not any(foreign_primitives(forward.graph))


def padded_step(member: Member[ForwardProgram]) -> Step:
    assert member.padding is not None
    return member.program.padded(member.padding)


class SharedPlans:
    """The padded plans of some programs, such as those of one net at several shapes."""

    def __init__(self) -> None:
        self.function = CompiledFunction[Any]()
        self._families = Families[ForwardProgram]()

    def first_choice(self, program: ForwardProgram) -> Member[ForwardProgram]:
        return next(self._families.of(program).fits(program)).member

    def call(
        self, program: ForwardProgram, call_for: Callable[[Fit[ForwardProgram]], PaddedCall | None]
    ) -> PaddedCall | None:
        """Returns the first padded call that there is memory for. None means that the program
        should have a plan of its own. `call_for` may decline a fit."""
        for fit in self._families.of(program).fits(program):
            if not fit.member.is_padded:
                break
            with suppress(BudgetError):
                call = call_for(fit)
                if call and not call.exceeds_the_device:
                    return call
        return None
