"""Runs attention in ATen's fused kernels. Their arrays are [batch, heads, length, width]."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refold.codegen.triton.stages import LibraryAttention

aten = torch.ops.aten


def run_attention(attention: LibraryAttention, tensors: Sequence[Tensor]) -> None:
    """Runs it a part at a time. The tensors are the primitive's inputs and then its results."""
    count, logarithms = (6, 5) if attention.is_gradient else (3, 4)
    arrays = [x[..., 0] if at == logarithms else x.transpose(1, 2) for at, x in enumerate(tensors)]
    batch, key_heads = arrays[1].shape[:2]
    run = _backward if attention.is_gradient else _forward
    parts = range(0, batch, attention.samples), range(0, key_heads, attention.key_heads)
    with torch.autocast(arrays[0].device.type, enabled=False):
        for sample, head in itertools.product(*parts):
            samples, part = slice(sample, sample + attention.samples), []
            for x in arrays:
                group = x.shape[1] // key_heads
                part.append(x[samples, head * group : (head + attention.key_heads) * group])
            # A caller's array may start anywhere, and the kernels load 16 bytes at a time.
            inputs = [x.clone() if x.data_ptr() % 16 else x for x in part[:count]]
            for target, result in zip(part[count:], run(attention, *inputs), strict=True):
                target.copy_(result)


def _method(q: Tensor) -> str:
    """FlashAttention needs 16 bits, and a GPU of the Ampere generation or later."""
    if not q.is_cuda:
        return "flash_attention_for_cpu"
    is_built = torch.backends.cuda.is_flash_attention_available()
    has_flash = is_built and torch.cuda.get_device_capability(q.device) >= (8, 0)
    return "flash_attention" if has_flash and q.itemsize == 2 else "efficient_attention"


def _forward(attention: LibraryAttention, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    method = _method(q)
    k, v = (_for_each_head(x, q, method) for x in (k, v))
    extra = (None, True) if method == "efficient_attention" else ()  # no bias, and the logarithms
    kernel = getattr(aten, f"_scaled_dot_product_{method}")
    y, logarithms, *_ = kernel(q, k, v, *extra, 0.0, attention.is_causal, scale=attention.scale)
    return y, logarithms[..., : q.shape[2]]


def _backward(attention: LibraryAttention, *inputs: Tensor) -> Sequence[Tensor]:
    q, keys, values, dy, y, logarithms = inputs
    method, queries, is_causal = _method(q), q.shape[2], attention.is_causal
    k, v = (_for_each_head(x, q, method) for x in (keys, values))
    rest: tuple[Any, ...] = y, logarithms, 0.0, is_causal
    # Only dropout would read a kernel's two seeds.
    if method == "flash_attention":
        seeds = [q.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ())]
        rest = y, logarithms.contiguous(), None, None, queries, k.shape[2], 0.0, is_causal, *seeds
    elif method == "efficient_attention":
        seeds = [torch.empty((), dtype=torch.int64, device="cpu")] * 2
        padded = torch.nn.functional.pad(logarithms, (0, -queries % 32), value=math.inf)
        rest = None, y, padded.contiguous(), *seeds, 0.0, [True, True, True, False], is_causal
    kernel = getattr(aten, f"_scaled_dot_product_{method}_backward")
    dq, dk, dv, *_ = kernel(dy, q, k, v, *rest, scale=attention.scale)
    if k is not keys:
        dk, dv = (dx.unflatten(1, (keys.shape[1], -1)).sum(2) for dx in (dk, dv))
    return dq, dk, dv


def _for_each_head(x: Tensor, q: Tensor, method: str) -> Tensor:
    """Only FlashAttention takes heads that share their keys."""
    if method == "flash_attention" or x.shape[1] == q.shape[1]:
        return x
    return x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).contiguous().flatten(1, 2)
