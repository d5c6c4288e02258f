"""Tells the planner about a fused graph: sizes, costs and edges, and nothing else."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from refold import memory
from refold.ir.fused import Fused
from refold.ir.graph import Graph, Kind, Node, Stage, Value
from refold.ir.host import HostPrimitive
from refold.ir.indexing import Gather
from refold.ir.loop import Loop
from refold.ir.views import Reshape, Slice
from refold.machine import (
    CACHED_BYTES,
    CACHED_COST,
    SECONDS_PER_OPERAND,
    SECONDS_PER_TURN,
    Machine,
    Needs,
)
from refold.memory import Buffer, Problem, Repeat, Task
from refold.passes.store import underlying
from refold.planning.joint import Joint
from refold.runtime.cpu.listing import Operand


@dataclass(frozen=True)
class Tasks:
    """`problem`, with the node behind each task and the value behind each buffer."""

    problem: Problem
    nodes: tuple[Node, ...]
    values: tuple[Value, ...]
    updates: frozenset[int]  # the tasks whose effect outlasts the step
    joint: Joint
    bodies: Mapping[Graph, Choice]  # of its loops

    def name_of(self, value: Value) -> str:
        """The user's node that a buffer's value comes from."""
        if isinstance(value.op, Fused):
            value = value.op.body.results[value.node.outputs.index(value)]
        return value.node.origin.name

    @property
    def outside_bytes(self) -> int:
        """What the step needs beside its arena: its arrays, and what a host step allocates."""
        hosts = [n.op.working_bytes(n) for n in self.nodes if isinstance(n.op, HostPrimitive)]
        return sum(self.joint.sizes) + max(hosts, default=0)

    @property
    def cost(self) -> float:
        return sum(task.cost for task in self.problem.tasks) - self.preparing_cost

    @property
    def preparing_cost(self) -> float:
        """Of the tasks that do not run at every step."""
        return sum(self.problem.tasks[task].cost for task in self.updates) * self.joint.prepares


@dataclass(frozen=True)
class Choice:
    tasks: Tasks
    schedule: memory.Schedule

    @property
    def peak_bytes(self) -> int:
        return self.tasks.outside_bytes + self.schedule.arena_bytes

    @property
    def cost(self) -> float:
        return self.schedule.cost - self.tasks.preparing_cost

    def check(self) -> None:
        memory.check(self.tasks.problem, self.schedule)
        for body in self.tasks.bodies.values():
            body.check()


def as_tasks(
    joint: Joint,
    machine: Machine,
    needs: Callable[[Fused], Needs],
    bodies: Mapping[Graph, Choice],
    mirrors: bool,
) -> Tasks:
    """With `mirrors`, nodes' demands to be recomputed, or not to be, are passed on."""
    graph = joint.graph
    nodes = tuple(node for node in graph.nodes if not isinstance(node.op, Reshape))
    values = (*graph.parameters, *[value for node in nodes for value in node.outputs])
    number = {value: position for position, value in enumerate(values)}
    homes = dict(zip(graph.parameters, joint.parameter_homes, strict=True))
    homes.update(zip(map(underlying, graph.results), joint.result_homes, strict=True))
    lasting = {*joint.updates, *joint.replaced}
    updating = {underlying(graph.results[position]).node for position in lasting}

    stateful = {underlying(graph.results[position]).node for position in joint.updates}

    def task(node: Node) -> Task:
        reads = tuple(number[underlying(value)] for value in node.inputs)
        writes = tuple(number[value] for value in node.outputs)
        pairs = node.op.overwrites if isinstance(node.op, Fused | HostPrimitive) else ()
        if node in stateful:  # a replay skips it, so nothing else may come to live in its array
            pairs = tuple((y, x) for y, x in pairs if node.inputs[x] in homes)
        for y, x in _same_home(node, homes) if node in updating else ():
            assert (y, x) in pairs, f"{node} would write over an array that it is still reading"
        repeat = _demand(node) if mirrors else Repeat.IF_IT_PAYS
        if isinstance(node.op, Loop):
            seconds, scratch_bytes = _loop_needs(node.op, bodies, machine)
        else:
            scratch_bytes, multiply_adds = needs(node.op) if isinstance(node.op, Fused) else Needs()
            seconds = _predict_seconds(node, multiply_adds, machine)
        once = node in updating or (isinstance(node.op, HostPrimitive) and not node.op.repeatable)
        return Task(
            reads,
            writes,
            seconds,
            scratch_bytes,
            tuple((writes[output], reads[input]) for output, input in pairs),
            Repeat.NEVER if once else repeat,
            node.origin.stage,
        )

    buffers = tuple(Buffer(value.type.nbytes, homes.get(value)) for value in values)
    updates = frozenset(position for position, node in enumerate(nodes) if node in updating)
    return Tasks(
        Problem(buffers, tuple(map(task, nodes)), joint.pauses),
        nodes,
        values,
        updates,
        joint,
        bodies,
    )


