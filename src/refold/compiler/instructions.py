"""Writes a chosen schedule down for a runtime."""

from collections.abc import Callable

from refold.compiler.tasks import Candidate, loop_operands
from refold.ir.graph import Node, Stage
from refold.ir.loop import Loop
from refold.planner import Run
from refold.runtime.program import ARENA, Instruction, LoopProgram, Program, Section


def list_calls(
    choice: Candidate, name: Callable[[Node], str], threads: int, is_body: bool = False
) -> Program:
    tasks = choice.tasks
    replaced = {tasks.joint.result_homes[result] for result in tasks.joint.replaced}

    def role(run: Run) -> Section:
        lasts = run.task in tasks.updates or any(home in replaced for home, _ in run.writes)
        if not lasts or is_body:
            return Section(run.stage)
        if tasks.joint.prepares:
            return Section.PREPARE
        return (
            Section.UPDATE
            if tasks.nodes[run.task].origin.stage is Stage.FORWARD
            else Section.COMMIT
        )

    def call(run: Run) -> Instruction:
        places = [(ARENA if home is None else home, at) for home, at in (*run.reads, *run.writes)]
        seconds = tasks.problem.tasks[run.task].cost
        return Instruction(
            name(tasks.nodes[run.task]), role(run), seconds, [*places, (ARENA, run.scratch)]
        )

    def loop(op: Loop) -> LoopProgram:
        iterations = [
            (list_calls(tasks.bodies[body], name, threads, is_body=True), times)
            for body, times in op.iterations
        ]
        return LoopProgram(loop_operands(op), len(op.sliced), iterations)

    loops = {name(node): loop(node.op) for node in tasks.nodes if isinstance(node.op, Loop)}
    calls = [call(run) for run in choice.schedule.runs]
    return Program(calls, tasks.joint.derived, choice.schedule.arena_bytes, threads, loops)
