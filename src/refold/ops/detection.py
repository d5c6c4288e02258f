"""The anchors, targets, proposals and regions of object detectors."""

import math
from collections.abc import Sequence

import numpy as np

from refold.ir.boxes import Match
from refold.ir.checks import checked
from refold.ir.composites import Softmax, stop_gradient, widen
from refold.ir.dtypes import BOOL, INT32, INT64, DType
from refold.ir.elementwise import cast, equal, maximum, minimum, select
from refold.ir.graph import Value
from refold.ir.host import ArgSort
from refold.ir.indexing import gather, take
from refold.ir.reductions import reduce_max, reduce_min, reduce_sum
from refold.ir.roi_pooling import AverageRegions, Bins, LocateMaxima
from refold.ir.types import Count, Floats, Shape, require
from refold.ir.views import (
    broadcast,
    concat,
    full,
    full_like,
    iota,
    pad,
    positions_along,
    reshape,
    slice_axis,
    transpose,
)
from refold.ops.arithmetic import round_away
from refold.ops.boxes import (
    best_first,
    chosen_first,
    columns_of,
    decoded,
    encoded,
    halves,
    in_form,
    overlap,
    rows_at,
    survivors,
)
from refold.ops.reductions import first_largest
from refold.ops.shapes import drop_axis, expand_dims, pixels_of, vector

_VARIANCES = (0.1, 0.1, 0.2, 0.2)


def _variance_vector(variances: Sequence[float], dtype: DType) -> Value:
    require(len(variances) == 4, f"needs 4 variances, not {len(variances)}")
    return vector(variances, dtype)


def _unit_square(boxes: Value) -> Value:
    return minimum(maximum(boxes, 0), 1)


# Single-shot detectors


