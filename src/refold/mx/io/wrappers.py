"""Iterators made of other iterators."""

from collections.abc import Mapping, Sequence
from typing import Any

from refold.errors import Error
from refold.mx.io.batches import BatchIter, DataBatch, DataDesc, DataIter, described
from refold.mx.io.threads import Threads

Renames = Sequence[Mapping[str, str]] | None


class ResizeIter(BatchIter):
    """Gives `size` batches an epoch, starting `data_iter` again whenever it ends."""

    def __init__(self, data_iter: DataIter, size: int, reset_internal: bool = True) -> None:
        super().__init__(getattr(data_iter, "batch_size", 0))
        self.data_iter, self.size, self.reset_internal, self.cur = (
            data_iter,
            size,
            reset_internal,
            0,
        )
        self.provide_data, self.provide_label = data_iter.provide_data, data_iter.provide_label
        self.default_bucket_key = getattr(data_iter, "default_bucket_key", None)

    def reset(self) -> None:
        self.cur = 0
        if self.reset_internal:
            self.data_iter.reset()

    def _fetch(self) -> DataBatch | None:
        if self.cur >= self.size:
            return None
        self.cur += 1
        if (batch := _next(self.data_iter)) is None:
            self.data_iter.reset()
        return batch or _next(self.data_iter)


def _next(source: DataIter) -> DataBatch | None:
    try:
        return source.next()
    except StopIteration:
        return None


class PrefetchingIter(BatchIter):
    """Joins the batches of one or more iterators, each of which works one batch ahead in a thread.
    An error in a thread is raised when its batch is due."""

    def __init__(
        self,
        iters: DataIter | Sequence[DataIter],
        rename_data: Renames = None,
        rename_label: Renames = None,
    ) -> None:
        self.iters = list(iters) if isinstance(iters, Sequence) else [iters]
        self.provide_data = _joined([source.provide_data for source in self.iters], rename_data)
        self.provide_label = _joined([source.provide_label for source in self.iters], rename_label)
        super().__init__(self.provide_data[0].shape[0])
        self._threads = Threads[DataBatch | None](len(self.iters))
        self._start()

    def _start(self) -> None:
        self._threads.start(_next, self.iters)

    def reset(self) -> None:
        self._threads.wait()
        for source in self.iters:
            source.reset()
        self._start()

    def _fetch(self) -> DataBatch | None:
        batches = [batch for batch in self._threads.results() if batch is not None]
        if not batches:
            return None
        if len(batches) != len(self.iters) or len({batch.pad for batch in batches}) > 1:
            raise Error("the iterators of a PrefetchingIter must have the same number of samples")
        self._start()
        data = [array for batch in batches for array in batch.data]
        label = [array for batch in batches for array in batch.label or ()]
        first = batches[0]
        return DataBatch(data, label, first.pad, first.index, getattr(first, "bucket_key", None))


def _joined(provided: Sequence[Any], renames: Renames) -> list[DataDesc]:
    return [
        DataDesc(names.get(desc.name, desc.name), desc.shape, desc.dtype, desc.layout)
        for descs, names in zip(provided, renames or [{}] * len(provided), strict=True)
        for desc in described(descs)
    ]
