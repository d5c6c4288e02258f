"""`grid_sample`: pictures and volumes, read at places that are data."""

import math

from refold.ir.composites import widen
from refold.ir.elementwise import absolute, floor, fmod, rint, select
from refold.ir.graph import Value
from refold.ir.views import full_like, reshape
from refold.ops.indexing import clipped
from refold.ops.sampling import Tap, interpolated
from refold.ops.shapes import equal_parts
from refold.torch.aten.table import Call, lowers

_LINEAR, _NEAREST, _CUBIC = range(3)  # modes of interpolation
_ZEROS, _BORDER, _REFLECTION = range(3)  # what lies outside the picture
_SHARPNESS = -0.75  # of the cubic kernel


@lowers("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(
    call: Call, images: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> Value:
    count, axes, points = grid.shape[0], grid.shape[-1], math.prod(grid.shape[1:-1])
    coordinates = equal_parts(reshape(widen(grid), (count, points, axes)), axes, 2)
    taps = []
    for coordinate, size in zip(coordinates[::-1], images.shape[2:], strict=True):  # x comes first
        unit = reshape(coordinate, (count, points)) + 1
        place = unit * ((size - 1) / 2) if align_corners else (unit * size - 1) / 2
        taps.append(_taps(place, size, mode, padding, align_corners))
    return interpolated(widen(images), taps)


@lowers("cudnn_grid_sampler")
def grid_sample_in_cudnn(call: Call, images: Value, grid: Value) -> Value:
    return grid_sample(call, images, grid, _LINEAR, _ZEROS, align_corners=True)


def _taps(place: Value, size: int, mode: int, padding: int, align_corners: bool) -> list[Tap]:
    """The pixels that a place on one axis reads, each with its share."""
    if mode != _CUBIC:  # which pads each of its pixels instead
        place = _brought_inside(place, size, padding, align_corners)
    below = floor(place)
    fraction = place - below
    if mode == _NEAREST:
        pixels, shares = [rint(place)], [full_like(place, 1)]
    elif mode == _LINEAR:
        pixels, shares = [below, below + 1], [1 - fraction, fraction]
    else:
        pixels = [_brought_inside(below + n, size, padding, align_corners) for n in range(-1, 3)]
        shares = [_far(fraction + 1), _near(fraction), _near(1 - fraction), _far(2 - fraction)]
    return [Tap(clipped(x, -1, size), share) for x, share in zip(pixels, shares, strict=True)]


def _near(distance: Value) -> Value:
    """The cubic kernel, within one pixel."""
    return (distance * (_SHARPNESS + 2) - (_SHARPNESS + 3)) * distance * distance + 1


def _far(distance: Value) -> Value:
    """The cubic kernel, from one pixel to two."""
    return (((distance - 5) * distance + 8) * distance - 4) * _SHARPNESS


def _brought_inside(place: Value, size: int, padding: int, align_corners: bool) -> Value:
    """Where a place outside the picture reads. On the border it has no gradient."""
    if padding == _ZEROS:
        return place
    if padding == _REFLECTION and size > 1:
        edge, span = (0, size - 1) if align_corners else (-0.5, size)
        distance = fmod(absolute(place - edge), 2 * span)
        place = select(distance > span, 2 * span - distance, distance) + edge
    return select(place > 0, select(place < size - 1, place, size - 1), 0)
