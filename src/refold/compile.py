"""The driver: from a step to its plan, and on to a program that runs it."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from refold import cache, memory
from refold.errors import Error
from refold.ir.fused import Fused
from refold.ir.graph import Node, Stage
from refold.limits import usable_memory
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
from refold.runtime.cpu import jit
from refold.runtime.cpu.host import host_step
from refold.runtime.cpu.kernels import Catalogue, load_kernels
from refold.runtime.cpu.listing import Listing, parse_listing
from refold.runtime.cpu.loops import link
from refold.runtime.cpu.program import Arena, HostStep, Program, Tensor
from refold.settings import Options
from refold.step import Step

__all__ = ["Arena", "Program", "Tensor", "compile_step", "plan_step"]

WORTH_COLLECTING = 100  # kernels


def plan_step(step: Step, options: Options) -> Plan:
    """Allocates no tensor and compiles no kernel. Raises BudgetError."""
    return (_recall(step, options) or _plan(step, options, _catalogue(options))[:2])[0]


def compile_step(step: Step, options: Options, arena: Arena) -> Program:
    """Raises BudgetError."""
    if recalled := _recall(step, options):
        plan, listing = recalled
        _require_room(plan)
        keys = listing.code_keys()  # a host step is in no cache, so is always planned anew
        compiled = {key: stored for key in keys if (stored := cache.fetch(key))}
        if len(compiled) == len(keys):
            return link(plan, listing, load_kernels(compiled), arena)
    plan, listing, compiled, hosts = _compile(step, options)
    _release_memory(plan)
    return link(plan, listing, {**load_kernels(compiled), **hosts}, arena)


def _compile(
    step: Step, options: Options
) -> tuple[Plan, Listing, dict[str, bytes], dict[str, HostStep]]:
    catalogue = _catalogue(options)
    plan, listing, nodes = _plan(step, options, catalogue)
    _require_room(plan)
    _release_memory(plan)
    keys, compiled, hosts = listing.code_keys(), {}, {}
    with progress("Compiling") as advance:
        for done, key in enumerate(keys, start=1):
            if isinstance(op := nodes[key].op, Fused):
                compiled[key] = catalogue.compile(op)
            else:
                hosts[key] = host_step(nodes[key])
            advance(done / len(keys))
    return plan, listing, compiled, hosts


def _release_memory(plan: Plan) -> None:
    """Frees the discarded graphs, which are cyclic, so that a first run keeps its word too."""
    if len(plan.steps) > WORTH_COLLECTING:
        gc.collect()
        jit.release_memory()


def _plan(
    step: Step, options: Options, catalogue: Catalogue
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
        cache.keep(_key(step, options), json.dumps([dump_plan(plan), listing]).encode())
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


def _choose(step: Step, options: Options, catalogue: Catalogue) -> tuple[Choice, Choice]:
    """What will run, and what would under "keep"."""
    # Whatever sets the bits of a forward value happens here, before any choice about memory.
    block_forward = partial(block_reductions, stage=Stage.FORWARD)
    joint = join(step).through(expand, simplify, narrow, lay_out, block_forward)

    lowering = partial(Lowering, catalogue.machine, catalogue.needs, options.fuse)
    infers = not (step.gradients or step.states or step.joint)
    plain = lowering(thrifty=False)
    tasks = plain.tasks(plain.fused(joint.with_packed_weights(plain.machine) if infers else joint))
    choice = kept = Choice(tasks, memory.keep(tasks.problem))
    if options.memory != "keep":
        with progress("Planning") as advance:
            chooser = Chooser(joint, kept, lowering(thrifty=True), options.stream, advance)
            choice = chooser.choose(options.memory)
    choice.check()
    return choice, kept


def _require_room(plan: Plan) -> None:
    """The system would hand the memory out, and kill the process once it was used."""
    if plan.peak_bytes > (usable := usable_memory()):
        raise Error(
            f"the step needs {format_bytes(plan.peak_bytes)}, but this machine has only "
            f"{format_bytes(int(usable))} to give; set a budget, such as "
            f'refold.options(memory="{int(0.8 * usable) >> 20}MiB")'
        )


def _catalogue(options: Options) -> Catalogue:
    return Catalogue(replace(jit.host(), threads=options.threads))


def _key(step: Step, options: Options) -> str:
    return cache.key_for(step.graph.text(), step, options, jit.host(), jit.VERSION)


def _recall(step: Step, options: Options) -> tuple[Plan, Listing] | None:
    if (stored := cache.fetch(_key(step, options))) is None:
        return None
    plan, listing = json.loads(stored)
    return parse_plan(plan), parse_listing(listing)
