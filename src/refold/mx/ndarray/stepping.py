"""Runs an optimizer's update on arrays: in NumPy or, where that pays, compiled."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import combinations

import numpy as np

from refold.compiler import compile_step
from refold.errors import Error
from refold.ir.elementwise import Copy
from refold.ir.graph import Graph
from refold.ir.step import Step
from refold.mx.context import device_of
from refold.mx.ndarray.lazy import LazyUpdate, stored_rows
from refold.mx.ndarray.ndarray import NDArray, deliver
from refold.runtime.device import Device
from refold.runtime.executable import Executable
from refold.runtime.frame import Frame
from refold.runtime.reference import evaluate
from refold.runtime.tensors import may_share_memory
from refold.settings import Options, current_options
from refold.train.updates import Update, update_graph

_WORTH_COMPILING = 2**18  # elements; on fewer, NumPy takes less time than compiling would


def require_shapes(what: str, update: Update, grad: NDArray, states: Sequence[NDArray]) -> None:
    for type, array in zip((update.weight, *update.states), (grad, *states), strict=True):
        if array.shape != type.shape:
            raise Error(f"{what} has shape {update.weight.shape}, not {array.shape}")


def take_step(
    update: Update,
    weight: NDArray,
    grad: NDArray,
    states: Sequence[NDArray],
    values: Sequence[float],
    lazy: bool,
) -> None:
    """Changes the weight and its states in place. A `lazy` step passes over the rows that a
    row-sparse gradient lacks."""
    host_numbers = np.array(values, update.numbers.dtype)
    if lazy and grad._is_row_sparse:
        update = LazyUpdate(**vars(update))
        host_numbers = np.concatenate([host_numbers, stored_rows(grad)], dtype=host_numbers.dtype)
    numbers = NDArray._holding(host_numbers, weight.context)
    given = [weight, grad.astype(weight.dtype, copy=False), *states, numbers]
    is_worthwhile = weight.size >= _WORTH_COMPILING or weight.context._gpu is not None
    if is_worthwhile and _suit_native_code(given, _alone(update)):
        _run_natively(update, given)
    else:
        results = evaluate(_alone(update), [array._values for array in given])
        # A result may be one of the inputs, which an earlier result would overwrite.
        deliver([np.array(result) for result in results], weight.context, out=[weight, *states])


@lru_cache(maxsize=1024)
def _alone(update: Update) -> Graph:
    return update_graph([("weight", update)])


def _suit_native_code(arrays: Sequence[NDArray], graph: Graph) -> bool:
    memory = [array._array for array in arrays]
    return (
        [array._type for array in arrays] == [value.type for value in graph.parameters]
        and len({array.context._gpu for array in arrays}) == 1
        and all(values.flags.c_contiguous for values in memory)
        and not any(may_share_memory(*pair) for pair in combinations(memory, 2))
    )


def _run_natively(update: Update, arrays: Sequence[NDArray]) -> None:
    """Takes the weight, the gradient, the states and the numbers."""
    options, device = current_options(), device_of(arrays[0].context)
    Frame(_executable(update, options, device), [array._tensor for array in arrays]).run()


@lru_cache(maxsize=256)
def _executable(update: Update, options: Options, device: Device) -> Executable:
    return compile_update(_alone(update), 1, options, device)


def compile_update(graph: Graph, count: int, options: Options, device: Device) -> Executable:
    """An `update_graph` of `count` weights as a step of its own, which no budget concerns."""
    replaced = (*range(count), *range(2 * count, count + len(graph.results)))
    if not set(graph.results).isdisjoint(graph.parameters):
        # A state that takes the old weight must not lose it to the new one, so both are staged.
        graph = Graph(graph.parameters, tuple(Copy()(Copy()(y)) for y in graph.results))
    return compile_step(
        Step.forward(graph, states=replaced), replace(options, memory="keep"), device
    )
