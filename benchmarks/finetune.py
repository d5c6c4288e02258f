"""Whole fine-tuning steps (forward, backward, AdamW): Refold beside its peers, in one run.

    python benchmarks/finetune.py [WORKLOAD ...] [--ways WAY ...] [--memory SIZE] [--cold-files]

eager      plain PyTorch in float32
inductor   torch.compile's default backend
by_hand    checkpointing, one sample at a time, the loss in pieces, and freed memory returned
prepared   refold.torch.prepare, in the same loop as eager
step       refold.torch.train_step, on the weights as they are stored

Each figure comes from a fresh process, Refold's with its cache warm. A time is the median of three
steps. A peak is the process's highest resident memory over its imports, mapped files included.
"""

import argparse
import ctypes
import json
import os
import statistics
import subprocess
import sys
import time

import numpy as np
import torch
import transformers as hf
import workloads_hf
from steps import M_MMAP_THRESHOLD, resident_mib
from torch.utils.checkpoint import checkpoint

import refold.torch
from refold.ir.attention import Attention, AttentionGradient
from refold.ir.contractions import Contraction
from refold.torch.recording import pending
from refold.torch.recording.backward import Sweep, sources_behind
from refold.torch.recording.lowering import Lowering
from refold.torch.recording.running import Run

WAYS = "eager", "inductor", "by_hand", "prepared", "step"
LOSS_ROWS = 256


def loss_in_pieces(model, batch):
    if (head := model.get_output_embeddings()) is None:
        return model(**batch).loss
    hidden = model.get_decoder()(input_ids=batch["input_ids"]).last_hidden_state[0, :-1]
    labels = batch["labels"][0, 1:]

    def piece(rows, wanted):
        return torch.nn.functional.cross_entropy(head(rows), wanted, reduction="sum")

    pairs = zip(hidden.split(LOSS_ROWS), labels.split(LOSS_ROWS), strict=True)
    return sum(checkpoint(piece, *pair, use_reentrant=False) for pair in pairs) / len(labels)


def stepper(way, model, batch, memory):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-4, fused=True)
    if way == "step":
        whole = refold.torch.train_step(model, optimizer, memory)
        return lambda: whole(**batch).item()
    parts, run = [batch], torch.compile(model, dynamic=False) if way == "inductor" else model
    if way == "prepared":
        refold.torch.prepare(model, memory)
    elif way == "by_hand":
        if model.supports_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        rows = range(len(batch["labels"]))
        parts = [{name: x[row : row + 1] for name, x in batch.items()} for row in rows]

    def step():
        total = 0
        for part in parts:
            loss = (
                loss_in_pieces(model, part) / len(parts) if way == "by_hand" else run(**part).loss
            )
            loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        return total

    return step


def needed_flops(model, batch):
    """Those of the products, with nothing done twice, and half of a causal attention's."""
    loss = pending.current(refold.torch.prepare(model)(**batch).loss)
    scope = loss.record.scope
    gradients = Sweep(scope, retains=False).gradients([loss], [None], sources_behind([loss]))
    trace = Run([x for x in gradients if x is not None], (), scope).trace
    half = 0.5 if model.get_output_embeddings() else 1
    shares = {Contraction: 1, Attention: half, AttentionGradient: half * 4 / 5}
    nodes = Lowering(trace).step.graph.nodes
    return sum(
        2 * node.op.multiply_adds(node) * share
        for node in nodes
        for kind, share in shares.items()
        if isinstance(node.op, kind)
    )


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def product_limit():
    square = np.ones((2048, 2048), "float32")
    return 2 * 2048**3 / min(timed(lambda: square @ square)[0] for _ in range(8))


def forget_files(name):
    """Takes the weights out of the system's cache."""
    for path in (workloads_hf.FOLDER / name).glob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_here(name, way, memory, cold_files):
    if way == "by_hand":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 65536)
    import llvmlite.binding  # noqa: F401 (every way starts from the same imports)

    _ = hf.LlamaForCausalLM, hf.BertModel, hf.ViTModel, hf.ConvNextModel
    before = resident_mib("VmRSS")
    torch.manual_seed(0)
    model, batch = workloads_hf.WORKLOADS[name](torch.bfloat16 if way == "step" else torch.float32)
    step, runs = stepper(way, model.train(), batch, memory), []
    for _ in range(4):
        if cold_files:
            forget_files(name)
        runs.append(timed(step))
    peak, seconds = resident_mib("VmHWM") - before, statistics.median(x for x, _ in runs[1:])
    limit = product_limit()
    share = needed_flops(model, batch) / seconds / limit if way in WAYS[3:] else None
    return {"seconds": seconds, "peak": peak, "loss": runs[-1][1], "limit": limit, "share": share}


def measure(name, way, chosen):
    command = [sys.executable, __file__, name, "--here", way, "--memory", chosen.memory]
    command += ["--cold-files"] * chosen.cold_files
    for _ in range(2 if way in WAYS[3:] else 1):
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(workloads_hf.WORKLOADS)[:-1])
    parser.add_argument(
        "--ways", nargs="+", choices=WAYS, default=["eager", "inductor", "prepared"]
    )
    parser.add_argument("--memory", default="auto")
    parser.add_argument("--cold-files", action="store_true", help="read the weights from the disk")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    hf.logging.disable_progress_bar()
    if chosen.here:
        print(
            json.dumps(measure_here(*chosen.names, chosen.here, chosen.memory, chosen.cold_files))
        )
        return
    for name in chosen.names:
        workloads_hf.store(name)
        runs = {way: measure(name, way, chosen) for way in chosen.ways}
        for way, run in runs.items():
            ratio = run["seconds"] / runs[chosen.ways[0]]["seconds"]
            share = run["share"] and f"; {run['share']:.0%} of {run['limit'] / 1e9:.0f} GFLOP/s"
            print(
                f"{name} {way}: {run['seconds']:.2f} s ({ratio:.2f}x {chosen.ways[0]}), "
                f"{run['peak']:.0f} MiB, loss {run['loss']:.4f}{share or ''}"
            )


if __name__ == "__main__":
    main()
