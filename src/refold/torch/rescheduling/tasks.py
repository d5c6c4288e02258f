"""Tells the planner about a joint graph: a buffer for each storage, and a task for each kernel.

Two more tasks stand for autograd. One starts the backward pass, and writes the outputs' gradients.
The other ends the step, and reads all that the caller may hold until then.

The joint graph is AOTAutograd's FX graph of both passes. Its *primals* are the forward inputs, and
its *tangents* the outputs' gradients. A *kernel* here is one of its nodes that does work, unlike a
view. A *mark* is a buffer of no bytes, which only puts its readers after its writer.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from refold.errors import Error
from refold.memory import ALIGNMENT, Buffer, Problem, Repeat, Task
from refold.torch.internals import HigherOrderOperator
from refold.torch.rescheduling import kernels
from refold.torch.rescheduling.footprints import Footprint, find_footprints
from refold.torch.rescheduling.joint import JointGraph
from refold.torch.rescheduling.names import name_of
from refold.torch.rescheduling.operators import has_effects, in_place, is_builtin, mutated_by
from refold.torch.rescheduling.values import (
    layout_of,
    leaves_of,
    operands_of,
    own_bytes,
    storage_bytes,
    storage_of,
    tensors_in,
    value_of,
)
from refold.torch.rescheduling.workload import predict_seconds

GPU_ALIGNMENT = 512  # to which the caching allocator rounds each block


class BufferOwner(NamedTuple):
    """Where a buffer comes from. One with no tensor is a mark."""

    node: Node | None
    tensor: torch.Tensor | None


@dataclass(frozen=True)
class AtenTasks:
    """The planner's problem, and what its tasks and buffers stand for in the joint graph."""

    problem: Problem
    joint: JointGraph
    nodes: tuple[Node | None, ...]  # of each task; None for the two that stand for autograd
    sources: tuple[BufferOwner, ...]  # of each buffer
    overwritten: dict[tuple[int, int], Node]  # by task and buffer, the operand it may overwrite
    output_buffers: frozenset[int]
    boundary: int | None  # the task that starts the backward pass


def describe(joint: JointGraph) -> AtenTasks:
    """Translates a joint graph into the planner's problem."""
    return _Describer(joint).tasks()


