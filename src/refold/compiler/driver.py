"""Plans a step, or recalls its plan from the cache, and compiles its kernels for a device."""

import functools
import gc
import pickle
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from refold import cache
from refold.codegen.kernel_cache import KernelCache
from refold.codegen.workers import call_apart
from refold.compiler.candidates import choose
from refold.compiler.capacity import require_memory
from refold.compiler.instructions import Listing, list_instructions
from refold.compiler.lowerings import Lowerings
from refold.compiler.memo import Memo, foreign_primitives
from refold.compiler.summary import summarise
from refold.errors import BudgetError
from refold.ir.step import Signature, Step
from refold.plan import Plan
from refold.runtime.device import Device
from refold.runtime.executable import Executable
from refold.settings import Options
from refold.support.collector import collecting_by_hand
from refold.target import CpuTarget

WORTH_RELEASING = 100  # kernels
WORTH_A_WORKER = 3000  # nodes, whose planning would leave this process tens of MiB larger


class PlannedStep(NamedTuple):
    """A step that has its plan, but whose kernels are not compiled yet."""

    plan: Plan
    signature: Signature
    listing: Listing


class DeferredStep(NamedTuple):
    """A step that takes long to build. One of the same `name` is the same, and may be cached."""

    name: object
    build: Callable[[], Step]


def plan_step(step: Step, options: Options, kernels: KernelCache[Any]) -> Plan:
    """Plans a step without allocating a tensor or compiling a kernel. Raises BudgetError."""
    return recall_or_plan(step, options, kernels).plan


def compile_step(step: Step | PlannedStep, options: Options, device: Device) -> Executable:
    """Plans the step, unless that is done, and loads its kernels. Raises BudgetError."""
    kernels = device.kernel_cache(options)
    planned = recall_or_plan(step, options, kernels) if isinstance(step, Step) else step
    plan, signature, listing = planned
    require_memory(plan, device)
    with collecting_by_hand():
        loaded = device.load(kernels.compile(listing.kernels, options.threads), options.threads)
    release_memory(plan, device)
    return Executable(plan, signature, listing.program, loaded, device)


def recall_or_plan(
    step: Step | DeferredStep, options: Options, kernels: KernelCache[Any]
) -> PlannedStep:
    """Plans a step, unless the cache has its plan or its refusal. Raises BudgetError."""
    with collecting_by_hand():
        planned = _plan_or_refusal(step, options, kernels)
    if isinstance(planned, BudgetError):
        raise planned
    return planned


class _Request(NamedTuple):
    """All that planning needs."""

    build: Callable[[], Step]
    options: Options
    kernels: KernelCache[Any]
    memo: Memo


def _plan_or_refusal(
    step: Step | DeferredStep, options: Options, kernels: KernelCache[Any]
) -> PlannedStep | BudgetError:
    context = replace(options, memory=0), kernels.target, kernels.version
    build = functools.cache(step.build if isinstance(step, DeferredStep) else lambda: step)
    memo, nodes = _memo_of(step, build, context)

    def work() -> PlannedStep | BudgetError:
        # A front end's own primitives, and a GPU's libraries, are only in this process.
        if nodes < WORTH_A_WORKER or memo.hosts or not isinstance(kernels.target, CpuTarget):
            return _answer(_Request(build, options, kernels, memo))
        load = functools.partial(pickle.loads, pickle.dumps(replace(build())))  # its fields alone
        build.cache_clear()
        gc.collect(1)  # so that the plan can take the graph's place in the heap
        return call_apart(_answer, _Request(load, options, kernels, memo))

    return memo.recall(("plan", options.memory), work, always=True)


def _answer(request: _Request) -> PlannedStep | BudgetError:
    build, options, kernels, memo = request
    try:
        return run_pipeline(Lowerings(functools.cache(build), options, kernels, memo), options)
    except BudgetError as refusal:  # it takes as long to find as a plan, so is cached too
        return BudgetError(str(refusal), refusal.smallest_bytes)


def run_pipeline(lowerings: Lowerings, options: Options) -> PlannedStep:
    """Chooses a candidate, checks it, and writes it down for the user and for the device.

    The passes of `passes/pipeline.py` run as the choice asks for lowerings.
    """
    chosen, among = choose(options.memory, lowerings)
    chosen.check()
    plan, outline = summarise(chosen, lowerings.baseline, options.memory), among.outline
    listing = list_instructions(chosen, outline.constants, options.threads)
    return PlannedStep(plan, outline.signature, listing)


def _memo_of(
    step: Step | DeferredStep, build: Callable[[], Step], context: object
) -> tuple[Memo, int]:
    """Returns the step's entries in the cache, and its number of nodes.

    A deferred step is looked up by its name, unless it has to be built for its host primitives.
    """
    if isinstance(step, Step):
        return Memo.of(step, context), len(step.graph.nodes)
    key = cache.key_for(step.name, context)

    def survey() -> tuple[bool, int]:
        return any(foreign_primitives(build().graph)), len(build().graph.nodes)

    has_hosts, nodes = cache.recall(key, survey, always=True)
    return Memo.of(build(), context) if has_hosts else Memo(key), nodes


def release_memory(plan: Plan, device: Device) -> None:
    """Gives back what compiling left behind, so that a first run stays within its plan too."""
    if len(plan.steps) > WORTH_RELEASING:
        device.release_memory()
