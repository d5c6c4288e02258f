"""`gluon.data.batchify`: ways to make one batch of a list of samples."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refold.mx.compat.exceptions import FailedCheck, InvalidValue, Unimplemented
from refold.mx.ndarray.conversion import as_chosen, as_numpy, has_numpy
from refold.mx.ndarray.creation import array
from refold.mx.ndarray.ndarray import NDArray

__all__ = ["Append", "AsList", "Group", "Pad", "Stack"]


def stacked(data: Sequence[Any], compound: Any) -> Any:
    """Stacks the samples. Those of the type `compound` give a list, with a batch of each part."""
    first = data[0]
    if isinstance(first, compound):
        if len(sizes := {len(sample) for sample in data}) > 1:
            raise InvalidValue(f"the samples of a batch have {sorted(sizes)} parts")
        return [stacked(parts, compound) for parts in zip(*data, strict=True)]
    if len(shapes := {x.shape if isinstance(x, NDArray) else np.shape(x) for x in data}) > 1:
        raise InvalidValue(
            f"cannot stack samples of shapes {', '.join(map(str, sorted(shapes)[:4]))}; "
            "resize them, or pass a batchify_fn that pads"
        )
    if not isinstance(first, NDArray):
        values = np.asarray(data)
        return as_chosen(array(values, dtype=values.dtype))
    if first.context._gpu is not None or not all(_is_plain(x, first) for x in data):
        return as_chosen(NDArray._call("stack", *data))
    batch = array([x._array for x in data], first.context, first.dtype)
    return as_numpy(batch) if has_numpy(first) else as_chosen(batch)


def _is_plain(sample: Any, like: NDArray) -> bool:
    """Returns whether copying the sample does all that the operator `stack` would."""
    is_array = isinstance(sample, NDArray) and sample._source is None
    return is_array and sample._array.dtype == like._array.dtype


class Stack:
    """Stacks samples of one shape along a new first axis. Tuples and lists give a batch of each
    part. `use_shared_mem` has no effect, here or below."""

    def __init__(self, use_shared_mem: bool = False) -> None:
        pass

    def __call__(self, data: Sequence[Any]) -> Any:
        return stacked(data, tuple | list)


class Pad:
    """Pads each axis of the samples with `val`, to the longest or to a multiple of `round_to`, and
    stacks them."""

    def __init__(
        self,
        val: float | None = None,
        dtype: Any = None,
        round_to: int | None = None,
        use_shared_mem: bool = False,
    ) -> None:
        self._value, self._dtype, self._multiple = val or 0, dtype, round_to or 1

    def __call__(self, data: Sequence[Any]) -> Any:
        if not isinstance(data[0], NDArray | np.ndarray | list):
            raise Unimplemented(
                f"Pad takes arrays or lists, not {type(data[0]).__name__}; "
                "for samples of several parts, use Group(Pad(), Pad(), ...)"
            )
        samples = [np.asarray(sample) for sample in data]
        if len(ranks := {sample.ndim for sample in samples}) > 1:
            raise InvalidValue(f"cannot pad samples of {sorted(ranks)} dimensions alike")
        longest = np.max([sample.shape for sample in samples], axis=0)
        shape = -(-longest // self._multiple) * self._multiple
        dtype = self._dtype or next((x for x in samples if x.size), samples[0]).dtype
        batch = np.full((len(samples), *shape), self._value, dtype)
        for row, sample in enumerate(samples):
            batch[row, ...][tuple(slice(size) for size in sample.shape)] = sample
        return as_chosen(array(batch, dtype=dtype))


class Append:
    """Keeps the samples apart, as a list of arrays. `expand` gives each a batch axis."""

    def __init__(
        self, expand: bool = True, batch_axis: int = 0, use_shared_mem: bool = False
    ) -> None:
        self._axis = batch_axis if expand else None

    def __call__(self, data: Sequence[Any]) -> Any:
        arrays = [x if isinstance(x, NDArray) else array(x) for x in data]
        if self._axis is not None:
            arrays = [NDArray._call("expand_dims", x, self._axis) for x in arrays]
        return as_chosen(arrays)


class Group:
    """Applies a function of its own to each part of the samples."""

    def __init__(self, fn: Any, *args: Callable[[Any], Any]) -> None:
        self._functions = [*fn, *args] if isinstance(fn, list | tuple) else [fn, *args]
        if not all(map(callable, self._functions)):
            raise FailedCheck("Group takes functions, such as Stack() and Pad()")

    def __call__(self, data: Sequence[Any]) -> tuple[Any, ...]:
        if (sizes := {len(sample) for sample in data}) != {len(self._functions)}:
            raise FailedCheck(
                f"Group has {len(self._functions)} functions for samples of {sorted(sizes)} parts"
            )
        columns = zip(self._functions, zip(*data, strict=True), strict=True)
        return tuple(function(list(column)) for function, column in columns)


class AsList:
    """Leaves the samples as they are, in a list."""

    def __call__(self, data: Sequence[Any]) -> list[Any]:
        return list(data)
