"""Numbering words."""

from collections import Counter
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from refold.mx.compat.exceptions import FailedCheck, InvalidValue


class Vocabulary:
    """Maps words to numbers and back. Number 0 is any unknown word. The reserved words follow, and
    then the counter's, the most frequent first: at most `most_freq_count`, and none that is rarer
    than `min_freq`."""

    def __init__(
        self,
        counter: Counter[Any] | None = None,
        most_freq_count: int | None = None,
        min_freq: int = 1,
        unknown_token: Any = "<unk>",
        reserved_tokens: Sequence[Any] | None = None,
    ) -> None:
        special = [unknown_token, *(reserved_tokens or ())]
        if len(set(special)) < len(special):
            raise FailedCheck(f"the unknown and reserved tokens must all differ, unlike {special}")
        if min_freq < 1:
            raise FailedCheck(f"min_freq must be at least 1, not {min_freq}")
        if not isinstance(counts := Counter() if counter is None else counter, Counter):
            raise FailedCheck(
                f"counter must be a collections.Counter, not {type(counter).__name__}"
            )
        common = [
            word for word, count in counts.items() if count >= min_freq and word not in special
        ]
        common.sort(key=lambda word: (-counts[word], word))
        self.unknown_token = unknown_token
        self.reserved_tokens = None if reserved_tokens is None else list(reserved_tokens)
        self._number(special + common[:most_freq_count])

    def _number(self, words: Sequence[Any]) -> None:
        self.idx_to_token = list(words)
        self.token_to_idx = {word: number for number, word in enumerate(words)}

    def __len__(self) -> int:
        return len(self.idx_to_token)

    def to_indices(self, tokens: Any) -> Any:
        """Returns the number of a word, or a list of numbers for a list of words."""
        if isinstance(tokens, list):
            return [self.token_to_idx.get(word, 0) for word in tokens]
        return self.token_to_idx.get(tokens, 0)

    def to_tokens(self, indices: Any) -> Any:
        """Returns the word with a number, or a list of words for a list of numbers."""
        if isinstance(indices, list):
            return list(map(self.to_tokens, indices))
        if not isinstance(indices, Integral) or not -len(self) <= int(indices) < len(self):
            raise InvalidValue(f"{indices!r} is not the number of any of the {len(self)} words")
        return self.idx_to_token[int(indices)]
