"""Operators that resize or crop images."""

import functools
from typing import Literal

import numpy as np

from refold.ir.elementwise import add
from refold.ir.graph import Value
from refold.ir.types import Count, Shape, require
from refold.ir.views import (
    concat,
    slice_axis,
)
from refold.mx.ops.attributes import Settings
from refold.mx.ops.layers import deconvolution
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import Slots, dtype_of_first
from refold.ops.pooling import adaptive_average_pool
from refold.ops.resizing import depth_to_space, repeat_pixels, resize_linear, space_to_depth
from refold.ops.shapes import pixels_of


def _kernel_size(scale: int) -> int:
    return 2 * scale - scale % 2


def _upsampling_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    if settings.sample_type == "bilinear":
        require(len(inputs) == 2, "bilinear sampling takes data and a weight")
        data, size = inputs[0].shape or (), _kernel_size(settings.scale)
        inputs[1].learn_shape((data[1] if len(data) > 1 else None, 1, size, size))


@operator(
    "UpSampling",
    shapes=_upsampling_shapes,
    named_inputs=lambda s: ("data", "weight") if s.sample_type == "bilinear" else (),
    initial={"weight": '["bilinear", {}]'},
)
def upsampling(
    *data: Value,
    scale: Count,
    num_filter: int = 0,
    sample_type: Literal["bilinear", "nearest"],
    multi_input_mode: Literal["concat", "sum"] = "concat",
) -> Value:
    target = [size * scale for size in pixels_of(data[0])]
    if sample_type == "bilinear":
        channels, size, pad = data[0].shape[1], _kernel_size(scale), scale // 2
        return deconvolution(
            *data,
            kernel=(size, size),
            stride=(scale, scale),
            pad=(pad, pad),
            num_filter=channels,
            num_group=channels,
        )
    grown = [repeat_pixels(x, target) for x in data]
    return concat(grown, 1) if multi_input_mode == "concat" else functools.reduce(add, grown)


@operator("Crop")
def crop(
    *data: Value, offset: Shape = (0, 0), h_w: Shape = (0, 0), center_crop: bool = False
) -> Value:
    require(len(data) <= 2, "takes data and at most one reference")
    require(len(offset) == len(h_w) == 2, "offset and h_w must each have 2 sizes")
    x, target = data[0], pixels_of(data[1]) if data[1:] else h_w
    for axis, old, new, start in zip((2, 3), pixels_of(x), target, offset, strict=True):
        start = (old - new) // 2 if center_crop else start
        require(0 <= start < start + new <= old, f"cannot take {new} of {old} pixels from {start}")
        x = slice_axis(x, axis, start, start + new)
    return x


@operator("_contrib_AdaptiveAvgPooling2D")
def adaptive_average(
    data: Value,
    *,
    output_size: tuple[Count, ...] | None = (),
    # MXNet 2.0 writes the attributes of Pooling here too, and does not read them.
    kernel: str = "",
    pool_type: str = "",
    global_pool: str = "",
    pooling_convention: str = "",
    stride: str = "",
    pad: str = "",
    p_value: str = "",
    count_include_pad: str = "",
    layout: str = "",
) -> Value:
    sizes = output_size or (1,)
    require(len(sizes) <= len(pixels_of(data)), "needs 1 or 2 output sizes")
    return adaptive_average_pool(data, (sizes[0], sizes[-1]))


def _resized(mode: str, old: int, given: int, scale: float | None) -> int:
    if mode.startswith("to_"):
        wrong = old % 2 != mode.startswith("to_odd")
        return old + wrong * (1 if mode.endswith("up") else -1)
    if scale is None:
        require(mode == "size", "mode 'odd_scale' needs scale_height and scale_width")
        return given
    require(0 < scale < 2**31, f"a scale must be above 0, not {scale}")
    odd = int(mode == "odd_scale" and old % 2)
    return int(np.float32(scale) * np.float32(old - odd)) + odd


@operator(
    "_contrib_BilinearResize2D",
    dtypes=dtype_of_first,
    takes_optional=lambda settings: settings.mode == "like",
)
def bilinear_resize(
    data: Value,
    like: Value | None = None,
    *,
    height: Count = 1,
    width: Count = 1,
    scale_height: float | None = None,
    scale_width: float | None = None,
    mode: Literal[
        "like", "odd_scale", "size", "to_even_down", "to_even_up", "to_odd_down", "to_odd_up"
    ] = "size",
    align_corners: bool = True,
) -> Value:
    asked = zip(pixels_of(data), (height, width), (scale_height, scale_width), strict=True)
    target = pixels_of(like) if like else [_resized(mode, *each) for each in asked]
    return resize_linear(data, target, align_corners)


operator("depth_to_space")(depth_to_space)
operator("space_to_depth")(space_to_depth)
