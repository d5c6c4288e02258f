"""Tells the planner about a fused graph: sizes, costs and edges, and nothing else."""

from collections.abc import Callable
from dataclasses import dataclass

from refold.ir.fused import Fused
from refold.ir.graph import Graph, Kind, Node, Stage, Value
from refold.ir.host import HostPrimitive
from refold.ir.indexing import Gather
from refold.ir.views import Reshape, Slice
from refold.joint import Joint
from refold.machine import Machine, Needs
from refold.memory import Buffer, Problem, Repeat, Task
from refold.passes.store import underlying


@dataclass(frozen=True)
class Tasks:
    """`problem`, with the node behind each task and the value behind each buffer."""

    problem: Problem
    nodes: tuple[Node, ...]
    values: tuple[Value, ...]
    updates: frozenset[int]  # the tasks whose effect outlasts the step
    joint: Joint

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


def as_tasks(
    joint: Joint, machine: Machine, needs: Callable[[Node], Needs], mirrors: bool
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

    def task(node: Node) -> Task:
        reads = tuple(number[underlying(value)] for value in node.inputs)
        writes = tuple(number[value] for value in node.outputs)
        pairs = node.op.overwrites if isinstance(node.op, Fused) else ()
        repeat = _demand(node) if mirrors else Repeat.IF_IT_PAYS
        scratch_bytes, multiply_adds = needs(node)
        once = node in updating or (isinstance(node.op, HostPrimitive) and not node.op.repeatable)
        return Task(
            reads,
            writes,
            _predict_seconds(node, multiply_adds, machine),
            scratch_bytes,
            tuple((writes[output], reads[input]) for output, input in pairs),
            Repeat.NEVER if once else repeat,
            node.origin.stage,
        )

    buffers = tuple(Buffer(value.type.nbytes, homes.get(value)) for value in values)
    updates = frozenset(position for position, node in enumerate(nodes) if node in updating)
    return Tasks(
        Problem(buffers, tuple(map(task, nodes)), joint.pauses), nodes, values, updates, joint
    )


def workers(node: Node) -> list[Node]:
    """The primitives that do a kernel's work."""
    inner = node.op.body.nodes if isinstance(node.op, Fused) else (node,)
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
    read = sum(_bytes_read(body, value) for value in body.parameters)
    return machine.seconds(multiply_adds, others, read + sum(y.type.nbytes for y in body.results))


def _bytes_read(body: Graph, value: Value) -> int:
    parts = [
        reader.outputs[0].size if isinstance(reader.op, Slice | Gather) else value.size
        for reader in body.readers[value]
    ]
    return min(sum(parts), value.size) * value.dtype.itemsize
