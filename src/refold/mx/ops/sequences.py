"""Sequences: their lengths, CTC, and the products of attention."""

import math
from typing import Literal

from refold.ir.composites import LogSoftmax, widen
from refold.ir.contractions import matmul, swap_last
from refold.ir.elementwise import cast, equal, select
from refold.ir.graph import Value
from refold.ir.indexing import gather
from refold.ir.reductions import reduce_min
from refold.ir.scans import CTC
from refold.ir.types import INT32, require
from refold.ir.views import full, iota, positions_along, reshape, reverse, transpose
from refold.mx.ops.attributes import Count, Settings
from refold.mx.ops.indexing import clipped
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import Slots, dtype_of_first
from refold.mx.ops.shaping import along, squeeze
from refold.mx.ops.slicing import equal_parts


def _length_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    data, *lengths = inputs
    require(settings.axis in (0, 1), f"axis must be 0 or 1, not {settings.axis}")
    if data.shape:
        require(len(data.shape) > 1, "data needs an axis of time and one of sequences")
        for slot in lengths:
            slot.learn_shape((data.shape[1 - settings.axis],))


_WITH_LENGTHS = {
    "shapes": _length_shapes,
    "dtypes": dtype_of_first,
    "takes_optional": lambda settings: settings.use_sequence_length,
}


def _times(data: Value, lengths: Value | None, axis: int) -> tuple[Value, Value]:
    """Each step's number and each sequence's length, both ready to broadcast against data."""
    steps = data.shape[axis]
    ends = full((1,), steps, INT32) if lengths is None else clipped(lengths, 0, steps)
    return along(iota((steps,), INT32), axis, data.rank), along(ends, 1 - axis, data.rank)


@operator("SequenceMask", **_WITH_LENGTHS)
def sequence_mask(
    data: Value,
    sequence_length: Value | None = None,
    *,
    use_sequence_length: bool = False,
    value: float = 0,
    axis: int = 0,
) -> Value:
    if sequence_length is None:
        return data
    steps, ends = _times(data, sequence_length, axis)
    return select(steps < ends, data, value)


@operator("SequenceLast", **_WITH_LENGTHS)
def sequence_last(
    data: Value,
    sequence_length: Value | None = None,
    *,
    use_sequence_length: bool = False,
    axis: int = 0,
) -> Value:
    _, ends = _times(data, sequence_length, axis)
    return squeeze(gather(data, ends - 1, axis), axis=(axis,))


@operator("SequenceReverse", **_WITH_LENGTHS)
def sequence_reverse(
    data: Value,
    sequence_length: Value | None = None,
    *,
    use_sequence_length: bool = False,
    axis: int = 0,
) -> Value:
    if sequence_length is None:
        return reverse(data, axis)
    steps, ends = _times(data, sequence_length, axis)
    return gather(data, select(steps < ends, ends - 1 - steps, steps), axis)


# CTC


def _ctc_inputs(settings: Settings) -> list[str]:
    optional = ("data_lengths", "label_lengths")
    return ["data", "label", *[name for name in optional if getattr(settings, f"use_{name}")]]


def _ctc_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    data, label, *lengths = inputs
    data.learn_shape((None, None, None))
    batch = data.shape[1] if data.shape else None
    label.learn_shape((batch, None))
    for slot in (*lengths, *outputs):
        slot.learn_shape((batch,))


@operator(
    *("CTCLoss", "ctc_loss", "_contrib_CTCLoss", "_contrib_ctc_loss"),
    shapes=_ctc_shapes,
    dtypes=dtype_of_first,
    outputs=lambda _: ["output0"],
    named_inputs=_ctc_inputs,
)
def ctc_loss(
    data: Value,
    label: Value,
    data_lengths: Value | None = None,
    label_lengths: Value | None = None,
    *,
    use_data_lengths: bool = False,
    use_label_lengths: bool = False,
    blank_label: Literal["first", "last"] = "first",
) -> Value:
    (steps, batch, classes), longest = data.shape, label.shape[1]
    blank, filler = (0, 0) if blank_label == "first" else (classes - 1, -1)
    labels = clipped(label, -1, classes)
    frames = clipped(data_lengths, 0, steps) if data_lengths else full((batch,), steps, INT32)
    if label_lengths is None:
        places = select(equal(labels, filler), positions_along(1, labels.shape, INT32), longest)
        label_lengths = reshape(reduce_min(places, [1]), (batch,))
    scores, lengths = LogSoftmax(2)(widen(data)), clipped(label_lengths, 0, longest)
    return cast(CTC(blank)(scores, labels, frames, lengths), data.dtype)


# Attention


@operator("_contrib_div_sqrt_dim")
def div_sqrt_dim(data: Value) -> Value:
    return data / math.sqrt(math.prod(data.shape[-1:]))


def _heads(x: Value, heads: int, count: int) -> list[Value]:
    """Undoes the interleaving of `count` projections: each is [batch * heads, time, width]."""
    fits = x.rank == 3 and x.shape[2] % (heads * count) == 0
    require(fits, f"needs [time, batch, features], with {heads} heads of {count} projections")
    time, batch, features = x.shape
    apart = equal_parts(reshape(x, (time, batch * heads, features // heads)), count, 2)
    return [transpose(piece, (1, 0, 2)) for piece in apart]


def _scores(queries: Value, keys: Value) -> Value:
    return matmul(div_sqrt_dim(queries), swap_last(keys))


def _attended(attention: Value, values: Value, heads: int) -> Value:
    y = transpose(matmul(attention, values), (1, 0, 2))
    return reshape(y, (y.shape[0], y.shape[1] // heads, heads * y.shape[2]))


@operator("_contrib_interleaved_matmul_selfatt_qk")
def self_scores(queries_keys_values: Value, *, heads: Count) -> Value:
    return _scores(*_heads(queries_keys_values, heads, 3)[:2])


@operator("_contrib_interleaved_matmul_selfatt_valatt")
def self_attended(queries_keys_values: Value, attention: Value, *, heads: Count) -> Value:
    return _attended(attention, _heads(queries_keys_values, heads, 3)[2], heads)


@operator("_contrib_interleaved_matmul_encdec_qk")
def cross_scores(queries: Value, keys_values: Value, *, heads: Count) -> Value:
    return _scores(_heads(queries, heads, 1)[0], _heads(keys_values, heads, 2)[0])


@operator("_contrib_interleaved_matmul_encdec_valatt")
def cross_attended(keys_values: Value, attention: Value, *, heads: Count) -> Value:
    return _attended(attention, _heads(keys_values, heads, 2)[1], heads)