class _Describer:
    """Builds the buffers and tasks in one walk over the graph. Both are named by position."""

    def __init__(self, joint: JointGraph) -> None:
        self._joint = joint
        self._buffers: list[Buffer] = []
        self._sources: list[BufferOwner] = []
        self._tasks: list[Task] = []
        self._nodes: list[Node | None] = []
        self._overwritten: dict[tuple[int, int], Node] = {}
        # What a reader of a node reads: sets of buffers, nested as the node's value is.
        self._buffers_of: dict[Node, Any] = {}
        self._readers: dict[int, list[int]] = defaultdict(list)
        self._pinned: set[int] = set()  # buffers that are neither remade nor overwritten
        self._updates: dict[int, int] = {}  # for a mutated buffer, the mark of its latest mutator
        self._last_effect: tuple[int, ...] = ()  # the latest task with side effects, if any
        self._after_boundary: set[int] = set()  # read by all that must wait for the backward pass

    def tasks(self) -> AtenTasks:
        joint, boundary = self._joint, None
        footprints = find_footprints(joint.kernels)
        self._add_inputs()
        for node in joint.kernels:
            if node not in joint.backward:
                self._add_kernel(node, footprints[node])
        if joint.trains:
            boundary = self._add_boundary()
        for node in joint.kernels:
            if node in joint.backward:
                self._add_kernel(node, footprints[node])
        outputs = self._read(x for x in joint.outputs if isinstance(x, Node))
        self._add_end(outputs)
        settled = self._pinned | outputs  # the caller has the very tensors that forward returned
        tasks = tuple(_leaving_alone(settled, task) for task in self._tasks)
        problem = Problem(tuple(self._buffers), tasks, pauses=joint.trains, packs=False)
        nodes, sources = tuple(self._nodes), tuple(self._sources)
        return AtenTasks(
            problem, joint, nodes, sources, self._overwritten, frozenset(outputs), boundary
        )

    # Buffers

    def _add_buffer(self, source: BufferOwner, size: int = 0, given: bool = False) -> int:
        """Returns the number of a new buffer. One that is `given` is the caller's, and has that
        same number as its home."""
        number = len(self._buffers)
        self._buffers.append(Buffer(_rounded(size, source.tensor), number if given else None))
        self._sources.append(source)
        return number

    def _add_inputs(self) -> None:
        """Adds a buffer for each storage among the forward inputs, and one for each constant."""
        constants = self._joint.graph.find_nodes(op="get_attr")
        known: dict[Hashable, int] = {}
        for node in (*self._joint.primals, *constants):
            self._buffers_of[node] = set()
            if isinstance(value := value_of(node), torch.Tensor):
                key = node.target if node.op == "get_attr" else storage_of(value)
                if key not in known:
                    known[key] = self._add_buffer(BufferOwner(node, value), given=True)
                number = known[key]  # inputs may be slices of one storage
                size = min(self._buffers[number].size + own_bytes(value), storage_bytes(value))
                self._buffers[number] = Buffer(size, number)
                self._buffers_of[node] = {number}

    def _read(self, nodes: Iterable[Node]) -> set[int]:
        """Returns the buffers that a reader of these nodes would read. It records no read."""
        return {b for node in nodes for part in leaves_of(self._lookup(node)) for b in part}

    def _lookup(self, node: Node) -> Any:
        """Returns the node's entry in `_buffers_of`, which is filled in here for views and
        `getitem`.

        A view has the buffers of its operands, and a `getitem` those of the result that it picks.
        """
        waiting = [node]
        while waiting:
            last = waiting[-1]
            if last in self._buffers_of:
                waiting.pop()
            elif missing := [x for x in last.all_input_nodes if x not in self._buffers_of]:
                waiting += missing
            elif last in self._joint.views:
                self._buffers_of[last] = self._read(last.all_input_nodes)
            else:
                assert last.target is operator.getitem
                parts = self._buffers_of[last.all_input_nodes[0]]
                self._buffers_of[last] = parts if isinstance(parts, set) else parts[last.args[1]]
        return self._buffers_of[node]

    def _add_results(self, node: Node, sizes: tuple[int, ...]) -> tuple[int, ...]:
        """Adds the node's mark, and a buffer for each new storage. Returns them, the mark first.

        `sizes` has the bytes of each leaf of the node's value.
        """
        first = len(self._buffers)
        done = self._add_buffer(BufferOwner(node, None))
        leaves = leaves_of(value_of(node))
        operand_storages = {storage_of(x) for x in operands_of(node)}
        fresh: dict[Hashable, int] = {}
        leaf_buffers = []
        for leaf, size in zip(leaves, sizes, strict=True):
            if not isinstance(leaf, torch.Tensor):
                leaf_buffers.append({done})
            elif (key := storage_of(leaf)) in operand_storages:  # it hands back an operand
                aliased = [x for x in node.all_input_nodes if key in _storages(x)]
                leaf_buffers.append({done} | self._read(aliased))
                self._pinned |= leaf_buffers[-1]
            else:
                if key not in fresh:
                    fresh[key] = self._add_buffer(BufferOwner(node, leaf), size)
                leaf_buffers.append({fresh[key]})
        self._buffers_of[node] = map_aggregate(
            value_of(node), lambda _: cast(Any, leaf_buffers.pop(0))
        )
        return tuple(range(first, len(self._buffers)))

    # Tasks

    def _add_task(self, node: Node | None, task: Task) -> int:
        number = len(self._tasks)
        self._tasks.append(task)
        self._nodes.append(node)
        for buffer in task.reads:
            self._readers[buffer].append(number)
        return number

    def _add_kernel(self, node: Node, footprint: Footprint) -> None:
        """Adds the task of a node. If it mutates a buffer, it comes after the earlier readers of
        that buffer. If it has side effects, it runs once, after the last node that had any."""
        reads = self._read(node.all_input_nodes)
        writes = self._add_results(node, footprint.results)
        mutated = self._read(mutated_by(node))
        after = {reader for buffer in mutated for reader in self._readers[buffer]}
        self._pinned |= mutated
        for buffer in reads - mutated:
            if buffer in self._updates and self._updates[buffer] not in reads:
                raise Error(f"{name_of(node)!r} needs a tensor as it was before it was updated")
        self._updates.update(dict.fromkeys(mutated, writes[0]))
        if once := has_effects(node):
            after.update(self._last_effect)
            self._last_effect = (len(self._tasks),)
        if once and isinstance(node.target, HigherOrderOperator):
            self._pinned |= {*reads, *writes}  # a branch may return what it was given
        task = Task(
            tuple(sorted(reads | self._after_boundary)),
            writes,
            predict_seconds(node, footprint.scratch),
            _rounded(footprint.scratch, self._sources[writes[-1]].tensor),
            () if once else self._overwrites(node, writes[-1]),
            Repeat.NEVER if once else Repeat.IF_IT_PAYS,
            stage=int(node in self._joint.backward),
            after=tuple(sorted(after)),
        )
        self._add_task(node, task)

    def _overwrites(self, node: Node, written: int) -> tuple[tuple[int, int], ...]:
        """Finds the operands whose memory the node's result may take, as (written, read) pairs of
        buffers. Also notes each operand in `_overwritten`."""
        if not isinstance(result := value_of(node), torch.Tensor):
            return ()
        tensors = [x for x in node.all_input_nodes if isinstance(value_of(x), torch.Tensor)]
        operands_using = Counter(buffer for x in tensors for buffer in self._read([x]))
        pairs = []
        for operand in tensors:
            for buffer in self._read([operand]):
                maker = self._sources[buffer].node
                if (
                    self._buffers[buffer] == self._buffers[written] != Buffer(0)
                    and maker is not None
                    and (is_builtin(maker) or maker.target in kernels.ALL)
                    and operands_using[buffer] == 1
                    and layout_of(value_of(operand)) == layout_of(result)
                    and str(value_of(operand).storage_offset()) == "0"
                    and in_place(node, operand)
                ):
                    pairs.append((written, buffer))
                    self._overwritten[len(self._tasks), buffer] = operand
        return tuple(pairs)

    def _add_boundary(self) -> int:
        """Adds the task that starts the backward pass, and returns its number. It writes the
        outputs' gradients, and a mark that every backward kernel reads."""
        first = self._add_buffer(BufferOwner(None, None))
        self._after_boundary = {first}
        for node in self._joint.tangents:
            tensor = value_of(node)
            self._buffers_of[node] = {
                self._add_buffer(BufferOwner(node, tensor), storage_bytes(tensor))
            }
        writes = tuple(range(first, len(self._buffers)))
        return self._add_task(None, Task((), writes, 0.0, repeat=Repeat.NEVER, stage=1))

    def _add_end(self, outputs: set[int]) -> None:
        """Adds the last task. It reads the outputs and the gradients, so that they stay alive, and
        every mark, so that it follows all other tasks."""
        joint = self._joint
        held = self._read(x for x in (*joint.tangents, *joint.gradients) if isinstance(x, Node))
        marks = {number for number, source in enumerate(self._sources) if source.tensor is None}
        reads = tuple(sorted(outputs | held | marks))
        scratch = _rounded(_copied_gradient_bytes(joint), None)
        self._add_task(None, Task(reads, (), 0.0, scratch, (), Repeat.NEVER, int(joint.trains)))


