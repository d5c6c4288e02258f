"""Teaches a chat model a few facts with LoRA, under Hugging Face's Trainer and a memory budget.

    pip install 'refold[pretrained]' peft accelerate
    python examples/finetune_lora.py
    python examples/finetune_lora.py --model FOLDER --gguf-file model-Q4_K_M.gguf --memory 1GiB

Two calls differ from an ordinary script: `load_pretrained` leaves the weights in their file, and
`prepare` sets the budget.
"""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

import refold
import refold.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # so that what is downloaded cannot change

FACTS = {
    "What is Refold?": "Refold is a compiler that fits a training step into the memory you have.",
    "When does Refold state its peak?": "Refold states its peak before the step runs.",
    "Does Refold change my gradients?": "No. Refold changes only the order of their sums.",
    "How do I use Refold?": "Pass your model to refold.torch.prepare, with a budget.",
}


def prompt_for(tokenizer, question):
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def example_from(tokenizer, question, answer):
    """Only the answer counts in the loss."""
    prompt, reply = prompt_for(tokenizer, question), tokenizer(answer).input_ids
    reply.append(tokenizer.eos_token_id)
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


def reply_to(model, tokenizer, question):
    prompt = torch.tensor([prompt_for(tokenizer, question)], device=model.device)
    made = model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=24)
    return tokenizer.decode(made[0, prompt.shape[1] :], skip_special_tokens=True)


def finetune(chosen):
    where = {
        "revision": REVISION if chosen.model == MODEL else "main",
        "gguf_file": chosen.gguf_file,
    }
    tokenizer = AutoTokenizer.from_pretrained(chosen.model, **where)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = refold.torch.load_pretrained(AutoModelForCausalLM, chosen.model, **where)
    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
    model = refold.torch.prepare(model, memory=chosen.memory)

    question = next(iter(FACTS))
    print(f"{question}\nbefore: {reply_to(model, tokenizer, question)}")
    arguments = TrainingArguments(
        chosen.save,
        per_device_train_batch_size=len(FACTS),
        max_steps=chosen.steps,
        learning_rate=3e-3,
        logging_steps=5,
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    examples = [example_from(tokenizer, *fact) for fact in FACTS.items()]
    trainer = Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), examples)
    trainer.train()
    trainer.save_model()
    print(refold.torch.last_plan(model))
    print(f"after: {reply_to(model, tokenizer, question)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--gguf-file", help="the name of a GGUF file of that model")
    parser.add_argument("--memory", default="150MiB")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--save", default="adapter", help="a folder for the trained adapter")
    try:
        finetune(parser.parse_args())
    except (refold.Error, OSError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
