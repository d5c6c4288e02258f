"""Operators on boxes. A box is its left, top, right and bottom, unless a format says
"center": then it is its centre, width and height."""

import math
from typing import Literal, TypeAlias

from refold.ir.boxes import Match, NonMaxSuppression
from refold.ir.composites import stop_gradient, widen
from refold.ir.dtypes import INT32, UINT8
from refold.ir.elementwise import cast, exp, log, maximum, minimum, not_equal, select
from refold.ir.graph import Value
from refold.ir.host import ArgSort
from refold.ir.indexing import gather
from refold.ir.types import require
from refold.ir.views import broadcast, concat, full, pad, reshape, slice_axis
from refold.ops.indexing import clipped, sorting
from refold.ops.shapes import drop_axis, expand_dims, vector

Format: TypeAlias = Literal["center", "corner"]


def columns_of(x: Value, start: int, count: int = 1) -> Value:
    """Slices `count` columns from the last axis, which stays."""
    require(x.rank > 0 and 0 <= start <= x.shape[-1] - count, f"has no column {start + count - 1}")
    return slice_axis(x, x.rank - 1, start, start + count)


def halves(boxes: Value) -> tuple[Value, Value]:
    """Splits boxes into their first two and their last two numbers."""
    require(boxes.shape[-1:] == (4,), "a box must have 4 numbers")
    return columns_of(boxes, 0, 2), columns_of(boxes, 2, 2)


def in_form(boxes: Value, source: Format, target: Format) -> Value:
    """Converts boxes from one format to another."""
    a, b = halves(boxes)
    if source == target:
        return boxes
    return concat([a - b / 2, a + b / 2] if target == "corner" else [(a + b) / 2, b - a], -1)


def _area(low: Value, high: Value) -> Value:
    sides = maximum(high - low, 0)
    return columns_of(sides, 0) * columns_of(sides, 1)


def overlap(a: Value, b: Value) -> Value:
    """Intersection over union of boxes that broadcast against each other."""
    (a_low, a_high), (b_low, b_high) = halves(a), halves(b)
    shared = _area(maximum(a_low, b_low), minimum(a_high, b_high))
    ratio = select(shared > 0, shared / (_area(a_low, a_high) + _area(b_low, b_high) - shared), 0)
    return reshape(ratio, ratio.shape[:-1])


def encoded(boxes: Value, anchors: Value) -> Value:
    """The offsets of boxes from their anchors: a relative shift, and the log of the size's
    ratio."""
    centre, size = halves(in_form(boxes, "corner", "center"))
    base, unit = halves(in_form(anchors, "corner", "center"))
    return concat([(centre - base) / unit, log(size / unit)], -1)


def decoded(offsets: Value, centred_anchors: Value, most: float = math.inf) -> Value:
    """Undoes `encoded`, with the log of each size's ratio limited to `most`."""
    shift, growth = halves(offsets)
    base, unit = halves(centred_anchors)
    boxes = concat([shift * unit + base, exp(minimum(growth, most)) * unit], -1)
    return in_form(boxes, "center", "corner")


def rows_at(table: Value, order: Value) -> Value:
    """Gathers from a table [batch, rows, columns] the rows that `order` [batch, count] numbers."""
    return gather(table, expand_dims(order, 2), 1)


def best_first(scores: Value, eligible: Value, most: int) -> Value:
    """The indices of the `most` best eligible scores, best first, or of all if `most` is not
    positive."""
    order = sorting(select(eligible, scores, -math.inf), 1, ascending=False).indices
    return slice_axis(order, 1, 0, most if most > 0 else None)


def chosen_first(chosen: Value) -> Value:
    """The order that moves the chosen elements to the front, and is otherwise stable."""
    return ArgSort(1)(1 - cast(chosen, UINT8))


def survivors(boxes: Value, classes: Value | None, alive: Value, threshold: float) -> Value:
    """Which boxes survive non-maximum suppression. Without `classes`, all are of one class."""
    boxes = widen(boxes)
    if classes is None:
        classes = full(alive.shape, 0, INT32)
    return NonMaxSuppression(threshold)(boxes, classes, alive)


