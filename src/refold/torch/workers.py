"""A PyTorch model among the workers that torchrun starts."""

import os
from collections.abc import Sequence

import torch

from refold.runtime.collectives import Workers, joined
from refold.settings import missing_launch_variables
from refold.torch.memories import in_order, shared


def join_with(model: torch.nn.Module) -> Workers | None:
    """Gives the model worker 0's buffers and trainable weights. None if this process is alone.

    Frozen weights are left, since writing to them would take them out of their file.
    """
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        count = distributed.get_world_size()
    else:
        count = 1 if missing_launch_variables() else int(os.environ["WORLD_SIZE"])
    if count == 1:
        return None
    workers = joined()
    learning = {name: x for name, x in model.named_parameters() if x.requires_grad}
    views = {name: in_order(x) for name, x in (learning | dict(model.named_buffers())).items()}
    copies = {name: view.contiguous() for name, view in views.items()}
    workers.broadcast_all("starting to train", {name: shared(x) for name, x in copies.items()})
    for name, copy in copies.items():
        views[name].copy_(copy)
    return workers


def average_gradients(workers: Workers, weights: Sequence[torch.Tensor]) -> None:
    """Averages each gradient over the workers. A weight that only some have used counts as a zero
    in the others."""
    own = [number for number, weight in enumerate(weights) if weight.grad is not None]
    agreed = workers.agree(f"averaging the gradients of {len(weights)} weights", own)
    used = [weights[number] for number in sorted(agreed.with_gradient)]
    for weight in used:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
    views = [in_order(weight.grad) for weight in used if weight.grad is not None]
    workers.sum_in_place(list(map(shared, views)))
    for view in views:
        view.div_(workers.count)
