"""Hugging Face architectures as people fine-tune them, with seeded weights and no download.

Each builder returns the model and one batch of keyword arguments, from which it gives its loss.
Dropout is off, so that every way of running a workload gives the same losses.
"""

import os
import tempfile
from pathlib import Path

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

FOLDER = Path(os.environ.get("WEIGHTS", Path(tempfile.gettempdir()) / "refold-weights"))


def _llama(layers, width, heads, kv_heads, inner, vocabulary):
    return hf.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        intermediate_size=inner,
        vocab_size=vocabulary,
        max_position_embeddings=32768,
        tie_word_embeddings=True,
        use_cache=False,
    )


STORED = {  # saved in bfloat16, as published models are
    "lora": _llama(30, 576, 9, 3, 1536, 49152),  # the shape of SmolLM2-135M
    "lora_1b": _llama(16, 2048, 32, 8, 8192, 128256),  # of Llama 3.2 1B: 2.3 GiB on disk
}


def store(name):
    """Writes the weights that a workload loads. Call it in a process that is not being measured."""
    if name in STORED and not (FOLDER / name / "config.json").exists():
        torch.manual_seed(0)
        hf.LlamaForCausalLM(STORED[name]).to(torch.bfloat16).save_pretrained(FOLDER / name)


def text(rows, length, vocabulary):
    tokens = torch.randint(vocabulary, (rows, length))
    return {"input_ids": tokens, "labels": tokens.clone()}


def add_adapters(model):
    return get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))


def _with_adapters(name, dtype):
    return add_adapters(hf.AutoModelForCausalLM.from_pretrained(FOLDER / name, dtype=dtype))


def lora(dtype):
    return _with_adapters("lora", dtype), text(2, 512, 49152)


def lora_1b(dtype):
    return _with_adapters("lora_1b", dtype), text(1, 512, 128256)


def long_context(_):
    return hf.LlamaForCausalLM(_llama(4, 256, 4, 2, 768, 32000)), text(1, 8192, 32000)


def encoder(_):
    """The shape of MiniLM-L6, on padded rows."""
    config = hf.BertConfig(
        num_hidden_layers=6,
        hidden_size=384,
        num_attention_heads=12,
        num_labels=4,
        intermediate_size=1536,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    model, mask = (
        hf.BertForSequenceClassification(config),
        torch.arange(256) < torch.randint(128, 257, (16, 1)),
    )
    return model, {
        "input_ids": torch.randint(1, 30522, (16, 256)) * mask,
        "attention_mask": mask.long(),
        "labels": torch.randint(4, (16,)),
    }


def vit(_):
    """ViT-S/16."""
    config = hf.ViTConfig(
        hidden_size=384, num_attention_heads=6, intermediate_size=1536, num_labels=100
    )
    model = hf.ViTForImageClassification(config)
    return model, {
        "pixel_values": torch.randn(16, 3, 224, 224),
        "labels": torch.randint(100, (16,)),
    }


def convnext(_):
    """ConvNeXt-T."""
    model = hf.ConvNextForImageClassification(hf.ConvNextConfig(num_labels=100))
    return model, {
        "pixel_values": torch.randn(16, 3, 224, 224),
        "labels": torch.randint(100, (16,)),
    }


WORKLOADS = {f.__name__: f for f in (lora, long_context, encoder, vit, convnext, lora_1b)}
