"""How a float32 fine-tuning step gains from more cores, beside eager PyTorch's. For Linux.

    python benchmarks/cores.py [WORKLOAD ...] [--cores COUNT ...]

The workloads are those of `finetune.py`. Each count has its own process, which is held to that many
cores while it is timed. A time is the best of three steps.
"""

import argparse
import copy
import os

import finetune
import torch
import workloads_hf
from turns import in_turns

STEPS = 3


def measure(name, cores, compiled, turn):
    try:
        torch.set_num_threads(cores)  # which Refold follows
        torch.manual_seed(0)
        model, batch = workloads_hf.WORKLOADS[name](torch.float32)
        steps = {
            way: finetune.stepper(way, copy.deepcopy(model).train(), batch, "auto")
            for way in ("eager", "step")
        }
        steps["step"]()
    finally:
        compiled.wait()
    with turn:
        chosen = sorted(os.sched_getaffinity(0))[:cores]
        for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
            os.sched_setaffinity(int(thread), chosen)
        eager, ours = (min(finetune.timed(x)[0] for _ in range(STEPS)) for x in steps.values())
    return f"cores: eager {eager:.3f} s, Refold {ours:.3f} s ({ours / eager:.2f}x)"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["lora", "vit"])
    parser.add_argument("--cores", nargs="+", type=int, default=[2, 4, 8, 16])
    chosen = parser.parse_args()
    if max(chosen.cores) > (available := len(os.sched_getaffinity(0))):
        parser.error(f"this machine has only {available} cores")
    for name in chosen.names:
        workloads_hf.store(name)
    in_turns(measure, [(name, cores) for name in chosen.names for cores in chosen.cores])


if __name__ == "__main__":
    main()
