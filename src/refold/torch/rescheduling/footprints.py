"""What an operator really allocates.

Kernels reorder, pack and cast into memory of their own, in amounts that depend on the library, the
device and the threads. So each distinct call is run once on dummy operands, and the allocator's
records are read. That happens on a thread of its own, which has none of the compiler's modes and
does not disturb a profiler of the user's.
"""

from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from refold.ir.types import span
from refold.system import usable_memory
from refold.torch import internals
from refold.torch.rescheduling import kernels
from refold.torch.rescheduling.operators import (
    arguments_of,
    family_of,
    has_tag,
    is_builtin,
    mutated_by,
)
from refold.torch.rescheduling.values import (
    is_symbolic,
    layout_of,
    leaves_of,
    operands_of,
    own_bytes,
    storage_bytes,
    tensors_in,
    value_of,
)

aten = torch.ops.aten

# Where these cannot be run, each is taken to copy all of its tensors into another layout.
_REORDERING = (aten.convolution, aten.convolution_backward, aten.mkldnn_rnn_layer_backward)


class Footprint(NamedTuple):
    results: tuple[int, ...]  # bytes of storage, for each leaf of the node's value
    scratch: int  # on top of those, at the most


def find_footprints(nodes: Sequence[Node]) -> dict[Node, Footprint]:
    most_bytes = usable_memory() / 4
    runnable = {node: _signature(node) for node in nodes if _can_run(node, most_bytes)}
    distinct = {signature: node for node, signature in runnable.items()}
    with ThreadPoolExecutor(1, "refold-footprints") as thread:
        measured = {key: thread.submit(_measure, node).result() for key, node in distinct.items()}
    return {node: measured.get(runnable.get(node)) or _estimate(node) for node in nodes}


def _can_run(node: Node, most_bytes: float) -> bool:
    """Whether running it on made-up operands is possible, and sure to do no harm."""
    operands, results = operands_of(node), tensors_in(value_of(node))
    tensors = (*operands, *results)
    devices = {x.device.type for x in tensors}
    reads_sizes = has_tag(node, torch.Tag.dynamic_output_shape) and family_of(node) != aten.index
    return (
        (is_builtin(node) or node.target in kernels.ALL)
        and bool(results)
        and not mutated_by(node)
        and all(isinstance(value_of(x), torch.Tensor) for x in node.all_input_nodes)
        and not any(map(is_symbolic, tensors))
        and devices <= ({"cpu", "cuda"} if torch.cuda.is_available() else {"cpu"})
        and ("cuda" in devices or sum(map(own_bytes, tensors)) <= most_bytes)
        # Zeros are valid indices, but not counts or pivots, and a traced workspace may be empty.
        and not reads_sizes
        and not any("pivots" in name for name in arguments_of(node))
        and all(x.numel() for x in operands)
    )


def _signature(node: Node) -> Hashable:
    arguments = map_arg((node.args, node.kwargs), lambda x: str(layout_of(value_of(x))))
    return node.target, repr(arguments)


def _measure(node: Node) -> Footprint | None:
    torch.get_num_threads()  # which also gives this thread the process's setting
    gpus = list({x.device for x in tensors_in(value_of(node)) if x.device.type == "cuda"})
    try:
        with torch.no_grad(), torch.random.fork_rng(gpus):
            footprint = _run_recorded(node, bool(gpus))
    except (RuntimeError, IndexError, ValueError):  # no memory, or it refuses such operands
        return None
    return footprint if len(footprint.results) == len(leaves_of(value_of(node))) else None


def _run_recorded(node: Node, on_gpu: bool) -> Footprint:
    assert callable(node.target)
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: _dummy(value_of(x)))
    if on_gpu and torch.backends.cudnn.benchmark:  # the first call tries every algorithm
        node.target(*args, **kwargs)
    with internals.allocations(on_gpu) as changes:
        sizes = _sizes(node.target(*args, **kwargs))
    levels = list(accumulate(changes, initial=0))
    lasting = levels[-1]  # such as the workspace that cuBLAS gives each thread
    return Footprint(sizes, scratch=max(max(levels) - lasting - sum(sizes), 0))


def _sizes(value: Any) -> tuple[int, ...]:
    return tuple(storage_bytes(x) if isinstance(x, torch.Tensor) else 0 for x in leaves_of(value))


def _dummy(like: torch.Tensor) -> torch.Tensor:
    shape, strides = list(map(int, like.shape)), list(map(int, like.stride()))
    filling = int(like.is_floating_point())
    flat = torch.full([span(shape, strides)], filling, dtype=like.dtype, device=like.device)
    return flat.as_strided(shape, strides)


def _estimate(node: Node) -> Footprint:
    scratch = 0
    if family_of(node) in _REORDERING:
        scratch = sum(map(own_bytes, (*operands_of(node), *tensors_in(value_of(node)))))
    for operand in node.all_input_nodes:
        if operand.op == "get_attr":
            body = attrgetter(str(operand.target))(node.graph.owning_module)
            if isinstance(body, GraphModule):  # a branch or a loop, at worst freeing nothing
                inner = (_estimate(x) for x in body.graph.nodes if x.op == "call_function")
                scratch = max(scratch, sum(sum(x.results) + x.scratch for x in inner))
    return Footprint(_sizes(value_of(node)), scratch)
