"""Convolutions, and the windows that they slide."""

import math
from dataclasses import replace

from refold.ir.contractions import Conv, ConvDataGradient
from refold.ir.graph import Primitive, Value
from refold.ir.types import Shape, require
from refold.ir.views import move_axis, reshape
from refold.ir.windows import Col2Im, Unfold, Window
from refold.ops.shapes import along


def sliding(
    kernel: Shape, stride: Shape = (), dilate: Shape = (), pad: Shape = (), first_axis: int = 2
) -> Window:
    """A window that is padded alike at both ends.

    An empty setting has its default on every axis.
    """
    rank = len(kernel)
    require(1 <= rank <= 3, f"kernel must have 1 to 3 sizes, not {kernel}")
    for name, sizes in (("stride", stride), ("dilate", dilate), ("pad", pad)):
        require(len(sizes) in (0, rank), f"{name} {sizes} does not match kernel {kernel}")
    axes = tuple(range(first_axis, first_axis + rank))
    pad = pad or (0,) * rank
    return Window(axes, kernel, stride or (1,) * rank, dilate or (1,) * rank, pad, pad)


def _filtered(op: Primitive, data: Value, weight: Value, bias: Value | None, axis: int) -> Value:
    """Applies a convolution and its bias to data whose channels are on `axis`."""
    y = op(move_axis(data, axis, 1), move_axis(weight, axis, 1))
    return move_axis(y if bias is None else y + along(bias, 1, y.rank), 1, axis)


def convolution(
    x: Value, weight: Value, bias: Value | None, window: Window, groups: int = 1, channels: int = 1
) -> Value:
    """Convolves images with filters. `channels` is the channel axis of both."""
    return _filtered(Conv(window, groups), x, weight, bias, channels)


def transposed_convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    window: Window,
    groups: int = 1,
    channels: int = 1,
    extra: Shape = (),
) -> Value:
    """The transpose of `convolution`.

    The window's padding is cut from the result, which gains `extra` pixels at the far ends.
    """
    extra = extra or (0,) * len(window.size)
    sides = list(zip(reach(x, window, channels), window.before, extra, strict=True))
    pixels = tuple(size - 2 * cut + more for size, cut, more in sides)
    require(min(pixels) > 0, f"pad {window.before} leaves no output")
    window = replace(window, after=tuple(max(cut - more, 0) for _, cut, more in sides))
    return _filtered(ConvDataGradient(window, groups, pixels=pixels), x, weight, bias, channels)


def reach(x: Value, window: Window, channels: int = 1) -> Shape:
    """The pixels that a transposed convolution of `x` gives, before its padding is cut."""
    pixels = [size for axis, size in enumerate(x.shape) if axis not in (0, channels)]
    require(len(pixels) == len(window.size), f"needs images of {len(window.size) + 2} dimensions")
    axes = zip(pixels, window.stride, window.size, window.dilation, strict=True)
    return tuple((size - 1) * stride + (taps - 1) * gap + 1 for size, stride, taps, gap in axes)


def image_to_columns(x: Value, window: Window) -> Value:
    """Unfolds images into patches [n, channels * taps, windows]: im2col."""
    require(x.rank == len(window.size) + 2, f"data must have {len(window.size) + 2} dimensions")
    taps = move_axis(Unfold(window)(x), 0, 2)
    return reshape(taps, (x.shape[0], math.prod(taps.shape[1:3]), math.prod(taps.shape[3:])))


def columns_to_image(x: Value, window: Window, pixels: Shape) -> Value:
    """The transpose of `image_to_columns`, which adds up the patches where they overlap."""
    require(x.rank == 3, "data must have 3 dimensions")
    images = (x.shape[0], x.shape[1] // window.taps, *pixels)
    taps = reshape(x, (*images[:2], window.taps, *window.slide(images)[2:]))
    return Col2Im(window, images)(move_axis(taps, 2, 0))
