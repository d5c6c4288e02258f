"""Resizing, cropping and warping. Sizes are (width, height).

Resizing follows OpenCV, on which MXNet's models were trained. Pillow's smooths what it shrinks.
"""

from random import Random
from typing import NamedTuple

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array
from refold.mx.compat.exceptions import InvalidValue
from refold.mx.pictures.codecs import pillow
from refold.ops.images import AREA, CUBIC, LANCZOS, LINEAR, NEAREST, taps

Size = tuple[int, int]
BY_DIRECTION, AT_RANDOM = 9, 10  # ways to choose a method


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int


def size_of(pixels: Array) -> Size:
    if pixels.ndim not in (2, 3) or not pixels.size:
        raise Error(f"an image is height x width x channels, not {pixels.shape}")
    return pixels.shape[1], pixels.shape[0]


def chosen_method(method: int, old: Size, size: Size, random: Random) -> int:
    if method == AT_RANDOM:
        method = random.randint(NEAREST, LANCZOS)
    elif method == BY_DIRECTION:
        change = np.subtract(size, old)
        method = CUBIC if all(change > 0) else AREA if all(change < 0) else LINEAR
    if method not in range(LANCZOS + 1):
        raise InvalidValue(f"an interpolation method is 0, 1, 2, 3, 4, 9 or 10, not {method!r}")
    return method


def resize(pixels: Array, size: Size, method: int, random: Random) -> Array:
    old = size_of(pixels)
    if min(size) < 1:
        raise Error(f"cannot resize an image to {size[0]} x {size[1]}")
    method = chosen_method(method, old, size, random)
    if tuple(size) == old:
        return pixels
    result = pixels
    for axis, count in ((0, size[1]), (1, size[0])):
        places, weights = taps(pixels.shape[axis], count, method)
        spread = weights.astype(np.float32).reshape(*weights.shape, *[1] * (pixels.ndim - axis - 1))
        terms = (
            result.take(at, axis, mode="clip") * w for at, w in zip(places, spread, strict=True)
        )
        result = sum(terms, next(terms))
    return like(pixels, result)


def like(pixels: Array, values: Array) -> Array:
    """Converts `values` to the type of `pixels`, rounded and saturated if that is an integer."""
    if pixels.dtype.kind != "f":
        limits = np.iinfo(pixels.dtype)
        values = np.floor(values + 0.5).clip(limits.min, limits.max)
    return values.astype(pixels.dtype, copy=False)


def with_short_side(size: Size, short: int) -> Size:
    return size[0] * short // min(size), size[1] * short // min(size)


def scale_down(src_size: Size, size: Size) -> Size:
    """Shrinks `size` in proportion until it fits inside `src_size`."""
    width, height = map(float, size)
    if src_size[1] < height:
        width, height = width * src_size[1] / height, src_size[1]
    if src_size[0] < width:
        width, height = src_size[0], height * src_size[0] / width
    return int(width), int(height)


def placed(size: Size, within: Size, random: Random | None) -> Box:
    """Returns a box at a random place, or else in the centre."""
    slack = within[0] - size[0], within[1] - size[1]
    x, y = (random.randint(0, spare) if random else spare // 2 for spare in slack)
    return Box(x, y, *size)


def crop(pixels: Array, box: Box) -> Array:
    (width, height), (x, y, w, h) = size_of(pixels), box
    if not (0 <= x < x + w <= width and 0 <= y < y + h <= height):
        raise Error(f"a crop of {w} x {h} at ({x}, {y}) is not inside {width} x {height}")
    return pixels[y : y + h, x : x + w]


def warp(pixels: Array, matrix: Array, size: Size, fill: int) -> Array:
    """Applies a 2 x 2 matrix to (x, y) about the centre, onto an image of `size`."""
    pil, inverse = pillow(), np.linalg.inv(matrix)
    shift = (np.array(size_of(pixels)) - inverse @ size) / 2
    mapping = np.column_stack([inverse, shift]).ravel().tolist()
    how = pil.Image.Transform.AFFINE, mapping, pil.Image.Resampling.BILINEAR
    planes = [pil.Image.fromarray(plane) for plane in np.moveaxis(pixels, 2, 0)]
    return np.stack([plane.transform(size, *how, fillcolor=fill) for plane in planes], axis=2)


def rotations(degrees: Array, size: Size, zoom: int) -> Array:
    """Returns, for each angle, the affine map that `GridGenerator` takes. With a `zoom` of 1 the
    turned picture fits the frame, and with -1 it fills it."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    scale = (abs(cos) + abs(sin) * max(size) / min(size)) ** zoom
    aspect = max(size[0] - 1, 1) / max(size[1] - 1, 1)  # the grid runs from -1 to 1 both ways
    maps: Array = np.stack([cos, -sin / aspect, 0 * cos, sin * aspect, cos, 0 * cos]) * scale
    return maps.T
