"""The steps of one model: which serves a call, and within which budget."""

import itertools
import pickle
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from refold.compiler.driver import DeferredStep
from refold.compiler.function import Call, CompiledFunction
from refold.errors import Error
from refold.ir.step import Role, Step
from refold.settings import Options
from refold.support.recent import Recent
from refold.torch.capture.calls import Captured, capture
from refold.torch.capture.refusal import Uncapturable, located, refuse
from refold.torch.capture.state import ModelState, snapshot
from refold.torch.capture.trees import flatten
from refold.torch.memories import device_for, footprint_of, gradient_bytes, in_files
from refold.torch.plans import Planned, stops_at_the_plan
from refold.torch.running import BackwardPasses, Invocation
from refold.train.steps import with_gradients

MANY_VARIANTS = 24


class Builder(Protocol):
    """From a forward step to the whole. Those that are alike are equal, and read alike."""

    def __call__(self, captured: Captured, forward: Step) -> Step: ...


@dataclass(frozen=True)
class _WithBackward:
    """A call that gives only a loss runs its backward pass at once, so both can stream."""

    def __call__(self, captured: Captured, forward: Step) -> Step:
        learnt, varying = captured.learnt, captured.varying
        if not learnt:
            return forward
        is_loss = len(varying) == 1 and forward.outputs[varying[0]].size == 1
        return with_gradients(forward, learnt, seeded=() if is_loss else varying, joint=is_loss)


@dataclass(frozen=True)
class _Definition:
    captured: Captured
    build: Builder
    mapped: tuple[int, ...]  # the inputs that lie in files

    def step(self) -> DeferredStep:
        forward, captured = self.captured.step, self.captured
        ends = captured.learnt, captured.varying, captured.faults
        name = forward.graph.text(), forward, ends, self.build, self.mapped
        return DeferredStep(name, self._built)

    def _built(self) -> Step:
        return self.build(
            self.captured, self.captured.step.with_role(Role.MAPPED, set(self.mapped))
        )


class Match:
    """A call, and the graph that stands for it. Nothing changes until it runs."""

    def __init__(
        self, captured: Captured, state: ModelState, device: torch.device, variants: "Variants"
    ) -> None:
        self.captured, self._state, self._device, self._variants = captured, state, device, variants
        self.tensors = [state.tensors[x] if isinstance(x, int) else x for x in captured.sources]

    def choose(self, options: Options, build: Builder | None = None, reserved: int = 0) -> Call:
        """Leaves `reserved` bytes of the budget, and space for the gradients of earlier calls.
        Raises BudgetError."""
        if self.captured.wants_checkpoints and options.memory == "auto":
            options = replace(options, memory="sublinear")
        function = self._variants.function
        ledger = function.ledger(options, device_for(self._device), self._variants.has_own_size)
        mapped = self._mapped() if ledger.has_size else ()
        definition = _Definition(self.captured, build or _WithBackward(), mapped)
        resident = [x for at, x in enumerate(self.tensors) if at not in mapped]
        if ledger.has_size:
            weights = [x for x in resident if isinstance(x, torch.nn.Parameter)]
            function.keep_between_calls(ledger, footprint_of(weights))
        learnt = [self.tensors[position] for position in self.captured.learnt]
        arrays = footprint_of(resident) if ledger.has_size else {}
        variant = function.variant(definition, lambda: definition)
        return Call(variant, options, ledger, arrays, reserved + gradient_bytes(learnt))

    def _mapped(self) -> tuple[int, ...]:
        kept = {*self.captured.learnt, *self.captured.step.states}
        frozen = {at: x for at, x in enumerate(self.tensors) if at not in kept}
        return tuple(itertools.compress(frozen, in_files(list(frozen.values()))))

    def invocation(self, call: Call) -> Invocation:
        if stops_at_the_plan():
            raise Planned(call.plan)
        if any(x.is_meta for x in self.tensors):
            raise Error("a model on the meta device can be planned, but not run")
        call.compile()
        return Invocation(self.captured, call, self.tensors, self._device, self._variants.passes)

    def returned(self, outputs: list[torch.Tensor]) -> Any:
        """What the call gives, from the step's outputs."""
        for position in self.captured.complexes:
            outputs[position] = torch.view_as_complex(outputs[position])
        for module, name, position in self.captured.assignments:
            setattr(self._state.modules[module], name, outputs[position])
        return self.captured.tree.fill(outputs)


class Variants:
    def __init__(
        self, model: torch.nn.Module, function: Callable[..., Any], has_own_size: bool
    ) -> None:
        self._model, self._function, self.has_own_size = model, function, has_own_size
        self._variants: Recent[Captured | Uncapturable] = Recent(MANY_VARIANTS)
        self.function = CompiledFunction[_Definition](2 * MANY_VARIANTS)
        self.passes, self._captures = BackwardPasses(), 0

    def match(self, args: Sequence[Any], kwargs: Any) -> Match:
        """Raises Uncapturable."""
        try:
            tree, given = flatten((tuple(args), dict(kwargs)))
        except (TypeError, ValueError, AttributeError, pickle.PicklingError) as error:
            refuse(f"Refold cannot tell whether an argument has changed: {error}")
        restore = None
        for _ in range(2):
            state = ModelState(self._model, given)
            device = device_of(state.tensors)
            key: Hashable = tree, state.key, _modes(device)
            if (found := self._variants.find(key)) is None:
                restore = restore or snapshot(state.modules)
                found = self._capture(tree, given, device)
            if found is not None:
                break
        else:
            assert restore
            restore()
            key = tree, ModelState(self._model, given).key, _modes(device)
            found = Uncapturable(
                located("each call changes an attribute", type(self._model).forward)
            )
        self._variants.get(key, lambda: found)
        if isinstance(found, Uncapturable):
            raise Uncapturable(*found.args)
        return Match(found, state, device, self)

    def _capture(self, *call: Any) -> Captured | Uncapturable | None:
        try:
            captured = capture(self._model, self._function, *call)
        except Uncapturable as refusal:
            return Uncapturable(*refusal.args)  # without the frames, which hold the whole trace
        self._captures += 1
        if self._captures == MANY_VARIANTS:
            warnings.warn(
                f"Refold has traced this model {MANY_VARIANTS} times. Each new shape, Python "
                "argument or value of an attribute needs a plan of its own: pad to a few shapes, "
                "and pass numbers that change as tensors",
                stacklevel=2,
            )
        return captured


def device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    """A model on the meta device is planned for the CPU."""
    others = {x.device for x in tensors if x.device.type not in ("cpu", "meta")}
    if len(others) > 1 or any(device.type != "cuda" for device in others):
        refuse(f"Refold runs on a CPU or on one CUDA device, not on {', '.join(map(str, others))}")
    return others.pop() if others else torch.device("cpu")


def _modes(device: torch.device) -> Hashable:
    casts = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return torch.is_grad_enabled(), casts, torch.get_default_dtype()
