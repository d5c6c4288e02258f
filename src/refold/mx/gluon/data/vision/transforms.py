"""Blocks that change a picture. Before `ToTensor` it is height x width x channels, and after it
the channels come first. Sizes are one number, or (width, height)."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refold.mx import image
from refold.mx.compat.exceptions import InvalidValue
from refold.mx.gluon.block import Block, HybridBlock
from refold.mx.gluon.nn import Sequential
from refold.mx.image.functions import RANDOM, wrapped
from refold.mx.pictures.geometry import Size
from refold.ops.images import LINEAR

__all__ = [
    "Cast",
    "CenterCrop",
    "Compose",
    "CropResize",
    "HybridCompose",
    "HybridRandomApply",
    "Normalize",
    "RandomApply",
    "RandomBrightness",
    "RandomColorJitter",
    "RandomContrast",
    "RandomCrop",
    "RandomFlipLeftRight",
    "RandomFlipTopBottom",
    "RandomGray",
    "RandomHue",
    "RandomLighting",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSaturation",
    "Resize",
    "Rotate",
    "ToTensor",
]

_LUMINANCE = 0.2989, 0.587, 0.114  # of red, green and blue


def _pair(size: int | Size) -> Size:
    return (size[0], size[1]) if isinstance(size, Sequence) else (size, size)


class Compose(Sequential):
    """Applies one transform after another. It hybridizes none, since each new size would
    compile."""

    def __init__(self, transforms: Sequence[Block]) -> None:
        super().__init__()
        self.add(*transforms)


class RandomApply(Block):
    """Applies a transform, or a list of them, with probability `p`."""

    def __init__(self, transforms: Callable[[Any], Any] | list[Block], p: float = 0.5) -> None:
        super().__init__()
        self.transforms = Compose(transforms) if isinstance(transforms, list) else transforms
        self.p = p

    def forward(self, x: Any) -> Any:
        return self.transforms(x) if RANDOM.random() < self.p else x


HybridCompose, HybridRandomApply = Compose, RandomApply


class Cast(HybridBlock):
    def __init__(self, dtype: Any = "float32") -> None:
        super().__init__()
        self._dtype = dtype

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return F.cast(x, self._dtype)


class _ImageOperator(HybridBlock):
    def __init__(self, operator: str, *settings: Any) -> None:
        super().__init__()
        self._operator, self._settings = operator, settings

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return getattr(F.image, self._operator)(x, *self._settings)


class ToTensor(_ImageOperator):
    """Converts a picture from 0 to 255 with the channels last, to float32 from 0 to 1 with the
    channels first."""

    def __init__(self) -> None:
        super().__init__("to_tensor")


class Normalize(_ImageOperator):
    """Subtracts `mean` and divides by `std`. Each is one number, or one for each channel."""

    def __init__(self, mean: Any = 0.0, std: Any = 1.0) -> None:
        super().__init__("normalize", mean, std)


class Resize(_ImageOperator):
    """Resizes a picture. With `keep_ratio`, one number is the size of the shorter side."""

    def __init__(
        self, size: int | Size, keep_ratio: bool = False, interpolation: int = LINEAR
    ) -> None:
        super().__init__("resize", size, keep_ratio, interpolation)


class CropResize(_ImageOperator):
    """Crops the given box, and resizes it if there is a `size`."""

    def __init__(
        self,
        x: int,
        y: int,
        width: int,
        height: int,
        size: int | Size | None = None,
        interpolation: int | None = None,
    ) -> None:
        super().__init__("crop", x, y, width, height)
        self._size, self._method = size, LINEAR if interpolation is None else interpolation

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        part = super().hybrid_forward(F, x)
        return F.image.resize(part, self._size, False, self._method) if self._size else part


class CenterCrop(Block):
    """Crops the centre of a picture. A picture that is too small is enlarged."""

    def __init__(self, size: int | Size, interpolation: int = LINEAR) -> None:
        super().__init__()
        self._settings = _pair(size), interpolation

    def forward(self, x: Any) -> Any:
        return image.center_crop(x, *self._settings)[0]


class RandomResizedCrop(Block):
    """Crops and resizes a part whose share of the area is within `scale` and whose aspect is within
    `ratio`."""

    def __init__(
        self,
        size: int | Size,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: int = LINEAR,
    ) -> None:
        super().__init__()
        self._settings = _pair(size), scale, ratio, interpolation

    def forward(self, x: Any) -> Any:
        return image.random_size_crop(x, *self._settings)[0]


class Rotate(Block):
    """Rotates a picture that has been through `ToTensor`. The settings are those of
    `mx.image.imrotate`."""

    def __init__(
        self, rotation_degrees: Any, zoom_in: bool = False, zoom_out: bool = False
    ) -> None:
        super().__init__()
        self._settings = rotation_degrees, zoom_in, zoom_out

    def forward(self, x: Any) -> Any:
        return image.imrotate(x, *self._settings)


class RandomRotation(Block):
    """Like `Rotate`, by an angle between two limits."""

    def __init__(
        self,
        angle_limits: tuple[float, float],
        zoom_in: bool = False,
        zoom_out: bool = False,
        rotate_with_proba: float = 1.0,
    ) -> None:
        super().__init__()
        if angle_limits[0] >= angle_limits[1]:
            raise InvalidValue(f"angle_limits must be (lowest, highest), not {angle_limits}")
        if not 0 <= rotate_with_proba <= 1:
            raise InvalidValue(f"rotate_with_proba must be from 0 to 1, not {rotate_with_proba}")
        self._settings, self._chance = (angle_limits, zoom_in, zoom_out), rotate_with_proba

    def forward(self, x: Any) -> Any:
        return image.random_rotate(x, *self._settings) if np.random.rand() < self._chance else x


class RandomCrop(Block):
    """Crops a part at a random place, after a border of `pad_value`. `pad` is its width, or those
    at the top, the bottom, the left and the right."""

    def __init__(
        self, size: int | Size, pad: Any = None, pad_value: float = 0, interpolation: int = LINEAR
    ) -> None:
        super().__init__()
        self._widths = tuple(pad[:4]) if isinstance(pad, Sequence) else (pad or 0,) * 4
        self._value, self._settings = pad_value, (_pair(size), interpolation)

    def forward(self, x: Any) -> Any:
        top, bottom, left, right = self._widths
        framed = image.copyMakeBorder(x, top, bottom, left, right, value=self._value)
        return image.random_crop(framed, *self._settings)[0]


class RandomGray(Block):
    """Converts a picture to float32, and with probability `p` to three equal channels."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Any) -> Any:
        pixels = np.asarray(x, np.float32)
        if RANDOM.random() < self.p:
            pixels = (pixels @ np.array(_LUMINANCE, np.float32))[..., None].repeat(3, axis=-1)
        return wrapped(pixels)


