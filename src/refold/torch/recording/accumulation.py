"""A step may add a gradient to `grad` itself, so that the old and the new never exist together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from refold.ir.elementwise import not_equal, select
from refold.ir.graph import Origin, Stage, origin_scope, parameter
from refold.ir.step import Step
from refold.torch import internals
from refold.torch.layouts import layout_of
from refold.torch.memories import in_order, working_type
from refold.torch.recording.lowering import Lowering, gradient_key
from refold.torch.recording.snapshots import Snapshot
from refold.torch.recording.sources import address_of, is_plain
from refold.torch.recording.state import state
from refold.torch.recording.traces import Trace


def accumulators_of(
    sources: Sequence[Snapshot], gradients: Sequence[Snapshot | None]
) -> dict[Snapshot, torch.Tensor]:
    """Maps each gradient that autograd would do no more than add to a `grad`, to that `grad`."""
    found: dict[
        int, tuple[Snapshot, torch.Tensor]
    ] = {}  # by address, so that none is written twice
    for source, gradient in zip(sources, gradients, strict=True):
        leaf = source.original
        if gradient is None or leaf is None or not leaf.is_leaf or (grad := leaf.grad) is None:
            continue
        if type(grad) is not torch.Tensor or not is_plain(grad) or grad.requires_grad:
            continue
        layout = gradient.layout
        is_alike = layout_of(grad) is layout and in_order(grad).is_contiguous()
        is_exact = working_type(layout.dtype, layout.device) == layout.stored.dtype
        is_read = address_of(grad) in state.watched
        if is_alike and is_exact and not is_read and not internals.has_gradient_hooks(leaf):
            found[grad.data_ptr()] = gradient, grad
    return dict(found.values())


@dataclass(frozen=True)
class Accumulating:
    """Ends a step by adding some of its results to accumulators, unless it has found a fault."""

    positions: tuple[int, ...]  # among the results

    def overwrites(self, trace: Trace) -> list[int]:
        return [trace.results[at] for at in self.positions]

    def __call__(self, lowering: Lowering) -> Step:
        step, accumulators = lowering.step, {}
        gradients = dict(step.results.gradients)
        for key in [gradient_key(at) for at in self.positions]:
            name = gradients[key].node.origin.name
            earlier = accumulators[key] = parameter(f"gradient of {name}", gradients[key].type)
            with origin_scope(Origin(name, stage=Stage.BACKWARD)):
                gradients[key] = earlier + gradients[key]
                if lowering.fault is not None:
                    gradients[key] = select(not_equal(lowering.fault, 0), earlier, gradients[key])
        return step.with_groups(
            replace(step.arguments, accumulators=accumulators),
            replace(step.results, gradients=gradients),
        )
