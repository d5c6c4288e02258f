"""Takes a joint graph the rest of the way to tasks, loops' bodies included."""

from collections.abc import Callable
from functools import partial

from refold import planner
from refold.compiler.tasks import Candidate, TaskGraph, as_tasks
from refold.ir.fused import Fused
from refold.ir.graph import Graph, Stage
from refold.ir.loop import Loop
from refold.passes.fusion.groups import fuse
from refold.passes.min_cut import rematerialise
from refold.passes.split_reductions import split_reductions
from refold.target import Resources, Target
from refold.train.steps import Joint, join_body

Scheduler = Callable[[planner.Problem], planner.Schedule]


class Lowering:
    """`needs` tells what the runtime needs for a kernel. If `thrifty`, backward recomputes what
    is nearly free, and nodes' demands to be recomputed, or not to be, are heeded."""

    def __init__(
        self, target: Target, needs: Callable[[Fused], Resources], fuses: bool, thrifty: bool
    ) -> None:
        self.target, self._needs, self._fuses, self._thrifty = target, needs, fuses, thrifty
        self._bodies: dict[Graph, TaskGraph] = {}

    def fused(self, joint: Joint) -> Joint:
        return joint.through(
            partial(split_reductions, stage=Stage.BACKWARD),
            *[rematerialise] * self._thrifty,
            joint.separate_results,
            partial(
                fuse,
                enabled=self._fuses,
                into_products=not self.target.library_products,
                apart=joint.updates,
                replaced=joint.replaced,
            ),
        )

    def tasks(self, fused: Joint, schedule_body: Scheduler = planner.keep) -> TaskGraph:
        bodies: dict[Graph, Candidate] = {}
        for loop in [node.op for node in fused.graph.nodes if isinstance(node.op, Loop)]:
            for body, _ in loop.iterations:
                if body not in self._bodies:
                    self._bodies[body] = self.tasks(self.fused(join_body(body, loop)))
                bodies[body] = Candidate(
                    self._bodies[body], schedule_body(self._bodies[body].problem)
                )
        return as_tasks(fused, self.target, self._needs, bodies, mirrors=self._thrifty)
