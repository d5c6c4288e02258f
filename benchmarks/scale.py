"""How long the first step takes, and how planning grows with the graph.

    python benchmarks/scale.py [PART ...] [--only NAME ...] [--old COMMIT]

networks   from the imports to the end of the first step, beside an older commit
finetune   the same for Hugging Face models, beside Inductor
budgets    one network under three budgets, and then at another batch size
planning   from a symbol to a checked plan under a tight budget, beside the older commit
tiny       many small graphs, each bound and run once

Each figure comes from a fresh process. A cold one has empty caches, and a warm one follows it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import networks
import numpy as np
from commits import checked_out
from steps import resident_mib, symbol_step

NETWORKS = "resnet50", "densenet121", "mobilenet_v2", "unet", "lstm_attention", "transformer"
LEAN = {"lora": "309MiB", "vit": "373MiB"}  # what checkpointing by hand needs, less the process
CHAINS = {667: "120MiB", 6667: "600MiB"}  # three kernels a layer


def deep_resnet(mx, layers):
    """The pre-activation bottleneck ResNet for 32x32 images."""
    b, x = networks.SymbolBuilder(mx), mx.sym.Variable("data")
    x = b.conv(x, 16, 3)
    for width in 16, 32, 64:
        for number in range((layers - 2) // 9):
            stride, y = 2 if number == 0 and width > 16 else 1, x
            for filters, size, step in (width, 1, stride), (width, 3, 1), (4 * width, 1, 1):
                y = b.conv(b.relu(b.norm(y)), filters, size, step)
            x = y + (x if number else b.conv(x, 4 * width, 1, stride))
    return b.loss(b.classify(x)), {"data": (32, 3, 32, 32)}


def dense_chain(mx, layers):
    x = mx.sym.Variable("data")
    for _ in range(layers):
        x = mx.sym.tanh(mx.sym.FullyConnected(x, num_hidden=64, no_bias=True))
    return mx.sym.sum(x), {"data": (4096, 64)}


def first_step(name, memory="auto", batch=None):
    from refold import mx

    os.environ["REFOLD_MEMORY"] = memory
    if batch:
        network, shape = networks.NETWORKS[name]
        networks.NETWORKS[name] = network, (batch, *shape[1:])
    return lambda: symbol_step(mx, name)[0]()


def first_finetuning_step(name, way, memory):
    import finetune
    import torch

    dtype = torch.bfloat16 if way == "step" else torch.float32
    model, batch = finetune.workloads_hf.WORKLOADS[name](dtype)
    return lambda: finetune.stepper(way, model.train(), batch, memory)()


def plan(name, layers, memory):
    from refold import mx, options

    net, shapes = globals()[name](mx, layers)
    requests = {n: "null" if n in shapes else "write" for n in net.list_arguments()}

    def work():
        with options(memory=memory, stream=name != "dense_chain"):
            found = net.plan(requests, **shapes)
        return f"{len(found.steps):,} kernel runs, {found.extra_time:+.1%}"

    return work


def tiny_graphs(count):
    from refold import mx

    def run(net, shape):
        arrays = [mx.nd.array(np.ones(shape)) for _ in range(4)]
        executor = net.bind(mx.cpu(), arrays[:2], arrays[2:])
        executor.backward(executor.forward(is_train=True))

    a, b = mx.sym.Variable("a"), mx.sym.Variable("b")
    nets = a * b, mx.sym.tanh(a) + b, mx.sym.softmax(a - b), mx.sym.sum(a * b, axis=1)
    run(a + b, (1, 1))
    shapes = np.random.default_rng(0).integers(2, 12, (count, 3))

    def work():
        for number, shape in enumerate(shapes.tolist()):
            run(nets[number % len(nets)], tuple(shape))

    return work


def measure_here(function, *arguments):
    work = globals()[function](*arguments)
    before, start = resident_mib("VmRSS"), time.perf_counter()
    result = work()
    return time.perf_counter() - start, resident_mib("VmHWM") - before, result


class Runs:
    """Processes of one commit that share their caches, which start empty."""

    def __init__(self, source, folder):
        caches = Path(tempfile.mkdtemp(dir=folder))
        self.environment = os.environ | {
            "PYTHONPATH": str(source),
            "REFOLD_CACHE": str(caches / "refold"),
            "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        }
        # An installed package has its bytecode, so compiling that is not timed.
        subprocess.run([sys.executable, "-m", "compileall", "-q", source], check=True)

    def measure(self, function, *arguments):
        """Seconds, MiB and the result."""
        command = [sys.executable, __file__, "--here", json.dumps([function.__name__, *arguments])]
        return json.loads(subprocess.check_output(command, env=self.environment).splitlines()[-1])

    def cold_and_warm(self, *call):
        return [self.measure(*call)[0] for _ in range(2)]


def show(label, ours, theirs, peer):
    figures = [
        f"{when} {new:.1f} s, {new / old:.2f} of {peer}'s {old:.1f} s"
        for when, new, old in zip(("cold", "warm"), ours, theirs, strict=True)
    ]
    print(f"{label}: {'; '.join(figures)}", flush=True)


def compare(parts, only, commit, folder):
    new, old = checked_out(None, folder), checked_out(commit, folder)

    def chosen(part, names):
        return [name for name in names if part in parts and (not only or str(name) in only)]

    for name in chosen("networks", NETWORKS):
        show(name, *[Runs(x, folder).cold_and_warm(first_step, name) for x in (new, old)], commit)
    for name in chosen("finetune", LEAN):
        import workloads_hf

        workloads_hf.store(name)
        peer = Runs(new, folder).cold_and_warm(first_finetuning_step, name, "inductor", None)
        for way, memory in ("prepared", "auto"), ("step", LEAN[name]):
            ours = Runs(new, folder).cold_and_warm(first_finetuning_step, name, way, memory)
            show(f"{name}, {memory}", ours, peer, "Inductor")
    for name in chosen("budgets", ["resnet50"]):
        runs = Runs(new, folder)
        for memory, batch in ("500MiB", 16), ("700MiB", 16), ("600MiB", 16), ("600MiB", 12):
            seconds = runs.measure(first_step, name, memory, batch)[0]
            print(f"{name}, batch {batch}, {memory}: {seconds:.1f} s", flush=True)
    graphs = [("dense_chain", layers, memory) for layers, memory in CHAINS.items()]
    graphs += [("deep_resnet", 101, "120MiB"), ("deep_resnet", 1001, "600MiB")]
    for graph in [x for x in graphs if chosen("planning", x[:1])]:
        ours, theirs = (Runs(x, folder).measure(plan, *graph) for x in (new, old))
        text = "{:.1f} s and {:.0f} MiB ({})".format
        ratio = ours[0] / theirs[0]
        print(f"{graph}: {text(*ours)}, {ratio:.2f} of {commit}'s {text(*theirs)}", flush=True)
    for count in chosen("tiny", [200]):
        ours, theirs = (Runs(x, folder).measure(tiny_graphs, count)[0] / count for x in (new, old))
        print(f"a tiny graph: {1000 * ours:.1f} ms, {commit}: {1000 * theirs:.1f} ms")


def main():
    parts = ["networks", "finetune", "budgets", "planning", "tiny"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=parts, metavar="PART")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--old", default="636ebb9", metavar="COMMIT")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if unknown := set(chosen.parts) - set(parts):
        parser.error(f"there is no part called {unknown.pop()}")
    if chosen.here:
        print(json.dumps(measure_here(*json.loads(chosen.here))))
        return
    with tempfile.TemporaryDirectory() as folder:
        compare(chosen.parts, chosen.only, chosen.old, folder)


if __name__ == "__main__":
    main()
