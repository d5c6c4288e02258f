"""Fine-tunes a language model from Hugging Face on a text file, inside a memory budget.

    pip install 'refold[torch]' transformers
    python examples/finetune_gpt2.py LICENSE --memory 1GiB --compare

With --compare it trains a second copy in eager PyTorch, from the same seed, and shows both losses.
"""

import argparse
import copy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import refold
import refold.torch

MODEL = "distilbert/distilgpt2"
REVISION = "2290a62682d06624634c1f46a6ad5be0f47f38aa"  # so that what is downloaded cannot change


def read_batches(path, tokenizer, rows, length):
    """All of one shape, since a plan is for one shape."""
    tokens = torch.tensor(tokenizer(path.read_text("utf-8"), verbose=False).input_ids)
    count = len(tokens) // (rows * length)
    if not count:
        raise refold.Error(f"{path} has {len(tokens)} tokens, and a batch needs {rows * length}")
    return tokens[: count * rows * length].view(count, rows, length).unbind()


def train(model, batches, steps, learning_rate):
    """Yields each step's loss. Nothing here knows whether the model is compiled."""
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    for step in range(steps):
        torch.manual_seed(step)  # so that both copies drop the same elements
        batch = batches[step % len(batches)]
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def finetune(chosen):
    revision = REVISION if chosen.model == MODEL else "main"
    tokenizer = AutoTokenizer.from_pretrained(chosen.model, revision=revision)
    batches = read_batches(chosen.text, tokenizer, chosen.batch_size, chosen.length)
    batches = [batch.to(chosen.device) for batch in batches]
    model = AutoModelForCausalLM.from_pretrained(chosen.model, revision=revision)
    model.to(chosen.device).train()
    model.config.use_cache = False  # which only generation needs
    model.loss_type = "ForCausalLM"  # or GPT-2 logs a warning, which breaks the graph

    options = {"memory": chosen.memory}
    lean = torch.compile(model, backend="refold", fullgraph=True, dynamic=False, options=options)
    print(refold.torch.plan(lean, batches[0], labels=batches[0]))

    models = {"refold": lean} | ({"eager": copy.deepcopy(model)} if chosen.compare else {})
    runs = [train(x, batches, chosen.steps, chosen.learning_rate) for x in models.values()]
    for step, losses in enumerate(zip(*runs, strict=True)):
        print(f"step {step}", *(f"{name} {x:.5f}" for name, x in zip(models, losses, strict=True)))
    if chosen.save:
        model.save_pretrained(chosen.save)
        tokenizer.save_pretrained(chosen.save)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=MODEL, help="a name or a folder")
    parser.add_argument("--memory", default="1GiB")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--compare", action="store_true", help="train in eager PyTorch as well")
    parser.add_argument("--save", help="a folder for the tuned model")
    try:
        finetune(parser.parse_args())
    except (refold.Error, OSError, UnicodeError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
