"""Data sets: anything with a length, whose samples are found by their index."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from refold.mx.compat.exceptions import FailedCheck, InvalidType
from refold.mx.formats.files import FileName, as_path
from refold.mx.gluon.data.sampler import FilterSampler, Sampler
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.recordio import MXIndexedRecordIO

Transform: TypeAlias = Callable[[Any, Any], Any] | None


class Dataset:
    """A subclass writes `__getitem__` and `__len__`. A sample of several parts is a tuple."""

    def __getitem__(self, idx: Any) -> Any:
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def filter(self, fn: Callable[[Any], Any]) -> Dataset:
        return self.sample(FilterSampler(fn, self))

    def shard(self, num_shards: int, index: int) -> Dataset:
        """Returns one of `num_shards` consecutive parts. If they cannot be equal, the first are
        longer."""
        if not 0 <= index < num_shards:
            raise FailedCheck(f"there is no shard {index} among {num_shards}")
        size, extra = divmod(len(self), num_shards)
        start, stop = (size * part + min(part, extra) for part in (index, index + 1))
        return _Selection(self, range(start, stop))

    def take(self, count: int | None) -> Dataset:
        """Returns at most the first `count` samples."""
        return _Selection(self, range(len(self))[:count])

    def sample(self, sampler: Sampler) -> Dataset:
        """Returns the samples of one pass of `sampler`."""
        if not isinstance(sampler, Sampler):
            raise InvalidType(f"sample takes a Sampler, not {type(sampler).__name__}")
        return _Selection(self, list(iter(sampler)))

    def transform(self, fn: Callable[..., Any], lazy: bool = True) -> Dataset:
        """Returns a data set of transformed samples. `fn` gets the parts of a sample as its
        arguments: each time that the sample is read, or if not `lazy`, once and now."""
        changed = _LazyTransformDataset(self, fn)
        return changed if lazy else SimpleDataset([changed[index] for index in range(len(self))])

    def transform_first(self, fn: Callable[[Any], Any], lazy: bool = True) -> Dataset:
        """Changes the data of each sample, and leaves its label."""
        return self.transform(partial(_change_first, fn), lazy)


def _change_first(fn: Callable[[Any], Any], first: Any, *rest: Any) -> Any:
    return (fn(first), *rest) if rest else fn(first)


class SimpleDataset(Dataset):
    """A list or an array as a data set."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def __getitem__(self, idx: Any) -> Any:
        return self._data[idx]

    def __len__(self) -> int:
        return len(self._data)


class _LazyTransformDataset(SimpleDataset):
    def __init__(self, data: Dataset, fn: Callable[..., Any]) -> None:
        super().__init__(data)
        self._fn = fn

    def __getitem__(self, idx: Any) -> Any:
        sample = self._data[idx]
        return self._fn(*sample) if isinstance(sample, tuple) else self._fn(sample)


class _Selection(Dataset):
    def __init__(self, dataset: Dataset, indices: Sequence[int]) -> None:
        self._dataset, self._indices = dataset, indices

    def __getitem__(self, idx: int) -> Any:
        return self._dataset[self._indices[idx]]

    def __len__(self) -> int:
        return len(self._indices)


class ArrayDataset(Dataset):
    """Arrays, lists or data sets of one length, side by side."""

    def __init__(self, *args: Any) -> None:
        if len(lengths := {len(column) for column in args}) != 1:
            found = ", ".join(str(len(column)) for column in args) or "none"
            raise FailedCheck(f"ArrayDataset needs arrays of one length, but got {found}")
        (self._length,) = lengths
        # An element of an NDArray has shape (1,), which would give a batch of labels an extra axis.
        self._data = [x.asnumpy() if isinstance(x, NDArray) and x.ndim == 1 else x for x in args]

    def __getitem__(self, idx: Any) -> Any:
        parts = tuple(column[idx] for column in self._data)
        return parts if len(parts) > 1 else parts[0]

    def __len__(self) -> int:
        return self._length


class RecordFileDataset(Dataset):
    """The records of a `.rec` file, as bytes. Its `.idx` file lies beside it."""

    def __init__(self, filename: FileName) -> None:
        self.filename, self.idx_file = filename, str(as_path(filename).with_suffix(".idx"))
        self._record = MXIndexedRecordIO(self.idx_file, filename, "r")
        self._readers: dict[int, MXIndexedRecordIO] = {}  # each thread needs a position of its own

    def __getitem__(self, idx: int) -> Any:
        if (thread := threading.get_ident()) not in self._readers:
            self._readers[thread] = copy.copy(self._record)
        return self._readers[thread].read_idx(self._record.keys[idx])

    def __len__(self) -> int:
        return len(self._record.keys)


def labelled(data: Any, label: Any, transform: Transform) -> Any:
    return (data, label) if transform is None else transform(data, label)


class _DownloadedDataset(Dataset):
    """A data set whose `_get_data` sets `_data` and `_label`. Scripts subclass this private name of
    MXNet's."""

    _data: Any
    _label: Any

    def __init__(self, root: FileName, transform: Transform) -> None:
        self._root, self._transform = str(as_path(root).expanduser()), transform
        self._get_data()

    def _get_data(self) -> None:
        raise NotImplementedError

    def __getitem__(self, idx: Any) -> Any:
        return labelled(self._data[idx], self._label[idx], self._transform)

    def __len__(self) -> int:
        return len(self._label)
