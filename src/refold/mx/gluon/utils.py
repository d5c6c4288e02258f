"""`gluon.utils`: helpers on arrays, which Module scripts use too, and on files."""

import math
import warnings
from collections.abc import Callable, Sequence
from itertools import count, pairwise
from typing import Any, Self

import numpy as np

from refold.mx.compat.exceptions import FailedCheck, InvalidValue
from refold.mx.context import Context
from refold.mx.formats.downloads import check_sha1, download, replace_file
from refold.mx.imperative.sparse_rows import note_lookups
from refold.mx.ndarray.conversion import as_chosen, on_classic_arrays
from refold.mx.ndarray.creation import array
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.ops.relations import open_sizes
from refold.settings import gluon_repository

__all__ = [
    "HookHandle",
    "check_sha1",
    "clip_global_norm",
    "download",
    "replace_file",
    "shape_is_known",
    "split_and_load",
    "split_data",
]


@on_classic_arrays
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
        warnings.warn("the arrays hold NaN or infinity, so clipping cannot work", stacklevel=3)
    if (scale := max_norm / (norm + 1e-8)) < 1:
        for x in arrays:
            x *= scale
    for x in arrays:
        note_lookups(x._storage)  # MXNet's clipping drops the rows of zeros from a sparse gradient
    return norm if check_isfinite else array([norm], arrays[0].context)


@on_classic_arrays
def split_data(
    data: NDArray, num_slice: int, batch_axis: int = 0, even_split: bool = True
) -> list[NDArray]:
    """Splits an array along `batch_axis`. If the parts cannot be equal, the first ones are
    longer."""
    size, extra = divmod(data.shape[batch_axis], num_slice)
    if even_split and extra:
        raise InvalidValue(
            f"axis {batch_axis} of shape {data.shape} has no {num_slice} equal parts; "
            "pass even_split=False to allow others"
        )
    edges = [size * part + min(part, extra) for part in range(num_slice + 1)]
    before = [slice(None)] * (batch_axis % data.ndim)
    parts = [data[(*before, slice(*ends))] for ends in pairwise(edges)]
    if batch_axis == 0:
        return parts
    # MXNet gives views only along the first axis.
    return [part.copy() if part._storage is data._storage else part for part in parts]


def split_and_load(
    data: Any, ctx_list: Sequence[Context], batch_axis: int = 0, even_split: bool = True
) -> list[NDArray]:
    batch = data if isinstance(data, NDArray) else as_chosen(array(data, ctx_list[0]))
    parts = split_data(batch, len(ctx_list), batch_axis, even_split) if ctx_list[1:] else [batch]
    return [part.as_in_context(ctx) for part, ctx in zip(parts, ctx_list, strict=True)]


def shape_is_known(shape: Sequence[int] | None) -> bool:
    sizes = None if shape is None else open_sizes(shape)
    return sizes is not None and None not in sizes


class HookHandle:
    """Removes a hook, by `detach` or at the end of a `with` block."""

    _numbers = count()

    def __init__(self) -> None:
        self._hooks: dict[int, Callable[..., Any]] = {}
        self._id = next(self._numbers)

    def attach(self, hooks_dict: dict[int, Callable[..., Any]], hook: Callable[..., Any]) -> Self:
        self._hooks, hooks_dict[self._id] = hooks_dict, hook
        return self

    def detach(self) -> None:
        self._hooks.pop(self._id, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()


# Private in MXNet, but libraries import them.


def _indent(text: str, spaces: int) -> str:
    """Indents all lines but the first."""
    return text.replace("\n", "\n" + " " * spaces)


def _get_repo_file_url(namespace: str, filename: str) -> str:
    return f"{gluon_repository()}{namespace}/{filename}"
