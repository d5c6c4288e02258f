"""The driver: from a step to its plan, and on to a program that runs it."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from refold import cache, memory
from refold.errors import Error
from refold.ir.fused import Fused
from refold.ir.graph import Node, Stage
from refold.machine import Processor
from refold.passes.block import block_reductions
from refold.passes.layout import lay_out
from refold.passes.narrow import narrow
from refold.passes.simplify import expand, simplify
from refold.plan import Plan, dump_plan, format_bytes, parse_plan
from refold.planning.calls import list_calls
from refold.planning.choose import Chooser
from refold.planning.joint import join
from refold.planning.lower import Lowering
from refold.planning.summary import summarise
from refold.planning.tasks import Choice
from refold.progress import progress
from refold.runtime.base import Catalogue, HostStep, Runtime
from refold.runtime.listing import Listing, parse_listing
from refold.runtime.loops import link
from refold.runtime.program import Arena, Program, Tensor
from refold.settings import Options
from refold.step import Step

__all__ = ["Arena", "Program", "Tensor", "compile_step", "plan_step"]

WORTH_COLLECTING = 100  # kernels


def plan_step(step: Step, options: Options, catalogue: Catalogue[Any]) -> Plan:
    """Allocates no tensor and compiles no kernel. Raises BudgetError."""
    key = _key(step, options, catalogue)
    return (_recall(key) or _plan(step, options, catalogue, key)[:2])[0]


def compile_step(step: Step, options: Options, arena: Arena) -> Program:
    """For the arena's device. Raises BudgetError."""
    runtime = arena.runtime
    key = _key(step, options, runtime.catalogue(options))
    if recalled := _recall(key):
        plan, listing = recalled
        _require_room(plan, runtime)
        keys = listing.code_keys()  # a host step is in no cache, so is always planned anew
        compiled = {key: stored for key in keys if (stored := cache.fetch(key))}
        if len(compiled) == len(keys):
            return link(plan, listing, runtime.load(compiled), arena)
    plan, listing, compiled, hosts = _compile(step, options, runtime, key)
    _release_memory(plan, runtime)
    return link(plan, listing, {**runtime.load(compiled), **hosts}, arena)


def _compile(
    step: Step, options: Options, runtime: Runtime, plan_key: str
) -> tuple[Plan, Listing, dict[str, bytes], dict[str, HostStep]]:
    catalogue = runtime.catalogue(options)
    plan, listing, nodes = _plan(step, options, catalogue, plan_key)
    _require_room(plan, runtime)
    _release_memory(plan, runtime)
    keys, compiled, hosts = listing.code_keys(), {}, {}
    with progress("Compiling") as advance:
        for done, key in enumerate(keys, start=1):
            if isinstance(op := nodes[key].op, Fused):
                compiled[key] = catalogue.compile(op)
            else:
                hosts[key] = runtime.host_step(nodes[key])
            advance(done / len(keys))
    return plan, listing, compiled, hosts


def _release_memory(plan: Plan, runtime: Runtime) -> None:
    """Frees the discarded graphs, which are cyclic, so that a first run keeps its word too."""
    if len(plan.steps) > WORTH_COLLECTING:
        gc.collect()
        runtime.release_memory()


def _plan(
    step: Step, options: Options, catalogue: Catalogue[Any], plan_key: str
) -> tuple[Plan, Listing, dict[str, Node]]:
    with _collecting_rarely(len(step.graph.nodes)):
        choice, kept = _choose(step, options, catalogue)
        nodes: dict[str, Node] = {}

        def name(node: Node) -> str:
            key = catalogue.key(node.op) if isinstance(node.op, Fused) else f"host{node.serial}"
            nodes[key] = node
            return key

        plan = summarise(choice, kept, options.memory)
        listing = list_calls(choice, name, options.threads)
        cache.keep(plan_key, json.dumps([dump_plan(plan), listing]).encode())
    return plan, listing, nodes


@contextmanager
def _collecting_rarely(nodes: int) -> Iterator[None]:
    """On a huge graph, Python's collector would otherwise take a third of the time."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, nodes), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def _choose(step: Step, options: Options, catalogue: Catalogue[Any]) -> tuple[Choice, Choice]:
    """What will run, and what would under "keep"."""
    machine = catalogue.machine
    # Whatever sets the bits of a forward value happens here, before any choice about memory.
    joint = join(step).through(
        expand,
        simplify,
        partial(narrow, machine=machine),
        partial(lay_out, machine=machine),
        partial(block_reductions, stage=Stage.FORWARD),
    )

    lowering = partial(Lowering, machine, catalogue.needs, options.fuse)
    infers = not (step.gradients or step.states or step.joint)
    packs = infers and isinstance(machine, Processor)
    plain = lowering(thrifty=False)
    tasks = plain.tasks(plain.fused(joint.with_packed_weights(machine) if packs else joint))
    choice = kept = Choice(tasks, memory.keep(tasks.problem))
    if options.memory != "keep":
        with progress("Planning") as advance:
            chooser = Chooser(joint, kept, lowering(thrifty=True), options.stream, advance)
            choice = chooser.choose(options.memory)
    choice.check()
    return choice, kept


def _require_room(plan: Plan, runtime: Runtime) -> None:
    """A system may hand the memory out, and kill the process once it is used."""
    if plan.peak_bytes > (usable := runtime.usable_bytes()):
        raise Error(
            f"the step needs {format_bytes(plan.peak_bytes)}, but {runtime.name} has only "
            f"{format_bytes(int(usable))} to give; set a budget, such as "
            f'refold.options(memory="{int(0.8 * usable) >> 20}MiB")'
        )


def _key(step: Step, options: Options, catalogue: Catalogue[Any]) -> str:
    return cache.key_for(step.graph.text(), step, options, catalogue.machine, catalogue.version)


def _recall(key: str) -> tuple[Plan, Listing] | None:
    if (stored := cache.fetch(key)) is None:
        return None
    plan, listing = json.loads(stored)
    return parse_plan(plan), parse_listing(listing)
