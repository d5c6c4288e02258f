"""The formats in which weights are quantised, each as the arithmetic that decodes it.

In all of them a row is decoded from its own bytes, so a weight can be cut between any two rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from refold.ir.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT16, DType
from refold.ir.elementwise import Reinterpret, cast, select
from refold.ir.graph import Gradients, Node, Value, trace
from refold.ir.reductions import reduce_sum
from refold.ir.types import TensorType, require
from refold.ir.views import Decode, full, full_like, iota, reshape, slice_axis

OPERATIONS_EACH = 8  # about what a weight takes to decode


@dataclass(frozen=True)
class Quantised(Decode):
    def operations(self, node: Node) -> float:
        return OPERATIONS_EACH * node.outputs[0].size


@dataclass(frozen=True)
class Rounded(Quantised):
    """The weights of another format, rounded to a 16-bit type."""

    format: Decode
    to: DType

    def infer(self, *parts: TensorType) -> TensorType:
        return TensorType(trace(self.format, *parts).results[0].shape, self.to)

    def expand(self, *parts: Value) -> Value:
        return cast(self.format.expand(*parts), self.to)


# GGUF's formats


@dataclass(frozen=True)
class Blocks(Quantised):
    """Takes bytes. A row is a run of blocks, each of which holds some weights and their scales."""

    weights: ClassVar[int]  # in a block
    fields: ClassVar[tuple[int, ...]]  # the bytes in each of a block's fields

    def decoded(self, *fields: Value) -> Value:
        """Takes each field as [blocks, bytes], and gives [blocks, weights]."""
        raise NotImplementedError

    def infer(self, x: TensorType) -> TensorType:
        size = sum(self.fields)
        is_whole = x.dtype == UINT8 and x.rank > 0 and x.shape[-1] % size == 0
        require(is_whole, f"needs rows of blocks of {size} bytes")
        return TensorType((*x.shape[:-1], x.shape[-1] // size * self.weights), FLOAT32)

    def expand(self, *parts: Value) -> Value:
        (x,), size = parts, sum(self.fields)
        blocks, start, fields = reshape(x, (x.size // size, size)), 0, []
        for length in self.fields:
            fields.append(slice_axis(blocks, 1, start, start := start + length))
        return reshape(self.decoded(*fields), self.infer(x.type).shape)


@dataclass(frozen=True)
class Q8_0(Blocks):
    weights, fields = 32, (2, 32)

    def decoded(self, *fields: Value) -> Value:
        scale, codes = fields
        return _floats(cast(codes, INT8)) * _half(scale)


@dataclass(frozen=True)
class Q4_0(Blocks):
    weights, fields = 32, (2, 16)

    def decoded(self, *fields: Value) -> Value:
        scale, codes = fields
        return _floats(_unpacked(codes, 4, 16) - 8) * _half(scale)


@dataclass(frozen=True)
class Q4_1(Blocks):
    weights, fields = 32, (2, 2, 16)

    def decoded(self, *fields: Value) -> Value:
        scale, least, codes = fields
        return _floats(_unpacked(codes, 4, 16)) * _half(scale) + _half(least)


@dataclass(frozen=True)
class Q5_0(Blocks):
    weights, fields = 32, (2, 4, 16)

    def decoded(self, *fields: Value) -> Value:
        scale, high, low = fields
        return _floats(_five_bits(high, low) - 16) * _half(scale)


@dataclass(frozen=True)
class Q5_1(Blocks):
    weights, fields = 32, (2, 2, 4, 16)

    def decoded(self, *fields: Value) -> Value:
        scale, least, high, low = fields
        return _floats(_five_bits(high, low)) * _half(scale) + _half(least)


@dataclass(frozen=True)
class Q4_K(Blocks):
    weights, fields = 256, (2, 2, 12, 128)

    def decoded(self, *fields: Value) -> Value:
        *scales, codes = fields
        return _in_eight_runs(_unpacked(codes, 4, 32), *scales)


@dataclass(frozen=True)
class Q5_K(Blocks):
    weights, fields = 256, (2, 2, 12, 32, 128)

    def decoded(self, *fields: Value) -> Value:
        *scales, high, low = fields
        return _in_eight_runs(_unpacked(low, 4, 32) | _unpacked(high, 1, 32) * 16, *scales)


@dataclass(frozen=True)
class Q6_K(Blocks):
    weights, fields = 256, (128, 64, 16, 2)

    def decoded(self, *fields: Value) -> Value:
        low, high, factors, scale = fields
        codes = _unpacked(low, 4, 64) | _unpacked(high, 2, 32) * 16
        return _scaled(_floats(codes - 32), _floats(cast(factors, INT8)) * _half(scale))


@dataclass(frozen=True)
class MXFP4(Blocks):
    weights, fields = 32, (1, 16)

    def decoded(self, *fields: Value) -> Value:
        exponent, codes = fields
        return _looked_up(_unpacked(codes, 4, 16), _TWICE_E2M1) * _half_a_power_of_two(exponent)


def _five_bits(high: Value, low: Value) -> Value:
    fifth = (_joined(high, INT32) >> iota((32,), INT32)) & 1
    return _unpacked(low, 4, 16) | fifth * 16


def _in_eight_runs(codes: Value, scale: Value, offset_scale: Value, packed: Value) -> Value:
    """Each run of 32 codes has a factor and an offset of six bits, which share 12 bytes."""
    count = codes.shape[0]
    words = reshape(cast(packed, INT32), (count, 3, 4))
    factors, offsets, rest = (slice_axis(words, 1, at, at + 1) for at in range(3))

    def six_bits(own: Value, low: Value) -> Value:
        """Four runs have a byte each, and the other four have the bits that those leave over."""
        both = select(iota((2, 1), INT32) < 1, own & 63, low | (own >> 6) * 16)
        return _floats(reshape(both, (count, 8, 1)))

    factor = six_bits(factors, rest & 15) * reshape(_half(scale), (count, 1, 1))
    offset = six_bits(offsets, rest >> 4) * reshape(_half(offset_scale), (count, 1, 1))
    return reshape(_floats(reshape(codes, (count, 8, 32))) * factor - offset, codes.shape)


# Formats that keep their scales apart


@dataclass(frozen=True)
class Scaled(Quantised):
    """Takes codes, and the scales that equal runs of each row are multiplied by."""

    stored: ClassVar[tuple[DType, DType]] = UINT8, FLOAT32
    per_byte: ClassVar[int] = 1

    def numbers(self, codes: Value) -> Value:
        """Takes [rows, bytes], and gives what the codes stand for, before they are scaled."""
        raise NotImplementedError

    def factors(self, scales: Value) -> Value:
        return scales

    def infer(self, codes: TensorType, scales: TensorType) -> TensorType:
        require((codes.dtype, scales.dtype) == self.stored, f"is stored as {self.stored}")
        has_rows = codes.rank == scales.rank > 0 and codes.shape[:-1] == scales.shape[:-1]
        require(has_rows and scales.shape[-1] > 0, "needs scales for each row")
        width = codes.shape[-1] * self.per_byte
        require(width % scales.shape[-1] == 0, "needs a scale for each of some equal runs")
        return TensorType((*codes.shape[:-1], width), FLOAT32)

    def expand(self, *parts: Value) -> Value:
        codes, scales = (reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])) for x in parts)
        shape = self.infer(*[x.type for x in parts]).shape
        return reshape(_scaled(self.numbers(codes), self.factors(scales)), shape)

    def gradient(self, dy: Value, y: Value, codes: Value, scales: Value) -> Gradients:
        if scales.dtype != FLOAT32:
            return [None, None]
        terms = dy * self(codes, full_like(scales, 1))
        runs = reshape(terms, (scales.size, y.shape[-1] // scales.shape[-1]))
        return [None, reshape(reduce_sum(runs, [1]), scales.shape)]


@dataclass(frozen=True)
class Int8(Scaled):
    stored = INT8, FLOAT32

    def numbers(self, codes: Value) -> Value:
        return _floats(codes)


@dataclass(frozen=True)
class Float8(Scaled):
    """E4M3, which has no infinity."""

    def numbers(self, codes: Value) -> Value:
        bits = cast(codes, UINT16)
        size = bits & 0x7F
        # In a float16's place, its exponent is 8 too low.
        half = select(size < 0x7F, size * 128, 0x7E00) | (bits & 0x80) * 256
        return _floats(Reinterpret(FLOAT16)(half)) * 256


@dataclass(frozen=True)
class Nibbles(Scaled):
    """Each code of four bits stands for an entry of the table. A byte's high half comes first."""

    per_byte = 2
    table: tuple[float, ...]

    def numbers(self, codes: Value) -> Value:
        return _looked_up(_unpacked(codes, 4, 1, high_first=True), self.table)


