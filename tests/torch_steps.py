"""A prepared model's calls beside eager PyTorch's."""

from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def recording_everything():
    """A block in which even small operators on known tensors go to Refold's kernels."""
    return patch("refold.torch.recording.deferred._may_run_now", lambda *_: False)


def outputs_and_gradients(model, inputs, named):
    outputs = [y for y in tree_leaves(model(*inputs, **named)) if y is not None]
    leaves = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    varying = [y for y in outputs if y.requires_grad]
    seeds = [torch.arange(y.numel()).cos().reshape(y.shape).to(y.device, y.dtype) for y in varying]
    gradients = varying and torch.autograd.grad(varying, leaves, seeds, materialize_grads=True)
    return outputs, gradients, list(model.buffers())


def assert_same_call(ours, eager, *inputs, **named):
    with recording_everything():
        actual, expected = (outputs_and_gradients(model, inputs, named) for model in (ours, eager))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
