"""Steps that change a picture and its objects together. `pictures/objects.py` has their form."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refold.ir.dtypes import Array
from refold.mx.compat.exceptions import InvalidType, InvalidValue
from refold.mx.image.augmenters import (
    Augmenter,
    ColorJitterAug,
    Described,
    ForceResizeAug,
    ResizeAug,
    colour_steps,
)
from refold.mx.image.functions import RANDOM, wrapped
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.pictures import geometry, objects
from refold.mx.pictures.geometry import Box, Size, size_of
from refold.ops.images import CUBIC

Labelled = tuple[NDArray, Array]


class DetAugmenter(Described):
    """A subclass writes `__call__`, from a picture and its objects to both."""

    def __call__(self, src: NDArray, label: Array) -> Labelled:
        raise NotImplementedError


@dataclass
class DetBorrowAug(DetAugmenter):
    """A step that moves no object."""

    augmenter: Augmenter

    def __post_init__(self) -> None:
        if not isinstance(self.augmenter, Augmenter):
            raise InvalidType(f"DetBorrowAug takes an Augmenter, not {self.augmenter!r}")

    def __call__(self, src: NDArray, label: Array) -> Labelled:
        return self.augmenter(src), label


class DetRandomSelectAug(DetAugmenter):
    """Applies one of several steps at random, or none with the probability `skip_prob`."""

    def __init__(self, aug_list: Any, skip_prob: float = 0) -> None:
        self.aug_list = list(aug_list) if isinstance(aug_list, list | tuple) else [aug_list]
        self.skip_prob = skip_prob
        if not all(isinstance(step, DetAugmenter) for step in self.aug_list):
            raise InvalidValue("DetRandomSelectAug takes only DetAugmenters")

    def __call__(self, src: NDArray, label: Array) -> Labelled:
        if not self.aug_list or RANDOM.random() < self.skip_prob:
            return src, label
        chosen: DetAugmenter = RANDOM.choice(self.aug_list)
        return chosen(src, label)


@dataclass
class DetHorizontalFlipAug(DetAugmenter):
    p: float

    def __call__(self, src: NDArray, label: Array) -> Labelled:
        if RANDOM.random() >= self.p:
            return src, label
        return _wrapped(*objects.mirrored(np.asarray(src), label))


def _wrapped(pixels: Array, found: Array) -> Labelled:
    return wrapped(pixels.copy()), found


def _random_sizes(within: Size, aspects: Any, areas: Any, count: int) -> Iterator[Size]:
    """Draws `count` sizes. Each range is a pair or one number. Areas are multiples of that of
    `within`."""
    for _ in range(count):
        aspect, share = (RANDOM.uniform(*np.broadcast_to(ends, 2)) for ends in (aspects, areas))
        if aspect > 0 and (area := share * math.prod(within)) >= 1:
            yield math.ceil(math.sqrt(area * aspect)), math.ceil(math.sqrt(area / aspect))


@dataclass
class DetRandomCropAug(DetAugmenter):
    """A crop that holds more than `min_object_covered` of each object that it touches. An object
    of which no more than `min_eject_coverage` is left is dropped."""

    min_object_covered: float = 0.1
    aspect_ratio_range: Any = (0.75, 1.33)
    area_range: Any = (0.05, 1.0)
    min_eject_coverage: float = 0.3
    max_attempts: int = 50

    def __call__(self, src: NDArray, label: Array) -> Labelled:
        within, areas = size_of(pixels := np.asarray(src)), np.minimum(self.area_range, 1)
        for size in _random_sizes(within, self.aspect_ratio_range, areas, self.max_attempts):
            if size[0] <= within[0] and size[1] <= within[1]:
                box = geometry.placed(size, within, RANDOM)
                shares = objects.coverage(label, objects.window_of(box, within))
                kept = label[shares > self.min_eject_coverage]
                if len(kept) and (shares[shares > 0] > self.min_object_covered).all():
                    return _wrapped(*objects.cropped(pixels, kept, box))
        return src, label


@dataclass
class DetRandomPadAug(DetAugmenter):
    """Puts the picture at a random place on a larger one."""

    aspect_ratio_range: Any = (0.75, 1.33)
    area_range: Any = (1.0, 3.0)
    max_attempts: int = 50
    pad_val: Any = (128, 128, 128)

    def __call__(self, src: NDArray, label: Array) -> Labelled:
        own = size_of(pixels := np.asarray(src))
        for size in _random_sizes(own, self.aspect_ratio_range, self.area_range, self.max_attempts):
            if size[0] > own[0] and size[1] > own[1]:
                x, y, *_ = geometry.placed(own, size, RANDOM)
                return _wrapped(*objects.padded(pixels, label, Box(x, y, *size), self.pad_val))
        return src, label


def CreateMultiRandCropAugmenter(
    min_object_covered: Any = 0.1,
    aspect_ratio_range: Any = (0.75, 1.33),
    area_range: Any = (0.05, 1.0),
    min_eject_coverage: Any = 0.3,
    max_attempts: Any = 50,
    skip_prob: float = 0,
) -> DetRandomSelectAug:
    """Returns a choice among crops. A setting that is a list has an item for each."""
    given = min_object_covered, aspect_ratio_range, area_range, min_eject_coverage, max_attempts
    columns = [setting if isinstance(setting, list) else [setting] for setting in given]
    if len(lengths := {len(column) for column in columns} | {1}) > 2 or 0 in lengths:
        raise InvalidValue(f"the lists of crop settings differ in length: {sorted(lengths)}")
    rows = ([column[i % len(column)] for column in columns] for i in range(max(lengths)))
    return DetRandomSelectAug([DetRandomCropAug(*row) for row in rows], skip_prob)


def CreateDetAugmenter(
    data_shape: Sequence[int],
    resize: int = 0,
    rand_crop: float = 0,
    rand_pad: float = 0,
    rand_gray: float = 0,
    rand_mirror: bool = False,
    mean: Any = None,
    std: Any = None,
    brightness: float = 0,
    contrast: float = 0,
    saturation: float = 0,
    pca_noise: float = 0,
    hue: float = 0,
    inter_method: int = CUBIC,
    min_object_covered: Any = 0.1,
    aspect_ratio_range: Any = (0.75, 1.33),
    area_range: Any = (0.05, 3.0),
    min_eject_coverage: Any = 0.3,
    max_attempts: Any = 50,
    pad_val: Any = (127, 127, 127),
) -> list[DetAugmenter]:
    """Returns the usual steps for detection. `rand_crop`, `rand_pad` and `rand_gray` are
    chances."""
    steps: list[Any] = [ResizeAug(resize, inter_method)] if resize > 0 else []
    if rand_crop > 0:
        limits = min_object_covered, aspect_ratio_range, area_range, min_eject_coverage
        steps.append(CreateMultiRandCropAugmenter(*limits, max_attempts, 1 - rand_crop))
    if rand_mirror:
        steps.append(DetHorizontalFlipAug(0.5))
    if rand_pad > 0:
        aspects = np.min(aspect_ratio_range), np.max(aspect_ratio_range)
        pad = DetRandomPadAug(aspects, (1.0, np.max(area_range)), np.max(max_attempts), pad_val)
        steps.append(DetRandomSelectAug(pad, 1 - rand_pad))
    steps.append(ForceResizeAug((data_shape[2], data_shape[1]), inter_method))
    jitter = ColorJitterAug(brightness, contrast, saturation)
    steps += colour_steps(jitter, hue, pca_noise, rand_gray, mean, std)
    return [DetBorrowAug(step) if isinstance(step, Augmenter) else step for step in steps]
