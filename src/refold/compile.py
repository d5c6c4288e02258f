"""The driver: from a step to its plan, and on to a program that runs it."""

import json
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
from refold.runtime.cpu.kernels import Catalogue, find_kernel
from refold.runtime.cpu.listing import Listing, parse_listing
from refold.runtime.cpu.loops import link
from refold.runtime.cpu.program import Arena, Code, Program, Tensor
from refold.settings import Options
from refold.step import Step

__all__ = ["Arena", "Program", "Tensor", "compile_step", "plan_step"]


def plan_step(step: Step, options: Options) -> Plan:
    """Allocates no tensor and compiles no kernel. Raises BudgetError."""
    return (_recall(step, options) or _plan(step, options, _catalogue(options))[:2])[0]


def compile_step(step: Step, options: Options, arena: Arena) -> Program:
    """Raises BudgetError."""
    if recalled := _recall(step, options):
        plan, listing = recalled
        _require_room(plan)
        found = {key: find_kernel(key) for key in listing.code_keys()}  # a host step is in no cache
        if all(found.values()):
            return link(plan, listing, {key: code for key, code in found.items() if code}, arena)
    program = _compile(step, options, arena)
    jit.release_memory()
    return program


def _compile(step: Step, options: Options, arena: Arena) -> Program:
    catalogue = _catalogue(options)
    plan, listing, nodes = _plan(step, options, catalogue)
    _require_room(plan)
    code: dict[str, Code] = {}
    with progress("Compiling") as advance:
        for key in (keys := listing.code_keys()):
            node = nodes[key]
            code[key] = catalogue.load(node.op) if isinstance(node.op, Fused) else host_step(node)
            advance(len(code) / len(keys))
    return link(plan, listing, code, arena)


def _plan(
    step: Step, options: Options, catalogue: Catalogue
) -> tuple[Plan, Listing, dict[str, Node]]:
    # Whatever sets the bits of a forward value happens here, before any choice about memory.
    block_forward = partial(block_reductions, stage=Stage.FORWARD)
    joint = join(step).through(expand, simplify, narrow, lay_out, simplify, block_forward)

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

    nodes: dict[str, Node] = {}

    def name(node: Node) -> str:
        key = catalogue.key(node.op) if isinstance(node.op, Fused) else f"host{node.serial}"
        nodes[key] = node
        return key

    plan, listing = (
        summarise(choice, kept),
        list_calls(choice, name, options.threads),
    )
    cache.keep(_key(step, options), json.dumps([dump_plan(plan), listing]).encode())
    return plan, listing, nodes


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
