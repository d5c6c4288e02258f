"""The steps of one model: which serves a call, and within which budget."""

import itertools
import math
import pickle
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from refold.compiler import compile_step
from refold.compiler.driver import DeferredStep, PlannedStep, recall_or_plan, release_memory
from refold.errors import BudgetError, Error
from refold.ir.step import Role, Step
from refold.plan import Plan
from refold.recent import Recent
from refold.runtime.executable import Executable
from refold.settings import Options
from refold.text import format_bytes
from refold.torch.capture.calls import Captured, capture
from refold.torch.capture.refusal import Uncapturable, located, refuse
from refold.torch.capture.state import ModelState, snapshot
from refold.torch.capture.trees import flatten
from refold.torch.memories import device_for, in_files
from refold.torch.plans import Planned, stops_at_the_plan
from refold.torch.running import Arenas, Invocation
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


class _Recipe(NamedTuple):
    build: Builder
    options: Options
    mapped: tuple[int, ...]  # the parameters that lie in files

    def deferred(self, captured: Captured) -> DeferredStep:
        forward, ends = captured.step, (captured.learnt, captured.varying, captured.faults)
        name = forward.graph.text(), forward, ends, self.build, self.mapped
        return DeferredStep(name, partial(self._step, captured))

    def _step(self, captured: Captured) -> Step:
        return self.build(captured, captured.step.with_role(Role.MAPPED, set(self.mapped)))


@dataclass
class _Variant:
    captured: Captured
    plans: dict[_Recipe, Plan | BudgetError] = field(default_factory=dict)
    uncompiled: dict[_Recipe, PlannedStep] = field(default_factory=dict)
    executables: dict[_Recipe, Executable] = field(default_factory=dict)


class Choice(NamedTuple):
    recipe: _Recipe
    plan: Plan  # whose peak includes what lies outside the step
    most_arena_bytes: float


class Match:
    """A call, and the graph that stands for it. Nothing changes until it runs."""

    def __init__(
        self, variant: _Variant, state: ModelState, device: torch.device, arenas: Arenas
    ) -> None:
        self._variant, self._state, self._device, self._arenas = variant, state, device, arenas
        self.captured = captured = variant.captured
        self.tensors = [state.tensors[x] if isinstance(x, int) else x for x in captured.sources]

    def choose(self, options: Options, build: Builder | None = None, reserved: int = 0) -> Choice:
        """Leaves `reserved` bytes of the budget, and room for the gradients of earlier calls if any
        plan does. Raises BudgetError."""
        build = build or _WithBackward()
        learnt = [self.tensors[position] for position in self.captured.learnt]
        held = sum(x.grad.nbytes for x in learnt if x.is_leaf and x.grad is not None)
        if self.captured.wants_checkpoints and options.memory == "auto":
            options = replace(options, memory="sublinear")
        if isinstance(options.memory, int):
            budget: float = options.memory
            recipe = self._within(_Recipe(build, options, self._mapped()), reserved, held)
        else:
            budget, recipe = math.inf, _Recipe(build, options, ())
        if isinstance(plan := self._planned(recipe), BudgetError):
            more = f". The optimizer takes {format_bytes(reserved)} more" * bool(reserved)
            raise BudgetError(f"{plan}{more}", plan.smallest_bytes + reserved)
        peak = plan.peak_bytes + reserved + held
        return Choice(
            recipe, replace(plan, peak_bytes=peak), max(budget - peak, 0) + plan.arena_bytes
        )

    def _mapped(self) -> tuple[int, ...]:
        kept = {*self.captured.learnt, *self.captured.step.states}
        frozen = {at: x for at, x in enumerate(self.tensors) if at not in kept}
        return tuple(itertools.compress(frozen, in_files(list(frozen.values()))))

    def _within(self, recipe: _Recipe, reserved: int, held: int) -> _Recipe:
        budget = int(recipe.options.memory)
        usual, tighter = (
            recipe._replace(options=replace(recipe.options, memory=max(budget - less, 1)))
            for less in (reserved, reserved + held)
        )
        known = self._variant.plans.get(usual)
        if not held or (isinstance(known, Plan) and known.peak_bytes + reserved + held <= budget):
            return usual
        if isinstance(plan := self._planned(tighter), Plan):
            return tighter
        if isinstance(self._planned(usual), Plan):
            needed = plan.smallest_bytes + reserved + held
            warnings.warn(
                f"the gradients of earlier calls take {format_bytes(held)} beyond the budget. To "
                f"accumulate within it, allow {format_bytes(needed)}",
                stacklevel=2,
            )
        return usual

    def _planned(self, recipe: _Recipe) -> Plan | BudgetError:
        plans = self._variant.plans
        if recipe not in plans:
            try:
                kernels = device_for(self._device).kernel_cache(recipe.options)
                planned = recall_or_plan(recipe.deferred(self.captured), recipe.options, kernels)
                plans[recipe], self._variant.uncompiled[recipe] = planned.plan, planned
            except BudgetError as error:
                plans[recipe] = BudgetError(str(error), error.smallest_bytes)
        return plans[recipe]

    def invocation(self, choice: Choice) -> Invocation:
        if stops_at_the_plan():
            raise Planned(choice.plan)
        if any(x.is_meta for x in self.tensors):
            raise Error("a model on the meta device can be planned, but not run")
        recipe, executables, device = choice.recipe, self._variant.executables, self._device
        if recipe not in executables:
            uncompiled = self._variant.uncompiled
            executables[recipe] = compile_step(
                uncompiled[recipe], recipe.options, device_for(device)
            )
            del uncompiled[recipe]
            release_memory(choice.plan, device_for(device))
        arena = self._arenas, choice.most_arena_bytes
        return Invocation(self.captured, executables[recipe], self.tensors, device, *arena)

    def returned(self, outputs: list[torch.Tensor]) -> Any:
        """What the call gives, from the step's outputs."""
        for position in self.captured.complexes:
            outputs[position] = torch.view_as_complex(outputs[position])
        for module, name, position in self.captured.assignments:
            setattr(self._state.modules[module], name, outputs[position])
        return self.captured.tree.fill(outputs)


class Variants:
    def __init__(self, model: torch.nn.Module, function: Callable[..., Any]) -> None:
        self._model, self._function = model, function
        self._variants: Recent[_Variant | Uncapturable] = Recent(MANY_VARIANTS)
        self._arenas, self._captures = Arenas(), 0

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
        return Match(found, state, device, self._arenas)

    def _capture(self, *call: Any) -> _Variant | Uncapturable | None:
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
        return _Variant(captured) if captured else None


def device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    """A model on the meta device is planned for the CPU."""
    others = {x.device for x in tensors if x.device.type not in ("cpu", "meta")}
    if len(others) > 1 or any(device.type != "cuda" for device in others):
        refuse(f"Refold runs on a CPU or on one CUDA device, not on {', '.join(map(str, others))}")
    return others.pop() if others else torch.device("cpu")


def _modes(device: torch.device) -> Hashable:
    casts = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return torch.is_grad_enabled(), casts, torch.get_default_dtype()
