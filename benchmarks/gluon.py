"""Gluon training loops: Refold beside MXNet 1.9.1, in one run.

    python benchmarks/gluon.py --mxnet PYTHON [--budget SIZE] [--rounds N] [resnet50_v1] [lenet]

A step is the forward pass, the loss, the backward pass and SGD with momentum. `resnet50_v1` is
hybridized, at batch 16, and Refold runs it with no budget and with one. `lenet` is not hybridized,
at batch 64. Each figure comes from a fresh process, and the libraries take turns. A time is the
best of the rounds' medians; a peak is resident memory over the imports.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

import networks
import numpy as np
from steps import resident_mib


def resnet50_v1(mx):
    net = mx.gluon.model_zoo.vision.resnet50_v1(prefix="net_")
    net.hybridize(static_alloc=True, static_shape=True)
    return net, (16, 3, 224, 224), 1000, 4


def lenet(mx):
    nn = mx.gluon.nn
    net = nn.Sequential(prefix="net_")
    with net.name_scope():
        for channels in (20, 50):
            net.add(nn.Conv2D(channels, 5, activation="relu"), nn.MaxPool2D(2))
        net.add(nn.Flatten(), nn.Dense(500, activation="relu"), nn.Dense(10))
    return net, (64, 1, 28, 28), 10, 100


# Each gives a network, the shape of a batch, the number of classes, and how many steps to time.
LOOPS = {"resnet50_v1": resnet50_v1, "lenet": lenet}


def measure_here(library, name, memory):
    os.environ["REFOLD_MEMORY"] = memory
    os.environ["OMP_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))  # MXNet would take half
    if library == "mxnet":
        import mxnet as mx
    else:
        import llvmlite.binding  # noqa: F401 (loaded before the baseline, as a peer's library is)

        from refold import mx

    class SameInBoth(mx.init.Initializer):
        def _init_weight(self, name, array):
            array[:] = networks.initial(name, array.shape)

    before = resident_mib("VmRSS")
    net, shape, classes, count = LOOPS[name](mx)
    net.initialize(SameInBoth())
    images = mx.nd.array(networks.initial("data", shape))
    labels = mx.nd.array(np.arange(shape[0]) % classes)
    criterion = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    settings = {"learning_rate": 1e-4, "momentum": 0.9, "wd": 1e-4}
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", settings)
    times, losses = [], []
    for _ in range(1 + count):
        start = time.perf_counter()
        with mx.autograd.record():
            loss = criterion(net(images), labels)
        loss.backward()
        trainer.step(shape[0])
        losses.append(float(loss.mean().asscalar()))
        mx.nd.waitall()
        times.append(time.perf_counter() - start)
    peak = resident_mib("VmHWM") - before
    seconds = statistics.median(times[1:])
    return {"seconds": seconds, "first": times[0], "peak": peak, "loss": losses[1]}


def measure(python, *how):
    command = [python, __file__, "--here", *how]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def compare(name, chosen):
    settings = ["auto", chosen.budget] if name == "resnet50_v1" else ["auto"]
    ways = {f"refold {memory}": (sys.executable, "refold", name, memory) for memory in settings}
    first = {label: measure(*way)["first"] for label, way in ways.items()}  # fills the cache
    ways["mxnet"] = chosen.mxnet, "mxnet", name, "auto"
    rounds = [{label: measure(*way) for label, way in ways.items()} for _ in range(chosen.rounds)]
    best = {x: min((each[x] for each in rounds), key=lambda run: run["seconds"]) for x in ways}
    peer = best.pop("mxnet")
    print(f"{name}: mxnet {peer['seconds']:.4f} s, {peer['peak']:.0f} MiB")
    for label, ours in best.items():
        print(
            f"  {label}: {ours['seconds']:.4f} s ({ours['seconds'] / peer['seconds']:.2f}x), "
            f"{ours['peak']:.0f} MiB ({ours['peak'] / peer['peak']:.2f}x); "
            f"first step {first[label]:.1f} s, then {ours['first']:.1f} s from the cache; "
            f"the second loss differs by {abs(ours['loss'] / peer['loss'] - 1):.0e}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(LOOPS))
    parser.add_argument("--mxnet", help="a Python that has MXNet 1.9.1")
    parser.add_argument("--budget", default="750MiB", help="for resnet50_v1's second figure")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--here", nargs=3, help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if chosen.here:
        print(json.dumps(measure_here(*chosen.here)))
    elif not chosen.mxnet or not set(chosen.names) <= set(LOOPS):
        parser.error(f"give --mxnet, and any of {', '.join(LOOPS)}")
    else:
        for name in chosen.names:
            compare(name, chosen)


if __name__ == "__main__":
    main()
