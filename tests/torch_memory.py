"""Memory by the allocator's records, and gradients beside eager PyTorch's."""

import gc
from contextlib import contextmanager
from itertools import accumulate

import torch

import refold
import refold.torch
from refold.torch.prepared import preparation_of


def compiled(model, memory, **others):
    settings = {"fullgraph": True, "dynamic": False} | others
    return torch.compile(model, backend="refold", options={"memory": memory}, **settings)


def floor_of(model, *inputs, **named):
    """Of a model that is prepared with one byte, or else under the backend."""
    try:
        is_prepared = preparation_of(model) is not None
        refold.torch.plan(model if is_prepared else compiled(model, 1), *inputs, **named)
    except refold.BudgetError as error:
        return error.smallest_bytes
    raise AssertionError("one byte was accepted")


def peak_of(step, model, *inputs):
    """The most bytes of tensors during `step()`, with those that exist before it."""
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    before = sum(x.nbytes for x in {*model.parameters(), *model.buffers(), *gradients, *inputs})
    del gradients
    gc.collect()  # or another test's tensors may be freed during the step, and be subtracted
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    return before + most_allocated(profile)


@contextmanager
def allocations(device):
    """Gives a list, to which it then adds the most bytes that PyTorch gained on the device."""
    peak = []
    gc.collect()
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
        yield peak
        peak.append(torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before)
        return
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        yield peak
    peak.append(most_allocated(profile))


def most_allocated(profile):
    records = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    records.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in records), initial=0))


def gradient_error(model, reference):
    """The worst by norm. Gradients that are zero but for rounding are judged by the whole."""
    pairs = [
        (ours.grad, theirs.grad)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True)
        if ours.grad is not None or theirs.grad is not None
    ]
    least = 1e-3 * max(theirs.norm() for _, theirs in pairs)
    return max(float((ours - theirs).norm() / max(theirs.norm(), least)) for ours, theirs in pairs)
