"""A training step of an LSTM over a long sequence, in both front ends, beside PyTorch's own.

    python benchmarks/recurrent.py [--sizes 16x256 ...] [--steps 1000] [--threads 1] [--memory auto]

A size is the batch by the hidden units, and the inputs are as wide. Each side runs in a process of
its own. "First" is its first step, with an empty cache. "Step" is the least of the later ones, in
CPU time if there is one thread. "MiB" is how far a second process grows, after a tiny LSTM has
loaded the libraries: the weights, their gradients and the inputs count. It needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from steps import resident_mib

SIDES = "eager", "prepared", "gluon"
SIZES = "1x32", "1x256", "1x1024", "8x128", "16x256", "64x32", "64x256", "32x512", "16x1024"


def torch_step(steps, batch, hidden, options, prepares):
    import torch

    torch.set_num_threads(options.threads)
    model, x = torch.nn.LSTM(hidden, hidden), torch.randn(steps, batch, hidden)
    x.requires_grad_(options.input_gradient)
    if prepares:
        import refold.torch

        model = refold.torch.prepare(model)

    def step():
        model.zero_grad()
        x.grad = None
        model(x)[0].square().mean().backward()

    return step


def gluon_step(steps, batch, hidden, options):
    from refold import mx

    class Net(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.lstm = mx.gluon.rnn.LSTM(hidden, input_size=hidden)

        def hybrid_forward(self, F, x):
            return F.mean(F.square(self.lstm(x)))

    net, x = Net(), mx.nd.ones((steps, batch, hidden))
    net.initialize()
    net.hybridize()
    if options.input_gradient:
        x.attach_grad()

    def step():
        with mx.autograd.record():
            loss = net(x)
        loss.backward()

    return step


def measure(options):
    """Runs in a process of its own, and prints what it found."""
    side, what, batch, hidden = options.measure

    def make(*sizes):
        if side == "gluon":
            return gluon_step(*sizes, options)
        return torch_step(*sizes, options, prepares=side == "prepared")

    if what == "memory":
        make(40, 2, 16)()
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, step = resident_mib("VmRSS"), make(options.steps, int(batch), int(hidden))
    clock, seconds = time.process_time if options.threads == 1 else time.perf_counter, []
    while len(seconds) < 2 or (what == "time" and sum(seconds[1:]) < 1 and len(seconds) < 20):
        start = clock()
        step()
        seconds.append(clock() - start)
    print(json.dumps([seconds[0], min(seconds[1:]), resident_mib("VmHWM") - before]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=SIZES)
    parser.add_argument("--sides", nargs="+", default=SIDES, choices=SIDES)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--memory", default="auto")
    parser.add_argument("--input-gradient", action="store_true")
    parser.add_argument("--measure", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options)
        return

    def run(cache, *what):
        settings = {"CACHE": cache, "THREADS": str(options.threads), "MEMORY": options.memory}
        environment = os.environ | {f"REFOLD_{name}": x for name, x in settings.items()}
        command = [sys.executable, *sys.argv, "--measure", *what]
        return json.loads(subprocess.check_output(command, env=environment))

    print(f"{'Size':8} {'Side':9} {'First, s':>8} {'Step, ms':>9} {'MiB':>7}")
    for size in options.sizes:
        for side in options.sides:
            with tempfile.TemporaryDirectory() as cache:
                first, later, _ = run(cache, side, "time", *size.split("x"))
                *_, grown = run(cache, side, "memory", *size.split("x"))
            print(
                f"{size:8} {side:9} {first:8.2f} {later * 1e3:9.1f} {grown:7.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
