"""Writes a chosen schedule down for a device."""

from collections.abc import Sequence
from typing import NamedTuple

from refold.compiler.tasks import Candidate, KernelCall, LoopCall, TaskGraph
from refold.ir.constants import Constant
from refold.ir.graph import Stage
from refold.memory import Run
from refold.runtime.program import ARENA, HostCall, Instruction, LoopProgram, Program, Section


class Listing(NamedTuple):
    """A program, and the kernels that it calls, not yet compiled."""

    program: Program
    kernels: dict[str, bytes]  # each a pickled Fused, read only if its code is not in the cache


def list_instructions(chosen: Candidate, constants: Sequence[Constant], threads: int) -> Listing:
    pickled: dict[str, bytes] = {}

    def program(candidate: Candidate, constants: Sequence[Constant] = ()) -> Program:
        tasks, schedule = candidate.tasks, candidate.schedule
        calls = [work.call for work in tasks.work]
        pickled.update(call for call in calls if isinstance(call, KernelCall))
        keys = [x.key if isinstance(x, KernelCall) else f"task{n}" for n, x in enumerate(calls)]
        instructions = [
            Instruction(
                keys[run.task],
                _section(run, tasks),
                tasks.problem.tasks[run.task].cost,
                _arguments(run),
            )
            for run in schedule.runs
        ]
        return Program(
            instructions,
            {key: x for key, x in zip(keys, calls, strict=True) if isinstance(x, HostCall)},
            {keys[task]: loop(call) for task, call in tasks.loops.items()},
            constants,
            tasks.outside.derived,
            schedule.arena_bytes,
            tasks.working_bytes,
            threads,
        )

    def loop(call: LoopCall) -> LoopProgram:
        bodies = [(program(body), times) for body, times in call.bodies]
        homes = (*range(call.inputs), *call.bodies[0].candidate.tasks.outside.result_homes)
        return LoopProgram(call.operands, homes, call.inputs, bodies, call.reverse, call.counter)

    return Listing(program(chosen, constants), pickled)


def _section(run: Run, tasks: TaskGraph) -> Section:
    """A run whose effect outlasts the step gets a section of its own."""
    replaced = tasks.outside.replaced_homes
    if run.task not in tasks.updates and not any(home in replaced for home, _ in run.writes):
        return Section(run.stage)
    if tasks.outside.packs:
        return Section.PACK
    return Section.UPDATE if tasks.work[run.task].origin.stage is Stage.FORWARD else Section.COMMIT


def _arguments(run: Run) -> list[tuple[int, int]]:
    """Returns the (home, offset) of each input, each output and the scratch."""
    places = [(ARENA if home is None else home, at) for home, at in (*run.reads, *run.writes)]
    return [*places, (ARENA, run.scratch)]
