"""Where a weight lies, and how it is decoded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from refold.errors import Error
from refold.ir.dtypes import UINT8
from refold.ir.types import TensorType, TypeMismatch, replaced
from refold.support.placeholders import File, HostMemory, Piece, Pieces, placeholder
from refold.torch import internals
from refold.torch.decoding import FLOATS, decode, decoded_shape, resident


@dataclass(frozen=True, eq=False)
class Part:
    """An array in files: a weight, or its codes or its scales."""

    type: TensorType
    pieces: Pieces

    @classmethod
    def at(cls, file: File | HostMemory, offset: int, type: TensorType) -> Part:
        return cls(type, Pieces([Piece(file, offset, type.nbytes)]))

    def reshaped(self, shape: Sequence[int]) -> Part:
        return Part(TensorType(tuple(shape), self.type.dtype), self.pieces)

    @cached_property
    def tensor(self) -> torch.Tensor:
        """Its placeholder. It is a parameter, so that a recording treats it as a weight."""
        with internals.ordinary_dispatch():
            data = torch.from_numpy(placeholder(self.pieces)).view(self._dtype)
            return torch.nn.Parameter(data.view(self.type.shape), requires_grad=False)

    def read(self) -> torch.Tensor:
        data = torch.empty(self.type.shape, dtype=self._dtype, device="cpu")
        self.pieces.read(0, data.view(-1).view(torch.uint8).numpy())
        return data

    @property
    def _dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.type.dtype.name)
        return dtype


def _joined(parts: Sequence[Part], axis: int) -> Part:
    """Concatenates arrays by listing their pieces in turn, and reads nothing."""
    first = parts[0].type
    count, pieces = math.prod(first.shape[:axis]), list[Piece]()
    for number in range(count):
        for part in parts:
            size = part.type.nbytes // count
            pieces += part.pieces.within(number * size, size)
    shape = replaced(first.shape, axis, sum(part.type.shape[axis] for part in parts))
    return Part(TensorType(shape, first.dtype), Pieces(pieces))


@dataclass(frozen=True, eq=False)
class Storage:
    """The arrays that hold one weight."""

    name: str  # in its file
    format: str
    parts: tuple[Part, ...]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        try:
            return decoded_shape(self.format, tuple(part.type for part in self.parts))
        except TypeMismatch as error:
            raise Error(f"{self} is malformed: {error}") from None

    @property
    def is_quantised(self) -> bool:
        return self.format != FLOATS

    def __str__(self) -> str:
        first = self.parts[0]
        kind = self.format if self.is_quantised else first.type.dtype.name
        return f"{self.name} ({kind}, in {first.pieces.pieces[0].file.path})"

    def values(self, device: torch.device) -> torch.Tensor:
        return decode([part.tensor for part in self.parts], self.format, device)  # type: ignore[no-any-return]

    def rows(self, numbers: range | Sequence[int], device: torch.device) -> torch.Tensor:
        """Reads and decodes only these places of the first axis."""

        def taken(part: torch.Tensor) -> torch.Tensor:
            if len(part) < self.shape[0]:  # scales that blocks of rows share
                return resident(part)[torch.tensor(numbers) // (self.shape[0] // len(part))]
            if isinstance(numbers, range):
                return part[numbers.start : numbers.stop]
            return torch.stack([resident(part[number]) for number in numbers])

        return decode([taken(part.tensor) for part in self.parts], self.format, device)  # type: ignore[no-any-return]


def combined(storages: Sequence[Storage], axis: int, stacks: bool) -> Storage | None:
    """Stacks or concatenates weights where they lie, if they are alike and no row is cut."""
    first = storages[0]
    kinds = {(x.format, *[part.type for part in x.parts]) for x in storages}
    if len(kinds) > 1 or not 0 <= axis < len(first.shape) - 1:
        return None

    def placed(part: Part) -> Part:
        shape = part.type.shape
        return part.reshaped((*shape[:axis], 1, *shape[axis:])) if stacks else part

    columns = zip(*[x.parts for x in storages], strict=True)
    parts = [_joined([placed(part) for part in column], axis) for column in columns]
    return Storage(first.name, first.format, tuple(parts))


def bytes_at(file: File, offset: int, shape: Sequence[int]) -> Part:
    return Part.at(file, offset, TensorType(tuple(map(int, shape)), UINT8))
