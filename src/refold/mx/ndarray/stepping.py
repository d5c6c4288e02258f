"""Applies an optimizer's update to arrays."""

from collections.abc import Sequence

import numpy as np

from refold.errors import Error
from refold.mx.imperative.evaluation import update_in_place
from refold.mx.ndarray.lazy import LazyUpdate, stored_rows
from refold.mx.ndarray.ndarray import NDArray
from refold.train.updates import Update


def require_shapes(what: str, update: Update, grad: NDArray, states: Sequence[NDArray]) -> None:
    for type, array in zip((update.weight, *update.states), (grad, *states), strict=True):
        if array.shape != type.shape:
            raise Error(f"{what} has shape {update.weight.shape}, not {array.shape}")


def take_step(
    update: Update,
    weight: NDArray,
    grad: NDArray,
    states: Sequence[NDArray],
    values: Sequence[float],
    lazy: bool,
) -> None:
    """Changes the weight and its states in place. A `lazy` step passes over the rows that a
    row-sparse gradient lacks."""
    host_numbers = np.array(values, update.numbers.dtype)
    if lazy and grad._is_row_sparse:
        update = LazyUpdate(**vars(update))
        host_numbers = np.concatenate([host_numbers, stored_rows(grad)], dtype=host_numbers.dtype)
    numbers = NDArray._holding(host_numbers, weight.context)
    given = [weight, grad.astype(weight.dtype, copy=False), *states, numbers]
    update_in_place(update, [array._tracked for array in given])
