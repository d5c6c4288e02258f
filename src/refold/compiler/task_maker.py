"""Fuses a step, and finds the size, the cost and the edges of each kernel."""

import math
import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from refold.codegen.kernel_cache import KernelCache
from refold.compiler.repeats import RepeatedBodies
from refold.compiler.tasks import (
    Body,
    Candidate,
    KernelCall,
    Label,
    LoopCall,
    Outside,
    OutsideArray,
    TaskGraph,
    Work,
)
from refold.ir.fused import Fused
from refold.ir.graph import Graph, Kind, Node, Stage, Value
from refold.ir.grouped import Grouped
from refold.ir.host import HostPrimitive
from refold.ir.indexing import Gather
from refold.ir.loop import Loop, Strips
from refold.ir.step import Role, Step
from refold.ir.views import Reshape, Slice
from refold.memory import Buffer, Problem, Repeat, Task
from refold.passes.fusion.materialise import underlying
from refold.passes.pipeline import CandidatePasses, Strategy
from refold.passes.streaming.body import body_step
from refold.report.contents import Use
from refold.runtime.program import HostCall, LoopOperand
from refold.target import CACHED_COST, Resources, Target


class _Measured(NamedTuple):
    call: KernelCall | HostCall | LoopCall
    resources: Resources
    seconds: float


class KernelMeter:
    """Measures each distinct kernel once. A block that the model repeats gives equal kernels."""

    def __init__(self, cache: KernelCache[Any]) -> None:
        self.target: Target = cache.target
        self.cache = cache
        self.bodies = RepeatedBodies()
        self._described: dict[str, tuple[KernelCall, Resources]] = {}
        self._measured: dict[tuple[object, ...], _Measured] = {}

    def measure(self, fused: Fused) -> _Measured:
        text, body = repr(fused), fused.body
        are_made = [bool(x.node.inputs) for x in (*body.parameters, *body.results)]
        if (alike := (text, *are_made)) not in self._measured:
            if text not in self._described:
                call = KernelCall(self.cache.key(text), pickle.dumps(fused))
                self._described[text] = call, self.cache.measure(fused)
            call, resources = self._described[text]
            seconds = _predict_seconds(body, resources, self.target)
            self._measured[alike] = _Measured(call, resources, seconds)
        return self._measured[alike]


