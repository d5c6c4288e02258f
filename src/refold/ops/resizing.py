"""Resizing images [batch, channels, height, width]."""

from collections.abc import Sequence

from refold.ir.dtypes import FLOAT32, INT32, wider
from refold.ir.elementwise import cast, floor, maximum, minimum
from refold.ir.graph import Value
from refold.ir.indexing import take
from refold.ir.types import Count, require
from refold.ir.views import iota, reshape, transpose
from refold.ops.shapes import along, pixels_of, repeated


def _stretched(x: Value, axis: int, new: int, align_corners: bool, factor: float | None) -> Value:
    """Resizes one axis to the length `new`, by linear interpolation. See `resize_linear`."""
    old = x.shape[axis]
    places = cast(iota((new,), INT32), x.dtype)
    if new == old:
        return x
    if align_corners:
        places = places * ((old - 1) / max(new - 1, 1))
    else:
        places = maximum((places + 0.5) * (1 / factor if factor else old / new) - 0.5, 0)
    below, fraction = cast(places, INT32), along(places - floor(places), axis, x.rank)
    above = minimum(below + 1, old - 1)
    return take(x, below, axis) * (1 - fraction) + take(x, above, axis) * fraction


def resize_linear(
    images: Value, target: Sequence[int], align_corners: bool, factors: Sequence[float | None] = ()
) -> Value:
    """Resizes the last `len(target)` axes to the sizes in `target`, by linear interpolation.

    With `align_corners`, the first and last samples lie on the first and last pixels. Otherwise
    samples lie at the centres of the new pixels, `old / new` old pixels apart, or `1 / factor` if
    the axis has a factor: the scale that was asked for, before the new size was rounded. An axis
    that keeps its size is left as it is.
    """
    x = cast(images, wider(images.dtype, FLOAT32))
    for axis in range(-1, -len(target) - 1, -1):
        factor = factors[axis] if factors else None
        x = _stretched(x, x.rank + axis, target[axis], align_corners, factor)
    return cast(x, images.dtype)


def repeat_pixels(images: Value, target: Sequence[int]) -> Value:
    """Enlarges the axes after the channels to `target`, each by a whole number of repeats."""
    for axis, old, new in zip(range(2, images.rank), images.shape[2:], target, strict=True):
        require(old > 0 and new % old == 0, f"{old} pixels cannot be repeated to give {new}")
        images = repeated(images, axis, new // old)
    return images


def depth_to_space(data: Value, *, block_size: Count) -> Value:
    """Spreads channels over squares of pixels: [n, c * b * b, h, w] to [n, c, h * b, w * b], where
    b is `block_size`. The channel axis is read as [row in square, column in square, c]."""
    height, width = pixels_of(data)
    count, channels = data.shape[:2]
    side = block_size
    require(data.size > 0, "data cannot be empty")
    depth, rest = divmod(channels, side * side)
    require(not rest, f"{channels} channels cannot fill blocks of {side} by {side}")
    blocks = transpose(reshape(data, (count, side, side, depth, height, width)), (0, 3, 4, 1, 5, 2))
    return reshape(blocks, (count, depth, height * side, width * side))


def space_to_depth(data: Value, *, block_size: Count) -> Value:
    """The inverse of `depth_to_space`: [n, c, h * b, w * b] to [n, c * b * b, h, w]."""
    height, width = pixels_of(data)
    count, channels = data.shape[:2]
    side = block_size
    require(data.size > 0, "data cannot be empty")
    require(height % side == width % side == 0, f"the pixels do not fill blocks of {side}")
    rows, columns = height // side, width // side
    blocks = reshape(data, (count, channels, rows, side, columns, side))
    depth = channels * side * side
    return reshape(transpose(blocks, (0, 3, 5, 1, 2, 4)), (count, depth, rows, columns))
