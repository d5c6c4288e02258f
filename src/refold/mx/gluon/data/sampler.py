"""The orders in which samples are read."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from refold.mx.compat.exceptions import FailedCheck, InvalidValue
from refold.mx.compat.messages import require_one_of

_ENDINGS = ("keep", "discard", "rollover")


class Sampler:
    """A subclass writes `__iter__`, which gives indices, and `__len__`."""

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError


class ListedSampler(Sampler):
    """The same indices in every pass."""

    def __init__(self, indices: Sequence[int]) -> None:
        self._indices = indices

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)


class SequentialSampler(ListedSampler):
    def __init__(self, length: int, start: int = 0) -> None:
        super().__init__(range(start, start + length))


class FilterSampler(ListedSampler):
    """The samples for which `fn` is true. It reads them all once, when it is made."""

    def __init__(self, fn: Callable[[Any], Any], dataset: Any) -> None:
        super().__init__([index for index in range(len(dataset)) if fn(dataset[index])])


class IntervalSampler(ListedSampler):
    """Every `interval`-th index from 0. With `rollover`, then those from 1, from 2, and so on."""

    def __init__(self, length: int, interval: int, rollover: bool = True) -> None:
        if not 1 <= interval <= length:
            raise FailedCheck(f"interval must be from 1 to the length, {length}, not {interval}")
        starts = range(interval if rollover else 1)
        super().__init__([index for start in starts for index in range(start, length, interval)])


class RandomSampler(Sampler):
    """A new order for each pass. `numpy.random.seed` gives the orders that it does in MXNet."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __iter__(self) -> Iterator[int]:
        order: list[int] = np.random.permutation(self._length).tolist()
        return iter(order)

    def __len__(self) -> int:
        return self._length


class BatchSampler(Sampler):
    """Groups a sampler's indices into batches. Indices too few for a last batch are kept as a short
    one, discarded, or rolled over to begin the next pass."""

    def __init__(self, sampler: Any, batch_size: int, last_batch: str = "keep") -> None:
        require_one_of(last_batch, _ENDINGS, "last_batch", InvalidValue)
        if batch_size < 1:
            raise InvalidValue(f"batch_size must be at least 1, not {batch_size}")
        self._sampler, self._batch_size, self._last_batch = sampler, batch_size, last_batch
        self._carried: list[int] = []

    def __iter__(self) -> Iterator[list[int]]:
        batch, self._carried = self._carried, []
        for index in self._sampler:
            batch.append(index)
            if len(batch) == self._batch_size:
                yield batch
                batch = []
        if self._last_batch == "rollover":
            self._carried = batch
        elif self._last_batch == "keep" and batch:
            yield batch

    def __len__(self) -> int:
        full, rest = divmod(len(self._carried) + len(self._sampler), self._batch_size)
        return full + 1 if rest and self._last_batch == "keep" else full
