"""Batches of pictures from RecordIO files."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from refold.errors import Error
from refold.ir.types import Array
from refold.mx import recordio
from refold.mx.context import cpu
from refold.mx.dtypes import as_dtype, as_shape
from refold.mx.formats import recordio as records
from refold.mx.formats.files import FileName, reading
from refold.mx.io.batches import BatchIter, DataBatch, DataDesc
from refold.mx.io.order import Order, share
from refold.mx.messages import require_known
from refold.mx.ndarray import creation
from refold.mx.pictures import codecs
from refold.mx.pictures.geometry import like
from refold.mx.pictures.recipe import Recipe

_NORMALIZATION = {"scale": 1.0, "max_random_contrast": 0.0, "max_random_illumination": 0.0}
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
    """The labelled pictures of a file, still encoded, by number."""

    def __init__(self, path: FileName, index: FileName | None) -> None:
        self.path = path
        with reading(path) as file:
            self.offsets = [] if index else records.offsets(file)
        if index:
            self.offsets = list(recordio.read_index(index).values())

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, number: int) -> tuple[recordio.IRHeader, bytes]:
        with reading(self.path) as file:
            file.seek(self.offsets[number])
            if (record := records.read(file)) is None:
                raise Error(f"it ends before record {number}, which its index lists")
            return recordio.unpack(record)


def read_list(path: FileName) -> dict[int, tuple[Array, str]]:
    """The labels and the file name of each id, from the lines of a `.lst` file."""
    with reading(path) as file:
        try:
            lines = [line.strip().split("\t") for line in file.read().decode().splitlines()]
            rows = [row for row in lines if row != [""]]
            return {int(key): (np.array(labels, float), name) for key, *labels, name in rows}
        except ValueError:
            raise Error(
                "each line must be an id, labels and a file name, with tabs between"
            ) from None


def checked_shape(data_shape: Any) -> tuple[int, ...]:
    shape = as_shape(data_shape, "data_shape")
    if len(shape) != 3 or shape[0] not in (1, 3, 4):
        raise Error(f"data_shape is (channels, height, width) with 1, 3 or 4 channels, not {shape}")
    return shape


def checked_label(label: Any, width: int) -> Any:
    if np.size(label) != width:
        raise Error(f"it has {np.size(label)} labels, but label_width is {width}")
    return np.reshape(label, (width,) if width > 1 else ())


class ImageRecordIter(BatchIter):
    """Decodes, augments and normalises pictures, with red first. The other keywords are MXNet's:
    the fields of `Recipe`, then `mean_r`, `std_r` and the like, and `scale`."""

    def __init__(
        self,
        *,
        path_imgrec: FileName,
        data_shape: Any,
        batch_size: int,
        path_imgidx: FileName | None = None,
        path_imglist: FileName | None = None,
        label_width: int = 1,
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
        label_name: str = "softmax_label",
        **settings: Any,
    ) -> None:
        super().__init__(batch_size)
        steps = [field.name for field in dataclasses.fields(Recipe)]
        require_known(settings, [*steps, *_NORMALIZATION, *_TUNING], "ImageRecordIter setting")
        codecs.pillow()
        self._recipe = Recipe(**{name: settings[name] for name in steps if name in settings})
        self._levels = {name: settings.get(name, usual) for name, usual in _NORMALIZATION.items()}
        self._shape, self._label_width = checked_shape(data_shape), label_width
        self._file = RecordFile(path_imgrec, path_imgidx)
        self._listed = read_list(path_imglist) if path_imglist else None
        self._numbers = range(len(self._file))[share(len(self._file), part_index, num_parts)]
        self._order = Order(len(self._numbers), batch_size, "round" if round_batch else "pad")
        self._shuffler = np.random.default_rng(seed) if shuffle else None
        self._random = Random(seed if seed_aug is None else seed_aug)
        self._threads = ThreadPoolExecutor(max(preprocess_threads, 1))
        self._mean, self._std = (
            np.array(
                [self._levels[f"{kind}_{c}"] for c in "rgba"[: self._shape[0]]], np.float32
            ).reshape(-1, 1, 1)
            for kind in ("mean", "std")
        )
        if mean_img:
            self._mean = self._mean_image(mean_img)
        label_shape = (batch_size, label_width) if label_width > 1 else (batch_size,)
        self.provide_data = [DataDesc(data_name, (batch_size, *self._shape), as_dtype(dtype).type)]
        self.provide_label = [DataDesc(label_name, label_shape)]
        self.reset()

    def _mean_image(self, path: FileName) -> Array:
        """From the file, which is first made if there is none."""
        if not Path(path).exists():
            total = sum(self._sample(n, self._random)[0].astype(float) for n in self._numbers)
            creation.save(path, {"mean_img": creation.array(total / len(self._numbers))})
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
        """Its augmented pixels with channels first, its label and its id."""
        header, content = self._file[number]
        channels, height, width = self._shape
        try:
            if self._listed is not None and header.id not in self._listed:
                raise Error(f"path_imglist has no line for its id, {header.id}")
            label = header.label if self._listed is None else self._listed[header.id][0]
            pixels = self._recipe.apply(codecs.decode(content, channels), (width, height), random)
            return pixels.transpose(2, 0, 1), checked_label(label, self._label_width), header.id
        except Error as error:
            raise Error(f"record {number} of {self._file.path}: {error}") from None

    def _normalized(self, pixels: Array, random: Random) -> Array:
        contrast, light = (
            random.uniform(-1, 1) * self._levels[f"max_random_{kind}"]
            for kind in ("contrast", "illumination")
        )
        centred = (pixels - self._mean) * (1 + contrast) + light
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
            data[place] = like(data._values, self._normalized(pixels, random))
            return identity

        seeds = [self._random.getrandbits(64) for _ in rows]
        ids = list(self._threads.map(fill, range(len(rows)), seeds))
        return DataBatch([data], [label], pad, np.array(ids, np.uint64))
