"""Tells the user what was chosen."""

from collections import Counter
from collections.abc import Iterator

from refold.compiler.tasks import Candidate, TaskGraph, loop_operands, origin_of, workers
from refold.ir.graph import Node, Stage, Value
from refold.ir.host import HostPrimitive
from refold.ir.loop import Loop
from refold.ir.step import Role
from refold.plan import Plan
from refold.planner import Run, find_live_ranges
from refold.report.contents import Detail, PlannedKernel, PlannedLoop, PlannedTensor, Trace, Use


def summarise(chosen: Candidate, baseline: Candidate, setting: str | int) -> Plan:
    loops = [node for node in chosen.tasks.nodes if isinstance(node.op, Loop)]
    walk = _Walk(chosen)
    hosts = [node.op for node, _ in walk.kernels if isinstance(node.op, HostPrimitive)]
    detail = Detail(setting, walk.trace(), None if chosen is baseline else _Walk(baseline).trace())
    return Plan(
        peak_bytes=chosen.peak_bytes,
        arena_bytes=chosen.schedule.arena_bytes,
        live_bytes=chosen.schedule.live_bytes,
        extra_time=chosen.cost / baseline.cost - 1 if baseline.cost else 0.0,
        steps=tuple(_kernel(node, slices) for node, slices in walk.kernels),
        recomputed=tuple(filter(None, dict.fromkeys(_recomputed(chosen)))),
        streamed=tuple(
            PlannedLoop(_names(n), n.op.slices) for n in loops if isinstance(n.op, Loop)
        ),
        _detail=detail.pack(),
        paged_bytes=chosen.tasks.step.bytes_with(Role.PAGED),
        fallbacks=tuple({op.fallback: 0 for op in hosts if op.fallback}),
    )


def _kernel(node: Node, slices: int) -> PlannedKernel:
    provider = node.op.provider if isinstance(node.op, HostPrimitive) else None
    return PlannedKernel(_names(node), provider, slices)


def _names(node: Node) -> tuple[str, ...]:
    inner = node.op.works_for(node) if isinstance(node.op, HostPrimitive) else workers(node)
    return tuple({n.origin.name: None for n in inner if n.origin.name})


def _recomputed(chosen: Candidate) -> Iterator[str]:
    for task, runs in Counter(run.task for run in chosen.schedule.runs).items():
        for origin in [worker.origin for worker in workers(chosen.tasks.nodes[task])]:
            if origin.recomputed or (runs > 1 and origin.stage is Stage.FORWARD):
                yield origin.name
    for body in chosen.tasks.bodies.values():
        yield from _recomputed(body)


class _Walk:
    """Follows a schedule, and one iteration of each loop in it, noting kernels and tensors."""

    def __init__(self, chosen: Candidate) -> None:
        self.kernels: list[tuple[Node, int]] = []  # and how often each runs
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
        packing = tasks.updates if tasks.step.packs else ()
        runs = [run for run in chosen.schedule.runs if run.task not in packing]
        starts = [len(self.kernels)]  # the first kernel of each run
        done: set[int] = set()
        for run in runs:
            self._run(tasks, run, base, slices, again or run.task in done)
            done.add(run.task)
            starts.append(len(self.kernels))
        for live in find_live_ranges(tasks.problem, runs):
            made = _describe(tasks.values[live.buffer], again or live.repeated)
            span = starts[live.start], starts[live.stop]
            self._tensors.append(PlannedTensor(*made, base + live.offset, *span))

    def _run(self, tasks: TaskGraph, run: Run, base: int, slices: int, repeated: bool) -> None:
        node, task, start = tasks.nodes[run.task], tasks.problem.tasks[run.task], len(self.kernels)
        scratch, offset = task.scratch, base + run.scratch
        if isinstance(node.op, Loop):
            scratch = sum(x.slot_bytes for x in loop_operands(node.op))  # the body's arena follows
            body = tasks.bodies[node.op.iterations[0].body]
            self._follow(body, offset + scratch, slices * node.op.slices, repeated)
            scale = task.cost * slices / (sum(self._seconds[start:]) or 1)
            self._seconds[start:] = [seconds * scale for seconds in self._seconds[start:]]
        else:
            self.kernels.append((node, slices))
            self._seconds.append(task.cost * slices)
            self._stages.append(run.stage)
        if scratch:
            span = start, len(self.kernels)
            self._tensors.append(
                PlannedTensor(node.origin.name, "", Use.SCRATCH, scratch, offset, *span)
            )


def _describe(value: Value, repeated: bool = False) -> tuple[str, str, Use, int]:
    """Its name, type, use and size."""
    origin = origin_of(value)
    if origin.recomputed or (repeated and origin.stage is Stage.FORWARD):
        use = Use.RECOMPUTED
    else:
        use = Use.ACTIVATION if origin.stage is Stage.FORWARD else Use.GRADIENT
    return origin.name, str(value.type), use, value.type.nbytes


def _arrays(tasks: TaskGraph) -> Iterator[tuple[str, str, Use, int]]:
    """What lies outside the arena."""
    step, graph = tasks.step, tasks.step.graph
    arrays: dict[int, tuple[str, str, Use, int]] = {}
    for position, (home, value) in enumerate(zip(step.result_homes, graph.results, strict=True)):
        name, type, _, size = _describe(value)
        if position < step.updates.stop:
            use = Use.ARGUMENT if position in step.updates else Use.ACTIVATION
        else:
            use = Use.GRADIENT
        arrays[home] = name, type, use, size
    for home, value, role in zip(step.parameter_homes, graph.parameters, step.roles, strict=True):
        name, type, _, size = _describe(value)
        is_gradient = role in (Role.OUTPUT_GRADIENT, Role.ACCUMULATOR)
        if role is not Role.PAGED:
            arrays[home] = name, type, Use.GRADIENT if is_gradient else Use.ARGUMENT, size
    yield from arrays.values()
    yield "host steps", "", Use.SCRATCH, tasks.outside_bytes - step.tensor_bytes
