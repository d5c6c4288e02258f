"""Whole training steps on a GPU (forward, backward, AdamW), under bfloat16 autocast.

    python benchmarks/on_gpu.py [WORKLOAD ...] [--ways WAY ...] [--profile FOLDER]

eager         plain PyTorch, with pictures channels last
inductor      torch.compile's default backend
checkpointed  eager, with every block checkpointed
prepared      refold.torch.prepare, which on a GPU keeps PyTorch's kernels
step          refold.torch.train_step, on Refold's kernels
half          the same within half of checkpointing's peak, or at the floor if that is higher
paged         `step` under `sublinear`, with the frozen weights left on the host (lora_1b only)

Each way has its own process. They all compile at once, and are then timed one at a time. A time is
the median of five runs of four steps. A peak is the most that PyTorch's allocator had handed out,
and the most that it held, which includes the pool of CUDA graphs.
"""

import argparse
import gc
import statistics
import time
from functools import partial
from pathlib import Path

import torch
import transformers as hf
import workloads_hf
from turns import in_turns
from workloads_torch import NETWORKS

import refold.torch

MIB = 2**20
WAYS = "eager", "inductor", "checkpointed", "prepared", "step", "half", "paged"
SAMPLES = {"resnet50": 256, "transformer": 64, "lora_1b": 8}  # enough to fill a device
WARMING_STEPS = 5  # compiling, tuning and recording take memory of their own
RUNS, STEPS = 5, 4


def workload(name, way):
    """The model, and a function that gives the loss of its batch."""
    torch.manual_seed(0)
    if name == "lora_1b":
        with torch.device("cuda"):
            base = hf.AutoModelForCausalLM.from_config(
                workloads_hf.STORED[name], dtype=torch.bfloat16
            )
            model = workloads_hf.add_adapters(base).train()
            batch = workloads_hf.text(SAMPLES[name], 512, base.config.vocab_size)
        if way == "checkpointed":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        elif way == "paged":
            refold.torch.page_from_host(model.cpu(), device="cuda")
        return model, lambda run: run(**batch).loss
    model = NETWORKS[name](samples=SAMPLES[name]).cuda()
    model.checkpoints, inputs = way == "checkpointed", [x.cuda() for x in model.batch()]
    if name == "resnet50":
        model.to(memory_format=torch.channels_last)
        inputs[0] = inputs[0].contiguous(memory_format=torch.channels_last)
    return model, lambda run: run(*inputs)


def stepper(name, way, memory=None):
    """A function that takes a step and returns the loss, and one that returns the step's plan."""
    model, loss_of = workload(name, way)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-4, fused=True)
    loss_of = torch.autocast("cuda", torch.bfloat16)(loss_of)
    if way in ("step", "half", "paged"):
        whole = refold.torch.train_step(model, optimizer, memory, loss=loss_of)
        return whole, lambda: whole.plan
    run = torch.compile(model, dynamic=False) if way == "inductor" else model
    if way == "prepared":
        refold.torch.prepare(model)

    def step():
        (loss := loss_of(run)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, lambda: None


def start_afresh():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def checkpointed_peak(name):
    step, _ = stepper(name, "checkpointed")
    step(), step()
    torch._C._cuda_clearCublasWorkspaces()  # each would keep a block that is far larger
    return torch.cuda.max_memory_allocated()


def first_step(name, way, memory):
    """Returns what `stepper` does, and the first loss."""
    start_afresh()
    step, plan = stepper(name, way, memory)
    try:
        return step, plan, step().item()
    except refold.BudgetError as error:
        floor = error.smallest_bytes
    del step, plan
    return first_step(name, way, floor)


def seconds_a_step(step):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / STEPS


def measure(name, way, compiled, turn, *, profiles):
    try:
        memory = "sublinear" if way == "paged" else None
        if way == "half":
            with turn:  # the device could not hold every process's activations at once
                memory = checkpointed_peak(name) // 2
                start_afresh()
        start = time.perf_counter()
        step, plan, first_loss = first_step(name, way, memory)
        first_seconds = time.perf_counter() - start
        start_afresh()
    finally:
        compiled.wait()
    with turn:
        for _ in range(WARMING_STEPS):
            last_loss = step().item()
        start_afresh()
        seconds = statistics.median(seconds_a_step(step) for _ in range(RUNS))
        peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        if profiles:
            with torch.profiler.profile() as profile:
                step().item()
            profile.export_chrome_trace(str(profiles / f"{name}-{way}.json.gz"))
        start_afresh()
    planned = f", planned {plan().peak_bytes / MIB:.0f}" if plan() else ""
    return (
        f"{seconds * 1e3:.1f} ms; {peaks[0] / MIB:.0f} MiB, held {peaks[1] / MIB:.0f}{planned}; "
        f"first step {first_seconds:.0f} s; loss {first_loss:.4f}, then {last_loss:.4f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(SAMPLES))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--profile", type=Path, help="a folder for a trace of each way's step")
    chosen = parser.parse_args()
    cases = [(x, y) for x in chosen.names for y in chosen.ways if y != "paged" or x == "lora_1b"]
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    in_turns(partial(measure, profiles=chosen.profile), cases)


if __name__ == "__main__":
    main()
