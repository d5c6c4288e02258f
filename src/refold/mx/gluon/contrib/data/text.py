"""The WikiText corpora, from files that are already here."""

from collections import Counter
from typing import Any

from refold.ir.dtypes import INT32
from refold.mx.compat.exceptions import InvalidValue
from refold.mx.compat.messages import require_one_of
from refold.mx.contrib.text.utils import count_tokens_from_str
from refold.mx.contrib.text.vocab import Vocabulary
from refold.mx.formats.files import FileName
from refold.mx.gluon.data.public import PublicDataset
from refold.mx.ndarray.creation import array

__all__ = ["WikiText2", "WikiText103"]

_END = "<eos>"
_SEGMENTS = {"train": "train", "validation": "valid", "test": "test"}


class WikiText2(PublicDataset):
    """A sample is `seq_len` word numbers, and its label the words one further on. Without a
    `vocab`, the segment's own words make one."""

    _folder = "wikitext-2"
    frequencies: Counter[str]

    def __init__(
        self,
        root: FileName | None = None,
        segment: str = "train",
        vocab: Any = None,
        seq_len: int = 35,
    ) -> None:
        require_one_of(segment, _SEGMENTS, "segment", InvalidValue)
        if seq_len < 1:
            raise InvalidValue(f"seq_len must be at least 1, not {seq_len}")
        self._segment, self.vocabulary, self._seq_len = segment, vocab, seq_len
        super().__init__(root, None)

    def _get_data(self) -> None:
        name = f"{self._folder}/wiki.{_SEGMENTS[self._segment]}.tokens"
        text = self._content(name, f"{self._folder}-v1.zip").decode()
        self.frequencies = count_tokens_from_str(text)
        if self.vocabulary is None:
            self.vocabulary = Vocabulary(self.frequencies, reserved_tokens=[_END])
        lines = filter(None, map(str.split, text.splitlines()))
        words = self.vocabulary.to_indices([word for line in lines for word in (*line, _END)])
        rows = (len(words) - 1) // self._seq_len
        if rows < 1:
            raise InvalidValue(f"{name} has {len(words)} words, too few for one sample")
        self._data, self._label = (
            array(words[start : start + rows * self._seq_len], dtype=INT32).reshape((rows, -1))
            for start in (0, 1)
        )


class WikiText103(WikiText2):
    _folder = "wikitext-103"
