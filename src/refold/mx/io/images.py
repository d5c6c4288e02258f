"""Batches of pictures from RecordIO files."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array
from refold.mx import recordio
from refold.mx.compat.dtypes import as_dtype, as_shape
from refold.mx.compat.messages import require_known
from refold.mx.context import cpu
from refold.mx.formats import lists
from refold.mx.formats import recordio as records
from refold.mx.formats.files import FileName, reading
from refold.mx.io.batches import BatchIter, DataBatch, DataDesc
from refold.mx.io.order import Order, share
from refold.mx.io.threads import Threads
from refold.mx.ndarray import creation
from refold.mx.pictures import codecs, objects
from refold.mx.pictures.detection_recipe import DetectionRecipe
from refold.mx.pictures.geometry import Size, like
from refold.mx.pictures.recipe import Recipe

_NORMALIZATION = {"scale": 1.0}
_NORMALIZATION |= {f"mean_{c}": 0.0 for c in "rgba"} | {f"std_{c}": 1.0 for c in "rgba"}
_TUNING = (
    "verbose",
    "prefetch_buffer",
    "shuffle_chunk_size",
    "shuffle_chunk_seed",
    "ctx",
    "device_id",
)


class RecordFile:
    """The labelled pictures of a file, still encoded, by number. A list gives other labels."""

    def __init__(self, path: FileName, index: FileName | None, listing: FileName | None) -> None:
        self.path = path
        with reading(path) as file:
            self.offsets = [] if index else records.offsets(file)
        if index:
            self.offsets = [entry.offset for entry in lists.read_index(index)]
        self._labels = lists.labels_by_id(lists.read_list(listing), listing) if listing else None

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, number: int) -> tuple[recordio.IRHeader, bytes]:
        with reading(self.path) as file:
            file.seek(self.offsets[number])
            if (record := records.read(file)) is None:
                raise Error(f"it ends before record {number}, which its index lists")
            header, content = recordio.unpack(record)
            if self._labels is None:
                return header, content
            if header.id not in self._labels:
                raise Error(f"path_imglist has no line for {header.id}, the id of record {number}")
            return header._replace(label=self._labels[header.id]), content


def checked_shape(data_shape: Any) -> tuple[int, ...]:
    shape = as_shape(data_shape, "data_shape")
    if len(shape) != 3 or shape[0] not in (1, 3, 4):
        raise Error(f"data_shape is (channels, height, width) with 1, 3 or 4 channels, not {shape}")
    return shape


def checked_label(label: Any, width: int) -> Any:
    if np.size(label) != width:
        raise Error(f"it has {np.size(label)} labels, but label_width is {width}")
    return np.reshape(label, (width,) if width > 1 else ())


def described_labels(name: str, batch_size: int, width: int) -> DataDesc:
    return DataDesc(name, (batch_size, width) if width > 1 else (batch_size,))


class _RecordIter(BatchIter):
    """Decodes, augments and normalises the pictures of a file, with red first."""

    _RECIPE: Any
    _LEVELS: Mapping[str, float] = _NORMALIZATION

    def __init__(
        self,
        *,
        path_imgrec: FileName,
        data_shape: Any,
        batch_size: int,
        path_imgidx: FileName | None = None,
        path_imglist: FileName | None = None,
        shuffle: bool = False,
        seed: int = 0,
        seed_aug: int | None = None,
        round_batch: bool = True,
        num_parts: int = 1,
        part_index: int = 0,
        preprocess_threads: int = 4,
        mean_img: FileName | None = None,
        dtype: Any = None,
        data_name: str = "data",
        **settings: Any,
    ) -> None:
        super().__init__(batch_size)
        steps = [field.name for field in dataclasses.fields(self._RECIPE)]
        known = [*steps, *self._LEVELS, *_TUNING]
        require_known(settings, known, f"{type(self).__name__} setting")
        codecs.pillow()
        self._recipe = self._RECIPE(**{name: settings[name] for name in steps if name in settings})
        self._levels = {name: settings.get(name, usual) for name, usual in self._LEVELS.items()}
        self._levels |= {f"std_{c}": self._levels[f"std_{c}"] or 1 for c in "rgba"}  # 0 is unset
        self._shape = checked_shape(data_shape)
        self._file = RecordFile(path_imgrec, path_imgidx, path_imglist)
        self._numbers = range(len(self._file))[share(len(self._file), part_index, num_parts)]
        self._order = Order(len(self._numbers), batch_size, "round" if round_batch else "pad")
        self._shuffler = np.random.default_rng(seed) if shuffle else None
        self._random = Random(seed if seed_aug is None else seed_aug)
        self._threads = Threads[int](preprocess_threads)
        self._mean, self._std = (
            np.array(
                [self._levels[f"{kind}_{c}"] for c in "rgba"[: self._shape[0]]], np.float32
            ).reshape(-1, 1, 1)
            for kind in ("mean", "std")
        )
        if mean_img:
            self._mean = self._mean_image(mean_img)
        self.provide_data = [DataDesc(data_name, (batch_size, *self._shape), as_dtype(dtype).type)]
        self.reset()

    def _mean_image(self, path: FileName) -> Array:
        """Reads the mean picture from a file. If there is none, it is first computed from all parts
        of the data, since the workers share it."""
        if not Path(path).exists():
            count = len(self._file)
            total = np.zeros(self._shape)
            for number in range(count):
                pixels = self._sample(number, self._random)[0]
                total[_extent(pixels)] += pixels
            creation.save(path, {"mean_img": creation.array(total / count)})
        loaded = creation.load(path)
        arrays = list(loaded.values() if isinstance(loaded, dict) else loaded)
        if [array.shape for array in arrays] != [self._shape]:
            raise Error(f"{path} must hold one mean image of shape {self._shape}")
        return np.asarray(arrays[0], np.float32)

    def reset(self) -> None:
        if self._shuffler:
            self._shuffler.shuffle(self._order.samples)
        self._order.restart()

    def _sample(self, number: int, random: Random) -> tuple[Array, Any, int]:
        """Returns a picture's augmented pixels with channels first, its label and its id."""
        header, content = self._file[number]
        channels, height, width = self._shape
        with self._blaming(number):
            pixels = codecs.decode(content, channels)
            pixels, label = self._augmented(pixels, header.label, (width, height), random)
        return pixels.transpose(2, 0, 1), label, header.id

    @contextmanager
    def _blaming(self, number: int) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise Error(f"record {number} of {self._file.path}: {error}") from None

    def _augmented(self, pixels: Array, label: Any, size: Size, random: Random) -> tuple[Any, Any]:
        raise NotImplementedError

    def _normalized(self, pixels: Array, random: Random) -> Array:
        contrast, light = (
            random.uniform(-1, 1) * self._levels.get(f"max_random_{kind}", 0)
            for kind in ("contrast", "illumination")
        )
        centred = (pixels - self._mean[_extent(pixels)]) * (1 + contrast) + light
        return np.asarray(centred * (self._levels["scale"] / self._std))

    def _fetch(self) -> DataBatch | None:
        if (taken := self._order.take()) is None:
            return None
        rows, pad = taken
        data, label = (
            creation.zeros(d.shape, cpu(), d.dtype) for d in self.provide_data + self.provide_label
        )

        def fill(place: int, seed: int) -> int:
            random = Random(seed)  # its own, so that the order of the threads changes nothing
            pixels, label[place], identity = self._sample(self._numbers[rows[place]], random)
            data[place][_extent(pixels)] = like(data._values, self._normalized(pixels, random))
            return identity

        seeds = [self._random.getrandbits(64) for _ in rows]
        self._threads.start(fill, range(len(rows)), seeds)
        return DataBatch([data], [label], pad, np.array(self._threads.results(), np.uint64))


