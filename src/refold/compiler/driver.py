"""Runs the pipeline, or recalls what it gave before, and links the result for a device."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from refold import cache
from refold.codegen.kernel_cache import KernelCache
from refold.collector import collecting_by_hand
from refold.compiler.memo import Memo, foreign_primitives
from refold.compiler.pipeline import PlannedStep, run_pipeline
from refold.errors import BudgetError, Error
from refold.ir.step import Step
from refold.plan import Plan
from refold.runtime.device import Device
from refold.runtime.executable import Executable
from refold.settings import Options
from refold.text import format_bytes

WORTH_RELEASING = 100  # kernels


class DeferredStep(NamedTuple):
    """A step that takes long to build. One of the same `name` is the same, and may be cached."""

    name: object
    build: Callable[[], Step]


def plan_step(step: Step, options: Options, kernels: KernelCache[Any]) -> Plan:
    """Allocates no tensor and compiles no kernel. Raises BudgetError."""
    return recall_or_plan(step, options, kernels).plan


def compile_step(step: Step | PlannedStep, options: Options, device: Device) -> Executable:
    """Raises BudgetError."""
    kernels = device.kernel_cache(options)
    planned = recall_or_plan(step, options, kernels) if isinstance(step, Step) else step
    plan, signature, lowered = planned
    _require_room(plan, device)
    with collecting_by_hand():
        loaded = device.load(kernels.compile(lowered.kernels, options.threads), options.threads)
    release_memory(plan, device)
    return Executable(plan, signature, lowered.program, loaded, device)


def recall_or_plan(
    step: Step | DeferredStep, options: Options, kernels: KernelCache[Any]
) -> PlannedStep:
    """Raises BudgetError."""
    with collecting_by_hand():
        planned = _plan_or_refusal(step, options, kernels)
    if isinstance(planned, BudgetError):
        raise planned
    return planned


def _plan_or_refusal(
    step: Step | DeferredStep, options: Options, kernels: KernelCache[Any]
) -> PlannedStep | BudgetError:
    build, memo = _memo_of(step, (replace(options, memory=0), kernels.target, kernels.version))

    def work() -> PlannedStep | BudgetError:
        try:
            return run_pipeline(build, options, kernels, memo)
        except BudgetError as refusal:  # which takes as long to find
            return BudgetError(str(refusal), refusal.smallest_bytes)

    return memo.recall(("plan", options.memory), work, always=True)


def _memo_of(step: Step | DeferredStep, context: object) -> tuple[Callable[[], Step], Memo]:
    """A deferred step goes by its name, unless it has to be built for its host primitives."""
    if isinstance(step, Step):
        return lambda: step, Memo.of(step, context)
    build, key = functools.cache(step.build), cache.key_for(step.name, context)
    if cache.recall(key, lambda: any(foreign_primitives(build().graph)), always=True):
        return build, Memo.of(build(), context)
    return build, Memo(key)


def release_memory(plan: Plan, device: Device) -> None:
    """Gives back what compiling left behind, so that a first run keeps its word too."""
    if len(plan.steps) > WORTH_RELEASING:
        device.release_memory()


def _require_room(plan: Plan, device: Device) -> None:
    """A system may hand the memory out, and kill the process once it is used."""
    if plan.peak_bytes > (usable := device.usable_bytes()):
        raise Error(
            f"the step needs {format_bytes(plan.peak_bytes)}, but {device.name} has only "
            f"{format_bytes(int(usable))} to give; set a budget, such as "
            f'refold.options(memory="{int(0.8 * usable) >> 20}MiB")'
        )