@dataclass(frozen=True)
class MXFP4Apart(Scaled):
    """A byte's low half comes first, and a scale is the exponent of a power of two."""

    stored, per_byte = (UINT8, UINT8), 2

    def numbers(self, codes: Value) -> Value:
        return _looked_up(_unpacked(codes, 4, 1), _TWICE_E2M1)

    def factors(self, scales: Value) -> Value:
        return _half_a_power_of_two(scales)


def _with_signs(*sizes: float) -> tuple[float, ...]:
    return *map(float, sizes), *[0.0 - size for size in sizes]


_TWICE_E2M1 = _with_signs(0, 1, 2, 3, 4, 6, 8, 12)
_NORMAL_QUANTILES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)

GGUF_FORMATS: dict[str, Blocks] = {
    kind.__name__: kind() for kind in (Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, MXFP4)
}
FORMATS: dict[str, Quantised] = {
    **GGUF_FORMATS,
    "int8": Int8(),
    "fp8": Float8(),
    "mxfp4": MXFP4Apart(),
    "nf4": Nibbles(_NORMAL_QUANTILES),
    "fp4": Nibbles(_with_signs(*[size / 12 for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3)])),
}


# Each of these takes and gives matrices


def _floats(x: Value) -> Value:
    return cast(x, FLOAT32)


