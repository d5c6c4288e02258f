"""Batches, their descriptions, and the protocol of the iterators that give them."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from refold.errors import Error
from refold.mx.compat.dtypes import as_shape


class DataDesc(namedtuple("DataDesc", ["name", "shape"])):
    """A `(name, shape)` pair that also has a `dtype` and a `layout`, whose N marks the batch."""

    dtype: Any
    layout: str | None

    def __new__(
        cls, name: str, shape: Any, dtype: Any = np.float32, layout: str | None = "NCHW"
    ) -> Self:
        self = super().__new__(cls, name, shape)
        self.dtype, self.layout = dtype, layout
        return self

    def __repr__(self) -> str:
        return f"DataDesc[{self.name},{self.shape},{self.dtype},{self.layout}]"

    @staticmethod
    def get_batch_axis(layout: str | None) -> int:
        return 0 if layout is None else layout.find("N")

    @staticmethod
    def get_list(shapes: Iterable[Any], types: Iterable[Any] | None) -> list[DataDesc]:
        """Makes descriptions from lists of `(name, shape)` and of `(name, dtype)`."""
        dtypes = dict(types or ())
        return [DataDesc(name, shape, dtypes.get(name, np.float32)) for name, shape in shapes]


def described(shapes: Any) -> list[DataDesc]:
    """Makes a list of `DataDesc` from descriptions, `(name, shape)` pairs or a dict."""
    descs = []
    for given in shapes.items() if isinstance(shapes, Mapping) else shapes or ():
        if not isinstance(given, tuple | list) or len(given) < 2 or not isinstance(given[0], str):
            raise Error(f"expected a list of (name, shape) pairs, but it holds {given!r}")
        desc = given if isinstance(given, DataDesc) else DataDesc(*given)
        shape = as_shape(desc.shape, f"the shape of {desc.name!r}")
        descs.append(DataDesc(desc.name, shape, desc.dtype, desc.layout))
    return descs


class DataBatch:
    """Lists of input and label arrays. The last `pad` samples only fill the batch."""

    def __init__(
        self,
        data: Sequence[Any] | None,
        label: Sequence[Any] | None = None,
        pad: int | None = None,
        index: Any = None,
        bucket_key: Any = None,
        provide_data: Any = None,
        provide_label: Any = None,
    ) -> None:
        for what, arrays in (("data", data), ("label", label)):
            if not isinstance(arrays, list | tuple | None):
                raise Error(f"the {what} of a batch is a list, not {type(arrays).__name__}")
        self.data: Any = data
        self.label: Any = label
        self.pad, self.index, self.bucket_key = pad, index, bucket_key
        self.provide_data, self.provide_label = provide_data, provide_label

    def __str__(self) -> str:
        data, label = ([a.shape for a in x] if x else None for x in (self.data, self.label))
        return f"{type(self).__name__}: data shapes: {data} label shapes: {label}"


class DataIter:
    """A subclass has `provide_data` and `provide_label`, and writes `reset` and either `next`, or
    `iter_next` with the `get` methods."""

    provide_data: Any
    provide_label: Any

    def __init__(self, batch_size: int = 0) -> None:
        self.batch_size = batch_size

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> DataBatch:
        return self.next()

    def reset(self) -> None:
        """Starts the next epoch."""

    def next(self) -> DataBatch:
        if not self.iter_next():
            raise StopIteration
        return DataBatch(self.getdata(), self.getlabel(), self.getpad(), self.getindex())

    def iter_next(self) -> bool | None:
        """Moves on one batch, and says whether there was one."""

    def getdata(self) -> Any:
        """Returns the data of the current batch."""

    def getlabel(self) -> Any: ...

    def getindex(self) -> Any: ...

    def getpad(self) -> Any: ...


class BatchIter(DataIter):
    """An iterator that makes a `DataBatch` at a time, and serves both protocols from them."""

    current_batch: DataBatch

    def _fetch(self) -> DataBatch | None:
        """Returns the next batch, or None from the end of an epoch until `reset`."""
        raise NotImplementedError

    def iter_next(self) -> bool:
        if (batch := self._fetch()) is not None:
            self.current_batch = batch
        return batch is not None

    def next(self) -> DataBatch:
        if not self.iter_next():
            raise StopIteration
        return self.current_batch

    def getdata(self) -> Any:
        return self.current_batch.data

    def getlabel(self) -> Any:
        return self.current_batch.label

    def getindex(self) -> Any:
        return self.current_batch.index

    def getpad(self) -> Any:
        return self.current_batch.pad
