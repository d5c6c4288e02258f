"""Compares all that a function gives, changes or raises, under `prepare` and in eager PyTorch."""

import copy
import math

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch_steps import Function, recording_everything

import refold.torch
from refold.torch.recording.methods import with_data

FINITE_EDGES = 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, 3.0, -3.0, 6.0, 20.0, -20.0, 200.0, -200.0
INFINITE_EDGES = 0.0, 1.0, -2.0, math.inf, -math.inf, math.nan
_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def outcome(function, inputs, seeds, types=None, ends=lambda output: output):
    """The outputs, the inputs afterwards and their gradients, by name.

    It runs on copies, which are converted as `types` says. The gradients are those of
    `ends(output)`. The first call fills `seeds`, with one for each output that has a gradient.
    """
    copies = [copy.deepcopy(x.detach()).to((types or {}).get(x.dtype, x.dtype)) for x in inputs]
    copies = [y.requires_grad_(x.requires_grad) for x, y in zip(inputs, copies, strict=True)]
    with recording_everything():
        output = function(*copies)
    seen = {f"output {number}": y for number, y in enumerate(tree_leaves(output))}
    seen |= {f"input {number}": x for number, x in enumerate(copies)}
    if any(x.requires_grad for x in copies):
        outputs, draws = tree_leaves(ends(output)), torch.Generator().manual_seed(0)
        varying = [(n, y) for n, y in enumerate(outputs) if getattr(y, "requires_grad", False)]
        if not seeds:
            for number, y in varying:  # zeros are what a masked loss sends back
                seed = torch.randn(y.shape, generator=draws)
                seeds[number] = seed.masked_fill(torch.rand(y.shape, generator=draws) < 0.2, 0)
        if used := [(y, seeds[n].to(y.dtype)) for n, y in varying if n in seeds]:
            torch.autograd.backward(*zip(*used, strict=True))
    for number, x in enumerate(copies):
        if x.requires_grad:
            seen[f"gradient {number}"] = torch.zeros_like(x) if x.grad is None else x.grad
    return {name: with_data(x.detach()) if torch.is_tensor(x) else x for name, x in seen.items()}


def errors(ours, theirs, nan_is_any):
    """Each element's error, as a share of its size plus a tenth of the typical size."""
    ours, theirs = (x.to_dense().to(torch.complex128).flatten() for x in (ours, theirs))
    same = (ours == theirs) | (theirs.isnan() & (ours.isnan() | nan_is_any))
    sizes = theirs.abs().nan_to_num(0, 0)
    typical = max(sizes.median(), 1) if sizes.numel() else 1
    shares = ((ours - theirs).abs() / (sizes + 0.1 * typical)).nan_to_num(math.inf, math.inf)
    return torch.cat([shares.masked_fill(same, 0), torch.zeros(1)])


def assert_same_outcome(function, *inputs, has_values=True, tolerance=1e-4, **how):
    """Where eager PyTorch raises, so must Refold. Otherwise each value must be eager's, or about
    as near to a run in float64 as eager's is. A gradient that is NaN in PyTorch may be anything.

    Of a function that draws random numbers, only the shapes and types count.
    """
    prepared, seeds = refold.torch.prepare(Function(function), "1GiB"), {}
    random_state = torch.get_rng_state()
    try:
        eager = outcome(function, inputs, seeds, **how)
    except Exception as error:
        if isinstance(error, NotImplementedError) or "not implemented" in str(error):
            return  # to have a kernel that PyTorch lacks is no fault
        try:
            outcome(prepared, inputs, seeds, **how)
        except Exception:
            return
        pytest.fail(f"PyTorch raises, and Refold does not: {error}")
    has_values = has_values and torch.equal(random_state, torch.get_rng_state())
    ours = outcome(prepared, inputs, seeds, **how)
    assert ours.keys() == eager.keys()
    for name, theirs in eager.items():
        x, nan_is_any = ours[name], name.startswith("gradient")
        if not torch.is_tensor(theirs):
            assert (type(x), x) == (type(theirs), theirs), name
            continue
        assert (x.shape, x.dtype) == (theirs.shape, theirs.dtype), name
        if has_values and (gaps := errors(x, theirs, nan_is_any)).max() > tolerance:
            exact = outcome(function, inputs, seeds, _WIDER, **how)[name]
            allowed = (4 * errors(theirs, exact, nan_is_any).max()).clamp(tolerance, 0.1)
            wrong = (gaps > tolerance) & (errors(x, exact, False) > allowed)
            places = wrong.nonzero().flatten()[:4]
            got, wanted = (y.to_dense().flatten()[places].tolist() for y in (x, theirs))
            given = [y.flatten()[places].tolist() for y in inputs if y.shape == x.shape]
            assert not wrong.any(), f"{name} is {got}, not {wanted}, at {given}"
