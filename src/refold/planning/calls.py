"""Writes a chosen schedule down for the CPU runtime."""

from collections.abc import Callable

from refold.ir.graph import Node, Stage
from refold.ir.loop import Loop
from refold.memory import Run
from refold.planning.tasks import Choice, loop_operands
from refold.runtime.cpu.listing import ARENA, Call, Listing, LoopListing, Role


def list_calls(
    choice: Choice, name: Callable[[Node], str], threads: int, given: int | None = None
) -> Listing:
    """`given` counts the caller's arrays. A loop's body has no others, and no roles."""
    tasks, sizes = choice.tasks, choice.tasks.joint.sizes

    def role(run: Run) -> Role:
        if run.task not in tasks.updates or given is None:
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
        turns = [(list_calls(tasks.bodies[body], name, threads), times) for body, times in op.turns]
        return LoopListing(loop_operands(op), len(op.sliced), turns)

    count = len(sizes) if given is None else given
    loops = {name(node): loop(node.op) for node in tasks.nodes if isinstance(node.op, Loop)}
    calls = [call(run) for run in choice.schedule.runs]
    return Listing(calls, count, sizes[count:], choice.schedule.arena_bytes, threads, loops)
