"""Sequences: their lengths, CTC, and the products of attention."""

from typing import Literal

from refold.ir.contractions import matmul
from refold.ir.elementwise import cast
from refold.ir.graph import Value
from refold.ir.types import Count, require
from refold.ir.views import reshape, transpose
from refold.mx.ops.attributes import Settings
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import Slots, dtype_of_first
from refold.ops import losses, sequences, sliding
from refold.ops.attention import scaled, scores
from refold.ops.shapes import equal_parts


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


@operator("SequenceMask", **_WITH_LENGTHS)
def sequence_mask(
    data: Value,
    sequence_length: Value | None = None,
    *,
    use_sequence_length: bool = False,
    value: float = 0,
    axis: int = 0,
) -> Value:
    return sequences.masked(data, sequence_length, axis, value) if sequence_length else data


@operator("SequenceLast", **_WITH_LENGTHS)
def sequence_last(
    data: Value,
    sequence_length: Value | None = None,
    *,
    use_sequence_length: bool = False,
    axis: int = 0,
) -> Value:
    return sequences.last_step(data, sequence_length, axis)


@operator("SequenceReverse", **_WITH_LENGTHS)
def sequence_reverse(
    data: Value,
    sequence_length: Value | None = None,
    *,
    use_sequence_length: bool = False,
    axis: int = 0,
) -> Value:
    return sequences.backwards(data, sequence_length, axis)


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
    frames, longest = data.shape[0], label.shape[1]
    require(longest <= frames, f"label has {longest} columns, but data has only {frames} frames")
    blank, filler = (0, 0) if blank_label == "first" else (data.shape[2] - 1, -1)
    return losses.ctc(data, label, data_lengths, label_lengths, blank, filler)


# Attention


@operator("_contrib_div_sqrt_dim")
def div_sqrt_dim(data: Value) -> Value:
    return scaled(data)


def _heads(x: Value, heads: int, count: int) -> list[Value]:
    """Undoes the interleaving of `count` projections: each is [batch * heads, time, width]."""
    fits = x.rank == 3 and x.shape[2] % (heads * count) == 0
    require(fits, f"needs [time, batch, features], with {heads} heads of {count} projections")
    time, batch, features = x.shape
    apart = equal_parts(reshape(x, (time, batch * heads, features // heads)), count, 2)
    return [transpose(piece, (1, 0, 2)) for piece in apart]


def _attended(attention: Value, values: Value, heads: int) -> Value:
    y = transpose(matmul(attention, values), (1, 0, 2))
    return reshape(y, (y.shape[0], y.shape[1] // heads, heads * y.shape[2]))


@operator("_contrib_interleaved_matmul_selfatt_qk")
def self_scores(queries_keys_values: Value, *, heads: Count) -> Value:
    return scores(*_heads(queries_keys_values, heads, 3)[:2])


@operator("_contrib_interleaved_matmul_selfatt_valatt")
def self_attended(queries_keys_values: Value, attention: Value, *, heads: Count) -> Value:
    return _attended(attention, _heads(queries_keys_values, heads, 3)[2], heads)


@operator("_contrib_interleaved_matmul_encdec_qk")
def cross_scores(queries: Value, keys_values: Value, *, heads: Count) -> Value:
    return scores(_heads(queries, heads, 1)[0], _heads(keys_values, heads, 2)[0])


@operator("_contrib_interleaved_matmul_encdec_valatt")
def cross_attended(keys_values: Value, attention: Value, *, heads: Count) -> Value:
    return _attended(attention, _heads(keys_values, heads, 2)[1], heads)


def _window(w: int, symmetric: bool) -> tuple[int, int]:
    require(w >= 0, f"w cannot be {w}")
    return w, w + 1 + w * symmetric


@operator("_contrib_sldwin_atten_score", "_npx_sldwin_atten_score", dtypes=dtype_of_first)
def window_scores(query: Value, key: Value, dilation: Value, *, w: int, symmetric: bool) -> Value:
    return sliding.scores(query, key, dilation, *_window(w, symmetric))


@operator("_contrib_sldwin_atten_context", "_npx_sldwin_atten_context", dtypes=dtype_of_first)
def in_windows(score: Value, value: Value, dilation: Value, *, w: int, symmetric: bool) -> Value:
    return sliding.attended(score, value, dilation, *_window(w, symmetric))


@operator("_contrib_sldwin_atten_mask_like", "_npx_sldwin_atten_mask_like", dtypes=dtype_of_first)
def window_mask(
    score: Value, dilation: Value, valid_length: Value, *, w: int, symmetric: bool
) -> Value:
    return cast(sliding.mask(score, dilation, valid_length, *_window(w, symmetric)), score.dtype)
