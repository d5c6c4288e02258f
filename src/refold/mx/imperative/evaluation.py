"""Evaluates one small graph at once: in NumPy or, where that pays, compiled.

For an operator the choice depends on the graph alone, so equal calls give equal bits. For an
optimizer's update it also depends on where the arrays lie, since compiled code changes them in
place.
"""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import combinations

import numpy as np

from refold.compiler import compile_step
from refold.ir.checks import Check
from refold.ir.dtypes import Array
from refold.ir.elementwise import Copy, select
from refold.ir.graph import Graph, Kind, Primitive
from refold.ir.loop import Loop
from refold.ir.recurrence import LoopGradient
from refold.ir.step import Step
from refold.mx.context import Context, device_of
from refold.mx.imperative.tape import Tracked
from refold.runtime.arena import Arena
from refold.runtime.device import Device
from refold.runtime.executable import Executable
from refold.runtime.frame import Frame
from refold.runtime.reference import evaluate
from refold.runtime.tensors import Storage, may_share_memory
from refold.settings import Options, current_options
from refold.train.updates import Update, update_graph

# Below these, NumPy takes a fraction of a millisecond, and compiling takes hundreds of times that.
MANY_MULTIPLY_ADDS = 2**19
MANY_ELEMENTS = 2**18
MANY_TRIPS = 16
FEW_PASSES = 3  # over the data, which NumPy makes about as fast as a kernel would, at any size


class _Arenas(threading.local):
    """Each thread's arenas. Nothing stays in an arena between calls, so a thread needs only one on
    each device."""

    def __init__(self) -> None:
        self.on: dict[Device, Arena] = {}


_arenas = _Arenas()


class Evaluator:
    def __init__(self, graph: Graph, may_compile: bool = True) -> None:
        self.graph, self.is_compiled = graph, may_compile and _is_worth_compiling(graph)
        self._executables: dict[tuple[Options, Device], Executable] = {}

    def __call__(
        self, arguments: Sequence[Tracked], context: Context, homes: Mapping[int, Tracked] = {}
    ) -> list[Tracked]:
        """Evaluates the graph. The results are new arrays, except those that compiled code can
        write straight into `homes`."""
        if self.is_compiled:
            return self._natively(arguments, context, homes)
        values = [np.asarray(x.memory) for x in arguments]
        taken = set(map(_owner, values))
        return [_adopted(result, context, taken) for result in evaluate(self.graph, values)]

    def _natively(
        self, arguments: Sequence[Tracked], context: Context, homes: Mapping[int, Tracked]
    ) -> list[Tracked]:
        key = options, device = current_options(), device_of(context)
        if key not in self._executables:
            options = replace(options, memory="keep")
            self._executables[key] = compile_step(Step.forward(self.graph), options, device)
        if device not in _arenas.on:
            _arenas.on[device] = Arena(device)
        results = [
            homes.get(position) or Tracked.empty(y.type, context)
            for position, y in enumerate(self.graph.results)
        ]
        given, made = [x.suiting(context).tensor for x in arguments], [y.tensor for y in results]
        Frame(self._executables[key], given, made, _arenas.on[device]).run()
        return results


def update_in_place(update: Update, arrays: Sequence[Tracked]) -> None:
    """Takes an optimizer's step. `arrays` are the weight, the gradient, the states and the
    update's numbers. The weight and the states change."""
    graph = _graph_of(update)
    weight, _, *states, _ = arrays
    is_worth_compiling = weight.type.size >= MANY_ELEMENTS or weight.context._gpu is not None
    if is_worth_compiling and _can_run_in_place(graph, arrays):
        executable = _compiled_update(update, current_options(), device_of(weight.context))
        Frame(executable, [x.tensor for x in arrays]).run()
        return
    # A result may be one of the inputs, which an earlier result would overwrite.
    results = [np.array(y) for y in evaluate(graph, [np.asarray(x.memory) for x in arrays])]
    with np.errstate(all="ignore"):  # a state of a narrower type may overflow
        for target, result in zip([weight, *states], results, strict=True):
            target.write(result)


def compile_update(graph: Graph, count: int, options: Options, device: Device) -> Executable:
    """Compiles an `update_graph` of `count` weights as a step of its own, outside any budget."""
    replaced = (*range(count), *range(2 * count, count + len(graph.results)))
    if not set(graph.results).isdisjoint(graph.parameters):
        # A state that takes the old weight must not lose it to the new one, so both are staged.
        graph = Graph(graph.parameters, tuple(Copy()(Copy()(y)) for y in graph.results))
    return compile_step(
        Step.forward(graph, states=replaced), replace(options, memory="keep"), device
    )


@lru_cache(maxsize=1024)
def _graph_of(update: Update) -> Graph:
    return update_graph([("weight", update)])


@lru_cache(maxsize=256)
def _compiled_update(update: Update, options: Options, device: Device) -> Executable:
    return compile_update(_graph_of(update), 1, options, device)


def _can_run_in_place(graph: Graph, arrays: Sequence[Tracked]) -> bool:
    """Returns whether compiled code can take the arrays where they lie."""
    return (
        [x.type for x in arrays] == [value.type for value in graph.parameters]
        and all(x.suits(arrays[0].context) for x in arrays)
        and not any(may_share_memory(x.memory, y.memory) for x, y in combinations(arrays, 2))
    )


def _is_worth_compiling(graph: Graph) -> bool:
    hosts = [node.op for node in graph.nodes if node.op.kind is Kind.HOST]
    if not all(isinstance(op, Check | Loop) for op in hosts):
        return False
    ops = [node.op.loop if isinstance(node.op, LoopGradient) else node.op for node in graph.nodes]
    if any(isinstance(op, Loop) and op.slices >= MANY_TRIPS for op in ops):
        return True
    if sum(node.op.multiply_adds(node) for node in graph.nodes) >= MANY_MULTIPLY_ADDS:
        return True
    passes = [
        max(value.size for value in (*node.inputs, *node.outputs))
        for node in graph.nodes
        if node.op.kind is not Kind.VIEW
        for _ in range(FEW_PASSES + 1 if _is_slow_in_numpy(node.op) else 1)
    ]
    return sum(passes) >= max(MANY_ELEMENTS, FEW_PASSES * max(passes, default=0) + 1)


def _is_slow_in_numpy(op: Primitive) -> bool:
    """Returns whether NumPy runs the primitive slowly, as it does when it takes a branch for each
    element."""
    return op.kind is Kind.COMPOSITE or op == select


def _owner(array: Array) -> int:
    return id(array if array.base is None else array.base)


def _adopted(result: Array, context: Context, taken: set[int]) -> Tracked:
    """Wraps a NumPy result as an array. It is copied unless it fills a block of memory that is not
    among those `taken`."""
    block, flags = result if result.base is None else result.base, result.flags
    fills_block = (
        isinstance(block, np.ndarray) and block.flags.owndata and block.size == result.size
    )
    is_free = flags.writeable and flags.c_contiguous and id(block) not in taken
    if not (fills_block and is_free and context._gpu is None):
        return Tracked.holding(result, context)
    taken.add(id(block))
    return Tracked(result, context, Storage())