class TaskMaker(NamedTuple):
    """Makes the task graph of one candidate, and those of the bodies of its loops."""

    meter: KernelMeter
    passes: CandidatePasses
    strategy: Strategy

    def tasks(self, step: Step) -> TaskGraph:
        """`step` has been through the passes before fusion."""
        step = self.passes.fusion(step, self.strategy)
        graph, target = step.graph, self.meter.target
        nodes = [node for node in graph.nodes if not isinstance(node.op, Reshape)]
        values = (*graph.parameters, *[value for node in nodes for value in node.outputs])
        number = {value: position for position, value in enumerate(values)}
        homes = dict(zip(graph.parameters, step.parameter_homes, strict=True))
        homes.update(zip(map(underlying, graph.results), step.result_homes, strict=True))
        stateful = {underlying(value).node for value in step.results.updates}
        updating = stateful | {underlying(graph.results[at]).node for at in step.replaced}

        def aligned(size: int) -> int:
            return -(-size // target.alignment) * target.alignment

        def task(node: Node, measured: _Measured, work: Work) -> Task:
            reads = tuple([number[underlying(value)] for value in node.inputs])
            writes = tuple([number[value] for value in node.outputs])
            pairs = node.op.overwrites if isinstance(node.op, Fused | HostPrimitive | Loop) else ()
            if node in stateful:  # a replay skips it, so nothing else may come to live in its array
                pairs = tuple((y, x) for y, x in pairs if node.inputs[x] in homes)
            for y, x in _same_home(node, homes) if node in updating else ():
                assert (y, x) in pairs, f"{node} would write over an array that it is still reading"
            repeat = _repeat_hint(node, work) if self.strategy.recomputes else Repeat.IF_IT_PAYS
            if node in updating or (isinstance(node.op, HostPrimitive) and not node.op.repeatable):
                repeat = Repeat.NEVER
            overwrites = tuple([(writes[output], reads[input]) for output, input in pairs])
            call, resources, seconds = measured
            scratch = aligned(resources.scratch_bytes)
            made = Task(reads, writes, seconds, scratch, overwrites, repeat, node.origin.stage)
            return call.priced(made) if isinstance(call, LoopCall) else made

        measured = list(map(self._measure, nodes))
        work = tuple(
            Work(x.call, node.origin, tuple(dict.fromkeys(n.origin for n in _primitives(node))))
            for node, x in zip(nodes, measured, strict=True)
        )
        buffers = tuple([Buffer(aligned(value.type.nbytes), homes.get(value)) for value in values])
        uses_library = target.library_bytes > 0 and any(
            inner.op.kind is Kind.CONTRACTION for node in nodes for inner in _primitives(node)
        )
        kept = target.library_bytes if uses_library else 0
        kept += target.paging_bytes if step.inputs_with(Role.PAGED) else 0
        return TaskGraph(
            Problem(buffers, tuple(map(task, nodes, measured, work)), not step.joint),
            work,
            tuple(map(_label, values)),
            _outside(step),
            frozenset(position for position, node in enumerate(nodes) if node in updating),
            max([x.resources.working_bytes for x in measured], default=0),
            kept,
        )

    def _measure(self, node: Node) -> _Measured:
        op, target = node.op, self.meter.target
        if isinstance(op, Fused):
            return self.meter.measure(op)
        if isinstance(op, Loop):
            return self._measure_loop(op)
        assert isinstance(op, HostPrimitive)
        call = HostCall(op, [x.type for x in node.inputs], [y.type for y in node.outputs])
        resources = self.meter.cache.measure_host(op, node)
        seconds = _predict_seconds(Graph(node.inputs, node.outputs), resources, target)
        return _Measured(call, resources, seconds)

    def _measure_loop(self, loop: Loop) -> _Measured:
        bodies = [Body(self._body(graph, loop), times) for graph, times in loop.iterations]
        operands, inputs = _loop_operands(loop), len(loop.sliced)
        zeroed = sum(x.size for x in operands[inputs:] if not x.rows)
        copied = sum(2 * x.size for x in operands if x.rows > 1 or x.is_carried or x.overwrites)
        calls = [work.call for body in bodies for work in body.candidate.tasks.work]
        is_native = all(isinstance(call, KernelCall) for call in calls)
        # Streaming pays for Python even where it needs none, which keeps its slices thick.
        in_python = not (is_native and loop.is_scan)
        slicing = self.meter.target.slicing_seconds(
            len(operands), loop.slices, zeroed + copied, in_python
        )
        working = max(body.candidate.tasks.working_bytes for body in bodies)
        call = LoopCall(operands, inputs, bodies, slicing, loop.reverse, loop.counter)
        return _Measured(call, Resources(working_bytes=working), 0)

    def _body(self, graph: Graph, loop: Loop) -> Candidate:
        def lower() -> Candidate:
            step = self.passes.body_before_fusion(body_step(graph, loop), self.strategy)
            return self.tasks(step).keeping_all()

        context = replace(loop, iterations=()), self.strategy
        return self.meter.bodies.lowered(graph, context, lower)


def _outside(step: Step) -> Outside:
    arrays: dict[
        int, OutsideArray
    ] = {}  # by home, so a parameter hides the result that replaces it
    results, homes = step.results, step.result_positions.filled_with(step.result_homes)
    for use, values, places in (
        (Use.ACTIVATION, results.outputs, homes.outputs),
        (Use.ARGUMENT, results.updates, homes.updates),
        (Use.GRADIENT, results.backward, homes.backward),
    ):
        for home, y in zip(places, values, strict=True):
            arrays[home] = OutsideArray(_label(y), use)
    gradients = {*step.arguments.seeds.values(), *step.arguments.accumulators.values()}
    paged = set(step.inputs_with(Role.PAGED))
    for home, x in zip(step.parameter_homes, step.graph.parameters, strict=True):
        if x not in paged:
            arrays[home] = OutsideArray(_label(x), Use.GRADIENT if x in gradients else Use.ARGUMENT)
    return Outside(
        "Arguments, states, gradients and outputs",
        list(arrays.values()),
        step.tensor_bytes,
        step.bytes_with(Role.PAGED),
        step.result_homes,
        frozenset(step.replaced.values()),
        step.derived,
        step.packs,
    )


def _same_home(node: Node, homes: Mapping[Value, int]) -> list[tuple[int, int]]:
    """Lists the (output, input) pairs of a node that lie in the same tensor of the caller's."""
    read = {homes[x]: position for position, x in enumerate(node.inputs) if x in homes}
    return [
        (position, read[homes[y]])
        for position, y in enumerate(node.outputs)
        if homes.get(y) in read
    ]


def _label(value: Value) -> Label:
    """Names a value after the primitive that makes it, inside whichever kernels and loops."""
    inner = value
    while isinstance(op := inner.op, (Fused, Loop)):
        inner = op.body.results[inner.node.outputs.index(inner)]
    return Label(inner.node.origin, value.type)


def _primitives(node: Node) -> Sequence[Node]:
    """The primitives that do a task's work."""
    op = node.op
    if isinstance(op, HostPrimitive):
        return op.works_for(node)
    assert isinstance(op, (Fused, Loop))
    inner = [x for n in op.body.nodes for x in (_primitives(n) if isinstance(n.op, Loop) else [n])]
    return [n for n in inner if n.op.kind is not Kind.VIEW] or inner


def _repeat_hint(node: Node, work: Work) -> Repeat:
    """Turns the user's hints on the nodes of a forward task into a rule for the planner."""
    if node.origin.stage is Stage.BACKWARD:
        return Repeat.IF_IT_PAYS
    origins = [node.origin] if isinstance(node.op, HostPrimitive) else work.primitives
    if any(origin.remat_hint is False for origin in origins):
        return Repeat.NEVER
    stored = node.op.body.results if isinstance(node.op, Fused) else node.outputs
    must = any(value.node.origin.remat_hint for value in stored)
    return Repeat.ALWAYS if must else Repeat.IF_IT_PAYS


def _predict_seconds(body: Graph, resources: Resources, target: Target) -> float:
    others = sum(n.op.operations(n) for n in _distinct(body))
    read = sum(_bytes_read(body, x) * _traffic_share(x, target) for x in body.parameters)
    written = sum(y.type.nbytes * _traffic_share(y, target) for y in body.results)
    turns = max([n.op.turns for n in body.nodes if isinstance(n.op, Grouped)], default=1)
    moved = (read + written) / turns
    return target.seconds(resources.multiply_adds, others, moved) + resources.extra_seconds


def _distinct(body: Graph) -> Iterable[Node]:
    """Leaves out the nodes that repeat an earlier one, since a kernel does equal work once."""
    first: dict[tuple[object, ...], Node] = {}
    same: dict[Value, Value] = {}
    for node in body.nodes:
        original = first.setdefault((node.op, *[same.get(x, x) for x in node.inputs]), node)
        same.update(zip(node.outputs, original.outputs, strict=True))
    return first.values()


def _traffic_share(value: Value, target: Target) -> float:
    """Discounts a small value that a kernel has just made, which is likely still in the cache."""
    return CACHED_COST if value.type.nbytes <= target.cached_bytes and value.node.inputs else 1


def _loop_operands(loop: Loop) -> list[LoopOperand]:
    operands = []
    parts = zip(*[loop.operands(body) for body, _ in loop.iterations], strict=True)
    carried = {at + start for at in range(loop.carried) for start in (0, len(loop.sliced))}
    for at, (axis, values) in enumerate(zip(loop.axes, parts, strict=True)):
        sizes = [value.type.nbytes for value in values]
        if axis is None or not any(sizes):
            operands.append(LoopOperand(sizes[0], 0, sizes, at in carried))
        elif loop.strips and (strips := loop.strips[at]):
            rows, count, _ = values[0].shape
            in_bytes = Strips(*[n * sizes[0] // (rows * count) for n in strips])
            overwrites = any(len(loop.sliced) + result == at for result, _ in loop.overwrites)
            size, widths = rows * in_bytes.extent, [sizes[0] // rows]
            operands.append(LoopOperand(size, rows, widths, False, in_bytes, overwrites))
        else:
            rows = math.prod(values[0].shape[:axis])
            total = sum(
                size * times for size, (_, times) in zip(sizes, loop.iterations, strict=True)
            )
            operands.append(LoopOperand(total, rows, [size // rows for size in sizes]))
    histories = [x.type.nbytes for x in loop.body.parameters[len(loop.sliced) :]]
    return operands + [LoopOperand(size, 0, [size], is_history=True) for size in histories]


def _bytes_read(body: Graph, value: Value) -> int:
    """A kernel that only slices or gathers from a value reads just that much of it."""
    parts = [
        reader.outputs[0].size if isinstance(reader.op, Slice | Gather) else value.size
        for reader in body.readers[value]
    ]
    return min(sum(parts), value.size) * value.dtype.itemsize
