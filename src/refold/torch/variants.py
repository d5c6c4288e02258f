"""The steps of one model: which serves a call, and within which budget."""

import gc
import math
import pickle
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from refold.compiler import compile_step, plan_step
from refold.errors import BudgetError
from refold.ir.step import Step
from refold.plan import Plan
from refold.recent import Recent
from refold.runtime.executable import Executable
from refold.settings import Options
from refold.text import format_bytes
from refold.torch.capture.calls import Captured, capture
from refold.torch.capture.refusal import Uncapturable, located, refuse
from refold.torch.capture.state import ModelState, snapshot
from refold.torch.capture.trees import flatten
from refold.torch.memories import device_for
from refold.torch.plans import Planned, stops_at_the_plan
from refold.torch.running import Arenas, Invocation
from refold.train.steps import with_gradients

MANY_VARIANTS = 24


@dataclass
class _Variant:
    captured: Captured
    plans: dict[Options, Plan | BudgetError] = field(default_factory=dict)
    executables: dict[Options, Executable] = field(default_factory=dict)

    def step(self) -> Step:
        """A call that gives only a loss runs its backward pass at once, so both can stream."""
        forward, learnt, varying = self.captured.step, self.captured.learnt, self.captured.varying
        if not learnt:
            return forward
        is_loss = len(varying) == 1 and forward.outputs[varying[0]].size == 1
        return with_gradients(forward, learnt, seeded=() if is_loss else varying, joint=is_loss)


class Variants:
    def __init__(self, model: torch.nn.Module, function: Callable[..., Any]) -> None:
        self._model, self._function = model, function
        self._variants: Recent[_Variant | Uncapturable] = Recent(MANY_VARIANTS)
        self._arenas, self._captures = Arenas(), 0

    def call(self, options: Options, args: Sequence[Any], kwargs: Any) -> Callable[[], Any]:
        """What runs the call. Up to then nothing has changed. Raises Uncapturable, BudgetError."""
        variant, state, device = self._variant_for(args, kwargs)
        captured = variant.captured
        tensors = [state.tensors[x] if isinstance(x, int) else x for x in captured.sources]
        if captured.wants_checkpoints and options.memory == "auto":
            options = replace(options, memory="sublinear")
        learnt = [tensors[position] for position in captured.learnt]
        held = sum(x.grad.nbytes for x in learnt if x.is_leaf and x.grad is not None)
        chosen, plan = _within_budget(variant, options, held, device)
        if stops_at_the_plan():
            raise Planned(replace(plan, peak_bytes=plan.peak_bytes + held))
        if chosen not in variant.executables:
            variant.executables[chosen] = compile_step(variant.step(), chosen, device_for(device))
            gc.collect()
            device_for(device).release_memory()
        budget = options.memory if isinstance(options.memory, int) else math.inf
        room = max(budget - held - plan.peak_bytes, 0) + plan.arena_bytes
        executable = variant.executables[chosen]

        def run() -> Any:
            outputs = Invocation(captured, executable, tensors, device, self._arenas, room).run()
            for position in captured.complexes:
                outputs[position] = torch.view_as_complex(outputs[position])
            for module, name, position in captured.assignments:
                setattr(state.modules[module], name, outputs[position])
            return captured.tree.fill(outputs)

        return run

    def _variant_for(
        self, args: Sequence[Any], kwargs: Any
    ) -> tuple[_Variant, ModelState, torch.device]:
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
        return found, state, device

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


def _within_budget(
    variant: _Variant, options: Options, held: int, device: torch.device
) -> tuple[Options, Plan]:
    """Leaves room for the `held` gradients of earlier calls, if any plan does."""

    def planned(options: Options) -> Plan | BudgetError:
        if options not in variant.plans:
            try:
                kernels = device_for(device).kernel_cache(options)
                variant.plans[options] = plan_step(variant.step(), options, kernels)
            except BudgetError as error:
                variant.plans[options] = BudgetError(str(error), error.smallest_bytes)
        return variant.plans[options]

    if held and isinstance(budget := options.memory, int):
        usual = variant.plans.get(options)
        if not (isinstance(usual, Plan) and usual.peak_bytes + held <= budget):
            tighter = replace(options, memory=max(budget - held, 1))
            if isinstance(plan := planned(tighter), Plan):
                return tighter, plan
            if isinstance(planned(options), Plan):
                warnings.warn(
                    f"the gradients of earlier calls take {format_bytes(held)} beyond the budget. "
                    f"To accumulate within it, allow {format_bytes(plan.smallest_bytes + held)}",
                    stacklevel=2,
                )
    if isinstance(plan := planned(options), BudgetError):
        raise BudgetError(str(plan), plan.smallest_bytes)
    return options, plan
