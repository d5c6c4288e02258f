"""Reading batches, ahead of their use if there are workers.

GluonCV subclasses `DataLoader` and `_MultiWorkerIter`, so their private names are MXNet's.
"""

from __future__ import annotations

import multiprocessing
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.pool import ThreadPool
from multiprocessing.util import Finalize
from typing import Any, Self

import numpy as np

from refold import system
from refold.errors import Error
from refold.mx import random as mx_random
from refold.mx.compat.exceptions import InvalidValue
from refold.mx.context import Context, cpu, cpu_pinned
from refold.mx.gluon.data.batchify import stacked
from refold.mx.gluon.data.sampler import BatchSampler, RandomSampler, SequentialSampler
from refold.mx.gluon.data.workers import ProcessPool
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.util import is_np_array, is_np_default_dtype, is_np_shape, set_np

Batchify = Callable[[list[Any]], Any]


def default_batchify_fn(data: Sequence[Any]) -> Any:
    """Stacks the samples. Tuples give a list, with a batch of each part."""
    return stacked(data, tuple)


default_mp_batchify_fn = default_batchify_fn  # a batch needs no special memory to leave a worker


def _as_in_context(data: Any, ctx: Context) -> Any:
    if isinstance(data, list | tuple):
        return [_as_in_context(part, ctx) for part in data]
    return data.as_in_context(ctx) if isinstance(data, NDArray) else data


def _adopt(conventions: tuple[bool, bool, bool]) -> None:
    """Gives a worker thread the choices that `set_np` has made for its loader's thread."""
    shape, array, dtype = conventions
    set_np(shape or array, array, dtype)


def _thread_worker_fn(samples: Sequence[int], batchify_fn: Batchify, dataset: Any) -> Any:
    return batchify_fn([dataset[index] for index in samples])


def _read_in_process(dataset: Any, batchify_fn: Batchify, samples: Sequence[int], seed: int) -> Any:
    """Reads one batch in a worker process. Each batch has a seed, so workers neither repeat each
    other nor depend on their timing."""
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    mx_random.seed(seed + 1)  # it is a generator of the same kind as `random`
    with cpu():  # a forked process cannot use its parent's GPU
        return _thread_worker_fn(samples, batchify_fn, dataset)


class _MultiWorkerIter:
    """Iterates over batches that workers read ahead. It makes one pass, in order. Without a
    `dataset`, the jobs of `worker_pool` give pickled batches."""

    def __init__(
        self,
        worker_pool: Any,
        batchify_fn: Batchify,
        batch_sampler: Any,
        pin_memory: bool = False,
        pin_device_id: int = 0,
        worker_fn: Callable[..., Any] = _thread_worker_fn,
        prefetch: int = 0,
        dataset: Any = None,
        data_loader: DataLoader | None = None,
        timeout: float | None = 120,
    ) -> None:
        self._worker_pool, self._worker_fn, self._timeout = worker_pool, worker_fn, timeout
        self._dataset, self._batchify_fn = dataset, batchify_fn
        self._batch_sampler, self._iter = batch_sampler, iter(batch_sampler)
        self._pin_memory, self._pin_device_id = pin_memory, pin_device_id
        self._data_loader = data_loader  # whose workers end with it
        self._data_buffer: dict[int, Any] = {}
        self._sent_idx = self._rcvd_idx = 0
        for _ in range(prefetch):
            self._push_next()

    def _job(self, samples: Sequence[int]) -> tuple[Any, ...]:
        return samples, self._batchify_fn, self._dataset

    def _push_next(self) -> None:
        if (samples := next(self._iter, None)) is not None:
            job = self._worker_pool.apply_async(self._worker_fn, self._job(samples))
            self._data_buffer[self._sent_idx] = job
            self._sent_idx += 1

    def __next__(self) -> Any:
        self._push_next()
        if not self._data_buffer:
            raise StopIteration
        job = self._data_buffer.pop(self._rcvd_idx)
        self._rcvd_idx += 1
        try:
            batch = job.get(self._timeout)
        except multiprocessing.TimeoutError:
            raise Error(
                f"the DataLoader's workers gave no batch in {self._timeout} seconds; "
                "if reading one is that slow, pass a longer timeout"
            ) from None
        except StopIteration as error:  # which would end the pass in silence
            raise Error("reading a batch raised StopIteration") from error
        batch = pickle.loads(batch) if self._dataset is None else batch
        return _as_in_context(batch, cpu_pinned(self._pin_device_id)) if self._pin_memory else batch

    next = __next__

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._batch_sampler)


