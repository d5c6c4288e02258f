"""The torch.compile backend beside PyTorch's own ways to save memory.

    python benchmarks/backend.py peaks|times [NETWORK ...]

`peaks` measures five budgets from the floor to `keep`, and checks the gradients under each.
`times` gives the backend the peak that per-block checkpointing reaches, and races the two, with
eager PyTorch and `activation_memory_budget` beside them.

A peak is the most bytes of tensors in a step, by the allocator's records in PyTorch's profiler.
A time is the best of several steps, taken in turns.
"""

import argparse
import copy
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import torch
from torch_memory import gradient_error, peak_of
from workloads_torch import NETWORKS

import refold
import refold.torch

MIB = 2**20


class Workload:
    def __init__(self, name):
        torch.manual_seed(0)
        if name == "distilgpt2":
            from transformers import AutoModelForCausalLM

            self.model = AutoModelForCausalLM.from_pretrained(
                "distilbert/distilgpt2", revision="2290a62682d06624634c1f46a6ad5be0f47f38aa"
            ).train()
            self.model.config.use_cache, self.model.loss_type = False, "ForCausalLM"
            self.inputs = (torch.randint(self.model.config.vocab_size, (4, 256)),)
            self.named = {"labels": self.inputs[0]}
        else:
            self.model = NETWORKS[name]()
            self.inputs, self.named = self.model.batch(), {}

    def checkpointed(self):
        model = copy.deepcopy(self.model)
        if self.named:
            model.activation_checkpointing_enable()
        model.checkpoints = True
        return model

    def step(self, model):
        torch.manual_seed(1)
        output = model(*self.inputs, **self.named)  # the logits are held, as in most loops
        getattr(output, "loss", output).backward()

    def peak(self, model):
        model.zero_grad()
        return peak_of(lambda: self.step(model), model, *self.inputs)

    def seconds(self, model):
        model.zero_grad()
        start = time.perf_counter()
        self.step(model)
        return time.perf_counter() - start

    def plan(self, compiled, memory):
        """The graph then stays with that setting."""
        compiled.zero_grad()
        with refold.options(memory=memory):
            return refold.torch.plan(compiled, *self.inputs, **self.named)

    def compiled(self, backend="refold"):
        model = copy.deepcopy(self.model)
        return torch.compile(model, backend=backend, fullgraph=True, dynamic=False)


def peaks(work, _):
    ours, reference = work.compiled(), work.model
    checkpointed, eager = work.peak(work.checkpointed()), work.peak(reference)
    print(f"  eager {eager / MIB:.0f} MiB, checkpointed {checkpointed / MIB:.0f} MiB")
    floor = kept = work.plan(ours, "keep").peak_bytes
    try:
        work.plan(ours, 1)
    except refold.BudgetError as error:
        floor = error.smallest_bytes
    for quarter in range(5):
        budget = floor + (kept - floor) * quarter // 4
        start, plan = time.perf_counter(), work.plan(ours, budget)
        planning, peak = time.perf_counter() - start, work.peak(ours)
        if not quarter:  # both have now run once
            torch.testing.assert_close(list(ours.buffers()), list(reference.buffers()))
        print(
            f"  budget {budget / MIB:.0f} MiB: peak {peak / MIB:.0f} MiB, {peak / budget:.3f} of "
            f"it and {peak / plan.peak_bytes:.3f} of the plan's; {plan.extra_time:+.1%} predicted; "
            f"{planning:.0f} s to plan; gradients differ by {gradient_error(ours, reference):.0e}"
        )


def times(work, chosen):
    models = {"checkpointed": work.checkpointed(), "refold": work.compiled(), "eager": work.model}
    reached = {"checkpointed": work.peak(models["checkpointed"])}
    work.plan(models["refold"], reached["checkpointed"])
    for ratio in chosen.ratios:
        # A backend of its own, or Dynamo would reuse the graph of the last ratio.
        def peer(graph, inputs, backend=torch._dynamo.lookup_backend(chosen.peer)):  # noqa: B008
            return backend(graph, inputs)

        with torch._functorch.config.patch(activation_memory_budget=ratio):
            work.step(model := work.compiled(peer))
        models[f"activation_memory_budget={ratio}"] = model
    reached |= {name: work.peak(model) for name, model in models.items() if name not in reached}
    rounds = [[work.seconds(model) for model in models.values()] for _ in range(chosen.rounds)]
    best = list(map(min, zip(*rounds, strict=True)))
    for name, seconds in zip(models, best, strict=True):
        print(f"  {name}: {reached[name] / MIB:.0f} MiB, {seconds:.2f} s, {seconds / best[0]:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["peaks", "times"])
    parser.add_argument("names", nargs="*", default=[*NETWORKS, "distilgpt2"])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--ratios", type=float, nargs="*", default=[0.3])
    parser.add_argument("--peer", default="inductor", help="the backend that is given the ratios")
    chosen = parser.parse_args()
    for name in chosen.names:
        print(name)
        torch.compiler.reset()
        {"peaks": peaks, "times": times}[chosen.table](Workload(name), chosen)


if __name__ == "__main__":
    main()
