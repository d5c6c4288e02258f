"""Vectors of words, from text files that are already here: a word and its numbers on each line."""

import io
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import FLOAT32, Array
from refold.mx.base import data_dir
from refold.mx.compat.exceptions import FailedCheck, InvalidValue, UnknownKey
from refold.mx.contrib.text.vocab import Vocabulary
from refold.mx.formats.files import FileName, as_path, reading
from refold.mx.ndarray.conversion import as_chosen
from refold.mx.ndarray.creation import array, zeros
from refold.mx.ndarray.ndarray import NDArray


class _TokenEmbedding(Vocabulary):
    """A vocabulary whose `idx_to_vec` has a row for each word."""

    idx_to_vec: NDArray

    @property
    def vec_len(self) -> int:
        return self.idx_to_vec.shape[1]

    def _take_words_of(self, vocabulary: Vocabulary, sources: Sequence["_TokenEmbedding"]) -> None:
        if not isinstance(vocabulary, Vocabulary):
            raise FailedCheck(f"vocabulary must be a Vocabulary, not {type(vocabulary).__name__}")
        parts = [source.get_vecs_by_tokens(vocabulary.idx_to_token) for source in sources]
        self.idx_to_vec = NDArray._call("concat", *parts, dim=1)
        self.unknown_token, self.reserved_tokens = (
            vocabulary.unknown_token,
            vocabulary.reserved_tokens,
        )
        self._number(vocabulary.idx_to_token)

    def get_vecs_by_tokens(self, tokens: Any, lower_case_backup: bool = False) -> Any:
        """Returns the vectors of one word or a list of words. With `lower_case_backup`, an unknown
        word is tried again in lower case."""
        if not isinstance(tokens, list):
            return self.get_vecs_by_tokens([tokens], lower_case_backup)[0]
        if lower_case_backup:
            tokens = [word if word in self.token_to_idx else word.lower() for word in tokens]
        return as_chosen(array(np.asarray(self.idx_to_vec)[self.to_indices(tokens)]))

    def update_token_vectors(self, tokens: Any, new_vectors: NDArray) -> None:
        words = tokens if isinstance(tokens, list) else [tokens]
        shape = (len(words), self.vec_len)
        if (
            not isinstance(new_vectors, NDArray)
            or np.atleast_2d(new_vectors._values).shape != shape
        ):
            raise FailedCheck(f"new_vectors must be an NDArray of shape {shape}")
        if unknown := [word for word in words if word not in self.token_to_idx]:
            raise InvalidValue(
                f"{unknown[0]!r} has no vector; that of all unknown words is {self.unknown_token!r}"
            )
        self.idx_to_vec[self.to_indices(words)] = new_vectors.reshape(shape)


def _read(path: FileName, separator: str, encoding: str) -> dict[str, Array]:
    vectors: dict[str, Array] = {}
    width = 0
    with reading(path) as file, io.TextIOWrapper(file, encoding, newline="\n") as lines:
        for number, line in enumerate(lines, 1):
            word, *cells = line.rstrip().split(separator)
            if not line.strip() or (number == 1 and len(cells) == 1):  # fastText's count and width
                continue
            if not cells or len(cells) != (width := width or len(cells)):
                raise FailedCheck(f"line {number} has {len(cells)} numbers, not {width or 'some'}")
            if word in vectors:
                warnings.warn(
                    f"line {number} of {path} repeats {word!r}, and is skipped", stacklevel=3
                )
                continue
            try:
                vectors[word] = np.array(cells, FLOAT32)
            except ValueError:
                raise Error(f"line {number} has more than numbers after its word") from None
        if not vectors:
            raise Error("it holds no vector")
    return vectors


class CustomEmbedding(_TokenEmbedding):
    """Word vectors from any file. With a `vocabulary`, only its words are kept."""

    def __init__(
        self,
        pretrained_file_path: FileName,
        elem_delim: str = " ",
        encoding: str = "utf8",
        init_unknown_vec: Callable[..., Any] = zeros,
        vocabulary: Vocabulary | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        vectors = _read(as_path(pretrained_file_path).expanduser(), elem_delim, encoding)
        unknown = np.asarray(init_unknown_vec(shape=next(iter(vectors.values())).shape))
        self._number(list(dict.fromkeys([*self.idx_to_token, *vectors])))
        self.idx_to_vec = as_chosen(
            array([vectors.get(word, unknown) for word in self.idx_to_token])
        )
        if vocabulary is not None:
            self._take_words_of(vocabulary, [self])


class _Published(CustomEmbedding):
    _usual_file: str

    def __init__(
        self,
        pretrained_file_name: str | None = None,
        embedding_root: FileName | None = None,
        init_unknown_vec: Callable[..., Any] = zeros,
        vocabulary: Vocabulary | None = None,
        **kwargs: Any,
    ) -> None:
        root = Path(data_dir(), "embeddings") if embedding_root is None else as_path(embedding_root)
        path = root / type(self).__name__.lower() / (pretrained_file_name or self._usual_file)
        if not path.expanduser().is_file():
            raise Error(f"there is no {path}. Refold downloads no vectors: put the file there")
        super().__init__(path, " ", "utf8", init_unknown_vec, vocabulary, **kwargs)


class GloVe(_Published):
    _usual_file = "glove.840B.300d.txt"


class FastText(_Published):
    _usual_file = "wiki.simple.vec"


class CompositeEmbedding(_TokenEmbedding):
    """Each word of `vocabulary` with its vectors from several embeddings, end to end."""

    def __init__(self, vocabulary: Vocabulary, token_embeddings: Any) -> None:
        sources = token_embeddings if isinstance(token_embeddings, list) else [token_embeddings]
        self._take_words_of(vocabulary, sources)


def create(embedding_name: str, **kwargs: Any) -> _TokenEmbedding:
    kinds = {"glove": GloVe, "fasttext": FastText}
    if embedding_name.lower() not in kinds:
        raise UnknownKey(f"an embedding is {' or '.join(kinds)}, not {embedding_name!r}")
    return kinds[embedding_name.lower()](**kwargs)
