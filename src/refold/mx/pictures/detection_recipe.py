"""What `ImageDetRecordIter` does to each picture and its objects."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array
from refold.mx.compat.messages import require_one_of
from refold.mx.pictures import colour, geometry, objects
from refold.mx.pictures.geometry import Box, Size, like, size_of
from refold.ops.images import LINEAR

_RANGES = ("scales", "aspect_ratios", "overlaps", "sample_coverages", "object_coverages")
_CHOICES = {"crop_emit_mode": ("center", "overlap"), "resize_mode": ("force", "shrink", "fit")}


@dataclass(frozen=True, kw_only=True)
class DetectionRecipe:
    """The augmentation of a picture with its objects. The steps are in the order of these settings,
    which have MXNet's names."""

    resize: int = -1  # of the shorter side
    inter_method: int = LINEAR

    max_random_hue: int = 0
    random_hue_prob: float = 0
    max_random_illumination: int = 0
    random_illumination_prob: float = 0
    max_random_saturation: int = 0
    random_saturation_prob: float = 0
    max_random_contrast: float = 0
    random_contrast_prob: float = 0

    rand_mirror_prob: float = 0

    rand_pad_prob: float = 0
    max_pad_scale: float = 1
    fill_value: int = 127

    rand_crop_prob: float = 0
    num_crop_sampler: int = 1  # each of the next settings has one number, or one for each sampler
    min_crop_scales: Any = 0
    max_crop_scales: Any = 1
    min_crop_aspect_ratios: Any = 1
    max_crop_aspect_ratios: Any = 1
    min_crop_overlaps: Any = 0
    max_crop_overlaps: Any = 1
    min_crop_sample_coverages: Any = 0
    max_crop_sample_coverages: Any = 1
    min_crop_object_coverages: Any = 0
    max_crop_object_coverages: Any = 1
    max_crop_trials: Any = 25
    crop_emit_mode: str = "center"
    emit_overlap_thresh: float = 0.3

    resize_mode: str = "force"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            require_one_of(getattr(self, name), choices, name, Error)
        for _, ranges in self._samplers:
            for name, (least, most) in zip(_RANGES, ranges, strict=True):
                if not 0 <= least <= most or (name == "aspect_ratios" and not least):
                    raise Error(f"min_crop_{name} and max_crop_{name} give {least} to {most}")

    def _for_each_sampler(self, name: str) -> Array:
        given = getattr(self, name)
        numbers = re.findall(r"[^\s,()\[\]]+", given) if isinstance(given, str) else given
        try:
            return np.broadcast_to(np.array(numbers, float), self.num_crop_sampler)
        except ValueError:
            count = self.num_crop_sampler
            raise Error(f"{name} needs one number or {count}, not {given!r}") from None

    @cached_property
    def _samplers(self) -> list[tuple[int, Array]]:
        """Lists each crop sampler's number of trials, and its least and most for each of
        `_RANGES`."""
        ends = [[self._for_each_sampler(f"{e}_crop_{r}") for e in ("min", "max")] for r in _RANGES]
        trials = map(int, self._for_each_sampler("max_crop_trials"))
        return list(zip(trials, np.moveaxis(np.array(ends), 2, 0), strict=True))

    def apply(self, pixels: Array, found: Array, size: Size, random: Random) -> tuple[Array, Array]:
        """Augments a picture and its objects. The picture may come out smaller than `size`, unless
        `resize_mode` is "force"."""
        if self.resize > 0:
            short = geometry.with_short_side(size_of(pixels), self.resize)
            pixels = geometry.resize(pixels, short, self.inter_method, random)
        if pixels.shape[2] == 3:
            pixels = self._recoloured(pixels, random)
        if random.random() < self.rand_mirror_prob:
            pixels, found = objects.mirrored(pixels, found)
        if random.random() < self.rand_pad_prob:
            scale = random.uniform(1, max(self.max_pad_scale, 1))
            width, height = within = size_of(pixels)
            canvas = int(width * scale), int(height * scale)
            x, y, *_ = geometry.placed(within, canvas, random)
            pixels, found = objects.padded(pixels, found, Box(x, y, *canvas), self.fill_value)
        if random.random() < self.rand_crop_prob:
            pixels, found = self._cropped(pixels, found, random)
        final = self._final_size(size_of(pixels), size)
        return geometry.resize(pixels, final, self.inter_method, random), found

    def _recoloured(self, pixels: Array, random: Random) -> Array:
        *shifts, contrast = (
            random.uniform(-1, 1) * getattr(self, f"max_random_{kind}")
            if random.random() < getattr(self, f"random_{kind}_prob")
            else 0
            for kind in ("hue", "illumination", "saturation", "contrast")
        )
        changed = colour.shift_hls(pixels, *shifts) if any(shifts) else pixels
        return like(pixels, changed * (1.0 + contrast)) if contrast or any(shifts) else pixels

    def _cropped(self, pixels: Array, found: Array, random: Random) -> tuple[Array, Array]:
        """Crops by the first sampler to succeed, in a random order."""
        width, height = within = size_of(pixels)
        for trials, ranges in random.sample(self._samplers, len(self._samplers)):
            for _ in range(trials):
                scale = min(max(random.uniform(*ranges[0]), 1e-6), 1)
                least, most = (ranges[1] * height / width).clip(scale**2, scale**-2)
                stretch = math.sqrt(random.uniform(least, most))
                part = max(int(width * scale * stretch), 1), max(int(height * scale / stretch), 1)
                box = geometry.placed(part, within, random)
                window = objects.window_of(box, within)
                kept = self._kept(found, window)
                if not len(found) or (len(kept) and _satisfies(found, window, ranges[2:])):
                    return objects.cropped(pixels, kept, box)
        return pixels, found

    def _kept(self, found: Array, window: Array) -> Array:
        if self.crop_emit_mode == "overlap":
            return found[objects.coverage(found, window) > self.emit_overlap_thresh]
        centres = (found[:, 1:3] + found[:, 3:5]) / 2
        return np.asarray(found[((window[:2] <= centres) & (centres < window[2:])).all(1)])

    def _final_size(self, now: Size, size: Size) -> Size:
        if self.resize_mode == "force":
            return size
        scale = min(size[0] / now[0], size[1] / now[1])
        scale = min(scale, 1) if self.resize_mode == "shrink" else scale
        return max(int(now[0] * scale + 1e-6), 1), max(int(now[1] * scale + 1e-6), 1)


def _satisfies(found: Array, window: Array, ranges: Array) -> bool:
    """Returns whether some object has its overlap, its share of the window and its coverage in
    range."""
    shared, own = objects.shared_area(found, window), objects.area(found[:, objects.CORNERS])
    window_area = objects.area(window)
    shares = [
        shared / (own + window_area - shared),
        shared / window_area,
        objects.coverage(found, window),
    ]
    measures = np.array(shares).clip(0, 1)
    return bool(((ranges[:, :1] <= measures) & (measures <= ranges[:, 1:])).all(0).any())