def _extent(pixels: Array) -> tuple[slice, ...]:
    """Returns the part of a sample that a picture fills. A smaller picture goes at the top left."""
    return tuple(map(slice, pixels.shape))


class ImageRecordIter(_RecordIter):
    """Pictures with their classes, from the RecordIO file `path_imgrec`. The keywords are MXNet's:
    those of `_RecordIter`, the fields of `Recipe`, `mean_r`, `std_r` and the like, and `scale`."""

    _RECIPE = Recipe
    _LEVELS = _NORMALIZATION | {"max_random_contrast": 0.0, "max_random_illumination": 0.0}

    def __init__(
        self, *, label_width: int = 1, label_name: str = "softmax_label", **settings: Any
    ) -> None:
        self._label_width = label_width
        super().__init__(**settings)
        self.provide_label = [described_labels(label_name, self.batch_size, label_width)]

    def _augmented(self, pixels: Array, label: Any, size: Size, random: Random) -> tuple[Any, Any]:
        return self._recipe.apply(pixels, size, random), checked_label(label, self._label_width)


class ImageDetRecordIter(_RecordIter):
    """Pictures with their objects, augmented by the fields of `DetectionRecipe`.

    A label is the picture's channels, height and width, the length of the rest, its header and
    its objects, and then `label_pad_value` up to the longest in the file or `label_pad_width`.
    """

    _RECIPE = DetectionRecipe

    def __init__(
        self,
        *,
        label_width: int = -1,
        label_pad_width: int = 0,
        label_pad_value: float = -1,
        label_name: str = "label",
        aug_seq: str = "det_aug_default",
        **settings: Any,
    ) -> None:
        require_known([aug_seq], ["det_aug_default"], "aug_seq")
        self._filler, self._padded_width = label_pad_value, 0
        super().__init__(**settings)
        for number in range(len(self._file)):  # of all parts, so that the workers agree
            label = self._file[number][0].label
            with self._blaming(number):
                objects.parse(checked_label(label, label_width) if label_width > 0 else label)
                if 0 < label_pad_width < len(label):
                    raise Error(f"it has {len(label)} labels; label_pad_width is {label_pad_width}")
            self._padded_width = max(self._padded_width, len(label), label_pad_width)
        self.provide_label = [DataDesc(label_name, (self.batch_size, 4 + self._padded_width))]

    def _augmented(self, pixels: Array, label: Any, size: Size, random: Random) -> tuple[Any, Any]:
        header, found = objects.parse(label)
        pixels, found = self._recipe.apply(pixels, found, size, random)
        (height, width, channels), length = pixels.shape, header.size + found.size
        filler = np.full(max(self._padded_width - length, 0), self._filler)
        return pixels, np.r_[channels, height, width, length, header, found.ravel(), filler]


def ImageRecordUInt8Iter(**settings: Any) -> ImageRecordIter:
    return ImageRecordIter(**settings, dtype="uint8")
