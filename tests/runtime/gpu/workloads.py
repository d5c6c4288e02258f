"""Small versions of the five workloads, and how the GPU runtime is held to the CPU's on them."""

from functools import cache

import numpy as np
import pytest
from networks import initial
from torch_memory import allocations
from workloads_mx import WORKLOADS

import refold
from refold import mx
from refold.mx.context import device_of

SMALL = {
    "resnet50": {"samples": 4, "size": 32, "stages": (2, 1), "width": 8},
    "concat_split": {"samples": 4, "size": 20, "layers": 3},
    "lstm_attention": {"samples": 6, "source": 9, "steps": 3, "width": 24, "words": 50},
    "transformer": {"samples": 4, "length": 24, "width": 16, "heads": 2, "layers": 2, "words": 50},
    "densenet121": {"samples": 4, "size": 32, "stages": (2, 2), "growth": 8},
}


def training(name, **sizes):
    """The loss, its requests for gradients, and the shapes of its inputs."""
    net, shapes = WORKLOADS[name](mx, **sizes)
    return net, {n: "null" if n in shapes else "write" for n in net.list_arguments()}, shapes


def bind(name, context, **sizes):
    net, requests, shapes = training(name, **sizes)
    executor = net.simple_bind(context, requests, **shapes)
    for key, array in {**executor.arg_dict, **executor.aux_dict}.items():
        array[:] = initial(key, array.shape)
    return executor


def results(executor):
    """The loss, the gradients and the states."""
    arrays = [*executor.outputs, *executor.grad_arrays, *executor.aux_arrays]
    return [np.asarray(array) for array in arrays if array is not None]


@cache
def on_the_cpu(name):
    executor = bind(name, mx.cpu(), **SMALL[name])
    executor.forward_backward()
    return results(executor)


def tight_budget(name, context):
    """A quarter of the way from the floor to what `keep` needs."""
    net, requests, shapes = training(name, **SMALL[name])
    with context, refold.options(memory="keep"):
        kept = net.plan(requests, joint=True, **shapes).peak_bytes
        with refold.options(memory=1), pytest.raises(refold.BudgetError) as refusal:
            net.plan(requests, joint=True, **shapes)
    assert refusal.value.smallest_bytes < kept
    return (3 * refusal.value.smallest_bytes + kept) // 4


def assert_keeps_its_gradients_and_its_plan(name, memory, context, note_peak):
    setting = tight_budget(name, context) if memory == "budget" else memory
    with refold.options(memory=setting), allocations(device_of(context).device) as peak:
        executor = bind(name, context, **SMALL[name])
        executor.forward_backward()
    plan, expected = executor.plan, on_the_cpu(name)

    note_peak(peak[0], plan)
    scale = max(np.linalg.norm(array) for array in expected[1:])
    for ours, theirs in zip(results(executor), expected, strict=True):
        assert np.linalg.norm(ours - theirs) <= 1e-4 * np.linalg.norm(theirs) + 1e-6 * scale
    assert plan.arena_bytes < peak[0] <= plan.peak_bytes
    if memory == "budget":
        assert plan.peak_bytes <= setting
        assert plan.recomputed or plan.streamed
