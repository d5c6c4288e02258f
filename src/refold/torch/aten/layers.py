"""Products, convolutions, norms, pooling, attention and losses."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from refold.ir.composites import stop_gradient, sum_pool, widen
from refold.ir.contractions import matmul
from refold.ir.dtypes import widened
from refold.ir.elementwise import cast, not_equal, select
from refold.ir.graph import Value
from refold.ir.reductions import reduce_sum
from refold.ir.views import full, move_axis, pad, reshape, slice_axis
from refold.ir.windows import Window
from refold.ops import convolution, losses, normalization, pooling, products, resizing
from refold.ops.attention import attention
from refold.ops.convolution import sliding
from refold.ops.indexing import embedding, pick
from refold.ops.random import dropout
from refold.ops.shapes import drop_axis
from refold.torch.aten.table import Call, for_each_axis, lowers
from refold.torch.faults import Fault

Sizes = Sequence[int]
_NONE, _MEAN = 0, 1  # of a loss's reductions; the third is the sum

lowers("mm.default", "bmm.default", "mv", "dot", "matmul", takes_16_bits=True)(
    lambda call, a, b: products.matrix_product(a, b)
)


@lowers("linear", takes_16_bits=True)
def linear(call: Call, x: Value, weight: Value, bias: Value | None) -> Any:
    is_usual = weight.rank == 2 and (bias is None or bias.shape == weight.shape[:1])
    return products.linear(x, weight, bias) if is_usual else NotImplemented


@lowers("addmm.default", "baddbmm.default", takes_16_bits=True)
def add_product(
    call: Call, base: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1
) -> Value:
    product = matmul(a, b)
    if alpha == beta == 1:
        return product + base
    return widen(product) * alpha + widen(base) * beta if beta else widen(product) * alpha


@lowers("_grouped_mm", takes_16_bits=True)
def grouped_product(call: Call, a: Value, b: Value, ends: Value | None, bias: Any, _: Any) -> Any:
    if (
        bias
        or a.dtype != b.dtype
        or {a.rank, b.rank} - {2, 3}
        or (ends is None) != (a.rank == b.rank == 3)
    ):
        return NotImplemented
    if ends is None:
        return matmul(a, b)
    starts = pad(slice_axis(ends, 0, 0, -1), 0, 1, 0)
    call.capture.fail_if(ends < starts, Fault("the offsets of grouped_mm must ascend from 0"))
    return products.grouped_product(a, b, ends)


# Windows


@lowers("convolution", takes_16_bits=True)
def convolve(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
) -> Value:
    each = partial(for_each_axis, count=x.rank - 2)
    window = sliding(weight.shape[2:], each(stride), each(dilation), each(padding))
    if transposed:
        return convolution.transposed_convolution(x, weight, bias, window, groups, 1, each(extra))
    return convolution.convolution(x, weight, bias, window, groups)


def _window(call: Call, x: Value, count: int, *settings: Sizes) -> Window:
    """On the last `count` axes, and padded at the far ends for as many windows as PyTorch has."""
    kernel, stride, padding, dilation = (for_each_axis(each, count) for each in settings)
    window = sliding(kernel, stride or kernel, dilation, padding, x.rank - count)
    return pooling.with_count(window, x.shape, call.shape)


def _pools(count: int) -> None:
    @lowers(f"max_pool{count}d", f"max_pool{count}d_with_indices", takes_16_bits=True)
    def largest(call: Call, x: Value, *settings: Any) -> Sequence[Value]:
        window = _window(call, x, count, *settings[:4])
        return pooling.max_pool_with_places(x, window)[: len(call.results)]

    @lowers(f"avg_pool{count}d")
    def average(call: Call, x: Value, *settings: Any) -> Value:
        window, (_, counts_padding, *divisor) = (
            _window(call, x, count, *settings[:3], [1]),
            settings[3:],
        )
        if any(divisor):
            return sum_pool(x, window) / float(divisor[0])
        return pooling.average_pool(x, window, counts_padding)

    @lowers(f"adaptive_avg_pool{count}d", *[f"_adaptive_avg_pool{count}d"] * (count > 1))
    def adaptive(call: Call, x: Value, _: Sizes) -> Value:
        return pooling.adaptive_average_pool(x, call.shape[-count:])

    @lowers(f"adaptive_max_pool{count}d")
    def adaptive_largest(call: Call, x: Value, _: Sizes) -> Any:
        taps, rests = zip(*map(divmod, x.shape[-count:], call.shape[-count:]), strict=True)
        if any(rests):
            return NotImplemented
        return pooling.max_pool_with_places(x, sliding(taps, taps, first_axis=x.rank - count))

    @lowers(f"upsample_nearest{count}d.default")
    def nearest(call: Call, x: Value, target: Sizes, *scales: float | None) -> Any:
        factors = [new / old for new, old in zip(target, x.shape[2:], strict=True)]
        if any(f % 1 or scale not in (None, f) for f, scale in zip(factors, scales, strict=True)):
            return NotImplemented
        return resizing.repeat_pixels(x, target)


for _count in (1, 2, 3):
    _pools(_count)


@lowers("upsample_linear1d.default", "upsample_bilinear2d.default", "upsample_trilinear3d.default")
def resize(call: Call, x: Value, target: Sizes, align_corners: bool, *factors: Any) -> Value:
    return resizing.resize_linear(x, target, align_corners, factors)


@lowers("im2col")
def unfold(call: Call, x: Value, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    window = sliding(tuple(kernel), tuple(stride), tuple(dilation), tuple(padding))
    return convolution.image_to_columns(reshape(x, (1, *x.shape)[-4:]), window)


@lowers("col2im")
def fold(call: Call, x: Value, pixels: Sizes, *settings: Sizes) -> Value:
    kernel, dilation, padding, stride = map(tuple, settings)
    window = sliding(kernel, stride, dilation, padding)
    return convolution.columns_to_image(reshape(x, (1, *x.shape)[-3:]), window, tuple(pixels))


# Norms


def _affine(x: Value, size: int, gamma: Value | None, beta: Value | None) -> tuple[Value, Value]:
    gamma, beta = gamma or full((size,), 1, x.dtype), beta or full((size,), 0, x.dtype)
    return reshape(gamma, (size,)), reshape(beta, (size,))


@lowers("layer_norm", takes_16_bits=True)
def layer_norm(
    call: Call, x: Value, shape: Sizes, gamma: Any, beta: Any, eps: float, _: bool
) -> Value:
    rows = reshape(x, (*x.shape[: x.rank - len(shape)], size := math.prod(shape)))
    return normalization.layer_norm(rows, *_affine(x, size, gamma, beta), eps).y


@lowers("group_norm", takes_16_bits=True)
def group_norm(
    call: Call, x: Value, groups: int, gamma: Any, beta: Any, eps: float, _: bool
) -> Value:
    x = reshape(x, x.shape + (1,) * (x.rank < 3))
    return normalization.group_norm(x, *_affine(x, x.shape[1], gamma, beta), eps, groups).y


@lowers("batch_norm", takes_16_bits=True)
def batch_norm(
    call: Call,
    x: Value,
    gamma: Value | None,
    beta: Value | None,
    running_mean: Any,
    running_variance: Any,
    training: bool,
    momentum: float,
    eps: float,
    _: bool,
) -> Value:
    affine = _affine(x, x.shape[1], gamma, beta)
    if not training:
        x, gamma, beta, mean, variance = map(widen, (x, *affine, running_mean, running_variance))
        return normalization.frozen_batch_norm(x, gamma, beta, mean, variance, eps).y
    y, mean, variance, _scale = normalization.batch_norm(x, *affine, eps)
    if running_mean:
        count = x.size // max(mean.size, 1)
        news = stop_gradient(mean), stop_gradient(variance) * (count / max(count - 1, 1))
        for position, old, new in zip((3, 4), (running_mean, running_variance), news, strict=True):
            old = widen(old)
            average = normalization.moving_average(old, cast(new, old.dtype), 1 - momentum)
            call.assignments.append((position, average))
    return y


@lowers("rms_norm")
def rms_norm(call: Call, x: Value, shape: Sizes, gamma: Value | None, eps: float | None) -> Value:
    eps = 2.0 ** (1 - widened(x.dtype).precision) if eps is None else eps
    y = normalization.rms_norm(x, range(x.rank - len(shape), x.rank), eps)
    return y * cast(gamma, y.dtype) if gamma else y


# Sequences


@lowers("scaled_dot_product_attention", takes_16_bits=True)
def attend(
    call: Call,
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None,
    rate: float,
    causal: bool,
    *,
    scale: float | None = None,
) -> Value:
    drop = partial(dropout, call.capture.random, rate=rate) if rate else None
    return attention(queries, keys, values, causal, mask=mask, scale=scale, drop=drop)


# Losses


def _by_class(
    call: Call, each: Value, labels: Value, weights: Value | None, reduction: int, ignored: int
) -> Value:
    """Weights and reduces the loss of each label."""
    each, weights, counts = widen(each), weights and widen(weights), not_equal(labels, ignored)
    shares = select(counts, embedding(weights, labels), 0) if weights else cast(counts, each.dtype)
    weighted = select(counts, each * shares if weights else each, 0)
    if reduction == _NONE:
        return weighted
    total = reduce_sum(weighted, range(weighted.rank))
    return total / reduce_sum(shares, range(shares.rank)) if reduction == _MEAN else total


def _classes_last(call: Call, scores: Value, labels: Value, ignored: int) -> Value:
    scores = move_axis(scores, min(scores.rank - 1, 1), -1)
    # The check runs outside any budget, so it makes only bools, and no copy of the labels.
    call.capture.require_inside(labels, 0, scores.shape[-1], "a label", not_equal(labels, ignored))
    return scores


@lowers("cross_entropy_loss", takes_16_bits=True)
def cross_entropy(
    call: Call,
    scores: Value,
    labels: Value,
    weights: Value | None,
    reduction: int,
    ignored: int,
    smoothing: float,
) -> Any:
    if labels.dtype.kind == "f":
        return NotImplemented
    if smoothing and weights:
        return NotImplemented
    scores = _classes_last(call, scores, labels, ignored)
    each = drop_axis(losses.cross_entropy(scores, labels, smoothing))
    return _by_class(call, each, labels, weights, reduction, ignored)


@lowers("nll_loss_nd", "nll_loss", takes_16_bits=True)
def negative_likelihood(
    call: Call, x: Value, labels: Value, weights: Value | None, reduction: int, ignored: int
) -> Value:
    x = _classes_last(call, x, labels, ignored)
    each = -drop_axis(pick(x, labels, x.rank - 1))
    return _by_class(call, each, labels, weights, reduction, ignored)
