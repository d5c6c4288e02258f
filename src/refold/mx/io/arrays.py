"""Iterators over samples that are all in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import FLOAT32, Array
from refold.mx.compat.dtypes import as_dtype, as_shape
from refold.mx.context import cpu
from refold.mx.formats import idx, samples
from refold.mx.formats.files import FileName
from refold.mx.io.batches import BatchIter, DataBatch, DataDesc
from refold.mx.io.order import Order, checked_ending, share
from refold.mx.ndarray.ndarray import NDArray

Named = list[tuple[str, Any]]


class NDArrayIter(BatchIter):
    """Batches from an array, or a list or dict of arrays, whose first axis counts the samples.

    NumPy arrays give float32 batches, and are not copied unless `data` or `label` is read: a
    memory map can be larger than memory.
    """

    def __init__(
        self,
        data: Any,
        label: Any = None,
        batch_size: int = 1,
        shuffle: bool = False,
        last_batch_handle: str = "pad",
        data_name: str = "data",
        label_name: str = "softmax_label",
        *,
        num_parts: int = 1,
        part_index: int = 0,
    ) -> None:
        super().__init__(batch_size)
        data, label = _named(data, data_name), _named(label, label_name)
        if not data:
            raise Error("NDArrayIter needs data")
        self._sources = {"data": data, "label": label}
        self.num_data, self.shuffle = len(data[0][1]), shuffle
        for name, source in data + label:
            if len(source) != self.num_data:
                raise Error(
                    f"{name!r} has {len(source)} samples, but {data[0][0]!r} has {self.num_data}"
                )
        self.num_source, self._whole = len(data + label), num_parts == 1
        part = share(self.num_data, part_index, num_parts)
        self._first, self.num_data = part.start, part.stop - part.start
        self.provide_data, self.provide_label = (
            [DataDesc(name, (batch_size, *x.shape[1:]), _dtype(x)) for name, x in group]
            for group in (data, label)
        )
        self.last_batch_handle = checked_ending(last_batch_handle)
        self.hard_reset()

    @property
    def data(self) -> Named:
        """The `(name, NDArray)` pairs of the data, with the samples in this epoch's order."""
        return self._arrays("data")

    @data.setter
    def data(self, named: Named) -> None:
        self._sources["data"], self._ordered = named, dict[str, Named]()

    @property
    def label(self) -> Named:
        return self._arrays("label")

    @label.setter
    def label(self, named: Named) -> None:
        self._sources["label"], self._ordered = named, {}

    @property
    def data_list(self) -> list[NDArray]:
        return [array for _, array in self.data + self.label]

    def _arrays(self, kind: str) -> Named:
        """Returns the data or the labels as NDArrays. These are copies, so they are made only when
        asked for."""
        named: Named = self._sources[kind]
        if self._whole and not self.shuffle:  # batches then come from them, and show any change
            named[:] = [(name, _as_ndarray(source)) for name, source in named]
            return named
        if kind not in self._ordered:
            rows = self._first + self._order.samples
            self._ordered[kind] = [(name, _rows(source, rows)) for name, source in named]
        return self._ordered[kind]

    def hard_reset(self) -> None:
        """Resets, and also forgets any samples rolled over."""
        self._order = Order(self.num_data, self.batch_size, self.last_batch_handle)
        self.idx = np.arange(self.num_data)
        self.reset()

    def reset(self) -> None:
        if self.shuffle:  # in two steps, so that a NumPy seed gives MXNet's order
            np.random.shuffle(self.idx)
            self._order.samples = self._order.samples[self.idx]
        self._order.restart()
        self._ordered = {}

    def _fetch(self) -> DataBatch | None:
        if (taken := self._order.take()) is None:
            return None
        rows, pad = self._first + taken[0], taken[1]
        data, label = ([_rows(x, rows) for _, x in group] for group in self._sources.values())
        return DataBatch(data, label, pad)


def _named(given: Any, name: str) -> Named:
    if not isinstance(given, Mapping):
        arrays = given if isinstance(given, list | tuple) else [] if given is None else [given]
        given = {f"_{i}_{name}" if len(arrays) > 1 else name: x for i, x in enumerate(arrays)}
    named = []
    for key, source in sorted(given.items()):
        array = source if hasattr(source, "shape") else np.asarray(source)
        if not array.shape or np.dtype(getattr(array, "dtype", float)).kind not in "fiub":
            raise Error(f"{key!r} must be an array of numbers, not {type(source).__name__}")
        named.append((key, array))
    return named


def _dtype(source: Any) -> Any:
    return source.dtype if isinstance(source, NDArray) else FLOAT32.type


def _as_ndarray(source: Any) -> Any:
    if isinstance(source, NDArray) or hasattr(source, "read_direct"):  # HDF5 stays on disk
        return source
    return NDArray._holding(np.asarray(source), cpu(), FLOAT32)


def _rows(source: Any, rows: Array) -> NDArray:
    if hasattr(source, "read_direct"):  # an HDF5 dataset, which reads only rows that rise
        distinct, places = np.unique(rows, return_inverse=True)
        return NDArray._holding(source[distinct][places], cpu(), FLOAT32)
    return NDArray._holding(np.asarray(source)[rows], cpu(), _dtype(source))


class CSVIter(NDArrayIter):
    """Batches from files, or folders of files, with one sample on each line."""

    def __init__(
        self,
        *,
        data_csv: FileName,
        data_shape: Any,
        batch_size: int,
        label_csv: FileName | None = None,
        label_shape: Any = (1,),
        round_batch: bool = True,
        dtype: Any = None,
        data_name: str = "data",
        label_name: str = "softmax_label",
        prefetch_buffer: int = 4,
        ctx: Any = None,
        num_parts: int = 1,
        part_index: int = 0,
    ) -> None:
        read = samples.load(data_csv, as_shape(data_shape), as_dtype(dtype))
        data = NDArray(read.values, cpu())
        if label_csv in (None, "NULL"):
            label = NDArray._holding(np.zeros(len(data)), cpu(), data.dtype)
        else:
            labels = samples.load(label_csv, as_shape(label_shape), as_dtype(dtype))
            samples.require_paired(read, labels)
            label = NDArray(labels.values, cpu())
            label = label.reshape(-1) if label.shape[1:] == (1,) else label
        super().__init__(
            data,
            label,
            batch_size,
            data_name=data_name,
            label_name=label_name,
            num_parts=num_parts,
            part_index=part_index,
        )
        self._order = Order(self.num_data, batch_size, "round" if round_batch else "pad")
        self.reset()


class MNISTIter(NDArrayIter):
    """Batches from a pair of IDX files, with pixels scaled by 1/256. It shuffles only once."""

    def __init__(
        self,
        *,
        image: FileName = "./train-images-idx3-ubyte",
        label: FileName = "./train-labels-idx1-ubyte",
        batch_size: int = 128,
        shuffle: bool = True,
        flat: bool = False,
        seed: int = 0,
        silent: bool = False,
        num_parts: int = 1,
        part_index: int = 0,
        input_shape: Any = None,
        data_shape: Any = None,
        data_name: str = "data",
        label_name: str = "softmax_label",
    ) -> None:
        images, labels = idx.read_pair(image, label)
        rows = np.arange(len(images))[share(len(images), part_index, num_parts)]
        if shuffle:
            np.random.default_rng(seed).shuffle(rows)
        pixels = images[rows, None] / np.float32(256)
        pixels = pixels.reshape(len(rows), -1) if flat else pixels
        super().__init__(pixels, labels[rows], batch_size, False, "discard", data_name, label_name)
