"""Takes a joint graph the rest of the way to tasks, loops' bodies included."""

from collections.abc import Callable
from functools import partial

from refold import planner
from refold.compiler.tasks import Choice, Tasks, as_tasks
from refold.ir.fused import Fused
from refold.ir.graph import Graph, Stage
from refold.ir.loop import Loop
from refold.passes.fusion.groups import fuse
from refold.passes.min_cut import cut
from refold.passes.split_reductions import block_reductions
from refold.target import Machine, Needs
from refold.train.steps import Joint, join_body

Scheduler = Callable[[planner.Problem], planner.Schedule]


class Lowering:
    """`needs` tells what the runtime needs for a kernel. If `thrifty`, backward recomputes what
    is nearly free, and nodes' demands to be recomputed, or not to be, are heeded."""

    def __init__(
        self, machine: Machine, needs: Callable[[Fused], Needs], fuses: bool, thrifty: bool
    ) -> None:
        self.machine, self._needs, self._fuses, self._thrifty = machine, needs, fuses, thrifty
        self._bodies: dict[Graph, Tasks] = {}

    def fused(self, joint: Joint) -> Joint:
        return joint.through(
            partial(block_reductions, stage=Stage.BACKWARD),
            *[cut] * self._thrifty,
            joint.separate_results,
            partial(
                fuse,
                enabled=self._fuses,
                into_products=not self.machine.library_products,
                apart=joint.updates,
                replaced=joint.replaced,
            ),
        )

    def tasks(self, fused: Joint, schedule_body: Scheduler = planner.keep) -> Tasks:
        bodies: dict[Graph, Choice] = {}
        for loop in [node.op for node in fused.graph.nodes if isinstance(node.op, Loop)]:
            for body, _ in loop.turns:
                if body not in self._bodies:
                    self._bodies[body] = self.tasks(self.fused(join_body(body, loop)))
                bodies[body] = Choice(self._bodies[body], schedule_body(self._bodies[body].problem))
        return as_tasks(fused, self.machine, self._needs, bodies, mirrors=self._thrifty)
