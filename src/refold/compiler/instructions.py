"""Writes a chosen schedule down for a device."""

import pickle
from typing import Any, NamedTuple

from refold.codegen.kernel_cache import KernelCache
from refold.compiler.tasks import Candidate, TaskGraph, loop_operands
from refold.ir.fused import Fused
from refold.ir.graph import Node, Stage
from refold.ir.host import HostPrimitive
from refold.ir.loop import Loop
from refold.planner import Run
from refold.runtime.program import ARENA, HostCall, Instruction, LoopProgram, Program, Section


class Lowered(NamedTuple):
    program: Program
    kernels: dict[str, bytes]  # each a pickled Fused, read only if its code is not in the cache


def list_instructions(chosen: Candidate, kernels: KernelCache[Any], threads: int) -> Lowered:
    pickled: dict[str, bytes] = {}

    def key_of(node: Node) -> str:
        if not isinstance(node.op, Fused):
            return f"node{node.serial}"
        if (key := kernels.key(node.op)) not in pickled:
            pickled[key] = pickle.dumps(node.op)
        return key

    def program(candidate: Candidate) -> Program:
        tasks, schedule = candidate.tasks, candidate.schedule
        replaced = set(tasks.step.replaces) - {None}
        instructions = [
            Instruction(
                key_of(tasks.nodes[run.task]),
                _section(run, tasks, replaced),
                tasks.problem.tasks[run.task].cost,
                _arguments(run),
            )
            for run in schedule.runs
        ]
        return Program(
            instructions,
            {
                key_of(n): _host_call(n.op, n)
                for n in tasks.nodes
                if isinstance(n.op, HostPrimitive)
            },
            {key_of(n): loop(n.op, tasks) for n in tasks.nodes if isinstance(n.op, Loop)},
            tasks.step.constants,
            tasks.step.derived,
            schedule.arena_bytes,
            threads,
        )

    def loop(op: Loop, tasks: TaskGraph) -> LoopProgram:
        bodies = [(program(tasks.bodies[body]), times) for body, times in op.iterations]
        step, inputs = tasks.bodies[op.iterations[0].body].tasks.step, len(op.sliced)
        return LoopProgram(loop_operands(op), (*range(inputs), *step.result_homes), inputs, bodies)

    return Lowered(program(chosen), pickled)


def _section(run: Run, tasks: TaskGraph, replaced: set[int | None]) -> Section:
    if run.task not in tasks.updates and not any(home in replaced for home, _ in run.writes):
        return Section(run.stage)
    if tasks.step.packs:
        return Section.PACK
    return Section.UPDATE if tasks.nodes[run.task].origin.stage is Stage.FORWARD else Section.COMMIT


def _arguments(run: Run) -> list[tuple[int, int]]:
    places = [(ARENA if home is None else home, at) for home, at in (*run.reads, *run.writes)]
    return [*places, (ARENA, run.scratch)]


def _host_call(op: HostPrimitive, node: Node) -> HostCall:
    return HostCall(op, [x.type for x in node.inputs], [y.type for y in node.outputs])
