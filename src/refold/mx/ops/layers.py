"""Matrix products, dense layers and convolutions."""

import math
from dataclasses import replace
from typing import Literal, TypeAlias

from refold.ir.contractions import matmul, swap_last
from refold.ir.graph import Value
from refold.ir.types import Count, Shape, require
from refold.ir.views import reshape
from refold.mx.ops.attributes import Settings
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import Sizes, Slots, tie_batch, tie_shapes
from refold.ops.convolution import (
    columns_to_image,
    convolution,
    image_to_columns,
    reach,
    sliding,
    transposed_convolution,
)
from refold.ops.products import linear
from refold.ops.shapes import as_matrix

Dense: TypeAlias = Literal["default"] | None
Layout: TypeAlias = Literal["NCW", "NCHW", "NCDHW", "NWC", "NHWC", "NDHWC"] | None


@operator("dot", probed=True)
def dot(
    lhs: Value,
    rhs: Value,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    forward_stype: Dense = None,
) -> Value:
    a = swap_last(as_matrix(lhs, 1)) if transpose_a else as_matrix(lhs, -1)
    b = swap_last(as_matrix(rhs, -1)) if transpose_b else as_matrix(rhs, 1)
    rows = lhs.shape[1:] if transpose_a else lhs.shape[:-1]
    columns = rhs.shape[:-1] if transpose_b else rhs.shape[1:]
    return reshape(matmul(a, b), rows + columns or (1,))


@operator("batch_dot", probed=True)
def batch_dot(
    lhs: Value,
    rhs: Value,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    forward_stype: Dense = None,
) -> Value:
    require(lhs.rank > 2 and lhs.shape[:-2] == rhs.shape[:-2], "needs equal batches of matrices")
    return matmul(swap_last(lhs) if transpose_a else lhs, swap_last(rhs) if transpose_b else rhs)


def _has_bias(settings: Settings) -> bool:
    return not settings.no_bias


def _dense_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    (data, weight, *biases), units = inputs, settings.num_hidden
    if data.shape is None:
        return
    features = data.shape[1:] if settings.flatten else data.shape[-1:]
    known = [size for size in features if size is not None]
    weight.learn_shape((units, math.prod(known) if len(known) == len(features) else None))
    for bias in biases:
        if bias.shape != (units, 1):
            bias.learn_shape((units,))
    if settings.flatten:
        outputs[0].learn_shape((None, units))
        tie_batch(data, outputs[0])
    elif data.shape:
        outputs[0].learn_shape((*data.shape[:-1], units))
        tie_shapes(data, outputs[0], but=-1)


@operator("FullyConnected", shapes=_dense_shapes, takes_optional=_has_bias)
def fully_connected(
    data: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    num_hidden: Count,
    no_bias: bool = False,
    flatten: bool = True,
) -> Value:
    return linear(as_matrix(data, 1) if flatten else data, weight, bias)


def channel_axis(layout: str | None, rank: int) -> int:
    require(layout is None or len(layout) == rank, f"layout {layout} does not have {rank} axes")
    return layout.index("C") if layout else 1


def _laid_out(settings: Settings, first: int | None, channels: int | None, rest: Sizes) -> Sizes:
    """Orders sizes by the layout of the images, which filters follow too."""
    last = channel_axis(settings.layout, len(rest) + 2) > 1
    return (first, *rest, channels) if last else (first, channels, *rest)


def _image_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> int | None:
    """Relates all but the filters, and returns the number of input channels."""
    data, _, *biases = inputs
    pixels, groups = (None,) * len(settings.kernel), settings.num_group
    data.learn_shape((None, None, *pixels))
    outputs[0].learn_shape(_laid_out(settings, None, settings.num_filter, pixels))
    tie_batch(data, outputs[0])
    for bias in biases:
        bias.learn_shape((settings.num_filter,))
    channels = data.shape[channel_axis(settings.layout, len(data.shape))] if data.shape else None
    for count, what in ((channels or 0, "channels"), (settings.num_filter, "filters")):
        require(count % groups == 0, f"{count} {what} cannot form {groups} groups")
    return channels


