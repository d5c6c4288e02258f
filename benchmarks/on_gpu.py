"""Whole training steps on a GPU: Refold beside PyTorch eager, compiled and checkpointed.

    python benchmarks/on_gpu.py [--tf32] [--small] [WORKLOAD ...]

A time is the best of several steps. A peak is the most that PyTorch's allocator held over them, so
it includes weights, gradients, inputs and the pool of CUDA graphs. Refold runs under `keep`, under
`auto`, and within 0.7 of the peak that checkpointing reached. `lora` has its optimizer in the step.
With REFOLD_GPU_AS_CPU=triton and --small the others run without a GPU, which measures nothing.
"""

import argparse
import gc
import sys
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import torch
from runtime.gpu.workloads import SMALL, bind
from workloads_torch import NETWORKS

import refold
from refold import mx

MIB = 2**20
WARMING_STEPS = 3  # compiling, tuning and recording take memory of their own
BATCHES = {  # large enough to fill a device
    "resnet50": 128,
    "concat_split": 128,
    "lstm_attention": 256,
    "transformer": 32,
    "densenet121": 64,
    "lora": 16,
}


def lora_step(samples, device, way, memory=None):
    import finetune

    finetune.workloads_hf.store("lora")
    model, batch = finetune.workloads_hf.lora(torch.float32)
    batch = {name: x.repeat(samples, 1)[:samples].to(device) for name, x in batch.items()}
    if way == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return finetune.stepper(way, model.to(device).train(), batch, memory), None


def torch_step(name, sizes, device, mode):
    if name == "lora":
        return lora_step(sizes["samples"], device, "inductor" if mode == "compiled" else mode)
    model = NETWORKS[name](**sizes).to(device)
    model.checkpoints, inputs = mode == "checkpointed", [x.to(device) for x in model.batch()]
    run = torch.compile(model, dynamic=False) if mode == "compiled" else model

    def step():
        model.zero_grad()
        run(*inputs).backward()

    return step, None


def refold_step(name, sizes, device, memory, tf32):
    if name == "lora":
        with refold.options(tf32=tf32):
            return lora_step(sizes["samples"], device, "step", memory)
    with refold.options(memory=memory, tf32=tf32):
        executor = bind(name, mx.gpu(), **sizes)
    executor.forward_backward()
    return executor.forward_backward, executor.plan


def measure(prepare, device, steps):
    """Seconds, the peak in bytes, and the plan if there is one."""
    on_cuda, times = device.type == "cuda", []
    torch.compiler.reset()
    gc.collect()
    if on_cuda:
        torch.cuda.empty_cache()
    step, plan = prepare()
    for _ in range(WARMING_STEPS):
        step()
    if on_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    for _ in range(steps):
        mx.nd.waitall()
        start = time.perf_counter()
        step()
        mx.nd.waitall()  # for the whole device
        times.append(time.perf_counter() - start)
    return min(times), torch.cuda.max_memory_reserved() if on_cuda else 0, plan


def compare(name, sizes, device, chosen):
    found = {}

    def report(label, prepare):
        found[label] = seconds, peak, plan = measure(prepare, device, chosen.steps)
        line = f"  {label}: {seconds * 1e3:.1f} ms, {seconds / found['eager'][0]:.2f}x eager's"
        planned = f", planned {plan.peak_bytes / MIB:.0f}" if plan else ""
        print(f"{line}; {peak / MIB:.0f} MiB{planned}", flush=True)

    print(name, sizes)
    for mode in "eager", "compiled", "checkpointed":
        report(mode, partial(torch_step, name, sizes, device, mode))
    for memory in "keep", "auto", int(0.7 * found["checkpointed"][1]) or "sublinear":
        try:
            prepare = partial(refold_step, name, sizes, device, memory, chosen.tf32)
            report(f"refold {memory}", prepare)
        except refold.BudgetError as error:
            print(f"  refold {memory}: needs {error.smallest_bytes / MIB:.0f} MiB")


def first_gpu():
    return mx.nd.zeros(1, mx.gpu())._as_torch().device


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(BATCHES))
    parser.add_argument("--tf32", action="store_true", help="for both frameworks")
    parser.add_argument("--small", action="store_true", help="the sizes of the tests")
    parser.add_argument("--steps", type=int, default=10)
    chosen = parser.parse_args()
    device = first_gpu()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = chosen.tf32
    print(torch.cuda.get_device_name() if device.type == "cuda" else "no GPU", torch.__version__)
    for name in chosen.names:
        sizes = SMALL.get(name, {"samples": 1}) if chosen.small else {"samples": BATCHES[name]}
        compare(name, sizes, device, chosen)


if __name__ == "__main__":
    main()
