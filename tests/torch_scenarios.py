"""Runs a scenario with Refold and with eager PyTorch, and compares what it returns."""

import types

import torch
from torch import nn

import refold
import refold.torch

X = torch.linspace(-1, 1, 12).reshape(3, 4)


def eager_step(model, optimizer, memory=None, *, loss=None):
    def step(*args, **kwargs):
        value = loss(model, *args, **kwargs) if loss else model(*args, **kwargs)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return step


EAGER = types.SimpleNamespace(prepare=lambda model, *_, **__: model, train_step=eager_step)


def agree(scenario, rtol=1e-4, atol=1e-5):
    """`scenario(way)` must give the same with `refold.torch` as with eager PyTorch."""
    torch.manual_seed(0)
    expected = scenario(EAGER)
    torch.manual_seed(0)
    torch.testing.assert_close(scenario(refold.torch), expected, rtol=rtol, atol=atol)


class Net(nn.Module):
    """One linear layer, some attributes, and a function of both."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.linear, self.function = nn.Linear(4, 4), function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args):
        return self.function(self, *args)


def gradients(model):
    return [weight.grad for weight in model.parameters()]


def weights(model):
    return [weight.detach() for weight in model.parameters()]


def squares(model, x):
    return model(x).pow(2).mean()


def sgd(*modules):
    return torch.optim.SGD([weight for module in modules for weight in module.parameters()], 0.1)


def llama(**settings):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, **counts, **settings))


def tokens(length, rows=2):
    return torch.randint(16, (rows, length), generator=torch.Generator().manual_seed(length))
