"""Operators that decode quantised weights: Refold's own, and those of bitsandbytes."""

import math
from collections.abc import Sequence
from typing import Any

from refold.ir.dtypes import FLOAT32, INT32, UINT8
from refold.ir.elementwise import cast
from refold.ir.graph import Value
from refold.ir.indexing import take
from refold.ir.quantised import FORMATS
from refold.ir.types import require
from refold.ir.views import broadcast, reshape, slice_axis
from refold.ops.products import linear
from refold.torch.aten.table import Call, lowers
from refold.torch.decoding import decoded

NESTED_BLOCK = 256  # scales that share one scale, where those are quantised too


@lowers("refold::decode")
def decode(call: Call, parts: Sequence[Value], format: str, to: Any) -> Value:
    return decoded(format, parts)


@lowers("bitsandbytes::dequantize_blockwise.default")
def from_bytes(call: Call, codes: Value, scales: Value, table: Value, block: int, *_: Any) -> Value:
    each = broadcast(reshape(scales, (scales.size, 1)), (scales.size, block))
    each = slice_axis(reshape(each, (each.size,)), 0, 0, codes.size)
    return take(table, cast(reshape(codes, each.shape), INT32), 0) * each


@lowers("bitsandbytes::dequantize_4bit.default")
def from_nibbles(
    call: Call, codes: Value, scales: Value, block: int, format: str, shape: Sequence[int], *_: Any
) -> Value:
    size = math.prod(shape)
    is_whole = size == 2 * codes.size == block * scales.size
    require(is_whole and (codes.dtype, scales.dtype) == (UINT8, FLOAT32), "needs whole blocks")
    rows = size // shape[-1] if shape[-1] % block == 0 else 1  # blocks may run on past a row's end
    parts = [reshape(x, (rows, x.size // rows)) for x in (codes, scales)]
    return reshape(FORMATS[format](*parts), shape)


@lowers("bitsandbytes::gemm_4bit.default", takes_16_bits=True)
def product_with_nibbles(
    call: Call,
    x: Value,
    codes: Value,
    shape: Sequence[int],
    scales: Value,
    block: int,
    format: str,
    bias: Value | None,
    scale_codes: Value | None,
    table: Value,
    offset: Value,
) -> Value:
    if scale_codes:
        scales = from_bytes(call, scale_codes, scales, table, NESTED_BLOCK) + offset
    weight = from_nibbles(call, codes, scales, block, format, shape)
    weight = cast(call.capture.rounded(weight, call.operands[0].dtype), x.dtype)
    return linear(x, weight, bias)
