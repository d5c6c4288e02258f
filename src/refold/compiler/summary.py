"""Tells the user what was chosen."""

from collections import Counter
from collections.abc import Iterator

from refold.compiler.tasks import Candidate, LoopCall, TaskGraph, Work
from refold.ir.graph import Origin, Stage
from refold.ir.types import TensorType
from refold.memory import Run, stays
from refold.plan import Plan
from refold.report.contents import Detail, PlannedKernel, PlannedLoop, PlannedTensor, Trace, Use
from refold.runtime.program import HostCall


def summarise(chosen: Candidate, baseline: Candidate, setting: str | int) -> Plan:
    tasks, walk = chosen.tasks, _Walk(chosen)
    hosts = [work.call.op for work, _ in walk.kernels if isinstance(work.call, HostCall)]
    detail = Detail(setting, walk.trace(), None if chosen is baseline else _Walk(baseline).trace())
    return Plan(
        peak_bytes=chosen.peak_bytes,
        arena_bytes=chosen.schedule.arena_bytes,
        live_bytes=chosen.schedule.live_bytes,
        extra_time=chosen.cost / baseline.cost - 1 if baseline.cost else 0.0,
        steps=tuple(_kernel(work, slices) for work, slices in walk.kernels),
        recomputed=tuple(filter(None, dict.fromkeys(_recomputed(chosen)))),
        streamed=tuple(
            PlannedLoop(_names(tasks.work[at]), loop.slices) for at, loop in tasks.loops.items()
        ),
        _detail=detail.pack(),
        paged_bytes=tasks.ends.paged_bytes,
        fallbacks=tuple({op.fallback: 0 for op in hosts if op.fallback}),
    )


def _kernel(work: Work, slices: int) -> PlannedKernel:
    provider = work.call.op.provider if isinstance(work.call, HostCall) else None
    return PlannedKernel(_names(work), provider, slices)


def _names(work: Work) -> tuple[str, ...]:
    return tuple({origin.name: None for origin in work.workers if origin.name})


def _recomputed(chosen: Candidate) -> Iterator[str]:
    for task, runs in Counter(run.task for run in chosen.schedule.runs).items():
        for origin in chosen.tasks.work[task].workers:
            if origin.recomputed or (runs > 1 and origin.stage is Stage.FORWARD):
                yield origin.name
    for body in chosen.tasks.bodies:
        yield from _recomputed(body)


class _Walk:
    """Follows a schedule, and one iteration of each loop in it, noting kernels and tensors."""

    def __init__(self, chosen: Candidate) -> None:
        self.kernels: list[tuple[Work, int]] = []  # and how often each runs
        self._chosen = chosen
        self._seconds: list[float] = []
        self._stages: list[int] = []
        self._tensors: list[PlannedTensor] = []
        self._follow(chosen, base=0, slices=1, again=False)

    def trace(self) -> Trace:
        count = len(self.kernels)
        arrays = [PlannedTensor(*array, None, 0, count) for array in _arrays(self._chosen.tasks)]
        return Trace(
            [round(seconds * 1e9) for seconds in self._seconds],
            next((at for at, stage in enumerate(self._stages) if stage), count),
            [x for x in (*arrays, *self._tensors) if x.size and (x.start < x.stop or not count)],
            self._chosen.peak_bytes,
        )

    def _follow(self, chosen: Candidate, base: int, slices: int, again: bool) -> None:
        """`base` is where its arena lies in the step's. With `again`, all of it has run before."""
        tasks = chosen.tasks
        packing = tasks.updates if tasks.ends.packs else ()
        runs = [run for run in chosen.schedule.runs if run.task not in packing]
        starts = [len(self.kernels)]  # the first kernel of each run
        done: set[int] = set()
        for run in runs:
            self._run(tasks, run, base, slices, again or run.task in done)
            done.add(run.task)
            starts.append(len(self.kernels))
        for live in stays(tasks.problem, runs):
            made = _describe(*tasks.values[live.buffer], again or live.repeated)
            span = starts[live.start], starts[live.stop]
            self._tensors.append(PlannedTensor(*made, base + live.offset, *span))

    def _run(self, tasks: TaskGraph, run: Run, base: int, slices: int, repeated: bool) -> None:
        work, task, start = tasks.work[run.task], tasks.problem.tasks[run.task], len(self.kernels)
        scratch, offset = task.scratch, base + run.scratch
        if isinstance(loop := work.call, LoopCall):
            scratch = loop.slot_bytes
            self._follow(loop.iterations[0][0], offset + scratch, slices * loop.slices, repeated)
            scale = task.cost * slices / (sum(self._seconds[start:]) or 1)
            self._seconds[start:] = [seconds * scale for seconds in self._seconds[start:]]
        else:
            self.kernels.append((work, slices))
            self._seconds.append(task.cost * slices)
            self._stages.append(run.stage)
        if scratch:
            span = start, len(self.kernels)
            self._tensors.append(
                PlannedTensor(work.origin.name, "", Use.SCRATCH, scratch, offset, *span)
            )


def _describe(origin: Origin, type: TensorType, repeated: bool) -> tuple[str, str, Use, int]:
    """Its name, type, use and size."""
    if origin.recomputed or (repeated and origin.stage is Stage.FORWARD):
        use = Use.RECOMPUTED
    else:
        use = Use.ACTIVATION if origin.stage is Stage.FORWARD else Use.GRADIENT
    return origin.name, str(type), use, type.nbytes


def _arrays(tasks: TaskGraph) -> Iterator[tuple[str, str, Use, int]]:
    """What lies outside the arena."""
    for origin, type, use in tasks.ends.arrays:
        yield origin.name, str(type), use, type.nbytes
    yield "host steps", "", Use.SCRATCH, tasks.outside_bytes - tasks.ends.tensor_bytes
