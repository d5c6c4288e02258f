"""The tensors of one call, as a plan for several sizes takes and gives them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from refold.extents.families import Fit
from refold.extents.padding import Window
from refold.torch.memories import in_order, tensor_from
from refold.torch.recording.traces import Trace

EARLY, LATE = range(2)  # the halves of a step that pauses. Any other step has only the first.


def window(fit: Fit[Trace], reference: int) -> Window | None:
    """Returns where a value lies in the step's tensor for it, or None if it has no padding."""
    if fit.extents is None or not fit.member.is_padded:
        return None
    axes = fit.extents.padding.analysis.axes[reference]
    return fit.extents.window([axes[at] for at in fit.member.program.layouts[reference].order])


def is_padded(fit: Fit[Trace], reference: int) -> bool:
    return reference in fit.member.padded_references


def arguments(fit: Fit[Trace], tensors: Sequence[torch.Tensor], half: int) -> list[torch.Tensor]:
    """Returns what one half of the step takes, given the trace's inputs for that half."""
    pause = fit.member.program.pause
    first = pause.inputs if pause and half == LATE else 0
    stored = [in_order(x) for x in tensors]
    if fit.extents is None:
        return stored
    for at, true in enumerate(stored):
        if is_padded(fit, reference := -1 - first - at) and (place := window(fit, reference)):
            stored[at] = true.new_zeros(place.padded_shape)
            place.write(stored[at], true)
    arrays = fit.extents.arrays(fit.extents.padding.groups[half])
    return [*stored, *map(tensor_from, arrays)]


def cropped(
    fit: Fit[Trace], stored: Mapping[int, torch.Tensor], first: int = 0
) -> dict[int, torch.Tensor]:
    """Takes the padding off results. Their positions count from the `first` of the trace's."""
    references, found = fit.member.program.results[first:], dict(stored)
    for at, padded in found.items():
        is_cut = at < len(references) and is_padded(fit, references[at])
        if is_cut and (place := window(fit, references[at])):
            found[at] = padded.new_empty(place.shape)
            place.read(padded, found[at])
    return found
