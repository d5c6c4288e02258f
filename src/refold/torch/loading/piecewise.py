"""Eager operators that decode a stored weight a piece at a time, and only the pieces they need.

`generate` runs on these, and so does a model that has not been prepared.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from refold.ir.types import power_of_two
from refold.torch.loading.storage import Storage

aten = torch.ops.aten

PANEL = 2**21  # weights that are decoded at once


@dataclass(frozen=True)
class Rows:
    """A stored weight, to be read by places on the first axis that it is stored with."""

    place: Storage
    device: torch.device
    shown: Callable[[torch.Tensor], torch.Tensor]  # casts some rows, and perhaps transposes them
    is_transposed: bool  # on its last two axes

    def __getitem__(self, numbers: range | Sequence[int]) -> torch.Tensor:
        return self.shown(self.place.rows(numbers, self.device))

    def panels(self) -> Iterator[range]:
        count, *rest = self.place.shape
        size = max(PANEL // math.prod(rest), 1)
        return (range(start, min(start + size, count)) for start in range(0, count, size))


def _product(x: torch.Tensor, weight: Rows) -> torch.Tensor:
    if weight.is_transposed:
        return torch.cat([torch.mm(x, weight[rows]) for rows in weight.panels()], 1)
    terms = (torch.mm(x[:, rows.start : rows.stop], weight[rows]) for rows in weight.panels())
    return sum(terms, torch.zeros(())).to(x.dtype)


def _product_plus(bias: torch.Tensor, x: torch.Tensor, weight: Rows, **factors: float) -> Any:
    return NotImplemented if factors else _product(x, weight).add_(bias)


def _grouped_product(x: torch.Tensor, weight: Rows, ends: Any = None, *rest: Any) -> Any:
    if x.ndim != 2 or len(weight.place.shape) != 3 or ends is None or any(rest):
        return NotImplemented
    y, start = x.new_zeros(len(x), weight.place.shape[1 if weight.is_transposed else 2]), 0
    for number, stop in enumerate(ends.tolist()):
        if start < stop:
            y[start:stop] = torch.mm(x[start:stop], weight[range(number, number + 1)][0])
        start = stop
    return y


def _look_up(weight: Rows, numbers: torch.Tensor, *_: Any) -> Any:
    count, *rest = weight.place.shape
    has_moved = weight.is_transposed and len(rest) == 1
    if has_moved or numbers.dtype not in (torch.int32, torch.int64) or not numbers.numel():
        return NotImplemented
    distinct, places = torch.unique(numbers, return_inverse=True)
    if distinct[0] < 0:  # an index may count from the end, and an embedding may not
        return NotImplemented
    if distinct[-1] >= count:
        raise IndexError(f"index {int(distinct[-1])} is out of range for {weight.place}")
    wanted = distinct.tolist()
    wanted += wanted[:1] * (power_of_two(len(wanted)) - len(wanted))  # so that few kernels serve
    return weight[wanted][places]


def _index(weight: Rows, indices: Sequence[torch.Tensor]) -> Any:
    return _look_up(weight, *indices) if len(indices) == 1 else NotImplemented


# With the position of the weight. A function may return NotImplemented, to have it decoded whole.
OPERATORS: dict[Any, tuple[int, Callable[..., Any]]] = {
    aten.mm.default: (1, _product),
    aten.addmm.default: (2, _product_plus),
    aten._grouped_mm.default: (1, _grouped_product),
    aten.embedding.default: (0, _look_up),
    aten.index.Tensor: (0, _index),
}
