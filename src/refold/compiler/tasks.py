"""Tells the planner about a fused graph: sizes, costs and edges, and nothing else."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from refold import planner
from refold.codegen.kernel_cache import KernelCache
from refold.ir.fused import Fused
from refold.ir.graph import Graph, Kind, Node, Origin, Stage, Value
from refold.ir.host import HostPrimitive
from refold.ir.indexing import Gather
from refold.ir.loop import Loop
from refold.ir.step import Step
from refold.ir.views import Reshape, Slice
from refold.passes.fusion.materialise import underlying
from refold.passes.manager import Pass, run_passes
from refold.passes.streaming.body import body_step
from refold.planner import Buffer, Problem, Repeat, Task
from refold.runtime.program import LoopOperand
from refold.target import CACHED_COST, Resources, Target


@dataclass(frozen=True)
class TaskGraph:
    """`problem`, with the node behind each task and the value behind each buffer."""

    problem: Problem
    nodes: tuple[Node, ...]
    values: tuple[Value, ...]
    updates: frozenset[int]  # the tasks whose effect outlasts the step
    step: Step
    bodies: Mapping[Graph, Candidate]  # of its loops
    working_bytes: int  # the most that one task allocates for itself
    library_bytes: int  # see Machine

    @property
    def outside_bytes(self) -> int:
        """What the step needs beside its arena: its tensors, and what others allocate for it."""
        return self.step.tensor_bytes + self.working_bytes + self.library_bytes

    @property
    def cost(self) -> float:
        return sum(task.cost for task in self.problem.tasks) - self.packing_cost

    @property
    def packing_cost(self) -> float:
        """Of the tasks that do not run at every step."""
        return sum(self.problem.tasks[task].cost for task in self.updates) * self.step.packs


@dataclass(frozen=True)
class Candidate:
    tasks: TaskGraph
    schedule: planner.Schedule

    @property
    def peak_bytes(self) -> int:
        return self.tasks.outside_bytes + self.schedule.arena_bytes

    @property
    def cost(self) -> float:
        return self.schedule.cost - self.tasks.packing_cost

    def check(self) -> None:
        planner.check(self.tasks.problem, self.schedule)
        for body in self.tasks.bodies.values():
            body.check()


Scheduler: TypeAlias = Callable[[Problem], planner.Schedule]


class TaskMaker:
    """`passes` take a step to fused kernels. If it `heeds_hints`, nodes' hints to be recomputed,
    or not to be, reach the planner."""

    def __init__(
        self, kernels: KernelCache[Any], passes: Sequence[Pass], heeds_hints: bool
    ) -> None:
        self.target: Target = kernels.target
        self._kernels = kernels
        self._passes, self._heeds_hints = passes, heeds_hints
        self._bodies: dict[Graph, TaskGraph] = {}

    def tasks(self, step: Step) -> TaskGraph:
        return self.with_bodies(run_passes(step, *self._passes), planner.keep)

    def keeping_all(self, step: Step) -> Candidate:
        tasks = self.tasks(step)
        return Candidate(tasks, planner.keep(tasks.problem))

    def with_bodies(self, fused: Step, schedule: Scheduler) -> TaskGraph:
        """For a step that has been through the passes. `schedule` plans the bodies of its loops."""
        bodies: dict[Graph, Candidate] = {}
        for loop in [node.op for node in fused.graph.nodes if isinstance(node.op, Loop)]:
            for body, _ in loop.iterations:
                if body not in self._bodies:
                    self._bodies[body] = self.tasks(body_step(body, loop))
                bodies[body] = Candidate(self._bodies[body], schedule(self._bodies[body].problem))
        return _as_tasks(fused, self._kernels, bodies, self._heeds_hints)


def _as_tasks(
    step: Step, kernels: KernelCache[Any], bodies: Mapping[Graph, Candidate], heeds_hints: bool
) -> TaskGraph:
    target = kernels.target
    graph = step.graph
    nodes = tuple(node for node in graph.nodes if not isinstance(node.op, Reshape))
    values = (*graph.parameters, *[value for node in nodes for value in node.outputs])
    number = {value: position for position, value in enumerate(values)}
    homes = dict(zip(graph.parameters, step.parameter_homes, strict=True))
    homes.update(zip(map(underlying, graph.results), step.result_homes, strict=True))
    lasting = {*step.updates, *step.replaced}
    updating = {underlying(graph.results[position]).node for position in lasting}

    stateful = {underlying(graph.results[position]).node for position in step.updates}

    def resources_of(node: Node) -> Resources:
        if isinstance(node.op, Loop):
            return _loop_resources(node.op, bodies, target)
        if isinstance(node.op, Fused):
            return kernels.resources(node.op)
        assert isinstance(node.op, HostPrimitive)
        return Resources(working_bytes=node.op.working_bytes(node))

    def task(node: Node, resources: Resources) -> Task:
        reads = tuple(number[underlying(value)] for value in node.inputs)
        writes = tuple(number[value] for value in node.outputs)
        pairs = node.op.overwrites if isinstance(node.op, Fused | HostPrimitive) else ()
        if node in stateful:  # a replay skips it, so nothing else may come to live in its array
            pairs = tuple((y, x) for y, x in pairs if node.inputs[x] in homes)
        for y, x in _same_home(node, homes) if node in updating else ():
            assert (y, x) in pairs, f"{node} would write over an array that it is still reading"
        repeat = _repeat_hint(node) if heeds_hints else Repeat.IF_IT_PAYS
        own = 0 if isinstance(node.op, Loop) else _predict_seconds(node, resources, target)
        once = node in updating or (isinstance(node.op, HostPrimitive) and not node.op.repeatable)
        return Task(
            reads,
            writes,
            own + resources.extra_seconds,
            resources.scratch_bytes,
            tuple((writes[output], reads[input]) for output, input in pairs),
            Repeat.NEVER if once else repeat,
            node.origin.stage,
        )

    buffers = tuple(Buffer(value.type.nbytes, homes.get(value)) for value in values)
    updates = frozenset(position for position, node in enumerate(nodes) if node in updating)
    needed = list(map(resources_of, nodes))
    holds = target.library_bytes and any(
        worker.op.kind is Kind.CONTRACTION for node in nodes for worker in workers(node)
    )
    return TaskGraph(
        Problem(buffers, tuple(map(task, nodes, needed)), not step.joint),
        nodes,
        values,
        updates,
        step,
        bodies,
        max([x.working_bytes for x in needed], default=0),
        target.library_bytes if holds else 0,
    )


def _same_home(node: Node, homes: Mapping[Value, int]) -> list[tuple[int, int]]:
    read = {homes[x]: position for position, x in enumerate(node.inputs) if x in homes}
    return [
        (position, read[homes[y]])
        for position, y in enumerate(node.outputs)
        if homes.get(y) in read
    ]


def origin_of(value: Value) -> Origin:
    """Of the primitive that makes it, inside whichever kernels and loops."""
    while isinstance(value.op, Fused | Loop):
        body = value.op.body if isinstance(value.op, Fused) else value.op.iterations[0].body
        value = body.results[value.node.outputs.index(value)]
    return value.node.origin


def workers(node: Node) -> list[Node]:
    """The primitives that do a kernel's work."""
    inner = node.op.body.nodes if isinstance(node.op, Fused) else (node,)
    inner = node.op.iterations[0].body.nodes if isinstance(node.op, Loop) else inner
    return [n for n in inner if n.op.kind is not Kind.VIEW] or list(inner)


