"""200 steps of LoRA on real text must end within 1% of float32's loss, under autocast.

    python benchmarks/convergence.py

The model is SmolLM2-135M-Instruct, and the text is Python's reference manual, as `help` has it.
The loss is the mean of the last 20 steps, each of which is on text that has not been seen before.
"""

import statistics
import sys
from pydoc_data.topics import topics

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from pretrained import REVISIONS, loaded

import refold.torch

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, LENGTH = 200, 128


def final_loss(rows, casts):
    torch.manual_seed(0)
    settings = LoraConfig(r=8, target_modules="all-linear")
    model = refold.torch.prepare(get_peft_model(loaded(hf.AutoModelForCausalLM, NAME), settings))
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=5e-4)
    losses = []
    for row in rows:
        with torch.autocast("cpu", torch.bfloat16, enabled=casts):
            loss = model(input_ids=row, labels=row).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    first, last = statistics.mean(losses[:20]), statistics.mean(losses[-20:])
    print(f"{'autocast' if casts else 'float32'}: from {first:.4f} to {last:.4f}", flush=True)
    return last


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    tokenizer = hf.AutoTokenizer.from_pretrained(NAME, revision=REVISIONS[NAME])
    tokens = torch.tensor(tokenizer("\n".join(topics.values())).input_ids)
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, 1, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.manual_seed(0))[:STEPS]]
    full, half = (final_loss(rows, casts) for casts in (False, True))
    sys.exit(abs(half - full) > 0.01 * full)
