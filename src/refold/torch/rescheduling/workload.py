"""Counts the arithmetic and the memory traffic of an operator, for the compiler's cost model."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils.flop_counter import flop_registry

from refold.ir.dtypes import FLOAT16, FLOAT32
from refold.target import CpuTarget, GpuTarget
from refold.torch.internals import OpOverload
from refold.torch.rescheduling import kernels
from refold.torch.rescheduling.operators import family_of, is_pointwise
from refold.torch.rescheduling.values import concrete, operands_of, own_bytes, tensors_in, value_of

aten = torch.ops.aten

PASSES = 2  # over its tensors, for an operator that is neither pointwise nor a product

# What PyTorch adds on a CPU, where it has no arena and no table of kernels.
DISPATCH_SECONDS = 4e-6
MAPPED_BLOCK = 32 * 2**20  # from this size up, malloc never reuses memory
CLEARED_BYTES_PER_SECOND = 1.2e9  # on each thread, as the system clears the pages of such a block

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
    multiply_adds = _count_flops(node) / 2
    is_one_pass = is_pointwise(node) or node.target in kernels.OVERWRITING
    passes = 1 if multiply_adds or is_one_pass else PASSES
    moved = passes * sum(map(own_bytes, (*operands, *results))) + 2 * scratch_bytes
    if any(x.device.type != "cpu" for x in (*operands, *results)):
        gpu = GpuTarget()
        gain = gpu.product_gain(FLOAT16 if results[0].itemsize <= 2 else FLOAT32)
        return gpu.seconds(multiply_adds / gain, 0, moved)
    cpu = _typical_cpu(torch.get_num_threads())
    allocated = [scratch_bytes]
    if not is_one_pass:  # which mostly works in place
        allocated += map(own_bytes, results)
    cleared = sum(size for size in allocated if size >= MAPPED_BLOCK)
    overhead = DISPATCH_SECONDS + cleared / (CLEARED_BYTES_PER_SECOND * cpu.threads)
    return cpu.seconds(multiply_adds, 0, moved) + overhead


def _typical_cpu(threads: int) -> CpuTarget:
    """The kernels are PyTorch's, so one description serves all machines, with the same plan."""
    return CpuTarget("", "", "", vector_bytes=32, registers=16, has_fma=True, threads=threads)


def _count_flops(node: Node) -> int:
    family = family_of(node)
    if family in (kernels.lstm_layer, aten.mkldnn_rnn_layer_backward):
        x, *weights = _with_concrete_sizes(operands_of(node)[:3])
        products = 1 if family is kernels.lstm_layer else 2
        return int(2 * products * x.shape[:-1].numel() * sum(w.numel() for w in weights))
    formula = flop_registry.get(_COUNTED_AS.get(family, family))
    if formula is None or not isinstance(node.target, OpOverload):
        return 0
    args, kwargs, result = _with_concrete_sizes(
        (*map_arg((node.args, node.kwargs), value_of), value_of(node))
    )
    try:
        return int(formula(*args, **kwargs, out_val=result))
    except AssertionError:  # some releases' formulas for attention refuse heads that share keys
        is_backward = str(family).endswith("backward")
        queries, keys = args[is_backward : is_backward + 2]
        return int((10 if is_backward else 4) * queries.numel() * keys.shape[-2])


def _with_concrete_sizes(values: Any) -> Any:
    """Fixes symbolic sizes, since a formula that compared them would add guards to the model."""

    def fixed(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return torch.empty(list(map(concrete, x.shape)), dtype=x.dtype, device="meta")
        return concrete(x) if isinstance(x, torch.SymInt) else x

    return map_aggregate(values, fixed)
