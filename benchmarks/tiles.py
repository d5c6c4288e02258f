"""Peak against time for a U-Net on one large picture, beside eager PyTorch.

    python benchmarks/tiles.py [--side 1024] [--threads 2] [--memory auto 400MiB ...]

Prints a table in Markdown. Each row is a process of its own. A step is forward, backward and AdamW,
and its time is that of the second. The peak is resident memory over the imports, with the first
step and its compiling. It needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import time

import torch
from steps import resident_mib
from torch import nn
from torch.nn.functional import cross_entropy, interpolate, max_pool2d
from torch.utils.checkpoint import checkpoint

import refold.torch

WIDTHS = 32, 64, 128, 256
SETTINGS = "auto", "800MiB", "400MiB", "250MiB"
PEERS = {"eager": "Eager PyTorch", "checkpointed": "The same, with each block checkpointed"}


def block(inputs, outputs):
    layers = []
    for width in inputs, outputs:
        layers += [nn.Conv2d(width, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, checkpoints):
        super().__init__()
        self.checkpoints = checkpoints
        self.down = nn.ModuleList(map(block, (1, *WIDTHS), WIDTHS))
        self.up = nn.ModuleList(block(3 * width, width) for width in WIDTHS[-2::-1])
        self.head = nn.Conv2d(WIDTHS[0], 2, 1)

    def run(self, function, *inputs):
        if self.checkpoints:
            return checkpoint(function, *inputs, use_reentrant=False)
        return function(*inputs)

    def forward(self, x):
        def joined(layers, low, skip):
            return layers(torch.cat([interpolate(low, scale_factor=2), skip], 1))

        skips = []
        for layers in self.down:
            skips.append(x := self.run(layers, max_pool2d(x, 2) if skips else x))
        for layers, skip in zip(self.up, skips[-2::-1], strict=True):
            x = self.run(joined, layers, x, skip)
        return self.head(x)


def measure(way, side, threads):
    """Runs in a process of its own, and prints what it found."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    before, model = resident_mib("VmRSS"), UNet(way == "checkpointed")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    picture, labels = torch.randn(1, 1, side, side), torch.randint(2, (1, side, side))
    if way not in PEERS:
        refold.torch.prepare(model, way)
    for _ in range(2):
        start = time.perf_counter()
        loss = cross_entropy(model(picture), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - start
    print(json.dumps([resident_mib("VmHWM") - before, seconds, loss.item()]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--memory", nargs="+", default=SETTINGS)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure, options.side, options.threads)
        return
    environment = os.environ | {"REFOLD_THREADS": str(options.threads)}
    print("| | Peak, MiB | Step, s | Second loss |\n|---|---|---|---|")
    for way in *PEERS, *options.memory:
        command = [sys.executable, *sys.argv, "--measure", way]
        peak, seconds, loss = json.loads(subprocess.check_output(command, env=environment))
        name = PEERS.get(way, f'`memory="{way}"`')
        print(f"| {name} | {peak:,.0f} | {seconds:.1f} | {loss:.5f} |", flush=True)


if __name__ == "__main__":
    main()
