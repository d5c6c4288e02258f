"""An optimizer's step on only those rows that a row-sparse gradient has."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from refold.ir.dtypes import Array
from refold.ir.elementwise import select
from refold.ir.graph import Value
from refold.ir.types import TensorType
from refold.ir.views import reshape, slice_axis
from refold.mx.imperative.sparse_rows import looked_up
from refold.mx.ndarray.ndarray import NDArray
from refold.train.updates import Update


@dataclass(frozen=True, repr=False)
class LazyUpdate(Update):
    """An update whose numbers are followed by a flag for each row, which is 0 if the row stays as
    it is."""

    @property
    def numbers(self) -> TensorType:
        return TensorType((len(self.names) + self.weight.shape[0],), super().numbers.dtype)

    def apply(
        self, weight: Value, grad: Value, states: Sequence[Value], numbers: Value
    ) -> list[Value]:
        count = len(self.names)
        new = super().apply(weight, grad, states, slice_axis(numbers, 0, 0, count))
        flags = slice_axis(numbers, 0, count, numbers.size)
        changes = reshape(flags, (flags.size, *[1] * (weight.rank - 1))) > 0
        return [select(changes, x, old) for x, old in zip(new, [weight, *states], strict=True)]


def stored_rows(gradient: NDArray) -> Array:
    """Returns whether MXNet would store each row of a row-sparse gradient."""
    flags = np.any(gradient._values, axis=tuple(range(1, gradient.ndim)))
    flags[looked_up(gradient._storage)] = True
    return np.asarray(flags)
