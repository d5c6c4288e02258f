"""A prepared model's resident memory over 200 steps of varying length, beside its plans.

    python benchmarks/lengths.py

Run it twice: the first run also plans and compiles.
"""

import random

import llvmlite.binding  # noqa: F401 (loaded before the baseline)
import torch
import transformers as hf
from steps import resident_mib

import refold.torch

ROWS, LONGEST, WORDS = 4, 256, 16000


def batch_of(length):
    mask = torch.arange(length) < torch.linspace(length // 2, length, ROWS)[:, None]
    tokens = torch.randint(WORDS, (ROWS, length))
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}


def main():
    sizes = {"hidden_size": 256, "intermediate_size": 768, "vocab_size": WORDS}
    config = hf.LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes)
    kind, before = hf.LlamaForCausalLM, resident_mib("VmRSS")
    model, lengths = refold.torch.prepare(kind(config).train()), random.Random(0)
    optimizer, planned = torch.optim.SGD(model.parameters(), 0.01), set()
    for step in range(1, 201):
        batch = batch_of(lengths.randint(LONGEST // 4, LONGEST))
        planned.add(refold.torch.plan(model, **batch).peak_bytes / 2**20)
        model(**batch).loss.backward()
        resident = resident_mib("VmRSS") - before
        optimizer.step()
        optimizer.zero_grad()
        if step % 25 == 0:
            print(
                f"step {step}: {resident:.0f} MiB resident, at most "
                f"{resident_mib('VmHWM') - before:.0f}; {len(planned)} plans of up to "
                f"{max(planned):.0f} MiB"
            )


if __name__ == "__main__":
    main()