class RandomFlipLeftRight(_ImageOperator):
    def __init__(self, p: float = 0.5) -> None:
        super().__init__("random_flip_left_right", p)


class RandomFlipTopBottom(_ImageOperator):
    def __init__(self, p: float = 0.5) -> None:
        super().__init__("random_flip_top_bottom", p)


def _around_one(reach: float) -> tuple[float, float]:
    return max(0, 1 - reach), 1 + reach


class RandomBrightness(_ImageOperator):
    def __init__(self, brightness: float) -> None:
        super().__init__("random_brightness", *_around_one(brightness))


class RandomContrast(_ImageOperator):
    def __init__(self, contrast: float) -> None:
        super().__init__("random_contrast", *_around_one(contrast))


class RandomSaturation(_ImageOperator):
    def __init__(self, saturation: float) -> None:
        super().__init__("random_saturation", *_around_one(saturation))


class RandomHue(_ImageOperator):
    """Shifts the hue at random, by up to `hue` turns of the colour wheel in either direction."""

    def __init__(self, hue: float) -> None:
        super().__init__("random_hue", *_around_one(hue))


class RandomColorJitter(_ImageOperator):
    def __init__(
        self, brightness: float = 0, contrast: float = 0, saturation: float = 0, hue: float = 0
    ) -> None:
        super().__init__("random_color_jitter", brightness, contrast, saturation, hue)


class RandomLighting(_ImageOperator):
    """Adds noise along the principal components of ImageNet's colours."""

    def __init__(self, alpha: float) -> None:
        super().__init__("random_lighting", alpha)
