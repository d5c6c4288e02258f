"""Decoding and encoding, through Pillow."""

import io
from typing import Any

import numpy as np

from refold.errors import Error, needs_extra
from refold.ir.dtypes import Array

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF")  # none runs another program
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def pillow() -> Any:
    with needs_extra("image", "reading or writing an image"):
        import PIL.Image
        import PIL.ImageOps
    return PIL


def channels_for(flag: int) -> int | None:
    """Returns the channels that OpenCV's flag asks for: colour, grey, or the image as stored."""
    return 3 if flag > 0 else 1 if flag == 0 else None


def decode(content: bytes, channels: int | None) -> Array:
    """Decodes a picture, with red as its first channel."""
    pil = pillow()
    try:
        with pil.Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if channels is None:
                grey = image.mode in ("1", "L", "I;16")
                return _pixels(image, 1 if grey else 4 if "A" in image.mode else 3)
            if channels == 1:
                image.draft("L", None)  # a JPEG stores its grey image apart
            return _pixels(pil.ImageOps.exif_transpose(image), channels)
    except (OSError, ValueError, SyntaxError, pil.Image.DecompressionBombError) as error:
        unknown = isinstance(error, pil.UnidentifiedImageError)
        cause = f"it is none of {', '.join(_FORMATS)}" if unknown else error
        raise Error(f"cannot decode an image of {len(content)} bytes: {cause}") from None


def _pixels(image: Any, channels: int) -> Array:
    if image.mode == "I;16":
        image = pillow().Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.array(image.convert(_MODES[channels])).reshape(image.height, image.width, channels)


def encode(pixels: Array, extension: str, quality: int) -> bytes:
    """Encodes a picture. `quality` is from 1 to 100 for a JPEG, and the compression from 0 to 9 for
    a PNG."""
    pil, content = pillow(), io.BytesIO()
    if (format := pil.Image.registered_extensions().get(extension.lower())) not in _FORMATS:
        raise Error(f"cannot encode an image as {extension!r}; try '.jpg' or '.png'")
    values = np.rint(pixels).clip(0, 255).astype(np.uint8)
    settings = {"compress_level": min(quality, 9)} if format == "PNG" else {"quality": quality}
    try:
        squeezed = values[..., 0] if values.shape[2:] == (1,) else values
        pil.Image.fromarray(squeezed).save(content, format, **settings)
    except (OSError, TypeError, ValueError) as error:
        raise Error(f"cannot encode an image of shape {pixels.shape}: {error}") from None
    return content.getvalue()


def swap_red_and_blue(pixels: Array) -> Array:
    if pixels.ndim != 3 or pixels.shape[2] not in (3, 4):
        return pixels
    return np.ascontiguousarray(pixels[..., [2, 1, 0, 3][: pixels.shape[2]]])
