"""Matrix products, dense layers and convolutions."""

import math
from dataclasses import replace
from typing import Literal, TypeAlias

from refold.ir.contractions import Conv, ConvDataGradient, matmul, swap_last
from refold.ir.graph import Primitive, Value
from refold.ir.types import Shape, require
from refold.ir.views import move_axis, reshape
from refold.ir.windows import Col2Im, Unfold, Window
from refold.mx.ops.attributes import Count, Settings
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import Sizes, Slots, tie_batch, tie_shapes
from refold.mx.ops.shaping import along

Dense: TypeAlias = Literal["default"] | None
Layout: TypeAlias = Literal["NCW", "NCHW", "NCDHW", "NWC", "NHWC", "NDHWC"] | None


def _matrix(x: Value, at: int) -> Value:
    """The axes before `at` become rows, and the others columns."""
    return reshape(x, (math.prod(x.shape[:at]), math.prod(x.shape[at:])))


@operator("dot", probed=True)
def dot(
    lhs: Value,
    rhs: Value,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    forward_stype: Dense = None,
) -> Value:
    a = swap_last(_matrix(lhs, 1)) if transpose_a else _matrix(lhs, -1)
    b = swap_last(_matrix(rhs, -1)) if transpose_b else _matrix(rhs, 1)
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
    y = matmul(_matrix(data, 1 if flatten else -1), swap_last(weight))
    y = y if bias is None else y + along(bias, 1, 2)
    return y if flatten else reshape(y, (*data.shape[:-1], num_hidden))


def sliding(kernel: Shape, stride: Shape, dilate: Shape, pad: Shape, first_axis: int = 2) -> Window:
    """The window that MXNet's attributes describe; an empty one has its default on every axis."""
    rank = len(kernel)
    require(1 <= rank <= 3, f"kernel must have 1 to 3 sizes, not {kernel}")
    for name, sizes in (("stride", stride), ("dilate", dilate), ("pad", pad)):
        require(len(sizes) in (0, rank), f"{name} {sizes} does not match kernel {kernel}")
    axes, pad = tuple(range(first_axis, first_axis + rank)), pad or (0,) * rank
    return Window(axes, kernel, stride or (1,) * rank, dilate or (1,) * rank, pad, pad)


def channel_axis(layout: str | None, rank: int) -> int:
    require(layout is None or len(layout) == rank, f"layout {layout} does not have {rank} axes")
    return layout.index("C") if layout else 1


def _laid_out(settings: Settings, first: int | None, channels: int | None, rest: Sizes) -> Sizes:
    """Filters follow the layout of the images."""
    last = channel_axis(settings.layout, len(rest) + 2) > 1
    return (first, *rest, channels) if last else (first, channels, *rest)


def _filtered(op: Primitive, data: Value, weight: Value, bias: Value | None, axis: int) -> Value:
    y = op(move_axis(data, axis, 1), move_axis(weight, axis, 1))
    return move_axis(y if bias is None else y + along(bias, 1, y.rank), 1, axis)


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
    in_group = channels and channels // settings.num_group
    inputs[1].learn_shape(_laid_out(settings, settings.num_filter, in_group, settings.kernel))
    if not inputs[0].complete and outputs[0].shape:
        inputs[0].learn_shape(_laid_out(settings, None, None, _pixels(settings, outputs[0].shape)))


def _pixels(settings: Settings, convolved: Sizes) -> Sizes:
    """The sizes of the image that gave this result. A stride leaves several to choose from."""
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
def convolution(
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
    convolve = Conv(sliding(kernel, stride, dilate, pad), num_group)
    return _filtered(convolve, data, weight, bias, channel_axis(layout, data.rank))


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
    pixels, before, after = [], [], []
    for i, size in enumerate(move_axis(data, axis, 1).shape[2:]):
        whole = (size - 1) * window.stride[i] + (kernel[i] - 1) * window.dilation[i] + 1
        if any(target_shape):
            require(target_shape[i] <= whole, f"target_shape {target_shape} is too large")
            cut, extra = (whole - target_shape[i] + 1) // 2, (whole - target_shape[i]) % 2
        else:
            cut, extra = window.before[i], adj[i] if adj else 0
            require(0 <= extra < window.stride[i], f"adj {adj} must be less than the stride")
        pixels.append(whole - 2 * cut + extra)
        before.append(cut)
        after.append(max(cut - extra, 0))
    require(min(pixels) > 0, f"pad {pad} leaves no output")
    window = replace(window, before=tuple(before), after=tuple(after))
    spread = ConvDataGradient(window, num_group, pixels=tuple(pixels))
    return _filtered(spread, data, weight, bias, axis)


@operator("im2col")
def image_to_columns(
    data: Value,
    *,
    kernel: tuple[Count, ...],
    stride: Shape = (),
    dilate: Shape = (),
    pad: Shape = (),
) -> Value:
    require(data.rank == len(kernel) + 2, f"data must have {len(kernel) + 2} dimensions")
    taps = move_axis(Unfold(sliding(kernel, stride, dilate, pad))(data), 0, 2)
    return reshape(taps, (data.shape[0], math.prod(taps.shape[1:3]), math.prod(taps.shape[3:])))


@operator("col2im")
def columns_to_image(
    data: Value,
    *,
    output_size: tuple[Count, ...],
    kernel: tuple[Count, ...],
    stride: Shape = (),
    dilate: Shape = (),
    pad: Shape = (),
) -> Value:
    require(data.rank == 3, "data must have 3 dimensions")
    window = sliding(kernel, stride, dilate, pad)
    images = (data.shape[0], data.shape[1] // window.taps, *output_size)
    taps = reshape(data, (*images[:2], window.taps, *window.slide(images)[2:]))
    return Col2Im(window, images)(move_axis(taps, 2, 0))
