"""Random changes of colour, on pictures whose channels are red, green and blue from 0 to 255."""

import math
from random import Random

import numpy as np

from refold.ir.dtypes import Array
from refold.ops.images import EIGENVALUES, EIGENVECTORS, LUMA

_LUMINANCE = np.array([0.21, 0.72, 0.07], np.float32)
_YIQ = np.array([LUMA, [0.596, -0.274, -0.321], [0.211, -0.523, 0.311]])


def jitter(
    pixels: Array, brightness: float, contrast: float, saturation: float, random: Random
) -> Array:
    """Moves towards or away from black, the mean grey and each pixel's grey, in a random order."""
    changes = [
        (brightness, lambda x: 0),
        (contrast, lambda x: (x @ LUMA).mean()),
        (saturation, lambda x: (x @ LUMA)[..., None]),
    ]
    random.shuffle(changes)
    for amount, anchor in changes:
        if amount > 0:
            kept = 1 + random.uniform(-amount, amount)
            pixels = kept * pixels.astype(np.float32) + (1 - kept) * anchor(pixels)  # type: ignore[no-untyped-call]
    return pixels


def rotate_hue(pixels: Array, half_turns: float) -> Array:
    """Turns the colours about the axis of greys."""
    cos, sin = math.cos(half_turns * math.pi), math.sin(half_turns * math.pi)
    turn = np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]])
    return np.asarray(pixels @ (np.linalg.inv(_YIQ) @ turn @ _YIQ).T, np.float32)


def greyed(pixels: Array) -> Array:
    """Returns the picture in grey, still with three channels."""
    return np.repeat((pixels @ _LUMINANCE)[..., None], 3, axis=2)


def lighting(
    deviation: float, random: Random, values: Array = EIGENVALUES, vectors: Array = EIGENVECTORS
) -> Array:
    """Draws a colour to add to every pixel."""
    draws = [random.gauss(0, deviation) for _ in values]
    return np.asarray(vectors @ (values * draws), np.float32)


def shift_hls(pixels: Array, hue: float, lightness: float, saturation: float) -> Array:
    """Adds to a hue that runs to 180, and to a lightness and a saturation that run to 255."""
    rgb = pixels / np.float32(255)
    high, low = rgb.max(2), rgb.min(2)
    light, chroma, largest = (high + low) / 2, high - low, rgb.argmax(2)
    after, before = (
        np.take_along_axis(rgb, (largest[..., None] + i) % 3, 2)[..., 0] for i in (1, 2)
    )
    sixths = (2 * largest + (after - before) / np.maximum(chroma, 1e-6)) % 6
    vivid = chroma / np.maximum(1 - abs(2 * light - 1), 1e-6)
    sixths = (sixths + hue / 30).clip(0, 6)
    light, vivid = (light + lightness / 255).clip(0, 1), (vivid + saturation / 255).clip(0, 1)
    turn = (np.array([0, 8, 4]) + 2 * sixths[..., None]) % 12
    swing = (vivid * np.minimum(light, 1 - light))[..., None]
    return np.asarray(255 * (light[..., None] - swing * np.minimum(turn - 3, 9 - turn).clip(-1, 1)))
