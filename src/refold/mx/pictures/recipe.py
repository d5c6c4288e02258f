"""What `ImageRecordIter` does to each picture."""

import math
from dataclasses import dataclass
from random import Random

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array
from refold.mx.pictures import colour, geometry
from refold.mx.pictures.geometry import Size, like, size_of
from refold.ops.images import LINEAR


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The augmentation of a picture. The steps are in the order of these settings, which have
    MXNet's names."""

    resize: int = -1  # of the shorter side
    inter_method: int = LINEAR

    rotate: int = -1
    rotate_list: str = ""
    max_rotate_angle: int = 0
    max_shear_ratio: float = 0
    min_random_scale: float = 1
    max_random_scale: float = 1
    min_aspect_ratio: float | None = None
    max_aspect_ratio: float = 0
    min_img_size: float = 0
    max_img_size: float = 1e10
    fill_value: int = 255
    pad: int = 0

    random_resized_crop: bool = False
    min_random_area: float = 1
    max_random_area: float = 1
    min_crop_size: int = -1
    max_crop_size: int = -1
    rand_crop: bool = False

    brightness: float = 0
    contrast: float = 0
    saturation: float = 0
    random_h: int = 0
    random_s: int = 0
    random_l: int = 0
    pca_noise: float = 0

    mirror: bool = False
    rand_mirror: bool = False

    def apply(self, pixels: Array, size: Size, random: Random) -> Array:
        if self.resize > 0:
            short = geometry.with_short_side(size_of(pixels), self.resize)
            pixels = geometry.resize(pixels, short, self.inter_method, random)
        pixels = self._warped(pixels, random)
        if self.pad > 0:
            pixels = np.pad(
                pixels, [(self.pad,) * 2] * 2 + [(0, 0)], constant_values=self.fill_value
            )
        pixels = self._cropped(pixels, size, random)
        if pixels.shape[2] == 3:
            pixels = self._recoloured(pixels, random)
        mirrored = self.mirror or (self.rand_mirror and random.random() < 0.5)
        return pixels[:, ::-1] if mirrored else pixels

    def _aspect(self, random: Random) -> float:
        if self.min_aspect_ratio is None:
            return 1 + random.uniform(-self.max_aspect_ratio, self.max_aspect_ratio)
        return random.uniform(self.min_aspect_ratio, self.max_aspect_ratio)

    def _warped(self, pixels: Array, random: Random) -> Array:
        degrees = random.randint(-self.max_rotate_angle, self.max_rotate_angle)
        degrees = self.rotate if self.rotate > 0 else degrees
        if self.rotate_list:
            degrees = int(random.choice(self.rotate_list.split(",")))
        shear = random.uniform(-self.max_shear_ratio, self.max_shear_ratio)
        scale, aspect = (
            random.uniform(self.min_random_scale, self.max_random_scale),
            self._aspect(random),
        )
        if self.random_resized_crop:  # which then chooses them itself
            scale = aspect = 1
        stretch = np.array([aspect, 1]) * 2 * scale / (1 + aspect)
        width, height = (stretch * size_of(pixels)).clip(
            max(self.min_img_size, 1), self.max_img_size
        )
        size = int(width), int(height)
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        matrix = (
            [[cos, sin], [-sin, cos]]
            @ np.array([[stretch[0], 0], [0, stretch[1]]])
            @ [[1, shear], [0, 1]]
        )
        if size == size_of(pixels) and np.array_equal(matrix, np.eye(2)):
            return pixels
        return geometry.warp(pixels, matrix, size, self.fill_value)

    def _cropped(self, pixels: Array, size: Size, random: Random) -> Array:
        width, height = within = size_of(pixels)
        chooser = random if self.rand_crop else None
        if self.random_resized_crop and (part := self._random_part(within, random)):
            box = geometry.placed(part, within, random)
        elif self.max_crop_size > 0 or self.min_crop_size > 0:
            if not 0 < self.min_crop_size <= self.max_crop_size <= min(within):
                sizes = f"from {self.min_crop_size} to {self.max_crop_size}"
                raise Error(f"crop sizes {sizes} do not fit an image of {width} x {height}")
            side = random.randint(self.min_crop_size, self.max_crop_size)
            box = geometry.placed((side, side), within, chooser)
        else:
            if height < size[1]:
                width, height = width * size[1] // height, size[1]
            if width < size[0]:
                width, height = size[0], height * size[0] // width
            pixels = geometry.resize(pixels, (width, height), self.inter_method, random)
            box = geometry.placed(size, (width, height), chooser)
        return geometry.resize(geometry.crop(pixels, box), size, self.inter_method, random)

    def _random_part(self, within: Size, random: Random) -> Size | None:
        for _ in range(10):
            area = math.prod(within) * random.uniform(self.min_random_area, self.max_random_area)
            aspect = self._aspect(random) ** random.choice([1, -1])
            width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < width <= within[0] and 0 < height <= within[1]:
                return width, height
        return None

    def _recoloured(self, pixels: Array, random: Random) -> Array:
        changed = colour.jitter(pixels, self.brightness, self.contrast, self.saturation, random)
        if any(limits := (self.random_h, self.random_l, self.random_s)):
            shifts = (random.uniform(-limit, limit) for limit in limits)
            changed = colour.shift_hls(changed.clip(0, 255), *shifts)
        if self.pca_noise > 0:
            changed = changed + colour.lighting(self.pca_noise, random)
        return pixels if changed is pixels else like(pixels, changed)
