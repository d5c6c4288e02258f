"""Runs the pipeline, or recalls what it gave before, and links the result for a device."""

import gc
import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from refold import cache
from refold.codegen.kernel_cache import KernelCache
from refold.collector import collecting_rarely
from refold.compiler.instructions import Lowered
from refold.compiler.pipeline import run_pipeline
from refold.errors import BudgetError, Error
from refold.ir.graph import Graph
from refold.ir.host import HostPrimitive
from refold.ir.loop import Loop
from refold.ir.step import Signature, Step
from refold.plan import Plan
from refold.progress import progress
from refold.runtime.device import Device
from refold.runtime.executable import Executable
from refold.settings import Options
from refold.text import format_bytes

WORTH_COLLECTING = 100  # kernels


class DeferredStep(NamedTuple):
    """A step that takes long to build. One of the same `name` is the same, and may be cached."""

    name: object
    build: Callable[[], Step]


class PlannedStep(NamedTuple):
    plan: Plan
    signature: Signature
    lowered: Lowered


def plan_step(step: Step, options: Options, kernels: KernelCache[Any]) -> Plan:
    """Allocates no tensor and compiles no kernel. Raises BudgetError."""
    return recall_or_plan(step, options, kernels).plan


def compile_step(step: Step | PlannedStep, options: Options, device: Device) -> Executable:
    """Raises BudgetError."""
    kernels = device.kernel_cache(options)
    planned = recall_or_plan(step, options, kernels) if isinstance(step, Step) else step
    plan, signature, lowered = planned
    _require_room(plan, device)
    loaded = device.load(_machine_code(planned, kernels, device))
    if len(plan.steps) > WORTH_COLLECTING:
        # The loader's working copies are freed already, so a warm start is spared a collection.
        device.release_memory()
    return Executable(plan, signature, lowered.program, loaded, device)


def _machine_code(
    planned: PlannedStep, kernels: KernelCache[Any], device: Device
) -> dict[str, bytes]:
    described = planned.lowered.kernels
    compiled = {key: stored for key in described if (stored := cache.fetch(key))}
    if missing := [key for key in described if key not in compiled]:
        release_memory(planned.plan, device)
        with progress("Compiling") as advance:
            for done, key in enumerate(missing, start=1):
                compiled[key] = kernels.compile(pickle.loads(described[key]))
                advance(done / len(missing))
        release_memory(planned.plan, device)
    return compiled


def recall_or_plan(
    step: Step | DeferredStep, options: Options, kernels: KernelCache[Any]
) -> PlannedStep:
    """A front end's host primitive may hold a user's function or a connection. The cache therefore
    refers to those by number, and a later step of the same text provides its own."""
    context, key = (options, kernels.target, kernels.version), None
    if isinstance(step, DeferredStep):
        if stored := cache.fetch(key := cache.key_for(step.name, *context)):
            return _recalled(stored, [])
        with collecting_rarely(10**6):
            step = step.build()
    found = [op for op in _host_primitives(step.graph) if not op.__module__.startswith("refold.ir")]
    hosts = list(dict.fromkeys(found))
    numbers = {op: number for number, op in enumerate(hosts)}
    if hosts or not key:
        equalities = [numbers[op] for op in found]  # which their text need not show
        key = cache.key_for(step.graph.text(), step, equalities, *context)
        if stored := cache.fetch(key):
            return _recalled(stored, hosts)

    planned: PlannedStep | BudgetError
    try:
        with collecting_rarely(len(step.graph.nodes)):
            plan, lowered = run_pipeline(step, options, kernels)
        planned = PlannedStep(plan, step.signature, lowered)
    except BudgetError as refusal:  # which takes as long to find
        planned = BudgetError(str(refusal), refusal.smallest_bytes)
    _PlanPickler(file := io.BytesIO(), numbers).dump(planned)
    cache.keep(key, file.getvalue())
    return _unless_refused(planned)


def _recalled(stored: bytes, hosts: list[HostPrimitive]) -> PlannedStep:
    return _unless_refused(_PlanUnpickler(stored, hosts).load())


def _unless_refused(planned: PlannedStep | BudgetError) -> PlannedStep:
    if isinstance(planned, BudgetError):
        raise planned
    return planned


class _PlanPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, numbers: dict[HostPrimitive, int]) -> None:
        super().__init__(file)
        self._numbers = numbers

    def persistent_id(self, value: object) -> int | None:
        return self._numbers.get(value) if isinstance(value, HostPrimitive) else None


class _PlanUnpickler(pickle.Unpickler):
    def __init__(self, stored: bytes, hosts: list[HostPrimitive]) -> None:
        super().__init__(io.BytesIO(stored))
        self._hosts = hosts

    def persistent_load(self, number: int) -> HostPrimitive:
        return self._hosts[number]


def _host_primitives(graph: Graph) -> Iterator[HostPrimitive]:
    for node in graph.nodes:
        if isinstance(node.op, HostPrimitive):
            yield node.op
        for body, _ in node.op.iterations if isinstance(node.op, Loop) else ():
            yield from _host_primitives(body)


def release_memory(plan: Plan, device: Device) -> None:
    """Frees the discarded graphs, which are cyclic, so that a first run keeps its word too."""
    if len(plan.steps) > WORTH_COLLECTING:
        gc.collect()
        device.release_memory()


def _require_room(plan: Plan, device: Device) -> None:
    """A system may hand the memory out, and kill the process once it is used."""
    if plan.peak_bytes > (usable := device.usable_bytes()):
        raise Error(
            f"the step needs {format_bytes(plan.peak_bytes)}, but {device.name} has only "
            f"{format_bytes(int(usable))} to give; set a budget, such as "
            f'refold.options(memory="{int(0.8 * usable) >> 20}MiB")'
        )
