"""The labelled objects of a picture, and how they follow it through a crop, a pad or a flip.

Each object is a row: its class, its left, top, right and bottom as shares of the picture's size,
and any further numbers. A window is a part of a picture in those shares, and may reach outside it.
"""

from typing import Any

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array
from refold.mx.pictures.geometry import Box, Size, crop, size_of

CORNERS = slice(1, 5)


def parse(label: Any) -> tuple[Array, Array]:
    """Splits a label into the header and the objects. The header starts with its own length and
    that of an object."""
    numbers = np.array(label, np.float32).ravel()
    if len(numbers) < 2 or not (2 <= numbers[0] <= len(numbers) and 5 <= numbers[1] < 2**31):
        raise Error(
            "a detection label starts with the length of its header (2 or more) and that of an "
            f"object (5 or more), not {numbers[:2].tolist()}"
        )
    header, rest = np.split(numbers, [int(numbers[0])])
    if len(rest) % (width := int(numbers[1])):
        raise Error(f"its label has {len(rest)} numbers after the header, for objects of {width}")
    return header, rest.reshape(-1, width)


def area(corners: Array) -> Array:
    return np.asarray((corners[..., 2:] - corners[..., :2]).clip(0).prod(-1))


def shared_area(objects: Array, window: Array) -> Array:
    return area(objects[:, CORNERS].clip(np.tile(window[:2], 2), np.tile(window[2:], 2)))


def coverage(objects: Array, window: Array) -> Array:
    """Returns the share of each object that the window holds."""
    return np.asarray(shared_area(objects, window) / area(objects[:, CORNERS]).clip(1e-12))


def window_of(box: Box, within: Size) -> Array:
    corners = np.array([box.x, box.y, box.x + box.width, box.y + box.height])
    return np.asarray(corners / np.tile(within, 2))


def seen_through(objects: Array, window: Array) -> Array:
    """Returns the objects with their corners as shares of the window, cut off at its edges."""
    start, extent = np.tile(window[:2], 2), np.tile(window[2:] - window[:2], 2)
    moved = objects.copy()
    moved[:, CORNERS] = ((objects[:, CORNERS] - start) / extent).clip(0, 1)
    return moved


def cropped(pixels: Array, objects: Array, box: Box) -> tuple[Array, Array]:
    return crop(pixels, box), seen_through(objects, window_of(box, size_of(pixels)))


def padded(pixels: Array, objects: Array, canvas: Box, fill: Any) -> tuple[Array, Array]:
    """Puts a picture and its objects on a larger canvas. The canvas's x and y say where on it the
    picture goes."""
    (width, height), (x, y, *_) = size_of(pixels), canvas
    framed = np.empty((canvas.height, canvas.width, pixels.shape[2]), pixels.dtype)
    framed[...] = np.resize(fill, pixels.shape[2])
    framed[y : y + height, x : x + width] = pixels
    return framed, seen_through(objects, window_of(canvas._replace(x=-x, y=-y), (width, height)))


def mirrored(pixels: Array, objects: Array) -> tuple[Array, Array]:
    moved = objects.copy()
    moved[:, [1, 3]] = 1 - objects[:, [3, 1]]
    return pixels[:, ::-1], moved
