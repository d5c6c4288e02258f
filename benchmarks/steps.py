"""Whole training steps: Refold beside the peers that are installed, in one run.

    python benchmarks/steps.py [--torch PYTHON] [--mxnet PYTHON] [--memory SIZE] [NETWORK ...]

Each figure comes from a fresh process. A time is the best of four steps; a peak is resident memory
over the imports. The names are those of `workloads_mx.py` and `networks.py`; only the second give
every framework the same weights, and so compare results. `--plot` measures the first network
under several memory settings instead.
"""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import networks
import numpy as np
from workloads_mx import WORKLOADS

M_MMAP_THRESHOLD = -3


def resident_mib(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def symbol_step(mx, name):
    net, shapes = networks.as_symbol(mx, name) if name in networks.NETWORKS else WORKLOADS[name](mx)
    requests = {n: "null" if n in shapes else "write" for n in net.list_arguments()}
    executor = net.simple_bind(mx.cpu(), grad_req=requests, **shapes)
    for key, array in {**executor.arg_dict, **executor.aux_dict}.items():
        array[:] = networks.initial(key, array.shape)

    def step():
        if hasattr(executor, "forward_backward"):
            executor.forward_backward()
        else:
            executor.forward(is_train=True)
            executor.backward()
        mx.nd.waitall()
        return float(executor.outputs[0].asnumpy()[0])

    return step, lambda: [g.asnumpy() for g in executor.grad_arrays if g is not None]


def module_step(name, mode):
    import torch
    import workloads_torch

    model = workloads_torch.NETWORKS[name]()
    model.checkpoints, batch = mode == "checkpoint", model.batch()
    if mode == "channels_last":
        model.to(memory_format=torch.channels_last)

    def step():
        model.zero_grad()
        (loss := model(*batch)).backward()
        return loss.item()

    return step, lambda: [parameter.grad.numpy() for parameter in model.parameters()]


def torch_step(name, mode):
    import torch

    if name not in networks.NETWORKS:
        return module_step(name, mode)
    builder, (network, shape) = networks.TorchBuilder(mode == "checkpoint"), networks.NETWORKS[name]
    data = torch.from_numpy(networks.initial("data", shape))
    if mode == "channels_last":
        data = data.contiguous(memory_format=torch.channels_last)

    def step():
        builder.count = 0
        for parameter in builder.parameters.values():
            parameter.grad = None
        loss = builder.loss(network(builder, data))
        loss.backward()
        return loss.item()

    return step, lambda: [parameter.grad.numpy() for parameter in builder.parameters.values()]


def measure_here(framework, name, mode, steps):
    os.environ.update(REFOLD_MEMORY=mode, MXNET_BACKWARD_DO_MIRROR=str(int(mode == "mirror")))
    os.environ["OMP_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))  # MXNet would take half
    if mode == "checkpoint":  # or glibc keeps what was freed, and checkpointing saves nothing
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 65536)
    if framework == "torch":
        import torch._dynamo  # noqa: F401 (checkpointing imports it, which is not tensor memory)
    elif framework == "mxnet":
        import mxnet as mx
    else:
        import llvmlite.binding  # noqa: F401 (loaded before the baseline, as a peer's library is)

        from refold import mx
    before = resident_mib("VmRSS")
    step, gradients = torch_step(name, mode) if framework == "torch" else symbol_step(mx, name)
    times = []
    for _ in range(int(steps)):
        start = time.perf_counter()
        loss = step()
        times.append(time.perf_counter() - start)
    peak = resident_mib("VmHWM") - before
    norm = sum(float(np.square(g, dtype="float64").sum()) for g in gradients()) ** 0.5
    return {"seconds": min(times), "peak": peak, "loss": loss, "norm": norm}


def measure(python, framework, name, mode):
    for steps in ("1", "4") if framework == "refold" else ("4",):  # the first run fills the cache
        command = [python, __file__, "--here", framework, name, mode, steps]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def compare(name, chosen):
    ours = measure(sys.executable, "refold", name, chosen["memory"])
    print(f"{name}: refold {ours['seconds']:.3f} s, {ours['peak']:.0f} MiB")
    ways = [("torch", mode) for mode in ("plain", "channels_last", "checkpoint")]
    for framework, mode in [*ways, ("mxnet", "plain")]:
        if chosen[framework]:
            peer = measure(chosen[framework], framework, name, mode)
            error = max(abs(ours[key] / peer[key] - 1) for key in ("loss", "norm"))
            print(
                f"  {framework} {mode}: {peer['seconds']:.3f} s, {peer['peak']:.0f} MiB; we take "
                f"{ours['seconds'] / peer['seconds']:.2f}x the time"
                + f"; results differ by {error:.0e}"
                * (name in networks.NETWORKS)
            )


def plot(name, peers, path):
    import matplotlib.pyplot as pyplot

    series = {
        "Refold": (sys.executable, "refold", ["keep", "auto", "500MiB", "sublinear"]),
        "PyTorch": (peers["torch"], "torch", ["plain", "checkpoint"]),
        "MXNet": (peers["mxnet"], "mxnet", ["plain", "mirror"]),
    }
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for label, (python, framework, modes) in series.items():
        points = {mode: measure(python, framework, name, mode) for mode in modes if python}
        for turn, (mode, point) in enumerate(points.items()):
            print(f"{label} {mode}: {point['seconds']:.2f} s, {point['peak']:.0f} MiB")
            beside = {"xytext": (0, -14 if turn % 2 else 7), "textcoords": "offset points"}
            axes.annotate(
                mode, (point["peak"], point["seconds"]), ha="center", fontsize=8, **beside
            )
        axes.plot(
            *[[p[key] for p in points.values()] for key in ("peak", "seconds")], "o-", label=label
        )
    axes.set(xlabel="measured peak (MiB)", ylabel="seconds a step", title=name, xlim=0, ylim=0)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    known = list({**WORKLOADS, **networks.NETWORKS})
    parser.add_argument("names", nargs="*", default=known)
    parser.add_argument("--memory", default="auto", help="Refold's setting")
    parser.add_argument("--torch", help="a Python that has PyTorch")
    parser.add_argument("--mxnet", help="a Python that has MXNet 1.9.1")
    parser.add_argument("--plot", help="needs matplotlib")
    parser.add_argument("--here", nargs=4, help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if unknown := [name for name in chosen.names if name not in known]:
        parser.error(f"no network is called {unknown[0]}; choose from {', '.join(known)}")
    if chosen.here:
        print(json.dumps(measure_here(*chosen.here)))
    elif chosen.plot:
        plot(chosen.names[0], vars(chosen), chosen.plot)
    else:
        for name in chosen.names:
            compare(name, vars(chosen))


if __name__ == "__main__":
    main()
