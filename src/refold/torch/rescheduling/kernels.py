"""The few functions of our own that emitted graphs call. They are made of PyTorch's kernels.

With `overwrite`, the result takes the place of the first argument.
"""

from typing import Any

import torch
from torch import Tensor

from refold.torch.internals import retains_graph

aten = torch.ops.aten

MOST_SLICES, LEAST_SLICE = 32, 2**16  # the second in bytes


def draw_mask(x: Tensor, drop: float) -> Tensor:
    """Draws which elements dropout keeps, taking from the generator what eager dropout does."""
    if x.is_cpu:  # where the result, which is not wanted, would cost two more passes
        return torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - drop)
    return torch.native_dropout(x, drop, True)[1]


def apply_mask(x: Tensor, mask: Tensor, scale: float, overwrite: bool = False) -> Tensor:
    return torch.mul(x, mask, out=x if overwrite else None).mul_(scale)


def cross_entropy_gradient(
    log_probabilities: Tensor,
    upstream: Tensor,
    target: Tensor,
    class_weights: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
    overwrite: bool = False,
) -> Tensor:
    """Returns the logits' gradient. PyTorch's two kernels run on a few rows at a time."""
    result = log_probabilities if overwrite else torch.empty_like(log_probabilities)
    slices = min(MOST_SLICES, 1 + result.nbytes // LEAST_SLICE)
    step = max(-(-len(result) // slices), 1)
    for start in range(0, len(result), step):
        rows = slice(start, start + step)
        part, share = log_probabilities[rows], upstream[rows] if upstream.ndim else upstream
        picked = aten.nll_loss_backward.default(
            share, part, target[rows], class_weights, reduction, ignored, total_weight
        )
        result[rows] = aten._log_softmax_backward_data.default(picked, part, 1, result.dtype)
        del picked  # before the next is made
    return result


def add_rows(
    table: Tensor, rows: Tensor, indices: Tensor, padding: int, overwrite: bool = False
) -> Tensor:
    """Adds an embedding's gradient to `table`, by whichever kernel sums in a fixed order."""
    table = table if overwrite else table.clone()
    rows, indices = rows.reshape(-1, table.shape[1]), indices.reshape(-1)
    if padding >= 0:
        rows = rows.masked_fill((indices == padding)[:, None], 0)
    if table.is_cpu:
        return table.index_add_(0, indices, rows)
    return table.index_put_((indices,), rows, accumulate=True)


def add_if_given(
    total: Tensor, extra: Tensor | None, strides: tuple[int, ...], overwrite: bool = False
) -> Tensor:
    if not overwrite:
        total = total.new_empty_strided(total.shape, strides).copy_(total)
    return total if extra is None else total.add_(extra)


def lstm_layer(*args: Any) -> Any:
    """Runs oneDNN's LSTM, which fills the workspace for backward only while gradients are on."""
    args = tuple(x.detach() if isinstance(x, Tensor) else x for x in args)
    with torch.enable_grad():
        return aten.mkldnn_rnn_layer.default(*args)


def copy_if_retained(saved: Tensor) -> Tensor:
    """Returns a saved tensor that may be overwritten: a copy, if backward is to run again."""
    return saved.clone() if retains_graph() else saved


OVERWRITING = (apply_mask, cross_entropy_gradient, add_rows, add_if_given)
ALL = (draw_mask, lstm_layer, *OVERWRITING)
