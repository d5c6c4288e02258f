"""A decoder with adapters on stored 4-bit weights, and batches of ragged rows for it."""

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

from refold.torch import load_pretrained


def with_adapters(model, rank=2):
    torch.manual_seed(0)
    targets = ["q_proj", "v_proj"]
    return get_peft_model(
        model, LoraConfig(r=rank, target_modules=targets, init_lora_weights=False)
    )


def stored(path, dtype=torch.bfloat16):
    return load_pretrained(hf.AutoModelForCausalLM, path.parent, gguf_file=path.name, dtype=dtype)


def ragged(lengths, place):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(256, mask.shape)
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    return {name: x.to(place) for name, x in batch.items()} | {"use_cache": False}


def loss_and_gradient(model, batch):
    """The gradients of all the weights that learn are one vector."""
    (loss := model(**batch).loss).backward()
    gradient = torch.cat([x.grad.flatten().float() for x in model.parameters() if x.requires_grad])
    model.zero_grad()
    return loss.item(), gradient