def box_nms(
    data: Value,
    *,
    overlap_thresh: float = 0.5,
    valid_thresh: float = 0,
    topk: int = -1,
    coord_start: int = 2,
    score_index: int = 1,
    id_index: int = -1,
    background_id: int = -1,
    force_suppress: bool = False,
    in_format: Format = "corner",
    out_format: Format = "corner",
) -> Value:
    """Non-maximum suppression on rows that each hold a box.

    Survivors come first, and then rows of -1.
    """
    require(data.rank > 1, "data must have a row for each box")
    if topk == 0:
        return data
    table = reshape(data, (math.prod(data.shape[:-2]), *data.shape[-2:]))

    def classes(rows: Value) -> Value:
        return cast(drop_axis(columns_of(rows, id_index)), INT32)

    def eligible(rows: Value) -> Value:
        good = drop_axis(columns_of(rows, score_index)) > valid_thresh
        return good & not_equal(classes(rows), background_id) if id_index >= 0 else good

    ranked = rows_at(
        table, best_first(drop_axis(columns_of(table, score_index)), eligible(table), topk)
    )
    boxes = columns_of(ranked, coord_start, 4)
    kinds = None if force_suppress or id_index < 0 else classes(ranked)
    corners = in_form(boxes, in_format, "corner")
    kept = survivors(corners, kinds, eligible(ranked), overlap_thresh)
    if in_format != out_format:  # but not a box that starts below 0, which marks padding
        boxes = select(columns_of(boxes, 0) < 0, boxes, in_form(boxes, in_format, out_format))
        rest = slice_axis(ranked, 2, coord_start + 4, None)
        ranked = concat([slice_axis(ranked, 2, 0, coord_start), boxes, rest], 2)
    found = rows_at(select(expand_dims(kept, 2), ranked, -1), chosen_first(kept))
    return reshape(pad(found, 1, 0, table.shape[1] - found.shape[1], -1), data.shape)


def box_iou(lhs: Value, rhs: Value, *, format: Format = "corner") -> Value:
    """The intersection over union of every box in `lhs` with every box in `rhs`."""
    lhs, rhs = in_form(lhs, format, "corner"), in_form(rhs, format, "corner")
    ratio = overlap(reshape(lhs, lhs.shape[:-1] + (1,) * (rhs.rank - 1) + (4,)), rhs)
    return stop_gradient(reshape(ratio, ratio.shape or (1,)))


def bipartite_matching(
    data: Value, *, is_ascend: bool = False, threshold: float, topk: int = -1
) -> list[Value]:
    """Matches rows to columns greedily. Gives each row's column and each column's row, or -1."""
    require(data.rank > 1, "data must be a matrix of scores, or a batch of them")
    *batch, rows, columns = data.shape
    scores = reshape(data, (math.prod(batch), rows, columns))
    sign = -1 if is_ascend else 1
    found = Match(threshold * sign, topk if topk > 0 else rows).apply(scores * sign)
    return [cast(reshape(x, (*batch, x.shape[1])), data.dtype) for x in found]


def box_encode(
    samples: Value, matches: Value, anchors: Value, refs: Value, means: Value, stds: Value
) -> list[Value]:
    """The normalised offsets from each anchor to its matched box, and the mask of positive
    samples."""
    require(refs.rank == 3 and matches.rank == 2, "needs boxes and matches for each image")
    offsets = (encoded(rows_at(refs, clipped(matches, 0, refs.shape[1])), anchors) - means) / stds
    positive = broadcast(expand_dims(samples, 2) > 0.5, offsets.shape)
    return [stop_gradient(select(positive, offsets, 0)), cast(positive, offsets.dtype)]


def box_decode(
    data: Value,
    anchors: Value,
    *,
    std0: float = 1,
    std1: float = 1,
    std2: float = 1,
    std3: float = 1,
    clip: float = -1,
    format: Format = "center",
) -> Value:
    """The corners of the boxes that normalised offsets from the anchors describe."""
    offsets = data * vector((std0, std1, std2, std3), data.dtype)
    most = clip if clip > 0 else math.inf
    return stop_gradient(decoded(offsets, in_form(anchors, format, "center"), most))