def convolution_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    if inputs[0].shape is None:
        return
    channels = _image_shapes(settings, inputs, outputs)
    in_group = None if channels is None else channels // settings.num_group
    inputs[1].learn_shape(_laid_out(settings, settings.num_filter, in_group, settings.kernel))
    if not inputs[0].complete and outputs[0].shape:
        inputs[0].learn_shape(_laid_out(settings, None, None, _pixels(settings, outputs[0].shape)))


def _pixels(settings: Settings, convolved: Sizes) -> Sizes:
    """Returns the sizes of the image that gave this result. A stride leaves several to choose
    from."""
    window = sliding(settings.kernel, settings.stride, settings.dilate, settings.pad)
    counts = (
        convolved[2:] if channel_axis(settings.layout, len(convolved)) == 1 else convolved[1:-1]
    )
    axes = zip(counts, window.size, window.stride, window.dilation, window.before, strict=True)
    sizes = tuple(
        count + (taps - 1) * dilation - 2 * pad if count and stride == 1 else None
        for count, taps, stride, dilation, pad in axes
    )
    require(all(n is None or n > 0 for n in sizes), f"no image gives a result of {counts} pixels")
    return sizes


@operator(
    "Convolution",
    "Convolution_v1",
    shapes=convolution_shapes,
    probed=True,
    takes_optional=_has_bias,
)
def convolve(
    data: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    kernel: tuple[Count, ...],
    stride: Shape = (),
    dilate: Shape = (),
    pad: Shape = (),
    num_filter: Count,
    num_group: Count = 1,
    no_bias: bool = False,
    layout: Layout = None,
) -> Value:
    window, axis = sliding(kernel, stride, dilate, pad), channel_axis(layout, data.rank)
    return convolution(data, weight, bias, window, num_group, axis)


def _deconvolution_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    if inputs[0].shape is None:
        return
    channels = _image_shapes(settings, inputs, outputs)
    in_group = settings.num_filter // settings.num_group
    inputs[1].learn_shape(_laid_out(settings, channels, in_group, settings.kernel))


@operator("Deconvolution", shapes=_deconvolution_shapes, probed=True, takes_optional=_has_bias)
def deconvolution(
    data: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    kernel: tuple[Count, ...],
    stride: Shape = (),
    dilate: Shape = (),
    pad: Shape = (),
    adj: Shape = (),
    target_shape: Shape | None = (),
    num_filter: Count,
    num_group: Count = 1,
    no_bias: bool = True,
    layout: Layout = None,
) -> Value:
    window, axis = sliding(kernel, stride, dilate, pad), channel_axis(layout, data.rank)
    target_shape = target_shape or ()
    for name, sizes in (("adj", adj), ("target_shape", target_shape)):
        require(len(sizes) in (0, len(kernel)), f"{name} {sizes} does not match kernel {kernel}")
    if any(target_shape):
        spare = [a - b for a, b in zip(reach(data, window, axis), target_shape, strict=True)]
        require(min(spare) >= 0, f"target_shape {target_shape} is too large")
        window = replace(window, before=tuple((size + 1) // 2 for size in spare))
        adj = tuple(size % 2 for size in spare)
    else:
        fits = all(0 <= extra < step for extra, step in zip(adj, window.stride, strict=False))
        require(fits, f"adj {adj} must be less than the stride")
    return transposed_convolution(data, weight, bias, window, num_group, axis, adj)


@operator("im2col")
def im2col(
    data: Value,
    *,
    kernel: tuple[Count, ...],
    stride: Shape = (),
    dilate: Shape = (),
    pad: Shape = (),
) -> Value:
    return image_to_columns(data, sliding(kernel, stride, dilate, pad))


@operator("col2im")
def col2im(
    data: Value,
    *,
    output_size: tuple[Count, ...],
    kernel: tuple[Count, ...],
    stride: Shape = (),
    dilate: Shape = (),
    pad: Shape = (),
) -> Value:
    return columns_to_image(data, sliding(kernel, stride, dilate, pad), output_size)
