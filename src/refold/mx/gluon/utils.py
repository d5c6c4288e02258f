"""`gluon.utils`: helpers on arrays, which Module scripts use too."""

import math
import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from refold.mx.context import Context
from refold.mx.exceptions import FailedCheck, InvalidValue
from refold.mx.ndarray.creation import array
from refold.mx.ndarray.ndarray import NDArray

__all__ = ["clip_global_norm", "split_and_load", "split_data"]


def clip_global_norm(
    arrays: Sequence[NDArray], max_norm: float, check_isfinite: bool = True
) -> Any:
    """Scales the arrays in place so that their joint norm is at most `max_norm`. Returns the norm
    that they had: a number, or without `check_isfinite` an array."""
    if not arrays:
        raise FailedCheck("clip_global_norm needs one or more arrays")
    wide = (x.astype("float32") if x.dtype == np.float16 else x for x in arrays)
    norm = math.hypot(*[NDArray._call("norm", x).asscalar() for x in wide])
    if check_isfinite and not math.isfinite(norm):
        warnings.warn("the arrays hold NaN or infinity, so clipping cannot work", stacklevel=2)
    if (scale := max_norm / (norm + 1e-8)) < 1:
        for x in arrays:
            x *= scale
    return norm if check_isfinite else array([norm], arrays[0].context)


def split_data(
    data: NDArray, num_slice: int, batch_axis: int = 0, even_split: bool = True
) -> list[NDArray]:
    """Where the parts cannot be equal, the first ones are longer."""
    size, extra = divmod(data.shape[batch_axis], num_slice)
    if even_split and extra:
        raise InvalidValue(
            f"axis {batch_axis} of shape {data.shape} has no {num_slice} equal parts; "
            "pass even_split=False to allow others"
        )
    edges = [size * part + min(part, extra) for part in range(num_slice + 1)]
    before = [slice(None)] * (batch_axis % data.ndim)
    return [data[(*before, slice(*ends))] for ends in pairwise(edges)]


def split_and_load(
    data: Any, ctx_list: Sequence[Context], batch_axis: int = 0, even_split: bool = True
) -> list[NDArray]:
    whole = data if isinstance(data, NDArray) else array(data, ctx_list[0])
    parts = split_data(whole, len(ctx_list), batch_axis, even_split)
    return [part.as_in_context(ctx) for part, ctx in zip(parts, ctx_list, strict=True)]
