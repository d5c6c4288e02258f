"""Steps that change a picture, as objects that can be listed."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refold.mx.image import functions
from refold.mx.image.functions import RANDOM, wrapped
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.pictures import colour
from refold.mx.pictures.geometry import Size
from refold.ops.images import CUBIC, EIGENVALUES, EIGENVECTORS

_IMAGENET_MEAN, _IMAGENET_STD = (123.68, 116.28, 103.53), (58.395, 57.12, 57.375)


class Described:
    def __init__(self, **kwargs: Any) -> None:
        self._kwargs = kwargs

    def dumps(self) -> Any:
        """Returns the augmenter's name and settings as JSON, or a list of its name and its
        parts."""
        name = type(self).__name__.lower()
        settings = getattr(self, "_kwargs", None) or vars(self)
        for value in settings.values():
            if isinstance(value, Described):
                return [name, value.dumps()]
            if isinstance(value, list) and value and all(isinstance(x, Described) for x in value):
                return [name, [part.dumps() for part in value]]
        public = {key: value for key, value in settings.items() if not key.startswith("_")}
        return json.dumps([name, public], default=lambda array: np.asarray(array).tolist())


class Augmenter(Described):
    """A subclass writes `__call__`, from a picture to a picture."""

    def __call__(self, src: NDArray) -> NDArray:
        raise NotImplementedError


@dataclass
class SequentialAug(Augmenter):
    ts: Sequence[Callable[[NDArray], NDArray]]

    def __call__(self, src: NDArray) -> NDArray:
        for step in self.ts:
            src = step(src)
        return src


class RandomOrderAug(SequentialAug):
    def __call__(self, src: NDArray) -> NDArray:
        return SequentialAug(RANDOM.sample(self.ts, len(self.ts)))(src)


@dataclass
class _Sized(Augmenter):
    size: Any
    interp: int = CUBIC


class ResizeAug(_Sized):
    def __call__(self, src: NDArray) -> NDArray:
        return functions.resize_short(src, self.size, self.interp)


class ForceResizeAug(_Sized):
    def __call__(self, src: NDArray) -> NDArray:
        return functions.imresize(src, self.size[0], self.size[1], self.interp)


class CenterCropAug(_Sized):
    def __call__(self, src: NDArray) -> NDArray:
        return functions.center_crop(src, self.size, self.interp)[0]


class RandomCropAug(_Sized):
    def __call__(self, src: NDArray) -> NDArray:
        return functions.random_crop(src, self.size, self.interp)[0]


@dataclass
class RandomSizedCropAug(Augmenter):
    size: Size
    area: Any
    ratio: tuple[float, float]
    interp: int = CUBIC

    def __call__(self, src: NDArray) -> NDArray:
        return functions.random_size_crop(src, self.size, self.area, self.ratio, self.interp)[0]


@dataclass
class HorizontalFlipAug(Augmenter):
    p: float

    def __call__(self, src: NDArray) -> NDArray:
        return src[:, ::-1].copy() if RANDOM.random() < self.p else src


@dataclass
class CastAug(Augmenter):
    typ: Any = "float32"

    def __call__(self, src: NDArray) -> NDArray:
        return src.astype(self.typ)


@dataclass
class ColorJitterAug(Augmenter):
    brightness: float
    contrast: float
    saturation: float

    def __call__(self, src: NDArray) -> NDArray:
        amounts = self.brightness, self.contrast, self.saturation
        return wrapped(colour.jitter(np.asarray(src), *amounts, RANDOM))


class BrightnessJitterAug(ColorJitterAug):
    def __init__(self, brightness: float) -> None:
        super().__init__(brightness, 0, 0)


class ContrastJitterAug(ColorJitterAug):
    def __init__(self, contrast: float) -> None:
        super().__init__(0, contrast, 0)


class SaturationJitterAug(ColorJitterAug):
    def __init__(self, saturation: float) -> None:
        super().__init__(0, 0, saturation)


@dataclass
class HueJitterAug(Augmenter):
    hue: float

    def __call__(self, src: NDArray) -> NDArray:
        return wrapped(colour.rotate_hue(np.asarray(src), RANDOM.uniform(-self.hue, self.hue)))


@dataclass
class RandomGrayAug(Augmenter):
    p: float

    def __call__(self, src: NDArray) -> NDArray:
        return wrapped(colour.greyed(np.asarray(src))) if RANDOM.random() < self.p else src


@dataclass
class LightingAug(Augmenter):
    alphastd: float
    eigval: Any
    eigvec: Any

    def __call__(self, src: NDArray) -> NDArray:
        components = np.asarray(self.eigval), np.asarray(self.eigvec)
        return wrapped(np.asarray(src) + colour.lighting(self.alphastd, RANDOM, *components))


@dataclass
class ColorNormalizeAug(Augmenter):
    mean: Any
    std: Any

    def __call__(self, src: NDArray) -> NDArray:
        return functions.color_normalize(src, self.mean, self.std)


def CreateAugmenter(
    data_shape: Sequence[int],
    resize: int = 0,
    rand_crop: bool = False,
    rand_resize: bool = False,
    rand_mirror: bool = False,
    mean: Any = None,
    std: Any = None,
    brightness: float = 0,
    contrast: float = 0,
    saturation: float = 0,
    hue: float = 0,
    pca_noise: float = 0,
    rand_gray: float = 0,
    inter_method: int = CUBIC,
) -> list[Augmenter]:
    """Returns the usual steps for classification. True for `mean` or `std` gives ImageNet's."""
    size = data_shape[2], data_shape[1]
    steps: list[Augmenter] = [ResizeAug(resize, inter_method)] if resize > 0 else []
    if rand_resize:
        steps.append(RandomSizedCropAug(size, 0.08, (3 / 4, 4 / 3), inter_method))
    else:
        steps.append((RandomCropAug if rand_crop else CenterCropAug)(size, inter_method))
    if rand_mirror:
        steps.append(HorizontalFlipAug(0.5))
    jitter = ColorJitterAug(brightness, contrast, saturation)
    return steps + colour_steps(jitter, hue, pca_noise, rand_gray, mean, std)


def colour_steps(
    jitter: ColorJitterAug, hue: float, pca_noise: float, rand_gray: float, mean: Any, std: Any
) -> list[Augmenter]:
    steps: list[Augmenter] = [CastAug()]
    if jitter.brightness or jitter.contrast or jitter.saturation:
        steps.append(jitter)
    if hue:
        steps.append(HueJitterAug(hue))
    if pca_noise > 0:
        steps.append(LightingAug(pca_noise, EIGENVALUES, EIGENVECTORS))
    if rand_gray > 0:
        steps.append(RandomGrayAug(rand_gray))
    if mean is not None or std is not None:
        steps.append(
            ColorNormalizeAug(
                _IMAGENET_MEAN if mean is True else mean, _IMAGENET_STD if std is True else std
            )
        )
    return steps
