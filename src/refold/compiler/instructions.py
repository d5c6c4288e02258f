"""Writes a chosen schedule down for a device."""

from collections.abc import Sequence
from typing import NamedTuple

from refold.compiler.tasks import Candidate, KernelCall, LoopCall, TaskGraph
from refold.ir.constants import Constant
from refold.ir.graph import Stage
from refold.memory import Run
from refold.runtime.program import ARENA, HostCall, Instruction, LoopProgram, Program, Section


class Lowered(NamedTuple):
    program: Program
    kernels: dict[str, bytes]  # each a pickled Fused, read only if its code is not in the cache


def list_instructions(chosen: Candidate, constants: Sequence[Constant], threads: int) -> Lowered:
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
            tasks.ends.derived,
            schedule.arena_bytes,
            tasks.working_bytes,
            threads,
        )

    def loop(call: LoopCall) -> LoopProgram:
        bodies = [(program(body), times) for body, times in call.iterations]
        homes = (*range(call.inputs), *call.iterations[0][0].tasks.ends.result_homes)
        return LoopProgram(call.operands, homes, call.inputs, bodies)

    return Lowered(program(chosen, constants), pickled)


def _section(run: Run, tasks: TaskGraph) -> Section:
    replaced = tasks.ends.replaced_homes
    if run.task not in tasks.updates and not any(home in replaced for home, _ in run.writes):
        return Section(run.stage)
    if tasks.ends.packs:
        return Section.PACK
    return Section.UPDATE if tasks.work[run.task].origin.stage is Stage.FORWARD else Section.COMMIT


def _arguments(run: Run) -> list[tuple[int, int]]:
    places = [(ARENA if home is None else home, at) for home, at in (*run.reads, *run.writes)]
    return [*places, (ARENA, run.scratch)]
