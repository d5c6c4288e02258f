"""Evaluates one small graph at once: in NumPy or, where that pays, compiled.

For an operator the choice depends on the graph and on how often it has run, never on a clock, so
a script gives the same bits each time. For an optimizer's update it depends on the size and on
where the arrays lie, since compiled code changes them in place.
"""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import combinations

import numpy as np

from refold.compiler import compile_step
from refold.errors import Error
from refold.ir.dtypes import Array
from refold.ir.elementwise import Copy
from refold.ir.graph import Graph
from refold.ir.step import Step
from refold.ir.types import type_of
from refold.mx.context import Context, device_of
from refold.mx.imperative.interpreter import Interpreter, interpreter_of
from refold.mx.imperative.payback import MANY_ELEMENTS, Payback
from refold.mx.imperative.tape import Tracked, as_tracked
from refold.runtime.arena import Arena
from refold.runtime.device import Device
from refold.runtime.executable import Executable
from refold.runtime.frame import Frame
from refold.runtime.tensors import Storage, may_share_memory
from refold.settings import Options, current_options, current_precision
from refold.support.text import format_bytes
from refold.train.updates import Update, update_graph


class _Arenas(threading.local):
    """Each thread's arenas. Nothing stays in an arena between calls, so a thread needs only one on
    each device."""

    def __init__(self) -> None:
        self.on: dict[Device, Arena] = {}


_arenas = _Arenas()


class Evaluator:
    def __init__(self, graph: Graph, may_compile: bool = True, is_random: bool = False) -> None:
        self.graph, self._interpret = graph, Interpreter(graph)
        payback = Payback(graph, self._interpret, is_random)
        self._is_large = may_compile and payback.is_large
        self._has_products = payback.has_products
        self._calls_left = payback.calls if may_compile else None  # in NumPy
        self._executables: dict[tuple[Options, Device], Executable] = {}

    def __call__(
        self, arguments: Sequence[Tracked], context: Context, homes: Mapping[int, Tracked] = {}
    ) -> list[Tracked]:
        """Evaluates the graph. The results are new arrays, except those that compiled code can
        write straight into `homes`."""
        is_host = context._gpu is None
        if (self._is_large or self._calls_left is not None) and self._is_due(is_host):
            return self._natively(arguments, context, homes)
        values = [np.asarray(x.memory) for x in arguments]
        results, taken = [], None
        for result, is_new in zip(self._interpret(values), self._interpret.is_new, strict=True):
            if is_new and is_host and result.flags.c_contiguous:
                results.append(as_tracked((result, context, Storage(), None)))
                continue
            if taken is None:
                taken = set(map(_owner, values))
            results.append(_adopted(result, context, taken))
        return results

    def _is_due(self, is_host: bool) -> bool:
        """Counts a call, and returns whether it should run compiled."""
        # NumPy would copy a GPU's arrays. And only kernels round the factors of products, which is
        # too large a change to make in the middle of a run.
        if not is_host or (self._has_products and current_precision() != "full"):
            return self._is_large
        if self._calls_left:
            self._calls_left -= 1
            return False
        return self._calls_left == 0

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
    results = [np.array(y) for y in interpreter_of(graph)([np.asarray(x.memory) for x in arrays])]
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


def _owner(array: Array) -> int:
    return id(array if array.base is None else array.base)


def _adopted(result: Array, context: Context, taken: set[int]) -> Tracked:
    """Wraps a NumPy result as an array. It is copied unless it fills a block of memory that is not
    among those `taken`."""
    if context._gpu is not None:
        return Tracked.holding(result, context)
    block, flags = result if result.base is None else result.base, result.flags
    fills_block = (
        isinstance(block, np.ndarray) and block.flags.owndata and block.size == result.size
    )
    if not (fills_block and flags.writeable and flags.c_contiguous and id(block) not in taken):
        return Tracked(_copied(result), context, Storage())
    taken.add(id(block))
    return Tracked(result, context, Storage())


def _copied(values: Array) -> Array:
    try:
        return values.copy()
    except (MemoryError, ValueError):
        raise Error(f"cannot allocate {type_of(values)} ({format_bytes(values.nbytes)})") from None
