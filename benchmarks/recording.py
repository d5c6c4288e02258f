"""What recording costs: a training step under `prepare`, beside eager PyTorch's.

    python benchmarks/recording.py

The models are so small that a step takes milliseconds, and most of that is Python's. Each time is
the median of steps that alternate with the other side's.
"""

import copy
import statistics
import time

import torch
import transformers as hf
from torch import nn

import refold.torch

STEPS = 60


def perceptron():
    layers = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)
    x, labels = torch.randn(128, 784), torch.randint(10, (128,))
    return nn.Sequential(*layers), lambda net: nn.functional.cross_entropy(net(x), labels)


def convolutional():
    def block(*widths):
        return nn.Conv2d(*widths, 3), nn.BatchNorm2d(widths[1]), nn.ReLU(), nn.MaxPool2d(2)

    layers = *block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(800, 10)
    x, labels = torch.randn(32, 1, 28, 28), torch.randint(10, (32,))
    return nn.Sequential(*layers), lambda net: nn.functional.cross_entropy(net(x), labels)


def language():
    sizes = {"vocab_size": 1000, "hidden_size": 64, "intermediate_size": 192}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4)
    tokens = torch.randint(1000, (4, 64))
    return hf.LlamaForCausalLM(config), lambda net: net(tokens, labels=tokens).loss


def timed_step(model, loss_of):
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        start = time.perf_counter()
        (loss := loss_of(model)).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        return time.perf_counter() - start

    return step


def main():
    for make in (perceptron, convolutional, language):
        model, loss_of = make()
        steps = [
            timed_step(x, loss_of) for x in (refold.torch.prepare(copy.deepcopy(model)), model)
        ]
        # In runs, since each side's threads spin for a while after its step.
        runs = [[[step() for _ in range(STEPS // 3)][5:] for step in steps] for _ in range(3)]
        ours, eager = (statistics.median(x for run in runs for x in run[side]) for side in (0, 1))
        print(
            f"{make.__name__:14} {ours * 1e3:6.2f} ms, eager {eager * 1e3:6.2f}: {ours / eager:.2f}"
        )


if __name__ == "__main__":
    main()
