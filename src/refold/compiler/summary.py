"""Describes the chosen candidate to the user, as a `Plan`."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from refold.compiler.tasks import Candidate, Label, LoopCall, TaskGraph, Work
from refold.ir.graph import Stage
from refold.memory import Run, stays
from refold.memory.lifetimes import Allocation
from refold.memory.placement import place
from refold.plan import Plan
from refold.report.contents import Detail, PlannedKernel, PlannedLoop, PlannedTensor, Trace, Use
from refold.report.findings import levels
from refold.runtime.program import HostCall

DRAWING_EFFORT = 10_000  # for a placement that is only shown


def summarise(chosen: Candidate, baseline: Candidate, setting: str | int) -> Plan:
    tasks, walk = chosen.tasks, _Walk(chosen)
    trace = walk.trace()
    kept = None if chosen is baseline else _Walk(baseline).trace()
    detail = Detail(setting, trace, kept, len(baseline.tasks.loops))
    arena_bytes = trace.peak_bytes - tasks.outside_bytes
    hosts = [x.work.call.op for x in walk.kernels if isinstance(x.work.call, HostCall)]
    return Plan(
        peak_bytes=trace.peak_bytes,
        arena_bytes=arena_bytes,
        live_bytes=chosen.schedule.live_bytes if tasks.problem.packs else arena_bytes,
        extra_time=chosen.cost / baseline.cost - 1 if baseline.cost else 0.0,
        steps=tuple(_planned_kernel(x.work, x.slices) for x in walk.kernels),
        recomputed=tuple(filter(None, dict.fromkeys(_recomputed(chosen)))),
        streamed=tuple(
            PlannedLoop(_names(tasks.work[at]), loop.slices, loop.is_sweep)
            for at, loop in tasks.loops.items()
        ),
        _detail=detail.pack(),
        paged_bytes=tasks.outside.paged_bytes,
        fallbacks=tuple(dict.fromkeys(op.fallback for op in hosts if op.fallback)),
        _allocated=not tasks.problem.packs,
    )


def _planned_kernel(work: Work, slices: int) -> PlannedKernel:
    provider = work.call.op.provider if isinstance(work.call, HostCall) else None
    return PlannedKernel(_names(work), provider, slices)


def _names(work: Work) -> tuple[str, ...]:
    return tuple(dict.fromkeys(origin.name for origin in work.primitives if origin.name))


def _recomputed(chosen: Candidate) -> Iterator[str]:
    """Yields the names of the user's nodes whose forward work runs again, some more than once."""
    for task, runs in Counter(run.task for run in chosen.schedule.runs).items():
        for origin in chosen.tasks.work[task].primitives:
            if origin.recomputed or (runs > 1 and origin.stage is Stage.FORWARD):
                yield origin.name
    for body in chosen.tasks.bodies:
        yield from _recomputed(body)


class _KernelRun(NamedTuple):
    work: Work
    slices: int  # how often it runs, if it is in a loop
    stage: int


class _Walk:
    """Follows a schedule, and one iteration of each loop in it, noting kernels and tensors."""

    def __init__(self, chosen: Candidate) -> None:
        self.kernels: list[_KernelRun] = []
        self._chosen = chosen
        self._seconds: list[float] = []  # of each kernel
        self._tensors: list[PlannedTensor] = []  # in the arena
        self._follow(chosen, base=0, slices=1, is_repeat=False)

    def trace(self) -> Trace:
        tasks, count = self._chosen.tasks, len(self.kernels)
        tensors = [*_outside_tensors(tasks, count), *self._tensors]
        trace = Trace(
            [round(seconds * 1e9) for seconds in self._seconds],
            next((at for at, kernel in enumerate(self.kernels) if kernel.stage), count),
            [x for x in tensors if x.size and (x.start < x.stop or not count)],
            self._chosen.peak_bytes,
        )
        return trace if tasks.problem.packs else _as_allocated(trace)

    def _follow(self, chosen: Candidate, base: int, slices: int, is_repeat: bool) -> None:
        """`base` is where its arena lies in the step's. With `is_repeat`, it has run before."""
        tasks = chosen.tasks
        packing = tasks.updates if tasks.outside.packs else ()
        runs = [run for run in chosen.schedule.runs if run.task not in packing]
        starts = [len(self.kernels)]  # the first kernel of each run
        done: set[int] = set()
        for run in runs:
            self._note(tasks, run, base, slices, is_repeat or run.task in done)
            done.add(run.task)
            starts.append(len(self.kernels))
        for stay in stays(tasks.problem, runs):
            label = tasks.values[stay.buffer]
            use = _use_of(label, is_repeat or stay.repeated)
            span = starts[stay.start], starts[stay.stop]
            self._tensors.append(_planned_tensor(label, use, base + stay.offset, *span))

    def _note(self, tasks: TaskGraph, run: Run, base: int, slices: int, is_repeat: bool) -> None:
        """Notes the kernels of one run, and its scratch."""
        work, task, start = tasks.work[run.task], tasks.problem.tasks[run.task], len(self.kernels)
        scratch, offset = task.scratch, base + run.scratch
        if isinstance(loop := work.call, LoopCall):
            scratch = loop.slot_bytes
            self._follow(
                loop.bodies[0].candidate, offset + scratch, slices * loop.slices, is_repeat
            )
            scale = task.cost * slices / (sum(self._seconds[start:]) or 1)
            self._seconds[start:] = [seconds * scale for seconds in self._seconds[start:]]
        else:
            self.kernels.append(_KernelRun(work, slices, run.stage))
            self._seconds.append(task.cost * slices)
        if scratch:
            span = start, len(self.kernels)
            self._tensors.append(
                PlannedTensor(work.origin.name, "", Use.SCRATCH, scratch, offset, *span)
            )


def _use_of(label: Label, is_repeat: bool) -> Use:
    is_forward = label.origin.stage is Stage.FORWARD
    if label.origin.recomputed or (is_repeat and is_forward):
        return Use.RECOMPUTED
    return Use.ACTIVATION if is_forward else Use.GRADIENT


def _planned_tensor(
    label: Label, use: Use, offset: int | None, start: int, stop: int
) -> PlannedTensor:
    name, type = label.origin.name, label.type
    return PlannedTensor(name, str(type), use, type.nbytes, offset, start, stop)


def _outside_tensors(tasks: TaskGraph, kernels: int) -> Iterator[PlannedTensor]:
    """Yields what lies outside the arena, which is alive during all the kernels."""
    for array in tasks.outside.arrays:
        yield _planned_tensor(array.label, array.use, None, 0, kernels)
    allocated_by_others = tasks.outside_bytes - tasks.outside.tensor_bytes
    yield PlannedTensor("host steps", "", Use.SCRATCH, allocated_by_others, None, 0, kernels)


def _as_allocated(trace: Trace) -> Trace:
    """Where an allocator places the tensors, the peak is what is alive at once. They are given
    offsets only so that the report can draw them."""
    blocks = {
        at: Allocation(x.start, x.stop, x.size)
        for at, x in enumerate(trace.tensors)
        if x.offset is not None
    }
    offsets = place(list(blocks.values()), DRAWING_EFFORT)
    tensors = list(trace.tensors)
    for at, block in blocks.items():
        tensors[at] = tensors[at]._replace(offset=offsets[block])
    return trace._replace(tensors=tensors, peak_bytes=max(levels(trace)))
