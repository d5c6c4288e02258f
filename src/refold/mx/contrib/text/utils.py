"""Counting words."""

import re
from collections import Counter


def count_tokens_from_str(
    source_str: str,
    token_delim: str = " ",
    seq_delim: str = "\n",
    to_lower: bool = False,
    counter_to_update: Counter[str] | None = None,
) -> Counter[str]:
    """Counts the words of a text. Both delimiters are regular expressions."""
    counts: Counter[str] = Counter() if counter_to_update is None else counter_to_update
    words = re.split(f"{token_delim}|{seq_delim}", source_str)
    counts.update(word.lower() if to_lower else word for word in words if word)
    return counts
