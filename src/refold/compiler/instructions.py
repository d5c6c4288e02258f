"""Writes a chosen schedule down for a runtime."""

from collections.abc import Callable

from refold.compiler.tasks import Choice, loop_operands
from refold.ir.graph import Node, Stage
from refold.ir.loop import Loop
from refold.planner import Run
from refold.runtime.program import ARENA, Call, Listing, LoopListing, Role


def list_calls(
    choice: Choice, name: Callable[[Node], str], threads: int, is_body: bool = False
) -> Listing:
    tasks = choice.tasks
    replaced = {tasks.joint.result_homes[result] for result in tasks.joint.replaced}

    def role(run: Run) -> Role:
        lasts = run.task in tasks.updates or any(home in replaced for home, _ in run.writes)
        if not lasts or is_body:
            return Role(run.stage)
        if tasks.joint.prepares:
            return Role.PREPARE
        return Role.UPDATE if tasks.nodes[run.task].origin.stage is Stage.FORWARD else Role.COMMIT

    def call(run: Run) -> Call:
        places = [(ARENA if home is None else home, at) for home, at in (*run.reads, *run.writes)]
        seconds = tasks.problem.tasks[run.task].cost
        return Call(
            name(tasks.nodes[run.task]), role(run), seconds, [*places, (ARENA, run.scratch)]
        )

    def loop(op: Loop) -> LoopListing:
        turns = [
            (list_calls(tasks.bodies[body], name, threads, is_body=True), times)
            for body, times in op.turns
        ]
        return LoopListing(loop_operands(op), len(op.sliced), turns)

    loops = {name(node): loop(node.op) for node in tasks.nodes if isinstance(node.op, Loop)}
    calls = [call(run) for run in choice.schedule.runs]
    return Listing(calls, tasks.joint.derived, choice.schedule.arena_bytes, threads, loops)