class _ProcessIter(_MultiWorkerIter):
    """Reads batches in worker processes, which were given the data set when they started."""

    def _job(self, samples: Sequence[int]) -> tuple[Any, ...]:
        high, low = mx_random.next_key()
        return samples, high << 32 | low


class DataLoader:
    """The batches of a data set. `num_workers` processes, or threads with `thread_pool`, read
    `prefetch` batches ahead. With `auto_reload` they begin each pass before it is asked for.
    `try_nopython` has no effect."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        shuffle: bool = False,
        sampler: Any = None,
        last_batch: str | None = None,
        batch_sampler: Any = None,
        batchify_fn: Batchify | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        pin_device_id: int = 0,
        prefetch: int | None = None,
        thread_pool: bool = False,
        timeout: float = 120,
        auto_reload: bool = False,
        try_nopython: bool | None = None,
    ) -> None:
        if timeout <= 0:
            raise InvalidValue(f"timeout must be above 0, not {timeout}")
        if batch_sampler is None:
            batch_sampler = _batches(dataset, batch_size, shuffle, sampler, last_batch)
        elif shuffle or any(given is not None for given in (batch_size, sampler, last_batch)):
            raise InvalidValue(
                "a batch_sampler decides batch_size, shuffle, sampler and last_batch: omit them"
            )
        self._dataset, self._batch_sampler = dataset, batch_sampler
        self._batchify_fn = default_batchify_fn if batchify_fn is None else batchify_fn
        self._pin_memory, self._pin_device_id = pin_memory, pin_device_id
        self._num_workers, self._thread_pool = (
            max(num_workers, 0),
            thread_pool or not system.forks(),
        )
        self._prefetch = 2 * self._num_workers if prefetch is None else max(int(prefetch), 0)
        self._timeout, self.auto_reload = timeout, auto_reload
        self._worker_pool: Any = None
        self._iter: Iterator[Any] | None = None
        if self._num_workers:
            self._start_workers()
        if auto_reload:
            self.refresh()

    def _start_workers(self) -> None:
        """Starts the workers. A thread does each job, or waits for the process that does."""
        self._worker_fn: Callable[..., Any] = _thread_worker_fn
        conventions = is_np_shape(), is_np_array(), is_np_default_dtype()
        if not self._thread_pool:
            read = partial(_read_in_process, self._dataset, self._batchify_fn)
            self._worker_fn = workers = ProcessPool(read, self._num_workers)
            Finalize(self, workers.stop, exitpriority=0)  # unlike weakref's, not in a forked child
        self._worker_pool = ThreadPool(self._num_workers, _adopt, [conventions])
        Finalize(self, self._worker_pool.terminate, exitpriority=1)

    def _new_pass(self) -> Iterator[Any]:
        if not self._num_workers:
            return self._read_here()
        return (_MultiWorkerIter if self._thread_pool else _ProcessIter)(
            self._worker_pool,
            self._batchify_fn,
            self._batch_sampler,
            self._pin_memory,
            self._pin_device_id,
            self._worker_fn,
            self._prefetch,
            self._dataset,
            self,
            self._timeout,
        )

    def _read_here(self) -> Iterator[Any]:
        for samples in self._batch_sampler:
            batch = _thread_worker_fn(samples, self._batchify_fn, self._dataset)
            pinned = cpu_pinned(self._pin_device_id)
            yield _as_in_context(batch, pinned) if self._pin_memory else batch

    def refresh(self) -> None:
        """Begins the next pass now."""
        self._iter = self._new_pass()

    def clean(self) -> None:
        """Drops the pass that was begun."""
        self._iter = None

    def __iter__(self) -> Iterator[Any]:
        batches = self._new_pass() if self._iter is None else self._iter
        self._iter = self._new_pass() if self.auto_reload else None
        return batches

    def __len__(self) -> int:
        return len(self._batch_sampler)


DataLoaderV1 = DataLoader


def _batches(
    dataset: Any, batch_size: int | None, shuffle: bool, sampler: Any, last_batch: str | None
) -> BatchSampler:
    if batch_size is None:
        raise InvalidValue("a DataLoader needs a batch_size or a batch_sampler")
    if sampler is None:
        sampler = (RandomSampler if shuffle else SequentialSampler)(len(dataset))
    elif shuffle:
        raise InvalidValue("a sampler decides the order, so shuffle must be False")
    return BatchSampler(sampler, batch_size, last_batch or "keep")
