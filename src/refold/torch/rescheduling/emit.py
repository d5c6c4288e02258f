"""From a schedule to the forward and backward graphs that follow it.

The code that FX generates drops each tensor at its last use, and a boxed graph empties its list of
arguments, so PyTorch frees every value just when the planner took it to die.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from refold.memory import Run, Schedule
from refold.torch import internals
from refold.torch.rescheduling import kernels
from refold.torch.rescheduling.operators import AtenCall, in_place
from refold.torch.rescheduling.tasks import AtenTasks
from refold.torch.rescheduling.values import value_of

aten = torch.ops.aten


@dataclass(frozen=True)
class EmittedGraphs:
    """Forward returns the outputs, a tag, and the saved tensors, objects and numbers. Backward
    takes the numbers, the tag, the tensors, the objects and the tangents.

    The tag is an empty tensor whose shape tells which program the saved tensors are for.
    """

    forward: GraphModule
    backward: GraphModule
    schedule: Schedule
    saved_tensors: int = 0  # how many, with the tag


def emit(tasks: AtenTasks, schedule: Schedule, number: int) -> EmittedGraphs:
    joint, runs = tasks.joint, schedule.runs
    boundary = next((at for at, run in enumerate(runs) if run.task == tasks.boundary), len(runs))
    forward, backward = _FxWriter(tasks), _FxWriter(tasks)
    for primal in joint.primals:
        forward.add_input(primal)
    forward.follow(runs[:boundary])
    outputs = forward.values(joint.outputs)
    if not joint.trains:
        return EmittedGraphs(forward.finish(outputs), backward.finish([]), schedule)

    tag = forward.graph.call_function(aten.empty.memory_format, ([0, number],), {"device": "cpu"})
    tag.meta["val"] = torch.empty(0, number, device="meta")
    for node in (*joint.saved_numbers, tag):
        backward.last_saved = backward.add_input(node)
    for node in (*joint.saved_objects, *joint.tangents):
        backward.add_input(node)
    backward.follow(runs[boundary:])
    gradients = backward.values(joint.gradients)
    saved = forward.values([*backward.saved, *joint.saved_objects, *joint.saved_numbers])
    return EmittedGraphs(
        forward.finish([*outputs, tag, *saved]),
        backward.finish(gradients),
        schedule,
        1 + len(backward.saved),
    )


class _FxWriter:
    """Writes one of the two graphs."""

    def __init__(self, tasks: AtenTasks) -> None:
        self.graph = Graph()
        self.saved: list[Node] = []  # nodes of the joint graph that it needs from forward
        self.last_saved: Node | None = None  # the input after which the next of those goes
        self._tasks = tasks
        self._latest: dict[Node, Node] = {}  # for each node of the joint graph, its last copy
        self._views: dict[tuple[Node, ...], Node] = {}

    def add_input(self, node: Node) -> Node:
        self._latest[node] = self._like(node, self.graph.placeholder(f"{node.name}_in"))
        return self._latest[node]

    def follow(self, runs: Sequence[Run]) -> None:
        for run in runs:
            if node := self._tasks.nodes[run.task]:
                self._add_kernel(node, run)

    def values(self, nodes: Any) -> Any:
        return map_arg(nodes, self._value)

    def finish(self, results: Sequence[Any]) -> GraphModule:
        self.graph.output(tuple(results))
        internals.box(self.graph)
        return GraphModule(self._tasks.joint.module, self.graph)

    def _add_kernel(self, node: Node, run: Run) -> None:
        assert callable(node.target)
        task = self._tasks.problem.tasks[run.task]
        written = dict(zip(task.writes, run.writes, strict=True))
        read = dict(zip(task.reads, run.reads, strict=True))
        taken = [old for new, old in task.overwrites if written[new] == read[old]]
        if taken:
            made = self._overwrite(node, self._tasks.overwritten[run.task, taken[0]])
            if self._tasks.output_buffers.intersection(task.writes):
                # Autograd would forbid the caller to change an output that looks like a view.
                made = self._add(node, AtenCall(aten.detach.default, (made,), {}))
        else:
            made = self._add(node, AtenCall(node.target, *self.values((node.args, node.kwargs))))
        self._latest[node] = made
        containers = [node]
        for (
            container
        ) in containers:  # taken apart at once, or each part would keep the others alive
            for part in container.users:
                if part.target is operator.getitem and part.args[0] is container:
                    picking = AtenCall(
                        operator.getitem, (self._latest[container], part.args[1]), {}
                    )
                    self._latest[part] = self._add(part, picking)
                    containers.append(part)

    def _overwrite(self, node: Node, operand: Node) -> Node:
        call = in_place(node, operand)
        assert call is not None
        target = base = self._value(operand)
        while base.meta.get("view"):
            base = base.all_input_nodes[0]
        if base.op == "placeholder":
            target = self._add(operand, AtenCall(kernels.copy_if_retained, (target,), {}))
        args, kwargs = map_arg(call[1:], lambda x: target if x is operand else self._value(x))
        return self._add(node, AtenCall(call.target, args, kwargs))

    def _value(self, node: Node) -> Node:
        """A view is made from the latest copy of its base, so it keeps no earlier one alive."""
        views = self._tasks.joint.views
        found: dict[Node, Node] = {}
        waiting = [node]
        while waiting:
            last = waiting[-1]
            if last not in views:
                found[waiting.pop()] = self._latest.get(last) or self._save(last)
            elif missing := [x for x in last.all_input_nodes if x not in found]:
                waiting += missing
            else:
                found[waiting.pop()] = self._view(last, found.__getitem__)
        return found[node]

    def _view(self, node: Node, copy_of: Callable[[Node], Node]) -> Node:
        key = (node, *map(copy_of, node.all_input_nodes))
        if key not in self._views:
            self._views[key] = self.graph.node_copy(node, copy_of)
            self._views[key].meta["view"] = True
        return self._views[key]

    def _save(self, node: Node) -> Node:
        self.saved.append(node)
        with self.graph.inserting_after(self.last_saved):
            self.last_saved = self.add_input(node)
        return self.last_saved

    def _add(self, original: Node, call: AtenCall) -> Node:
        node = self.graph.create_node("call_function", *call, name=original.name)
        return self._like(original, node)

    @staticmethod
    def _like(original: Node, node: Node) -> Node:
        node.meta["val"] = value_of(original)
        return node