def _repeat_hint(node: Node) -> Repeat:
    hints = {inner.origin.remat_hint for inner in workers(node)}
    if node.origin.stage is Stage.BACKWARD:
        return Repeat.IF_IT_PAYS
    if False in hints:
        return Repeat.NEVER
    stored = node.op.body.results if isinstance(node.op, Fused) else node.outputs
    return (
        Repeat.ALWAYS
        if any(value.node.origin.remat_hint for value in stored)
        else Repeat.IF_IT_PAYS
    )


def _predict_seconds(node: Node, resources: Resources, target: Target) -> float:
    body = node.op.body if isinstance(node.op, Fused) else Graph(node.inputs, node.outputs)
    others = sum(n.op.operations(n) for n in _distinct(body))
    read = sum(_bytes_read(body, x) * _remoteness(x, target) for x in body.parameters)
    written = sum(y.type.nbytes * _remoteness(y, target) for y in body.results)
    return target.seconds(resources.multiply_adds, others, read + written)


def _distinct(body: Graph) -> Iterable[Node]:
    """A kernel does equal work once."""
    first: dict[tuple[object, ...], Node] = {}
    same: dict[Value, Value] = {}
    for node in body.nodes:
        original = first.setdefault((node.op, *[same.get(x, x) for x in node.inputs]), node)
        same.update(zip(node.outputs, original.outputs, strict=True))
    return first.values()


def _remoteness(value: Value, target: Target) -> float:
    """A small value that a kernel has just made is likely still in the cache."""
    return CACHED_COST if value.type.nbytes <= target.cached_bytes and value.node.inputs else 1


def loop_operands(loop: Loop) -> list[LoopOperand]:
    operands = []
    parts = zip(*[(*body.parameters, *body.results) for body, _ in loop.iterations], strict=True)
    for axis, values in zip((*loop.sliced, *loop.joined), parts, strict=True):
        sizes = [value.type.nbytes for value in values]
        if axis is None or not sizes[0]:
            operands.append(LoopOperand(sizes[0], 0, sizes))
        else:
            rows = math.prod(values[0].shape[:axis])
            whole = sum(
                size * times for size, (_, times) in zip(sizes, loop.iterations, strict=True)
            )
            operands.append(LoopOperand(whole, rows, [size // rows for size in sizes]))
    return operands


def _loop_resources(loop: Loop, bodies: Mapping[Graph, Candidate], target: Target) -> Resources:
    operands, planned = loop_operands(loop), [bodies[body] for body, _ in loop.iterations]
    zeroed = sum(x.size for x in operands[len(loop.sliced) :] if not x.rows)
    copied = sum(2 * x.size for x in operands if x.slot_bytes)
    seconds = target.slicing_seconds(len(operands), loop.slices, zeroed + copied)
    arena = max(body.schedule.arena_bytes for body in planned)
    return Resources(
        scratch_bytes=arena + sum(x.slot_bytes for x in operands),
        working_bytes=max(body.tasks.working_bytes for body in planned),
        extra_seconds=seconds + sum(times * bodies[body].cost for body, times in loop.iterations),
    )


def _bytes_read(body: Graph, value: Value) -> int:
    parts = [
        reader.outputs[0].size if isinstance(reader.op, Slice | Gather) else value.size
        for reader in body.readers[value]
    ]
    return min(sum(parts), value.size) * value.dtype.itemsize
