"""The few functions of our own that emitted graphs call. They are made of PyTorch's kernels.

With `overwrite`, the result takes the place of the first argument.
"""

import torch
from torch import Tensor

MEAN = 1  # ATen's number for that reduction


def draw_mask(x: Tensor, drop: float) -> Tensor:
    """Which elements dropout keeps. Takes from the generator what eager dropout does."""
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
    """Of the logits: each row's probabilities, less one at its target, times the row's share."""
    counted = target != ignored
    classes = target.where(counted, 0).long()
    shares = upstream / total_weight if reduction == MEAN else upstream
    if class_weights is not None:
        shares = shares * class_weights[classes]
    shares = shares.where(counted, 0)[:, None]
    probabilities = torch.exp(log_probabilities, out=log_probabilities if overwrite else None)
    return probabilities.mul_(shares).scatter_add_(1, classes[:, None], -shares)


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


def copy_if_retained(saved: Tensor) -> Tensor:
    """A saved tensor that may be overwritten, even if backward is to run again."""
    return saved.clone() if torch._C._autograd._get_current_graph_task_keep_graph() else saved


OVERWRITING = (apply_mask, cross_entropy_gradient, add_rows, add_if_given)
ALL = (draw_mask, *OVERWRITING)
