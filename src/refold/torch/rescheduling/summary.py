"""Tells the user what was chosen."""

from collections import Counter
from collections.abc import Iterator

from refold import memory
from refold.memory import Schedule
from refold.memory.lifetimes import Allocation
from refold.memory.placement import place
from refold.plan import Plan
from refold.report.contents import Detail, PlannedKernel, PlannedTensor, Trace, Use
from refold.report.findings import levels
from refold.torch.rescheduling.names import name_of
from refold.torch.rescheduling.tasks import AtenTasks
from refold.torch.rescheduling.values import type_text

DRAWING_EFFORT = 10_000


def summarise(tasks: AtenTasks, schedule: Schedule, setting: str | int) -> Plan:
    kept = memory.keep(tasks.problem)
    trace = _trace(tasks, schedule)
    detail = Detail(setting, trace, None if setting == "keep" else _trace(tasks, kept))
    names = [(name_of(node),) if node else () for node in tasks.nodes]
    counts = Counter(run.task for run in schedule.runs)
    again = [task for task in counts if counts[task] > 1 and not tasks.problem.tasks[task].stage]
    live_bytes = trace.peak_bytes - tasks.fixed_bytes
    return Plan(
        peak_bytes=trace.peak_bytes,
        arena_bytes=live_bytes,
        live_bytes=live_bytes,
        extra_time=schedule.cost / kept.cost - 1 if kept.cost else 0.0,
        steps=tuple(PlannedKernel(names[run.task]) for run in schedule.runs),
        recomputed=tuple(name for task in again for name in names[task]),
        streamed=(),
        _detail=detail.pack(),
        _allocated=True,
    )


def _trace(tasks: AtenTasks, schedule: Schedule) -> Trace:
    runs, count = schedule.runs, len(schedule.runs)
    made = list(_made(tasks, schedule))
    blocks = [Allocation(x.start, x.stop, x.size) for x in made]
    offsets = place(blocks, DRAWING_EFFORT)
    made = [x._replace(offset=offsets[block]) for x, block in zip(made, blocks, strict=True)]
    given = [
        PlannedTensor(*_label(tasks, number), Use.ARGUMENT, buffer.size, None, 0, count)
        for number, buffer in enumerate(tasks.problem.buffers)
        if buffer.home is not None
    ]
    given.append(
        PlannedTensor("earlier gradients", "", Use.GRADIENT, tasks.held_bytes, None, 0, count)
    )
    trace = Trace(
        [round(tasks.problem.tasks[run.task].cost * 1e9) for run in runs],
        next((at for at, run in enumerate(runs) if run.task == tasks.boundary), count),
        [x for x in (*given, *made) if x.size],
        peak_bytes=0,
    )
    return trace._replace(peak_bytes=max(levels(trace)))


def _made(tasks: AtenTasks, schedule: Schedule) -> Iterator[PlannedTensor]:
    problem, runs = tasks.problem, schedule.runs
    for live in memory.stays(problem, runs):
        use = Use.RECOMPUTED if live.repeated else Use.ACTIVATION
        use = Use.GRADIENT if problem.tasks[runs[live.start].task].stage else use
        size = problem.buffers[live.buffer].size
        if live.start < live.stop:
            yield PlannedTensor(*_label(tasks, live.buffer), use, size, 0, live.start, live.stop)
    for at, run in enumerate(runs):
        if size := problem.tasks[run.task].scratch:
            node = tasks.nodes[run.task]
            name = name_of(node) if node else "copies of gradients"
            yield PlannedTensor(name, "", Use.SCRATCH, size, 0, at, at + 1)


def _label(tasks: AtenTasks, buffer: int) -> tuple[str, str]:
    node, tensor = tasks.sources[buffer]
    assert node is not None
    assert tensor is not None
    return name_of(node), type_text(tensor)
