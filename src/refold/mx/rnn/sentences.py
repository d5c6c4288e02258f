"""Sentences as batches of equal length, for language models."""

import bisect
import logging
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from refold.errors import Error
from refold.mx.compat.messages import require_one_of
from refold.mx.io.batches import BatchIter, DataBatch, DataDesc
from refold.mx.ndarray.creation import array


def encode_sentences(
    sentences: Iterable[Iterable[str]],
    vocab: dict[str, int] | None = None,
    invalid_label: int = -1,
    invalid_key: str = "\n",
    start_label: int = 0,
    unknown_token: str | None = None,
) -> tuple[list[list[int]], dict[str, int]]:
    """Numbers the words. A word that a given `vocab` lacks becomes `unknown_token`."""
    known = {invalid_key: invalid_label} if vocab is None else vocab
    taken = set(known.values())
    fresh = (number for number in range(start_label, 2**62) if number not in taken)

    def code(word: str) -> int:
        if word not in known and vocab is not None:
            if not unknown_token:
                raise Error(f"the vocabulary has no word {word!r}; give an unknown_token")
            word = unknown_token
        if word not in known:
            known[word] = next(fresh)
        return known[word]

    return [list(map(code, sentence)) for sentence in sentences], known


class BucketSentenceIter(BatchIter):
    """Pads each sentence to the shortest bucket that holds it. Its label is the next word.

    By default there is a bucket for each length that can fill a batch. `layout` is "NT" or "TN".
    """

    def __init__(
        self,
        sentences: Sequence[Sequence[int]],
        batch_size: int,
        buckets: Sequence[int] | None = None,
        invalid_label: int = -1,
        data_name: str = "data",
        label_name: str = "softmax_label",
        dtype: Any = "float32",
        layout: str = "NT",
    ) -> None:
        super().__init__(batch_size)
        require_one_of(layout, ("NT", "TN"), "layout", Error)
        lengths = Counter(map(len, sentences))
        sizes = sorted(buckets or [n for n, count in lengths.items() if n and count >= batch_size])
        rows: dict[int, list[list[int]]] = {size: [] for size in sizes}
        for sentence in sentences:
            if (place := bisect.bisect_left(sizes, len(sentence))) < len(sizes):
                padding = [invalid_label] * (sizes[place] - len(sentence))
                rows[sizes[place]].append([*sentence, *padding])
        self.buckets = [size for size in rows if rows[size]]
        if not self.buckets:
            raise Error(f"none of the {len(sentences)} sentences falls in a bucket")
        self.data = [np.array(rows[size], dtype) for size in self.buckets]
        if dropped := len(sentences) - sum(map(len, self.data)):
            logging.warning("%d sentences are longer than every bucket, and left out", dropped)
        self.invalid_label, self.dtype, self.layout = invalid_label, dtype, layout
        self.data_name, self.label_name = data_name, label_name
        self.default_bucket_key = self.buckets[-1]
        self.provide_data, self.provide_label = self._provided(self.default_bucket_key)
        self.idx = [
            (bucket, start)
            for bucket, table in enumerate(self.data)
            for start in range(0, len(table) - batch_size + 1, batch_size)
        ]
        self.reset()

    def _provided(self, length: int) -> list[list[DataDesc]]:
        shape = (self.batch_size, length) if self.layout == "NT" else (length, self.batch_size)
        return [[DataDesc(n, shape, layout=self.layout)] for n in (self.data_name, self.label_name)]

    def reset(self) -> None:
        random.shuffle(self.idx)
        for table in self.data:
            np.random.shuffle(table)
        self._coming = iter(self.idx)

    def _fetch(self) -> DataBatch | None:
        if (place := next(self._coming, None)) is None:
            return None
        bucket, start = place
        words = self.data[bucket][start : start + self.batch_size]
        following = np.pad(words[:, 1:], ((0, 0), (0, 1)), constant_values=self.invalid_label)
        data, label = (
            array(x if self.layout == "NT" else x.T, dtype=self.dtype) for x in (words, following)
        )
        key = self.buckets[bucket]
        return DataBatch([data], [label], 0, None, key, *self._provided(key))
