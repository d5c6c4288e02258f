"""Operators that read images at displaced places, which most of them take as data."""

from typing import Literal

from refold.ir.graph import Value
from refold.ir.types import Count, Shape, require
from refold.ir.views import (
    reshape,
)
from refold.mx.ops.attributes import Settings
from refold.mx.ops.layers import convolution_shapes
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import Slots, tie_shapes
from refold.ops.convolution import convolution, sliding
from refold.ops.correlation import correlation
from refold.ops.sampling import affine_grid, bilinear_sampler, deformed, flow_grid
from refold.ops.shapes import pixels_of

operator("BilinearSampler")(bilinear_sampler)


@operator("GridGenerator")
def grid_generator(
    data: Value, *, transform_type: Literal["affine", "warp"], target_shape: Shape = (0, 0)
) -> Value:
    return flow_grid(data) if transform_type == "warp" else affine_grid(data, target_shape)


@operator("SpatialTransformer")
def spatial_transformer(
    data: Value,
    loc: Value,
    *,
    target_shape: Shape = (0, 0),
    transform_type: Literal["affine"],
    sampler_type: Literal["bilinear"],
) -> Value:
    grid = grid_generator(loc, transform_type=transform_type, target_shape=target_shape)
    return bilinear_sampler(data, grid)


def _deformable_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    convolution_shapes(settings, [inputs[0], *inputs[-1 if settings.no_bias else -2 :]], outputs)


def _deformable(name: str, modulated: bool) -> None:
    def inputs(settings: Settings) -> list[str]:
        names = ["data", "offset", "mask", "weight"] if modulated else ["data", "offset", "weight"]
        return names if settings.no_bias else [*names, "bias"]

    old, new = f"_contrib_{name.title().replace('_', '')}", f"_npx_{name}"

    @operator(old, new, shapes=_deformable_shapes, named_inputs=inputs)
    def lower(
        data: Value,
        offset: Value,
        mask: Value | None,
        weight: Value,
        bias: Value | None = None,
        *,
        kernel: tuple[Count, ...],
        stride: Shape = (),
        dilate: Shape = (),
        pad: Shape = (),
        num_filter: Count,
        num_group: Count = 1,
        num_deformable_group: Count = 1,
        no_bias: bool = False,
        im2col_step: int = 64,
        layout: Literal["NCHW"] | None = None,
    ) -> Value:
        window = sliding(kernel, stride, dilate, pad)
        seen = deformed(data, offset, mask, window, num_deformable_group)
        filters = reshape(weight, (num_filter, weight.size // num_filter, 1, 1))
        return convolution(seen, filters, bias, sliding((1, 1)), num_group)


_deformable("deformable_convolution", modulated=False)
_deformable("modulated_deformable_convolution", modulated=True)


@operator("Correlation", shapes=lambda _, ins, outs: tie_shapes(*ins))
def correlate(
    data1: Value,
    data2: Value,
    *,
    kernel_size: Count = 1,
    max_displacement: int = 1,
    stride1: Count = 1,
    stride2: Count = 1,
    pad_size: int = 0,
    is_multiply: bool = True,
) -> Value:
    pixels_of(data1)
    require(kernel_size % 2 == 1, f"kernel_size must be odd, not {kernel_size}")
    require(
        min(max_displacement, pad_size) >= 0, "max_displacement and pad_size cannot be negative"
    )
    return correlation(
        data1, data2, kernel_size, stride1, max_displacement, stride2, pad_size, is_multiply
    )
