"""Turning pictures that are already tensors: float32, with the channels first."""

from typing import Any

import numpy as np

from refold.mx.compat.exceptions import InvalidType, InvalidValue
from refold.mx.ndarray.conversion import on_classic_arrays
from refold.mx.ndarray.creation import array
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.pictures.geometry import rotations


@on_classic_arrays
def imrotate(
    src: NDArray, rotation_degrees: Any, zoom_in: bool = False, zoom_out: bool = False
) -> Any:
    """Rotates one picture, or a batch with one angle for all or for each. `zoom_in` leaves no empty
    corner, and `zoom_out` cuts nothing off."""
    if zoom_in and zoom_out:
        raise InvalidValue("a rotation can zoom in or zoom out, but not both")
    if src.dtype != np.float32:
        raise InvalidType(f"a rotation takes float32, as ToTensor gives, not {np.dtype(src.dtype)}")
    if src.ndim not in (3, 4):
        raise InvalidValue(f"a rotation takes an image or a batch of them, not shape {src.shape}")
    batch, degrees = src.expand_dims(0) if src.ndim == 3 else src, np.asarray(rotation_degrees)
    if degrees.ndim and src.ndim == 3:
        raise InvalidType("the angle of a single image must be a number")
    if degrees.ndim and degrees.shape != batch.shape[:1]:
        raise InvalidValue(f"there are {len(batch)} images, but angles of shape {degrees.shape}")
    height, width = src.shape[-2:]
    zoom = int(zoom_out) - int(zoom_in)
    maps = rotations(np.broadcast_to(degrees, len(batch)), (width, height), zoom)
    grid = NDArray._call("GridGenerator", array(maps, src.context), "affine", (height, width))
    return NDArray._call("BilinearSampler", batch, grid).reshape(src.shape)


def random_rotate(
    src: NDArray, angle_limits: tuple[float, float], zoom_in: bool = False, zoom_out: bool = False
) -> Any:
    """Rotates each picture of a batch by a random angle of its own."""
    degrees = np.random.uniform(*angle_limits, size=src.shape[:-3])
    return imrotate(src, degrees, zoom_in, zoom_out)