def _tiled(shapes: Value, pixels: Shape, steps: Floats, offsets: Floats) -> Value:
    """Copies the boxes `shapes` [count, 4] to every pixel, as [1, pixels * count, 4]."""
    y, x = (
        (cast(positions_along(axis, (*pixels, 1, 1), INT32), shapes.dtype) + offset) * step
        for axis, step, offset in zip((0, 1), steps, offsets, strict=True)
    )
    boxes = concat([x, y, x, y], 3) + shapes
    return reshape(boxes, (1, boxes.size // 4, 4))


def multibox_prior(
    data: Value,
    *,
    sizes: Floats = (1,),
    ratios: Floats = (1,),
    clip: bool = False,
    steps: Floats = (-1, -1),
    offsets: Floats = (0.5, 0.5),
) -> Value:
    """SSD's anchors: boxes of each size and ratio round every pixel, in the unit square."""
    pixels = pixels_of(data)
    height, width = pixels
    require(len(steps) == len(offsets) == 2, "steps and offsets must each have 2 numbers")
    require(steps[0] * steps[1] >= 0, f"steps must be given for both axes or neither, not {steps}")
    require(bool(sizes and ratios) and min(*ratios, *pixels) > 0, "needs sizes and positive ratios")
    corners = []
    for size, ratio in [(s, ratios[0]) for s in sizes] + [(sizes[0], r) for r in ratios[1:]]:
        across, down = size * height / width * math.sqrt(ratio) / 2, size / math.sqrt(ratio) / 2
        corners += [-across, -down, across, down]
    shapes = reshape(vector(corners, data.dtype), (len(corners) // 4, 4))
    boxes = _tiled(shapes, pixels, steps if min(steps) > 0 else (1 / height, 1 / width), offsets)
    return _unit_square(boxes) if clip else boxes


def multibox_target(
    anchor: Value,
    label: Value,
    cls_pred: Value,
    *,
    overlap_threshold: float = 0.5,
    ignore_label: float = -1,
    negative_mining_ratio: float = -1,
    negative_mining_thresh: float = 0.5,
    minimum_negative_samples: int = 0,
    variances: Floats = _VARIANCES,
) -> list[Value]:
    """SSD's training targets for each anchor: its box's offsets, their mask, and its class."""
    require(anchor.rank == label.rank == cls_pred.rank == 3, "each input must have 3 dimensions")
    batch, objects, _ = label.shape
    count = anchor.shape[1]
    require(cls_pred.shape[::2] == (batch, count), "cls_pred must score each anchor of each image")
    classes, boxes = drop_axis(columns_of(label, 0)), columns_of(label, 1, 4)
    places = positions_along(1, classes.shape, INT32)
    known = reduce_min(select(equal(classes, -1), places, objects), [1])  # the rest is padding
    ends_list = expand_dims(equal(places, known), 2)
    message = "MultiBoxTarget: class -1 ends an image's objects, so its box must be -1, not {}"
    boxes = checked(boxes, select(ends_list, equal(boxes, -1), True), message)
    overlaps = overlap(expand_dims(anchor, 2), expand_dims(boxes, 1))
    overlaps = select(expand_dims(places < known, 1), overlaps, -1)

    # Each object claims its best anchor. Any other anchor may claim its best object.
    claimed, best = Match(1e-6, objects)(overlaps), drop_axis(reduce_max(overlaps, [2]))
    match = select(claimed >= 0, claimed, drop_axis(first_largest(overlaps, 2)))
    positive = (claimed >= 0) | (best > (overlap_threshold if overlap_threshold > 0 else math.inf))
    negative = known > 0
    if negative_mining_ratio > 0:
        doubtful = select(positive, False, negative & (best < negative_mining_thresh))
        background = reshape(slice_axis(Softmax(1)(cls_pred), 1, 0, 1), (batch, count))
        ranks = ArgSort(1)(ArgSort(1)(select(doubtful, background, math.inf)))
        quota = cast(
            reduce_sum(cast(positive, widen(best).dtype), [1]) * negative_mining_ratio, INT64
        )
        negative = doubtful & (ranks < maximum(quota, minimum_negative_samples))

    offsets = encoded(rows_at(boxes, match), anchor) / _variance_vector(variances, anchor.dtype)
    mask = broadcast(expand_dims(positive, 2), offsets.shape)
    others = select(negative, 0, full_like(best, ignore_label))
    return [
        stop_gradient(reshape(select(mask, offsets, 0), (batch, 4 * count))),
        reshape(cast(mask, anchor.dtype), (batch, 4 * count)),
        stop_gradient(select(positive, gather(classes, match, 1) + 1, others)),
    ]


def multibox_detection(
    cls_prob: Value,
    loc_pred: Value,
    anchor: Value,
    *,
    clip: bool = True,
    threshold: float = 0.01,
    background_id: int = 0,
    nms_threshold: float = 0.5,
    force_suppress: bool = False,
    variances: Floats = _VARIANCES,
    nms_topk: int = -1,
) -> Value:
    """SSD's detections, as rows of class, score and box. A suppressed row has class -1."""
    require(cls_prob.rank == 3, "cls_prob must be [batch, classes, anchors]")
    require(background_id == 0, "the background must be class 0")
    batch, _, count = cls_prob.shape
    offsets = reshape(loc_pred, (batch, count, 4)) * _variance_vector(variances, anchor.dtype)
    boxes = decoded(offsets, in_form(anchor, "corner", "center"))
    objects = transpose(slice_axis(cls_prob, 1, 1, None), (0, 2, 1))
    scores, classes = reduce_max(objects, [2]), cast(first_largest(objects, 2), cls_prob.dtype)
    table = concat([classes, scores, _unit_square(boxes) if clip else boxes], 2)
    table, eligible = select(scores >= threshold, table, -1), drop_axis(scores >= threshold)
    listed = rows_at(table, chosen_first(eligible))
    if not 0 < nms_threshold <= 1:
        return stop_gradient(listed)
    ranked = rows_at(table, best_first(drop_axis(scores), eligible, nms_topk))
    classes = drop_axis(columns_of(ranked, 0))
    just_below = float(np.nextafter(np.float32(nms_threshold), np.float32(0)))
    kinds = None if force_suppress else classes
    kept = survivors(columns_of(ranked, 2, 4), kinds, classes >= 0, just_below)
    classes = pad(select(kept, classes, -1), 1, 0, count - kept.shape[1], -1)
    table = concat([ranked, slice_axis(listed, 1, kept.shape[1], None)], 1)
    return stop_gradient(concat([expand_dims(classes, 2), columns_of(table, 1, 5)], 2))


# Two-stage detectors


def _base_anchors(stride: int, scales: Floats, ratios: Floats) -> list[float]:
    """The corners of Faster R-CNN's anchors at the first pixel, four numbers for each."""
    centre = (stride - 1) / 2
    corners = []
    for ratio in ratios:
        width = math.floor(math.sqrt(math.floor(stride * stride / ratio)) + 0.5)
        height = math.floor(width * ratio + 0.5)
        for scale in scales:
            across, down = (width * scale - 1) / 2, (height * scale - 1) / 2
            corners += [centre - across, centre - down, centre + across, centre + down]
    return corners


def proposal(
    cls_prob: Value,
    bbox_pred: Value,
    im_info: Value,
    *,
    rpn_pre_nms_top_n: int = 6000,
    rpn_post_nms_top_n: Count = 300,
    threshold: float = 0.7,
    rpn_min_size: int = 16,
    scales: Floats = (4, 8, 16, 32),
    ratios: Floats = (0.5, 1, 2),
    feature_stride: Count = 16,
    output_score: bool = False,
    iou_loss: bool = False,
) -> list[Value]:
    """Faster R-CNN's region proposals, as rows of image and box, and optionally their scores.

    Here the right and bottom of a box are its last pixels, one short of its edges.
    """
    pixels = pixels_of(cls_prob)
    batch = cls_prob.shape[0]
    kinds = len(scales) * len(ratios)
    fits = cls_prob.shape[1] == 2 * kinds and bbox_pred.shape == (batch, 4 * kinds, *pixels)
    require(fits, f"needs 2 scores and 4 offsets for each of {kinds} anchors at each pixel")
    require(all(0 < ratio < math.inf for ratio in ratios), "ratios must be above 0")
    dtype, count = cls_prob.dtype, kinds * math.prod(pixels)
    shapes = reshape(vector(_base_anchors(feature_stride, scales, ratios), dtype), (kinds, 4))
    anchors = _tiled(shapes, pixels, (feature_stride,) * 2, (0, 0))
    edge = vector((0, 0, 1, 1), dtype)
    offsets = reshape(transpose(bbox_pred, (0, 2, 3, 1)), (batch, count, 4))
    boxes = anchors + offsets
    if not iou_loss:
        boxes = decoded(offsets, in_form(anchors + edge, "corner", "center")) - edge
    height, width, zoom = (reshape(columns_of(im_info, at), (batch, 1, 1)) for at in range(3))
    boxes = maximum(minimum(boxes, concat([width, height] * 2, 2) - 1), 0)

    scores = transpose(slice_axis(cls_prob, 1, kinds, None), (0, 2, 3, 1))
    for axis, size in ((1, height), (2, width)):  # the padding of a batch proposes nothing
        used = cast(expand_dims(size, 3) / feature_stride, INT32)
        scores = select(positions_along(axis, scores.shape, INT32) < used, scores, -1)
    low, high = halves(boxes)
    least = zoom * rpn_min_size
    small = reduce_min(high - low + 1, [2]) < least
    boxes = select(small, boxes + least * (edge - 0.5), boxes)
    table = concat([boxes, select(small, -1, reshape(scores, (batch, count, 1)))], 2)

    everything = full((batch, count), True, BOOL)
    ranked = rows_at(
        table, best_first(drop_axis(columns_of(table, 4)), everything, rpn_pre_nms_top_n)
    )
    everything = full(ranked.shape[:2], True, BOOL)
    kept = survivors(columns_of(ranked, 0, 4) + edge, None, everything, threshold)
    places, found = iota((1, rpn_post_nms_top_n), INT32), reduce_sum(cast(kept, INT32), [1])
    chosen = rows_at(ranked, gather(chosen_first(kept), places - places / found * found, 1))
    images = cast(positions_along(0, (*chosen.shape[:2], 1), INT32), dtype)
    chosen = stop_gradient(reshape(concat([images, chosen], 2), (batch * rpn_post_nms_top_n, 6)))
    regions, scores = columns_of(chosen, 0, 5), columns_of(chosen, 5)
    return [regions, scores] if output_score else [regions]


def _regions(rois: Value) -> tuple[Value, Value, Value]:
    """Each region's image, and its two corners."""
    require(rois.shape[1:] == (5,), "rois must have 5 numbers in each row")
    rois = widen(stop_gradient(rois))
    return columns_of(rois, 0), columns_of(rois, 1, 2), columns_of(rois, 3, 2)


def _bins(pooled_size: Shape) -> Shape:
    require(len(pooled_size) == 2, f"pooled_size must have 2 sizes, not {pooled_size}")
    return pooled_size


def roi_pooling(
    data: Value, rois: Value, *, pooled_size: tuple[Count, ...], spatial_scale: float
) -> Value:
    """The maximum of each bin of each region of interest."""
    image, low, high = _regions(rois)
    low, high = round_away(low * spatial_scale), round_away(high * spatial_scale)
    regions = concat([image, low, maximum(high, low) + 1], 1)
    offsets = LocateMaxima(_bins(pooled_size))(data, regions)
    return select(offsets >= 0, take(reshape(data, (data.size,)), offsets, 0), 0)


def roi_align(
    data: Value,
    rois: Value,
    *,
    pooled_size: tuple[Count, ...],
    spatial_scale: float,
    sample_ratio: int = -1,
    position_sensitive: bool = False,
    aligned: bool = False,
) -> Value:
    """The mean of bilinear samples in each bin of each region of interest."""
    image, low, high = _regions(rois)
    low, high = low * spatial_scale, high * spatial_scale
    corners = [low - 0.5, high - 0.5] if aligned else [low, maximum(high, low + 1)]
    groups = pooled_size if position_sensitive else (1, 1)
    average = AverageRegions(Bins(_bins(pooled_size), max(sample_ratio, 0), groups))
    return cast(average(widen(data), concat([image, *corners], 1)), data.dtype)


def position_sensitive_pooling(
    data: Value,
    rois: Value,
    *,
    spatial_scale: float,
    output_dim: Count,
    pooled_size: Count,
    group_size: int = 0,
) -> Value:
    """R-FCN's pooling: each bin of a region averages a group of channels of its own."""
    side = group_size if group_size > 0 else pooled_size
    channels = output_dim * side * side
    require(data.shape[1:2] == (channels,), f"data must have {channels} channels")
    image, low, high = _regions(rois)
    low, high = round_away(low) * spatial_scale, (round_away(high) + 1) * spatial_scale
    average = AverageRegions(Bins((pooled_size, pooled_size), "pixels", (side, side)))
    regions = concat([image, low, maximum(high, low + 0.1)], 1)
    return cast(average(widen(data), regions), data.dtype)
