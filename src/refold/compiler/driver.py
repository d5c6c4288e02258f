"""The driver: from a step to its plan, and on to a program that runs it."""

import gc
import pickle
from functools import partial
from typing import Any, NamedTuple

from refold import cache, planner
from refold.collector import collecting_rarely
from refold.compiler.candidates import Chooser
from refold.compiler.instructions import list_calls
from refold.compiler.pipeline import Lowering
from refold.compiler.summary import summarise
from refold.compiler.tasks import Candidate
from refold.errors import Error
from refold.ir.fused import Fused
from refold.ir.graph import Node, Stage
from refold.ir.loop import Loop
from refold.ir.step import Step
from refold.passes.layout import assign_layouts
from refold.passes.simplify import decompose, simplify
from refold.passes.small_contractions import lower_small_contractions
from refold.passes.split_reductions import split_reductions
from refold.plan import Plan, format_bytes
from refold.progress import progress
from refold.runtime.device import Device, KernelCache
from refold.runtime.frame import Arena, Frame, Tensor
from refold.runtime.loops import link
from refold.runtime.program import Program
from refold.settings import Options
from refold.target import CpuTarget
from refold.train.steps import join

__all__ = ["Arena", "Frame", "Tensor", "compile_step", "plan_step"]

WORTH_COLLECTING = 100  # kernels


class _Planned(NamedTuple):
    plan: Plan
    listing: Program
    kernels: dict[str, bytes]  # each a pickled Fused, read only if its code is not in the cache


def plan_step(step: Step, options: Options, catalogue: KernelCache[Any]) -> Plan:
    """Allocates no tensor and compiles no kernel. Raises BudgetError."""
    key = _key(step, options, catalogue)
    return (_recall(key) or _plan(step, options, catalogue, key)[0]).plan


def compile_step(step: Step, options: Options, arena: Arena) -> Frame:
    """For the arena's device. Raises BudgetError."""
    runtime = arena.runtime
    catalogue = runtime.catalogue(options)
    key, hosts = _key(step, options, catalogue), {}
    planned = _recall(key)
    if not planned or len(planned.kernels) < len(planned.listing.code_keys()):  # host steps
        planned, nodes = _plan(step, options, catalogue, key)
        hosts = {key: runtime.host_step(node) for key, node in nodes.items()}
    plan, listing, kernels = planned
    _require_room(plan, runtime)
    compiled = {key: stored for key in kernels if (stored := cache.fetch(key))}
    if missing := [key for key in kernels if key not in compiled]:
        _release_memory(plan, runtime)
        with progress("Compiling") as advance:
            for done, key in enumerate(missing, start=1):
                compiled[key] = catalogue.compile(pickle.loads(kernels[key]))
                advance(done / len(missing))
        _release_memory(plan, runtime)
    return link(plan, listing, {**runtime.load(compiled), **hosts}, arena)


def _release_memory(plan: Plan, runtime: Device) -> None:
    """Frees the discarded graphs, which are cyclic, so that a first run keeps its word too."""
    if len(plan.steps) > WORTH_COLLECTING:
        gc.collect()
        runtime.release_memory()


def _plan(
    step: Step, options: Options, catalogue: KernelCache[Any], plan_key: str
) -> tuple[_Planned, dict[str, Node]]:
    """Also gives the host steps."""
    with collecting_rarely(len(step.graph.nodes)):
        choice, kept = _choose(step, options, catalogue)
        kernels: dict[str, bytes] = {}
        hosts: dict[str, Node] = {}

        def name(node: Node) -> str:
            if isinstance(node.op, Fused):
                if (key := catalogue.key(node.op)) not in kernels:
                    kernels[key] = pickle.dumps(node.op)
                return key
            if not isinstance(node.op, Loop):
                hosts[f"host{node.serial}"] = node
            return f"host{node.serial}"

        plan = summarise(choice, kept, options.memory)
        planned = _Planned(plan, list_calls(choice, name, options.threads), kernels)
        cache.keep(plan_key, pickle.dumps(planned))
    return planned, hosts


def _choose(
    step: Step, options: Options, catalogue: KernelCache[Any]
) -> tuple[Candidate, Candidate]:
    """What will run, and what would under "keep"."""
    target = catalogue.target
    # Whatever sets the bits of a forward value happens here, before any choice about memory.
    joint = join(step).through(
        decompose,
        simplify,
        partial(lower_small_contractions, target=target),
        partial(assign_layouts, target=target),
        partial(split_reductions, stage=Stage.FORWARD),
    )

    lowering = partial(Lowering, target, catalogue.needs, options.fuse)
    infers = not (step.gradients or step.states or step.joint)
    packs = infers and isinstance(target, CpuTarget)
    plain = lowering(thrifty=False)
    tasks = plain.tasks(plain.fused(joint.with_packed_weights(target) if packs else joint))
    choice = kept = Candidate(tasks, planner.keep(tasks.problem))
    if options.memory != "keep":
        with progress("Planning") as advance:
            chooser = Chooser(joint, kept, lowering(thrifty=True), options.stream, advance)
            choice = chooser.choose(options.memory)
    choice.check()
    return choice, kept


def _require_room(plan: Plan, runtime: Device) -> None:
    """A system may hand the memory out, and kill the process once it is used."""
    if plan.peak_bytes > (usable := runtime.usable_bytes()):
        raise Error(
            f"the step needs {format_bytes(plan.peak_bytes)}, but {runtime.name} has only "
            f"{format_bytes(int(usable))} to give; set a budget, such as "
            f'refold.options(memory="{int(0.8 * usable) >> 20}MiB")'
        )


def _key(step: Step, options: Options, catalogue: KernelCache[Any]) -> str:
    return cache.key_for(step.graph.text(), step, options, catalogue.target, catalogue.version)


def _recall(key: str) -> _Planned | None:
    stored = cache.fetch(key)
    return pickle.loads(stored) if stored else None
