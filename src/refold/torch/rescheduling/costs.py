"""The predicted time of an operator, from its arithmetic and the bytes that it moves.

The rates are fixed, so that a plan is reproducible. Only their ratios bear on what is recomputed.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils.flop_counter import flop_registry

from refold import target as machine
from refold.ir.dtypes import FLOAT16
from refold.torch.internals import OpOverload
from refold.torch.rescheduling import kernels
from refold.torch.rescheduling.operators import family_of, is_pointwise
from refold.torch.rescheduling.values import concrete, operands_of, own_bytes, tensors_in, value_of

aten = torch.ops.aten


class Rates(NamedTuple):
    flops: float  # a second, in 32 bits
    half_flops: float  # in 16 bits
    moved_bytes: float
    mapped_bytes: float  # of new blocks, for each of which the system must clear pages
    call_seconds: float


CPU_THREAD = Rates(75e9, 75e9, 10e9, 1.2e9, 5e-6)
ACCELERATOR = Rates(
    2 * machine.GPU_OPERATIONS_PER_SECOND,
    2 * machine.GPU_OPERATIONS_PER_SECOND * machine.TENSOR_CORE_GAIN[FLOAT16],
    machine.GPU_BYTES_PER_SECOND,
    float("inf"),
    machine.SECONDS_PER_LAUNCH,
)
MAPPED_BLOCK = 32 * 2**20  # from this size up, malloc never reuses memory
PASSES = 2  # over its tensors, for an operator that is neither pointwise nor a product

# PyTorch has formulas for these only under the names of their twins for accelerators.
_COUNTED_AS = {
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        aten._scaled_dot_product_flash_attention_backward
    ),
}


def predict_seconds(node: Node, scratch_bytes: int) -> float:
    operands, results = operands_of(node), tensors_in(value_of(node))
    if not results:
        return 0.0
    on_cpu = all(x.device.type == "cpu" for x in (*operands, *results))
    rates, threads = (CPU_THREAD, torch.get_num_threads()) if on_cpu else (ACCELERATOR, 1)
    flops = _count_flops(node)
    streams = is_pointwise(node) or node.target in kernels.OVERWRITING
    moved = sum(map(own_bytes, (*operands, *results))) * (1 if flops or streams else PASSES)
    fresh = [scratch_bytes, *([] if streams else map(own_bytes, results))]  # else mostly in place
    seconds = (
        flops / (rates.half_flops if results[0].itemsize <= 2 else rates.flops)
        + (moved + 2 * scratch_bytes) / rates.moved_bytes
        + sum(size for size in fresh if size >= MAPPED_BLOCK) / rates.mapped_bytes
    )
    return rates.call_seconds + seconds / threads


def _count_flops(node: Node) -> int:
    family = family_of(node)
    if family in (kernels.lstm_layer, aten.mkldnn_rnn_layer_backward):
        x, *weights = _with_plain_sizes(operands_of(node)[:3])
        products = 1 if family is kernels.lstm_layer else 2
        return int(2 * products * x.shape[:-1].numel() * sum(w.numel() for w in weights))
    formula = flop_registry.get(_COUNTED_AS.get(family, family))
    if formula is None or not isinstance(node.target, OpOverload):
        return 0
    args, kwargs, result = _with_plain_sizes(
        (*map_arg((node.args, node.kwargs), value_of), value_of(node))
    )
    return int(formula(*args, **kwargs, out_val=result))


def _with_plain_sizes(values: Any) -> Any:
    """A formula that compared symbolic sizes would add guards to the compiled model."""

    def plain(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return torch.empty(list(map(concrete, x.shape)), dtype=x.dtype, device="meta")
        return concrete(x) if isinstance(x, torch.SymInt) else x

    return map_aggregate(values, plain)
