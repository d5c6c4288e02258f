"""Each quantised format, against its maker's own decoder. For bitsandbytes, see `trainers`."""

import gguf
import numpy as np
import pytest
import torch
from native import assert_matches_reference
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from refold.ir.contractions import matmul, swap_last
from refold.ir.graph import trace
from refold.ir.quantised import FORMATS, GGUF_FORMATS
from refold.ir.types import TypeMismatch, type_of
from refold.torch.decoding import decode

RNG = np.random.default_rng(0)


def any_bytes(*shape):
    return RNG.integers(256, size=shape, dtype="u1")


def assert_decodes(format, parts, expected):
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(FORMATS[format].reference(*parts), expected)
    np.testing.assert_array_equal(decode(list(map(torch.from_numpy, parts)), format), expected)


@pytest.mark.parametrize("format", GGUF_FORMATS)
def test_any_bytes_of_a_gguf_file(format):
    kind = gguf.GGMLQuantizationType[format]
    blocks = any_bytes(2, 64, 3 * gguf.GGML_QUANT_SIZES[kind][1])
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, kind)
    assert_decodes(format, [blocks], expected)


def test_every_float8():
    codes, scales = np.arange(256, dtype="u1").reshape(4, 64), RNG.random((4, 2), "f4")
    values = torch.from_numpy(codes).view(torch.float8_e4m3fn).float().numpy()
    assert_decodes("fp8", [codes, scales], values * scales.repeat(32, 1))


def test_mxfp4_with_its_scales_apart():
    codes, scales = any_bytes(2, 8, 3, 16), RNG.integers(250, size=(2, 8, 3), dtype="u1")
    expected = convert_moe_packed_tensors(
        *map(torch.from_numpy, (codes, scales)), dtype=torch.float
    )
    assert_decodes("mxfp4", [codes.reshape(2, 8, 48), scales], expected.mT.numpy())


@pytest.mark.parametrize(("format", "rows"), [("Q4_K", 80), ("Q6_K", 37), ("nf4", 72)])
def test_a_product_decodes_as_it_packs_in_both_directions(format, rows, device):
    if format == "nf4":
        parts = [any_bytes(rows, 384), RNG.random((rows, 12), "f4")]
    else:  # no scale is infinite or NaN
        parts = [any_bytes(rows, 3 * sum(FORMATS[format].fields)) & 0xE7 & ~np.uint8(0x40)]
    arrays = [RNG.standard_normal(shape, "f4") for shape in ((7, 768), (7, rows))] + parts

    def products(x, dy, *parts):
        weight = FORMATS[format](*parts)
        return matmul(x, swap_last(weight)), matmul(dy, weight)

    assert_matches_reference(trace(products, *map(type_of, arrays)), arrays, device=device)


def test_a_row_must_be_whole_blocks():
    with pytest.raises(TypeMismatch, match="blocks of 144 bytes"):
        trace(FORMATS["Q4_K"], type_of(any_bytes(2, 150)))
