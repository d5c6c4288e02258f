"""Batches of pictures through a list of augmenters."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from refold.errors import Error
from refold.mx.formats.files import FileName
from refold.mx.image.augmenters import Augmenter, CreateAugmenter, SequentialAug
from refold.mx.image.functions import RANDOM, imdecode, imread
from refold.mx.io.batches import BatchIter, DataBatch, DataDesc
from refold.mx.io.images import RecordFile, checked_label, checked_shape, read_list
from refold.mx.io.order import Order, checked_ending, share
from refold.mx.ndarray.creation import array
from refold.mx.ndarray.ndarray import NDArray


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
        self.auglist = CreateAugmenter(data_shape, **kwargs) if aug_list is None else aug_list
        self._file = RecordFile(path_imgrec, path_imgidx) if path_imgrec else None
        self._listed: dict[int, tuple[Any, str]] = {
            i: (row[:-1], row[-1]) for i, row in enumerate(imglist or ())
        }
        if path_imglist:
            self._listed = read_list(path_imglist)
        keys = list(self._listed if self._file is None else range(len(self._file)))
        self._keys = keys[share(len(keys), part_index, num_parts)]
        self._order = Order(len(self._keys), batch_size, checked_ending(last_batch_handle))
        label_shape = (batch_size, label_width) if label_width > 1 else (batch_size,)
        self.provide_data = [DataDesc(data_name, (batch_size, *self.data_shape))]
        self.provide_label = [DataDesc(label_name, label_shape)]
        self.reset()

    def reset(self) -> None:
        if self.shuffle:
            RANDOM.shuffle(self._keys)
        self._order.restart()

    def _read(self, key: int) -> tuple[Any, NDArray]:
        flag = int(self.data_shape[0] > 1)
        if self._file is None:
            label, name = self._listed[key]
            return label, imread(self.path_root / name, flag)
        header, content = self._file[key]
        return self._listed.get(header.id, [header.label])[0], imdecode(content, flag)

    def _sample(self, key: int) -> tuple[Any, Any]:
        try:
            label, picture = self._read(key)
            pixels = np.asarray(SequentialAug(self.auglist)(picture)).transpose(2, 0, 1)
            if pixels.shape != self.data_shape:
                raise Error(f"the augmenters gave shape {pixels.shape}, not {self.data_shape}")
            return pixels, checked_label(label, self.label_width)
        except Error as error:
            raise Error(f"image {key}: {error}") from None

    def _fetch(self) -> DataBatch | None:
        if (taken := self._order.take()) is None:
            return None
        rows, pad = taken
        pictures, labels = zip(*[self._sample(self._keys[row]) for row in rows], strict=True)
        return DataBatch([array(pictures)], [array(labels, dtype=self.dtype)], pad)
