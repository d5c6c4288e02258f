"""Mixtures of experts: grouped products, beside PyTorch's."""

import copy

import pytest
import torch
from torch import nn
from torch_steps import Function, assert_same_call

import refold.torch


def ends_of(*sizes):
    return torch.tensor(sizes).cumsum(0, dtype=torch.int32)


def grouped(a, b, ends):
    """The product makes the gradient dense, as PyTorch's kernel wants it."""
    return torch._grouped_mm(a, b, ends).tanh()


@pytest.mark.parametrize(
    ("a", "b"), [((900, 400), (4, 400, 64)), ((4, 24, 40), (40, 900)), ((24, 900), (900, 40))]
)
def test_groups_of_any_size_share_a_plan(a, b):
    model = refold.torch.prepare(Function(grouped), "keep")
    a, b = ((torch.randn(shape) / 8).requires_grad_() for shape in (a, b))
    for sizes in (4, 0, 836, 60), (0, 0, 0, 900), (448, 448, 4, 0):
        assert_same_call(model, Function(grouped), a, b, ends_of(*sizes))
    assert not refold.torch.plan(model, a, b, ends_of(*sizes)).fallbacks


def test_offsets_that_descend_are_refused():
    model = refold.torch.prepare(Function(grouped), "keep")
    a, b = torch.randn(8, 4, requires_grad=True), torch.randn(2, 4, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="must ascend"):
        model(a, b, ends_of(6, -2)).sum().item()


def test_bins_are_those_of_pytorch():
    def count(x):
        return (
            torch.histc(x.detach() * 1, 7, 0.1, 0.8) + torch.histc(x.detach() * 80, 81, 0, 80).sum()
        )

    x = torch.cat([torch.arange(-2, 12) / 10, torch.tensor([torch.nan, torch.inf])]).repeat(2100)
    model = refold.torch.prepare(Function(count), "keep")
    assert torch.equal(model(x), count(x))
    assert not refold.torch.plan(model, x).fallbacks


class AdaptedExperts(nn.Module):
    """As PEFT adapts a stack: it adds the adapter's product to the weights."""

    def __init__(self, dtype):
        super().__init__()
        self.stack = nn.Parameter(torch.randn(16, 256, 512, dtype=dtype) / 20, requires_grad=False)
        self.left = nn.Parameter(torch.randn(16, 256, 4, dtype=dtype) / 20)
        self.right = nn.Parameter(torch.randn(16, 4, 512, dtype=dtype) / 20)

    def forward(self, x, ends):
        weights = torch.baddbmm(self.stack, self.left, self.right, alpha=2)
        return torch._grouped_mm(x, weights.transpose(1, 2), ends).float().square().mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapted_stack_is_never_copied(dtype):
    torch.manual_seed(0)
    eager, x, ends = AdaptedExperts(dtype), torch.randn(48, 512, dtype=dtype), ends_of(*[0, 6] * 8)
    ours = refold.torch.prepare(copy.deepcopy(eager), "keep")
    for model in ours, eager:
        model(x, ends).backward()
    tolerance = 1e-6 if dtype == torch.float32 else 1e-3
    torch.testing.assert_close(ours.left.grad, eager.left.grad, rtol=0, atol=tolerance)
    torch.testing.assert_close(ours.right.grad, eager.right.grad, rtol=0, atol=tolerance)
    assert not ours.left.grad[::2].any()
    assert refold.torch.last_plan(ours).arena_bytes < eager.stack.nbytes / 2