def _joined(field: Value, dtype: DType) -> Value:
    """The integer that some bytes make, with the lowest first."""
    digits = [cast(slice_axis(field, 1, at, at + 1), dtype) for at in range(field.shape[1])]
    word = digits[0]
    for place, digit in enumerate(digits[1:], 1):
        word = word | digit * 256**place
    return word


def _half(field: Value) -> Value:
    return _floats(Reinterpret(FLOAT16)(_joined(field, UINT16)))


def _half_a_power_of_two(field: Value) -> Value:
    """2 ** (e - 128). Unlike twice that, it is a float32 for every byte e."""
    e = cast(field, INT32)
    return Reinterpret(FLOAT32)(select(e < 2, (e + 1) * 2**21, (e - 1) * 2**23))


def _unpacked(field: Value, bits: int, run: int, high_first: bool = False) -> Value:
    """Cuts bytes into codes. A `run` of bytes gives its lowest bits, then its next, and so on."""
    (count, size), per_byte = field.shape, 8 // bits
    runs = reshape(cast(field, INT32), (count, size // run, 1, run))
    shifts = iota((per_byte, 1), INT32) * bits
    codes = (runs >> (8 - bits - shifts if high_first else shifts)) & (2**bits - 1)
    return reshape(codes, (count, size * per_byte))


def _scaled(numbers: Value, scales: Value) -> Value:
    runs = reshape(numbers, (*scales.shape, numbers.shape[1] // scales.shape[1]))
    return reshape(runs * reshape(scales, (*scales.shape, 1)), numbers.shape)


def _looked_up(codes: Value, table: Sequence[float]) -> Value:
    """Halves the table by each bit in turn. Unlike a gather, that runs in vectors."""
    entries, bit = [full(codes.shape, entry, FLOAT32) for entry in table], 1
    while len(entries) > 1:
        is_set, pairs = (codes & bit) > 0, zip(entries[::2], entries[1::2], strict=True)
        entries, bit = [select(is_set, odd, even) for even, odd in pairs], 2 * bit
    return entries[0]
