"""Functions on one picture: an NDArray of height x width x channels. Sizes are (width, height)."""

import math
import random
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array
from refold.mx.context import cpu
from refold.mx.formats.files import FileName, reading
from refold.mx.ndarray.conversion import as_chosen
from refold.mx.ndarray.ndarray import NDArray, deliver
from refold.mx.pictures import codecs, geometry
from refold.mx.pictures.geometry import Box, Size
from refold.ops.images import CUBIC, LINEAR

RANDOM = cast(random.Random, random)  # scripts seed these functions with `random.seed`


def wrapped(pixels: Array, out: NDArray | None = None) -> NDArray:
    result: NDArray = as_chosen(deliver([pixels], cpu(), out))
    return result


def imdecode(buf: Any, flag: int = 1, to_rgb: bool = True, out: NDArray | None = None) -> NDArray:
    """Decodes a picture from bytes or an array of them. `flag` is 1 for colour and 0 for grey."""
    if isinstance(buf, str):
        raise Error("imdecode takes the bytes of an image; for a file name, use imread")
    content = np.asarray(buf, np.uint8).tobytes() if hasattr(buf, "shape") else bytes(buf)
    pixels = codecs.decode(content, codecs.channels_for(flag))
    return wrapped(pixels if to_rgb else codecs.swap_red_and_blue(pixels), out)


def imread(
    filename: FileName, flag: int = 1, to_rgb: bool = True, out: NDArray | None = None
) -> NDArray:
    with reading(filename) as file:
        return imdecode(file.read(), flag, to_rgb, out)


def imresize(
    src: NDArray, w: int, h: int, interp: int = LINEAR, out: NDArray | None = None
) -> NDArray:
    """Resizes a picture. `interp` is OpenCV's: 0 nearest, 1 linear, 2 cubic, 3 area, 4 Lanczos. 9
    chooses by whether the picture grows, and 10 at random."""
    return wrapped(geometry.resize(np.asarray(src), (w, h), interp, RANDOM), out)


def _get_interp_method(interp: int, sizes: Sequence[int] = ()) -> int:
    """Resolves `interp` to one method. `sizes` is (height, width), old and then new. GluonCV
    imports this private name of MXNet's."""
    height, width, new_height, new_width = sizes or (0, 0, 1, 1)  # with none, as if it grew
    return geometry.chosen_method(interp, (width, height), (new_width, new_height), RANDOM)


def _size(src: NDArray) -> Size:
    return geometry.size_of(np.asarray(src))


def resize_short(src: NDArray, size: int, interp: int = CUBIC) -> NDArray:
    return imresize(src, *geometry.with_short_side(_size(src), size), interp)


def fixed_crop(
    src: NDArray, x0: int, y0: int, w: int, h: int, size: Size | None = None, interp: int = CUBIC
) -> NDArray:
    part = geometry.crop(np.asarray(src), Box(x0, y0, w, h))
    return wrapped(geometry.resize(part, size or (w, h), interp, RANDOM))


def center_crop(src: NDArray, size: Size, interp: int = CUBIC) -> tuple[NDArray, Box]:
    """Crops the centre, and returns the crop and its (x, y, width, height). A picture that is too
    small is enlarged."""
    box = geometry.placed(geometry.scale_down(_size(src), size), _size(src), None)
    return fixed_crop(src, *box, size, interp), box


def random_crop(src: NDArray, size: Size, interp: int = CUBIC) -> tuple[NDArray, Box]:
    """Like `center_crop`, at a random place."""
    box = geometry.placed(geometry.scale_down(_size(src), size), _size(src), RANDOM)
    return fixed_crop(src, *box, size, interp), box


def random_size_crop(
    src: NDArray, size: Size, area: Any, ratio: tuple[float, float], interp: int = CUBIC
) -> tuple[NDArray, Box]:
    """Returns a crop of random area and aspect ratio, resized. `area` is the least share, or a
    range."""
    within, shares = _size(src), area if isinstance(area, tuple | list) else (area, 1)
    for _ in range(10):
        pixels = RANDOM.uniform(*shares) * math.prod(within)
        aspect = math.exp(RANDOM.uniform(*map(math.log, ratio)))
        width, height = round(math.sqrt(pixels * aspect)), round(math.sqrt(pixels / aspect))
        if width <= within[0] and height <= within[1]:
            box = geometry.placed((width, height), within, RANDOM)
            return fixed_crop(src, *box, size, interp), box
    return center_crop(src, size, interp)


def color_normalize(src: NDArray, mean: Any, std: Any = None) -> NDArray:
    """Subtracts `mean` and divides by `std`, into a new array of floats."""
    pixels = np.asarray(src)
    dtype = pixels.dtype if pixels.dtype.kind == "f" else np.float32
    centre, spread = (
        np.asarray(x if x is not None else usual, dtype) for x, usual in ((mean, 0), (std, 1))
    )
    return wrapped((pixels - centre) / spread)


def copyMakeBorder(
    src: NDArray,
    top: int,
    bot: int,
    left: int,
    right: int,
    type: int = 0,
    value: float = 0,
    values: Any = None,
) -> NDArray:
    """Pads a picture. `type` is OpenCV's: 0 constant, 1 replicate, 2 reflect, 3 wrap, 4 reflect
    about the edge."""
    modes = ("constant", "edge", "symmetric", "wrap", "reflect")
    if type not in range(len(modes)) or min(top, bot, left, right) < 0:
        raise Error("a border has a type from 0 to 4, and no negative width")
    pixels = np.asarray(src)
    widths = [(top, bot), (left, right), (0, 0)][: pixels.ndim]
    framed = np.pad(pixels, widths, cast(Any, modes[type]))
    if type == 0:
        framed[...] = value if values is None else values
        framed[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return wrapped(framed)
