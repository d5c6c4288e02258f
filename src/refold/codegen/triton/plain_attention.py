"""Describes attention without a mask, or with a causal one, as calls of ATen's fused kernels.

Those allocate their results and their sums, outside the arena. So a large attention goes in parts.
"""

from refold.codegen.triton.products import LibraryCall, Places
from refold.codegen.triton.stages import LibraryAttention
from refold.ir.attention import PlainAttention, PlainAttentionGradient
from refold.ir.graph import Node
from refold.target import GpuTarget

MOST_WORKING_BYTES = 2**28
MOST_SAMPLES = 2**16 - 1  # that a grid's second axis can count
# FlashAttention splits the keys of a small forward pass until it has enough blocks of 64 queries to
# fill the device a few times, and keeps a result in float32 for each.
MOST_SPLIT_QUERIES = 1100 * 64


def describe_plain_attention(node: Node, places: Places, target: GpuTarget) -> None:
    op, (q, k, v, *others) = node.op, node.inputs
    assert isinstance(op, PlainAttention)
    is_gradient, size = isinstance(op, PlainAttentionGradient), q.dtype.itemsize
    batch, keys, key_heads, width = k.shape
    # The library rounds lengths and widths up, and may repeat the keys for each head of queries.
    length, width = -(-max(q.shape[1], keys) // 128) * 128, -(-width // 32) * 32
    elements = q.shape[2] // key_heads * length * width
    each = elements * (9 * size + 12 if is_gradient else 3 * size + 4)  # head of keys
    heads = _even_part(key_heads, MOST_WORKING_BYTES // each)
    samples = _even_part(batch, min(MOST_WORKING_BYTES // (each * key_heads), MOST_SAMPLES))
    working = samples * heads * each
    if size == 2 and not is_gradient:
        working += 4 * min(samples * heads * elements * -(-keys // 64), MOST_SPLIT_QUERIES * width)

    found = [*map(places.rows, (q, k, v)), *map(places.dense, (*others, *node.outputs))]
    stage = LibraryAttention(found, is_gradient, op.scale, op.is_causal, samples, heads, working)
    calls = -(-batch // samples) * -(-key_heads // heads)
    copied = 2 * sum(y.type.nbytes for y in node.outputs)
    places.kernel.multiply_adds += int(op.multiply_adds(node) / target.product_gain(q.dtype))
    places.kernel.add_phase([], [LibraryCall(stage, calls * (1 + 2 * len(node.outputs)), copied)])


def _even_part(size: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`, or 1."""
    return -(-size // -(-size // max(most, 1)))
