"""A decoder of one layer, as a GGUF file."""

import gguf
import numpy as np

KINDS = gguf.GGMLQuantizationType
TINY = {"words": 256, "width": 64, "inner": 96, "heads": 2, "key_heads": 1}


def write_gguf(path, architecture="llama", kind=KINDS.Q8_0, sizes=TINY, **settings):
    """The weights are random, or zeros in a format that the `gguf` package cannot quantise to."""
    file, rng = gguf.GGUFWriter(path, architecture, **settings), np.random.default_rng(0)
    words, width, inner, heads, key_heads = (sizes[name] for name in TINY)
    file.add_block_count(1), file.add_context_length(64), file.add_vocab_size(words)
    file.add_embedding_length(width), file.add_feed_forward_length(inner)
    file.add_head_count(heads), file.add_head_count_kv(key_heads)
    file.add_rope_dimension_count(width // heads)
    square, keys = (width, width), (width // heads * key_heads, width)
    shapes = {"attn_q": square, "attn_k": keys, "attn_v": keys, "attn_output": square}
    shapes |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    shapes = {f"blk.0.{name}": shape for name, shape in shapes.items()}
    for name, shape in (shapes | dict.fromkeys(("token_embd", "output"), (words, width))).items():
        if kind in (KINDS.Q8_0, KINDS.Q4_0):
            blocks = gguf.quantize(rng.normal(0, 0.2, shape).astype("f4"), kind)
        else:
            blocks = np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), "u1")
        file.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)
    for name in "blk.0.attn_norm", "blk.0.ffn_norm", "output_norm":
        file.add_tensor(f"{name}.weight", rng.random(width, "f4"))
    file.write_header_to_file(), file.write_kv_data_to_file(), file.write_tensors_to_file()
    file.close()
    return path
