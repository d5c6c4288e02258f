"""Evaluates one small graph at once: in NumPy or, where that pays, compiled.

The choice depends on the graph alone, so equal calls give equal bits.
"""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from refold.compiler import compile_step
from refold.ir.checks import Check
from refold.ir.dtypes import Array
from refold.ir.elementwise import select
from refold.ir.graph import Graph, Kind, Primitive
from refold.ir.step import Step
from refold.mx.context import Context, device_of
from refold.mx.imperative.tape import Tracked
from refold.runtime.arena import Arena
from refold.runtime.device import Device
from refold.runtime.executable import Executable
from refold.runtime.frame import Frame
from refold.runtime.reference import evaluate
from refold.runtime.tensors import Storage
from refold.settings import Options, current_options

# Below these, NumPy takes a fraction of a millisecond, and compiling takes hundreds of times that.
MANY_MULTIPLY_ADDS = 2**19
MANY_ELEMENTS = 2**18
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


def _is_worth_compiling(graph: Graph) -> bool:
    if any(node.op.kind is Kind.HOST and not isinstance(node.op, Check) for node in graph.nodes):
        return False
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
    is_whole = isinstance(block, np.ndarray) and block.flags.owndata and block.size == result.size
    is_free = flags.writeable and flags.c_contiguous and id(block) not in taken
    if not (is_whole and is_free and context._gpu is None):
        return Tracked.holding(result, context)
    taken.add(id(block))
    return Tracked(result, context, Storage())
