"""Losses whose value is computed. `ir/losses.py` has those that only start a gradient."""

from refold.ir.composites import LogSoftmax, widen
from refold.ir.dtypes import INT32
from refold.ir.elementwise import absolute, cast, equal, select
from refold.ir.graph import Value
from refold.ir.losses import LabelLoss
from refold.ir.reductions import reduce_min
from refold.ir.scans import CTC
from refold.ir.views import full, positions_along, reshape
from refold.ops import sequences
from refold.ops.indexing import checked_indices, clipped


def cross_entropy(scores: Value, labels: Value, smoothing: float = 0) -> Value:
    """The cross-entropy of each row of scores with its label. The last axis stays, with size 1."""
    numbers = clipped(reshape(labels, (*scores.shape[:-1], 1)), 0, scores.shape[-1] - 1)
    return LabelLoss(smoothing)(scores, numbers)


def smooth_l1(x: Value, knee: float) -> Value:
    size = absolute(x)
    near = select(size > knee, 0, x)  # or the zero gradient of an infinite square is NaN
    return select(size > knee, size - knee / 2, near * near * (0.5 / knee))


def ctc(
    data: Value,
    label: Value,
    data_lengths: Value | None,
    label_lengths: Value | None,
    blank: int,
    filler: int,
) -> Value:
    """The CTC loss of scores [time, batch, classes].

    Without lengths, labels end at the first `filler`.
    """
    steps, batch, classes = data.shape
    longest = label.shape[1]
    labels = clipped(label, -1, classes)
    if data_lengths is None:
        frames = full((batch,), steps, INT32)
    else:
        frames = clipped(data_lengths, 0, steps)
    if label_lengths is None:
        places = select(equal(labels, filler), positions_along(1, labels.shape, INT32), longest)
        label_lengths = reshape(reduce_min(places, [1]), (batch,))
    lengths = clipped(label_lengths, 0, longest)
    is_padding = positions_along(1, labels.shape, INT32) >= reshape(lengths, (batch, 1))
    message = f"a label of the CTC loss is out of range for {classes} classes"
    labels = checked_indices(select(is_padding, 0, labels), 0, classes - 1, message)
    if data_lengths is not None:  # or the softmax of a NaN past the end would have a NaN gradient
        data = sequences.masked(data, data_lengths, 0, 0)
    scores = LogSoftmax(2)(widen(data))
    return cast(CTC(blank)(scores, labels, frames, lengths), data.dtype)
