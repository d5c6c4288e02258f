"""`mx.contrib.text`: counting words, numbering them, and reading their vectors."""

from refold.mx.contrib.text import embedding, utils, vocab

__all__ = ["embedding", "utils", "vocab"]
