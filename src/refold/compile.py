"""The driver: from a step to its plan, and on to a program that runs it."""

from dataclasses import replace
from functools import partial

from refold import cache, memory
from refold.choose import Choice, choose
from refold.ir.fused import Fused
from refold.ir.graph import Node
from refold.ir.host import HostPrimitive
from refold.ir.loop import Loop
from refold.joint import Joint, join
from refold.listing import dump_listing, list_calls, parse_listing, summarise
from refold.machine import Needs
from refold.passes.block import block_reductions
from refold.passes.cut import cut
from refold.passes.fuse import fuse
from refold.passes.layout import lay_out
from refold.passes.narrow import narrow
from refold.passes.simplify import expand, simplify
from refold.plan import Plan
from refold.progress import progress
from refold.runtime.cpu import host, jit
from refold.runtime.cpu.kernels import Catalogue, LoadedKernel, find_kernel
from refold.runtime.cpu.program import Arena, HostStep, Listing, Program, Tensor
from refold.settings import Options
from refold.step import Step
from refold.tasks import Tasks, as_tasks

__all__ = ["Arena", "Program", "Tensor", "compile_step", "plan_step"]


def plan_step(step: Step, options: Options) -> Plan:
    """Allocates no tensor and compiles no kernel. Raises BudgetError."""
    return (_cached(_key(step, options)) or _Compilation(step, options).listing).plan


def compile_step(step: Step, options: Options, arena: Arena) -> Program:
    """Raises BudgetError."""
    if listing := _cached(_key(step, options)):
        found = {call.key: find_kernel(call.key) for call in listing.calls}
        if all(found.values()):
            return Program(listing, {key: kernel for key, kernel in found.items() if kernel}, arena)
    program = _Compilation(step, options).program(arena)
    jit.release_memory()
    return program


def _key(step: Step, options: Options) -> str:
    return cache.key_for(step.graph.text(), step, options, jit.host(), jit.VERSION)


def _cached(key: str) -> Listing | None:
    stored = cache.fetch(key)
    return parse_listing(stored) if stored else None


class _Compilation:
    def __init__(self, step: Step, options: Options) -> None:
        self.options = options
        self.catalogue = Catalogue(replace(jit.host(), threads=options.threads))
        self.bodies: dict[Loop, _Compilation] = {}

        joint = join(step).through(
            expand, simplify, narrow, lay_out, simplify, block_reductions, simplify
        )
        infers = not (step.gradients or step.states or step.joint)
        fast = joint.with_packed_weights(self.catalogue.machine) if infers else joint
        plain = self._tasks(fast, mirrors=False)
        self.choice = kept = Choice(plain, memory.keep(plain.problem))
        if options.memory != "keep":
            lean = joint.through(cut) if step.gradients else joint
            same = not step.gradients and len(fast.sizes) == len(joint.sizes)
            self.choice = choose(
                options.memory, kept, plain if same else self._tasks(lean, mirrors=True)
            )
        memory.check(self.choice.tasks.problem, self.choice.schedule)

        self.listing = Listing(
            summarise(self.choice, kept),
            list_calls(self.choice, self._name),
            len(step.arrays),
            self.choice.tasks.joint.sizes[len(step.arrays) :],
            options.threads,
        )
        cache.keep(_key(step, options), dump_listing(self.listing))

    def _tasks(self, joint: Joint, mirrors: bool) -> Tasks:
        fused = joint.through(
            joint.separate_results,
            partial(fuse, enabled=self.options.fuse, apart=joint.updates, replaced=joint.replaced),
        )
        return as_tasks(fused, self.catalogue.machine, self._needs, mirrors)

    def _body(self, loop: Loop) -> "_Compilation":
        if loop not in self.bodies:
            step = Step(loop.body, joint=True)
            self.bodies[loop] = _Compilation(step, replace(self.options, memory="keep"))
        return self.bodies[loop]

    def _needs(self, node: Node) -> Needs:
        if isinstance(node.op, Loop):
            return Needs(
                sum(host.slot_sizes(node.op)) + self._body(node.op).listing.plan.arena_bytes
            )
        return self.catalogue.needs(node.op) if isinstance(node.op, Fused) else Needs()

    def _name(self, node: Node) -> str:
        """A host step is in no cache, so a listing that has one is compiled anew each time."""
        return self.catalogue.key(node.op) if isinstance(node.op, Fused) else f"host{node.serial}"

    def program(self, arena: Arena) -> Program:
        nodes = {self._name(node): node for node in self.choice.tasks.nodes}
        code: dict[str, LoadedKernel | HostStep] = {}
        with progress("Compiling") as advance:
            for name, node in nodes.items():
                if isinstance(node.op, Fused):
                    code[name] = self.catalogue.load(node.op)
                elif isinstance(node.op, Loop):
                    inner = Arena()
                    code[name] = host.loop_step(
                        node, node.op, self._body(node.op).program(inner), inner
                    )
                else:
                    assert isinstance(node.op, HostPrimitive)
                    code[name] = host.primitive_step(node, node.op)
                advance(len(code) / len(nodes))
        return Program(self.listing, code, arena)