def _same_home(node: Node, homes: Mapping[Value, int]) -> list[tuple[int, int]]:
    read = {homes[x]: position for position, x in enumerate(node.inputs) if x in homes}
    return [
        (position, read[homes[y]])
        for position, y in enumerate(node.outputs)
        if homes.get(y) in read
    ]


def workers(node: Node) -> list[Node]:
    """The primitives that do a kernel's work."""
    inner = node.op.body.nodes if isinstance(node.op, Fused) else (node,)
    inner = node.op.turns[0].body.nodes if isinstance(node.op, Loop) else inner
    return [n for n in inner if n.op.kind is not Kind.VIEW] or list(inner)


def _demand(node: Node) -> Repeat:
    demands = {inner.origin.mirror for inner in workers(node)}
    if node.origin.stage is Stage.BACKWARD:
        return Repeat.IF_IT_PAYS
    if False in demands:
        return Repeat.NEVER
    stored = node.op.body.results if isinstance(node.op, Fused) else node.outputs
    return Repeat.ALWAYS if any(value.node.origin.mirror for value in stored) else Repeat.IF_IT_PAYS


def _predict_seconds(node: Node, multiply_adds: int, machine: Machine) -> float:
    body = node.op.body if isinstance(node.op, Fused) else Graph(node.inputs, node.outputs)
    others = sum(n.op.operations(n) for n in body.nodes if n.op.kind is not Kind.CONTRACTION)
    read = sum(_bytes_read(body, x) * _remoteness(x) for x in body.parameters)
    written = sum(y.type.nbytes * _remoteness(y) for y in body.results)
    return machine.seconds(multiply_adds, others, read + written)


def _remoteness(value: Value) -> float:
    """A small value that a kernel has just made is likely still in the cache."""
    return CACHED_COST if value.type.nbytes <= CACHED_BYTES and value.node.inputs else 1


def loop_operands(loop: Loop) -> list[Operand]:
    operands = []
    parts = zip(*[(*body.parameters, *body.results) for body, _ in loop.turns], strict=True)
    for axis, values in zip((*loop.sliced, *loop.joined), parts, strict=True):
        sizes = [value.type.nbytes for value in values]
        if axis is None or not sizes[0]:
            operands.append(Operand(sizes[0], 0, sizes))
        else:
            rows = math.prod(values[0].shape[:axis])
            whole = sum(size * times for size, (_, times) in zip(sizes, loop.turns, strict=True))
            operands.append(Operand(whole, rows, [size // rows for size in sizes]))
    return operands


def _loop_needs(loop: Loop, bodies: Mapping[Graph, Choice], machine: Machine) -> tuple[float, int]:
    """Seconds, and bytes of scratch."""
    operands = loop_operands(loop)
    zeroed = sum(x.size for x in operands[len(loop.sliced) :] if not x.rows)
    copied = sum(2 * x.size for x in operands if x.slot_bytes)
    seconds = replace(machine, threads=1).seconds(0, 0, zeroed + copied)
    each_turn = SECONDS_PER_TURN + SECONDS_PER_OPERAND * len(operands)
    seconds += sum(times * (bodies[body].cost + each_turn) for body, times in loop.turns)
    arena = max(bodies[body].schedule.arena_bytes for body, _ in loop.turns)
    return seconds, arena + sum(x.slot_bytes for x in operands)


def _bytes_read(body: Graph, value: Value) -> int:
    parts = [
        reader.outputs[0].size if isinstance(reader.op, Slice | Gather) else value.size
        for reader in body.readers[value]
    ]
    return min(sum(parts), value.size) * value.dtype.itemsize