def _leaving_alone(buffers: set[int], task: Task) -> Task:
    """Restricts a task, so that it neither remakes nor overwrites any of those buffers."""
    return replace(
        task,
        repeat=task.repeat if buffers.isdisjoint(task.writes) else Repeat.NEVER,
        overwrites=tuple((new, old) for new, old in task.overwrites if old not in buffers),
    )


def _copied_gradient_bytes(joint: JointGraph) -> int:
    """Returns the bytes that autograd needs to copy gradients into `.grad`.

    It takes over a gradient that is laid out as its tensor is and that nothing else holds. It
    copies the others, one at a time. Where the original is shared or broadcast, the copy is a
    lasting cost, and those add up. Otherwise the original is freed, so only the largest counts.
    """
    pairs = [
        (value_of(primal), value_of(gradient))
        for primal, gradient in zip(joint.primals, joint.gradients, strict=False)
        if isinstance(gradient, Node) and isinstance(value_of(primal), torch.Tensor)
    ]
    holders = Counter(storage_of(gradient) for _, gradient in pairs)
    holders.update(storage_of(value_of(tangent)) for tangent in joint.tangents)
    lasting, passing = 0, 0
    for primal, gradient in pairs:
        size = own_bytes(primal)
        if holders[storage_of(gradient)] > 1 or storage_bytes(gradient) < size:
            lasting += size
        elif layout_of(gradient) != layout_of(primal):
            passing = max(passing, size)
    return lasting + passing


def _storages(node: Node) -> set[Hashable]:
    return set(map(storage_of, tensors_in(value_of(node))))


def _rounded(size: int, tensor: torch.Tensor | None) -> int:
    block = GPU_ALIGNMENT if tensor is not None and tensor.device.type == "cuda" else ALIGNMENT
    return size + -size % block
