"""`plan` and `last_plan`: what a call will take, and what the last ones took."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch

from refold.errors import Error
from refold.plan import Plan
from refold.torch import internals
from refold.torch.plans import Planned, stopping_at_the_plan, unwrapping
from refold.torch.preparation import Scope, require_module
from refold.torch.prepared import preparation_of
from refold.torch.recording import pending
from refold.torch.recording.deferred import Deferred, handles
from refold.torch.recording.state import recording, suspended, update_mode


def plan(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """Returns the plan of `model(*args, **kwargs)` and its backward pass, as after `zero_grad`.

    `model` is what `prepare` or `train_step` returned, or a function that calls a prepared model
    and gives a loss, or `torch.compile` with backend="refold" and fullgraph=True. Its Python runs,
    but the model is left as it was. Raises BudgetError, and Refold's other errors, unwrapped.
    """
    try:
        with (
            pending.transaction(always_undoes=True),
            _restoring_generators(),
            stopping_at_the_plan(),
            unwrapping(),
        ):
            _stop_after(_ends(model(*args, **kwargs)), model)
    except Planned as planned:
        return planned.plan
    finally:
        update_mode()


@contextmanager
def _restoring_generators() -> Iterator[None]:
    """A block after which the usual generators of random numbers are as they were."""
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def _ends(output: Any) -> list[torch.Tensor]:
    """Returns the tensors that a plan must compute. If the output has a loss, those are the loss
    and the fields named in `prepare`'s `keep`. Otherwise they are all of its tensors."""
    tensors = [x for x in internals.tree_leaves(output) if isinstance(x, torch.Tensor)]
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if not isinstance(loss, torch.Tensor):
        fields = getattr(output, "__dict__", {}).values()
        return tensors or [x for x in fields if isinstance(x, torch.Tensor)]
    kept = [x for x in tensors if isinstance(x, Deferred) and handles[id(x)].base.must_keep]
    return [loss, *[x.detach() for x in kept]]


def _stop_after(ends: list[torch.Tensor], model: Any) -> NoReturn:
    """Raises `Planned`, with the plan that computes `ends` and the backward pass from them."""
    recorded = [x for x in ends if isinstance(x, Deferred)]
    preparation = preparation_of(model) if isinstance(model, torch.nn.Module) else None
    if recorded:
        scope = handles[id(recorded[0])].scope
    elif preparation:  # it is so small that it has simply run
        scope = Scope(preparation)
    else:
        raise Error(
            "the model ran without reaching a graph of Refold's; pass it through refold.torch."
            'prepare, or pass what torch.compile(model, backend="refold", fullgraph=True) returned'
        )
    if roots := [x for x in recorded if x.requires_grad]:
        is_loss = len(roots) == 1 and roots[0].numel() == 1 and not roots[0].is_complex()
        with suspended():  # memory that is never touched costs nothing
            seeds = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in roots]
        torch.autograd.backward(roots, None if is_loss else seeds)
    with recording(scope), suspended():
        wanted = [pending.snapshot_of(x) for x in recorded]
        raise Planned(pending.choose(wanted, scope).call.plan)


def last_plan(model: torch.nn.Module) -> Plan:
    """Returns the plan of the largest step that a prepared model has run since its last update."""
    require_module(model, "last_plan")
    if (preparation := preparation_of(model)) is None:
        raise Error("last_plan takes a model that has been through refold.torch.prepare")
    if preparation.largest_plan is None:
        raise Error("the model has run no step on Refold's kernels yet; `plan` needs no run")
    return preparation.largest_plan
