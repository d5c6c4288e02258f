"""Takes the tensors out of any arguments or outputs, and puts others back."""

import io
import pickle
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch

_BY_REFERENCE = type | FunctionType | BuiltinFunctionType | MethodType | torch.nn.Module


class Tree(NamedTuple):
    """All of an object but its tensors. Trees that are equal stand for equal objects."""

    pickled: bytes
    references: tuple[Any, ...]

    def fill(self, tensors: Sequence[Any]) -> Any:
        return _Filler(self, tensors).load()


def flatten(whole: Any) -> tuple[Tree, list[torch.Tensor]]:
    """A tensor that occurs twice is listed once. Raises whatever pickling does."""
    flattener = _Flattener(file := io.BytesIO())
    flattener.dump(whole)
    return Tree(file.getvalue(), tuple(flattener.references)), flattener.tensors


class _Flattener(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # or which equal strings are one object would show
        self.tensors: list[torch.Tensor] = []
        self.references: list[Any] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, part: Any) -> int | None:
        if isinstance(part, torch.Tensor):
            if self._numbers.setdefault(id(part), len(self.tensors)) == len(self.tensors):
                self.tensors.append(part)
            return self._numbers[id(part)]
        if isinstance(part, _BY_REFERENCE):
            self.references.append(part)
            return -len(self.references)
        return None


class _Filler(pickle.Unpickler):
    def __init__(self, tree: Tree, tensors: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(tree.pickled))
        self._parts = [*tensors, *reversed(tree.references)]

    def persistent_load(self, number: int) -> Any:
        return self._parts[number]
