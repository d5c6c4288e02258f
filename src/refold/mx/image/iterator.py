"""Batches of pictures through a list of augmenters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array
from refold.mx.compat.dtypes import as_dtype
from refold.mx.compat.exceptions import InvalidValue
from refold.mx.formats import lists
from refold.mx.formats.files import FileName
from refold.mx.image.augmenters import Augmenter, CreateAugmenter, SequentialAug
from refold.mx.image.detection import CreateDetAugmenter, DetAugmenter
from refold.mx.image.functions import RANDOM, imdecode, imread
from refold.mx.io.batches import BatchIter, DataBatch, DataDesc
from refold.mx.io.images import RecordFile, checked_label, checked_shape, described_labels
from refold.mx.io.order import Order, checked_ending, share
from refold.mx.ndarray.conversion import as_chosen
from refold.mx.ndarray.creation import array
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.pictures import objects


class ImageIter(BatchIter):
    """Reads a RecordIO file, or the files under `path_root` that a `.lst` file or `imglist`
    (`[label, name]` for each) names. Other keywords go to `CreateAugmenter`."""

    def __init__(
        self,
        batch_size: int,
        data_shape: Any,
        label_width: int = 1,
        path_imgrec: FileName | None = None,
        path_imglist: FileName | None = None,
        path_root: FileName | None = None,
        path_imgidx: FileName | None = None,
        shuffle: bool = False,
        part_index: int = 0,
        num_parts: int = 1,
        aug_list: Sequence[Augmenter] | None = None,
        imglist: Sequence[Any] | None = None,
        data_name: str = "data",
        label_name: str = "softmax_label",
        dtype: Any = "float32",
        last_batch_handle: str = "pad",
        **kwargs: Any,
    ) -> None:
        super().__init__(batch_size)
        self.data_shape, self.label_width = checked_shape(data_shape), label_width
        self.shuffle, self.path_root, self.dtype = shuffle, Path(path_root or ""), dtype
        self.auglist: Sequence[Any] = (
            CreateAugmenter(data_shape, **kwargs) if aug_list is None else aug_list
        )
        self._file = RecordFile(path_imgrec, path_imgidx, path_imglist) if path_imgrec else None
        self._listed: list[tuple[Any, str]] = [(row[:-1], row[-1]) for row in imglist or ()]
        if path_imglist and not path_imgrec:
            rows = lists.read_list(path_imglist, as_dtype(dtype))
            self._listed = [(row.label, row.name) for row in rows]
        self._count = len(self._listed if self._file is None else self._file)
        keys = list(range(self._count))
        self._keys = keys[share(len(keys), part_index, num_parts)]
        self._order = Order(len(self._keys), batch_size, checked_ending(last_batch_handle))
        self.provide_data = [DataDesc(data_name, (batch_size, *self.data_shape))]
        self.provide_label = [described_labels(label_name, batch_size, label_width)]
        self.reset()

    def reset(self) -> None:
        if self.shuffle:
            RANDOM.shuffle(self._keys)
        self._order.restart()

    def hard_reset(self) -> None:
        """Resets, and also forgets the samples that "roll_over" holds for the next epoch."""
        self._order.restart()
        self.reset()

    def _read(self, key: int) -> tuple[Any, NDArray]:
        flag = int(self.data_shape[0] > 1)
        if self._file is None:
            label, name = self._listed[key]
            return label, imread(self.path_root / name, flag)
        header, content = self._file[key]
        return header.label, imdecode(content, flag)

    def _augmented(self, label: Any, picture: NDArray) -> tuple[Any, NDArray]:
        return checked_label(label, self.label_width), SequentialAug(self.auglist)(picture)

    @contextmanager
    def _blaming(self, key: int) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise Error(f"image {key}: {error}") from None

    def _sample(self, key: int) -> tuple[Any, Any]:
        with self._blaming(key):
            label, picture = self._augmented(*self._read(key))
            pixels = np.asarray(picture).transpose(2, 0, 1)
            if pixels.shape != self.data_shape:
                raise Error(f"the augmenters gave shape {pixels.shape}, not {self.data_shape}")
            return pixels, label

    def _fetch(self) -> DataBatch | None:
        if (taken := self._order.take()) is None:
            return None
        rows, pad = taken
        pictures, labels = zip(*[self._sample(self._keys[row]) for row in rows], strict=True)
        return DataBatch(
            as_chosen([array(pictures)]), as_chosen([array(labels, dtype=self.dtype)]), pad
        )


class ImageDetIter(ImageIter):
    """Pictures with their objects. A label has a row for each object, and then rows of -1.
    Other keywords go to `CreateDetAugmenter`."""

    def __init__(
        self,
        batch_size: int,
        data_shape: Any,
        path_imgrec: FileName | None = None,
        path_imglist: FileName | None = None,
        path_root: FileName | None = None,
        path_imgidx: FileName | None = None,
        shuffle: bool = False,
        part_index: int = 0,
        num_parts: int = 1,
        aug_list: Sequence[DetAugmenter] | None = None,
        imglist: Sequence[Any] | None = None,
        data_name: str = "data",
        label_name: str = "label",
        last_batch_handle: str = "pad",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            batch_size, data_shape, 1, path_imgrec, path_imglist, path_root, path_imgidx, shuffle,
            part_index, num_parts, (), imglist, data_name, label_name, "float32", last_batch_handle,
        )  # fmt: skip
        self.auglist = CreateDetAugmenter(data_shape, **kwargs) if aug_list is None else aug_list
        counts, widths = zip(*map(self._objects_shape, range(self._count)), strict=True)
        if len(set(widths)) > 1:
            odd = next(key for key, width in enumerate(widths) if width != widths[0])
            raise Error(f"an object has {widths[0]} numbers in image 0, and {widths[odd]} in {odd}")
        self.label_shape = max(counts), widths[0]
        self.reshape(label_shape=self.label_shape)

    def _objects_shape(self, key: int) -> tuple[int, ...]:
        with self._blaming(key):
            label = self._listed[key][0] if self._file is None else self._file[key][0].label
            return _visible_objects(label).shape

    def _augmented(self, label: Any, picture: NDArray) -> tuple[Any, NDArray]:
        picture, found = self.augmentation_transform(picture, _visible_objects(label))
        if (missing := self.label_shape[0] - len(found)) < 0:
            raise Error(f"the augmenters gave {len(found)} objects, for {self.label_shape[0]} rows")
        return np.pad(found, [(0, missing), (0, 0)], constant_values=-1), picture

    def augmentation_transform(self, data: NDArray, label: Array) -> tuple[NDArray, Array]:
        for step in self.auglist:
            data, label = step(data, label)
        return data, label

    def reshape(self, data_shape: Any = None, label_shape: Any = None) -> None:
        """Changes the shapes of batches. Labels can only gain rows. A new `data_shape` needs
        augmenters that give it."""
        if data_shape is not None:
            self.data_shape = checked_shape(data_shape)
            name = self.provide_data[0].name
            self.provide_data = [DataDesc(name, (self.batch_size, *self.data_shape))]
        if label_shape is not None:
            self.check_label_shape(label_shape)
            self.label_shape = tuple(label_shape)
            name = self.provide_label[0].name
            self.provide_label = [DataDesc(name, (self.batch_size, *label_shape))]

    def check_label_shape(self, label_shape: Sequence[int]) -> None:
        count, width = self.label_shape
        if tuple(label_shape[1:]) != (width,) or label_shape[0] < count:
            raise InvalidValue(f"label_shape is ({count} or more, {width}), not {label_shape}")

    def sync_label_shape(self, it: "ImageDetIter", verbose: bool = False) -> "ImageDetIter":
        """Gives both iterators the larger of their label shapes, and returns the other."""
        shape = max(self.label_shape, it.label_shape)
        it.reshape(label_shape=shape)
        self.reshape(label_shape=shape)
        return it


def _visible_objects(label: Any) -> Array:
    found = objects.parse(label)[1]
    return found[objects.area(found[:, objects.CORNERS]) > 0]
